import csv
import json
import math
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from dllm_runner import TaskError, UserError, evaluate
from dllm_runner.integrations.trainer import EvaluationCallback
from tests import dllm_output, tiny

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


def test_a_loss_is_named_so_that_the_trainer_prefers_a_lower_one(tmp_path):
    tasks = {"heldout": [{"text": "It is pink."}], "asked:loss": [{"question": "Fox?", "answer": "pink"}]}
    trainer = make_trainer(tmp_path, EvaluationCallback(tasks), metric_for_best_model="heldout_loss")
    assert trainer.args.greater_is_better is False
    assert trainer.evaluate().keys() >= {"eval_heldout_loss", "eval_asked_loss"}


@pytest.mark.slow
def test_a_failure_during_training_stops_it_only_when_asked(tmp_path, caplog):
    class LosingTheTask(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            (tmp_path / "toy_colour.yaml").unlink(missing_ok=True)

    def trainer_with(**options):
        callback = EvaluationCallback(tiny.changed_task(tmp_path, "toy_colour"), limit=2, **options)
        best = {"metric_for_best_model": "toy_colour", "greater_is_better": True}
        return make_trainer(tmp_path, callback, LosingTheTask(), **best)

    trainer = trainer_with()
    assert trainer.train().global_step == 4
    assert math.isnan(trainer.evaluate()["eval_toy_colour"])
    assert re.search("The evaluation at step 2 failed: .*toy_colour.yaml", caplog.text)

    with pytest.raises(TaskError, match=r"step 2 failed: .*toy_colour\.yaml"):
        trainer_with(fail_on_error=True).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "dual"}, "bert models have no cache"),
        ({"tasks": "absent.csv"}, "absent.csv"),
        ({"tokenizer": "a name"}, "needs its tokenizer"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_before_the_first_step(tmp_path, options, message):
    trainer = make_trainer(tmp_path, EvaluationCallback(**COLOUR | options, output=tmp_path / "runs"))
    with pytest.raises(UserError, match=f"EvaluationCallback cannot run.*{message}"):
        trainer.train()
    assert (trainer.state.global_step, (tmp_path / "runs").exists()) == (0, False)


@pytest.mark.parametrize(
    ("trained", "family", "blocks"),
    [({"right_shift_logits": False}, "mdlm", None), ({"right_shift_logits": True, "block_size": 4}, "bd3lm", 4)],
)
@pytest.mark.slow
def test_under_dllms_trainers_the_live_model_is_scored_as_its_checkpoint_is(tmp_path, trained, family, blocks):
    trainer = dllm_output.trainer(tmp_path / "out", **trained)
    trainer.add_callback(EvaluationCallback(**COLOUR, output=tmp_path / "runs"))
    trainer.train()
    saved = evaluate(tmp_path / "out", output=tmp_path / "saved", device="cpu", show_progress=False, **COLOUR)

    live = json.loads((tmp_path / "runs/step-2/results.json").read_text())
    assert (live["model"]["family"], live["settings"]["toy_colour"].get("block_length")) == (family, blocks)
    assert live["settings"] == saved["settings"]
    ours, theirs = (tiny.read_lines(tmp_path / name / "samples.jsonl")[0] for name in ("runs/step-2", "saved"))
    assert ours["replies"] == pytest.approx(theirs["replies"], abs=1e-3)


def test_a_live_model_takes_its_family_from_the_checkpoint_that_it_was_loaded_from(tmp_path):
    dllm_output.save(tmp_path / "out", block_size=4)
    model, tokenizer = dllm_output.load(tmp_path / "out/checkpoint-final")
    results = evaluate(model, tokenizer=tokenizer, show_progress=False, **COLOUR)
    assert (results["model"]["family"], results["settings"]["toy_colour"]["block_length"]) == ("bd3lm", 4)

    with pytest.raises(UserError, match="Nothing in a live A2DModel says which family"):
        evaluate(dllm_output.load(tiny.model("a2d-qwen3"))[0], tokenizer=tokenizer, **COLOUR)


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
