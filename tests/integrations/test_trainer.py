import csv
import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from dllm_runner import TaskError, UserError
from dllm_runner.integrations.trainer import EvaluationCallback
from tests import tiny

COLOUR = {"tasks": tiny.task("toy_colour"), "limit": 2}


def make_trainer(folder, *callbacks, **arguments):
    """Four steps, at a rate that wipes out what the model knew. It evaluates at the start and every two."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model("bert"))
    rows = [{"input_ids": tokenizer(f"Q: What colour is the {thing}?\nA: It is pink.").input_ids} for thing in "abcd"]
    schedule = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "save_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return transformers.Trainer(
        model=transformers.AutoModelForMaskedLM.from_pretrained(tiny.model("bert"), dtype=torch.float32),
        args=transformers.TrainingArguments(str(folder), learning_rate=0.05, **schedule | quiet | arguments),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def logged(trainer):
    return {
        entry["step"]: entry["eval_toy_colour"] for entry in trainer.state.log_history if "eval_toy_colour" in entry
    }


def test_each_evaluation_is_scored_afresh_and_training_is_unchanged(tmp_path):
    callback = EvaluationCallback(**COLOUR, history_csv=tmp_path / "history.csv", output=tmp_path / "runs")
    watched = make_trainer(tmp_path, callback)
    watched.train()
    alone = make_trainer(tmp_path)
    alone.train()

    torch.testing.assert_close(watched.model.state_dict(), alone.model.state_dict(), atol=0, rtol=0)
    scores = logged(watched)
    assert list(scores) == [0, 2, 4]
    assert scores[0] == 1 > scores[4]
    history = csv.DictReader((tmp_path / "history.csv").read_text().splitlines())
    assert {int(row["training_step"]): float(row["evaluation_toy_colour"]) for row in history} == scores
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/report.html")) == ["step-0", "step-2", "step-4"]


def test_with_the_trainer_its_reporters_hear_the_score(tmp_path):
    heard = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.append(logs.get("eval_toy_colour"))

    trainer = make_trainer(tmp_path, Reporter())
    trainer.add_callback(EvaluationCallback(**COLOUR, trainer=trainer))
    assert trainer.evaluate()["eval_toy_colour"] == 1
    assert heard == [None, 1]


def test_a_failure_stops_training_only_when_asked(tmp_path, caplog):
    best = {"metric_for_best_model": "toy_colour", "greater_is_better": True}
    trainer = make_trainer(tmp_path, EvaluationCallback(**COLOUR, cache="dual"), **best)
    assert trainer.train().global_step == 4
    assert math.isnan(trainer.evaluate()["eval_toy_colour"])
    assert "The evaluation at step 2 failed: bert models have no cache" in caplog.text

    with pytest.raises(TaskError, match="step 0 failed: bert models have no cache"):
        make_trainer(tmp_path, EvaluationCallback(**COLOUR, cache="dual", fail_on_error=True)).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "nothing to run"), (COLOUR | {"limt": 2}, "Did you mean 'limit'"), (COLOUR | {"model": "x"}, "supplies")],
)
def test_a_slip_is_refused_before_training(options, message):
    with pytest.raises(UserError, match=message):
        EvaluationCallback(**options)


@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_with_callback.py"))["main"](tiny.model("bert"))
    history = csv.DictReader(Path("runs/training/history.csv").read_text().splitlines())
    assert [(row["training_step"], bool(row["evaluation_quiz_choice"])) for row in history] == [
        ("2", True),
        ("4", True),
    ]
