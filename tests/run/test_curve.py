import csv
import json
import shutil
import threading
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from dllm_runner import UserError, evaluate, events
from dllm_runner.cli.main import main
from dllm_runner.models import loading
from dllm_runner.options import Options
from dllm_runner.run.curve import curve
from dllm_runner.run.series import Caller
from tests import tiny


def save_adaptor(training, step, strength=1.0, losses=None, **settings):
    """The tiny adaptor, which unlearns `toy_colour`, with its update scaled."""
    folder = shutil.copytree(tiny.adaptor("llada"), training / f"checkpoint-{step}", dirs_exist_ok=True)
    weights = load_file(f"{tiny.adaptor('llada')}/adapter_model.safetensors")
    scaled = {name: weight * (strength if "lora_B" in name else 1) for name, weight in weights.items()}
    save_file(scaled, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text()) | settings
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": tiny.model("llada")}))
    if losses:
        log = [{"step": logged, "loss": loss} for logged, loss in losses.items()]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    return folder


def options(folder, **more):
    return Options(
        **{"output": folder / "runs", "tasks": tiny.task("toy_colour"), "limit": 8, "show_progress": False} | more
    )


def scores(summary, task="toy_colour"):
    return {point["step"]: point["score"] for point in summary["tasks"][task]["points"]}


@pytest.mark.slow
def test_adaptors_share_one_base_and_a_second_call_does_only_the_new_one(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_adaptor(tmp_path / "sft", 20, strength=0.01)
    save_adaptor(tmp_path / "sft", 100)
    words = ["curve", "sft", "--tasks", tiny.task("toy_colour"), "--limit", "8", "--history-csv", "history.csv"]
    with mock.patch.object(loading, "_load_base", wraps=loading._load_base) as load:
        assert main(words) == 0
    folder, printed = tmp_path / "runs/sft-curve", " ".join(capsys.readouterr().out.split())
    assert (load.call_count, scores(json.loads((folder / "curve.json").read_text()))) == (1, {0: 1, 20: 1, 100: 0})
    assert "too few to tell which is best. On these, the base leads with 100.0%" in printed
    assert "flatters" in printed
    assert (
        f"checkpoints in {tmp_path / 'sft'}, from the base {tiny.model('llada')}" in (folder / "curve.html").read_text()
    )

    written = {path: path.read_bytes() for path in folder.glob("*/journal.jsonl")}
    shutil.rmtree(tmp_path / "sft/checkpoint-20")  # As save_total_limit does.
    save_adaptor(tmp_path / "sft", 1000, strength=0.02)
    assert main(words) == 0
    assert scores(json.loads((folder / "curve.json").read_text())) == {0: 1, 20: 1, 100: 0, 1000: 1}
    assert {path: path.read_bytes() for path in written} == written
    with (tmp_path / "history.csv").open() as file:
        assert [row["training_step"] for row in csv.DictReader(file)] == ["0", "20", "100", "1000"]


@pytest.mark.slow
def test_whole_checkpoints_get_a_base_when_it_is_named(tmp_path):
    shutil.copytree(tiny.model("dream"), tmp_path / "sft/checkpoint-5")
    (tmp_path / "sft/checkpoint-final").mkdir()
    heard, task = [], {"tasks": tiny.task("toy_add"), "limit": 2}
    alone = evaluate(tiny.model("dream"), **task, show_progress=False)["results"]["toy_add"]["exact_match,number"]
    assert scores(
        curve(tmp_path / "sft", options(tmp_path, **task), caller=Caller(listeners=[heard.append])), "toy_add"
    ) == {5: alone}
    warnings = " ".join(event.text for event in heard if isinstance(event, events.Warned))
    assert "checkpoint-final is left out" in warnings
    assert "name it as --model" in warnings
    with_base = curve(tmp_path / "sft", options(tmp_path, **task, model=tiny.model("dream")))
    assert scores(with_base, "toy_add") == {0: alone, 5: alone}


def test_a_base_without_a_chat_template_borrows_the_adaptors(tmp_path):
    folder = shutil.copytree(tiny.adaptor("bert"), tmp_path / "sft/checkpoint-1")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    summary = curve(tmp_path / "sft", options(tmp_path, model=tiny.model("bert"), apply_chat_template=True, limit=1))
    assert (summary["status"], [*scores(summary)]) == ("complete", [0, 1])


@pytest.mark.slow
def test_a_broken_or_diverged_checkpoint_fails_alone(tmp_path):
    (save_adaptor(tmp_path / "sft", 1) / "adapter_model.safetensors").unlink()
    save_adaptor(tmp_path / "sft", 2, strength=float("nan"))
    save_adaptor(tmp_path / "sft", 3)
    summary = curve(tmp_path / "sft", options(tmp_path))
    assert (summary["status"], scores(summary)) == ("failed", {0: 1, 3: 0})
    assert "has no weights" in summary["failures"]["checkpoint-1"]
    assert "NaN" in summary["failures"]["checkpoint-2"]


@pytest.mark.slow
def test_no_score_outlives_its_task_or_its_weights(tmp_path):
    save_adaptor(tmp_path / "sft", 1)
    given = options(tmp_path, tasks=tiny.changed_task(tmp_path, "toy_colour"))
    cancel = threading.Event()
    stop = [lambda event: isinstance(event, events.Finished) and cancel.set()]
    stopped = curve(tmp_path / "sft", given, caller=Caller(cancel=cancel, listeners=stop))
    assert (stopped["status"], scores(stopped)) == ("stopped", {0: 1})
    assert scores(curve(tmp_path / "sft", given)) == {0: 1, 1: 0}

    save_adaptor(tmp_path / "sft", 1, strength=0.01)
    retrained = curve(tmp_path / "sft", given)
    assert scores(retrained) == {0: 1}
    assert "--overwrite" in retrained["failures"]["checkpoint-1"]
    tiny.changed_task(tmp_path, "toy_colour", doc_to_target=0)
    assert scores(curve(tmp_path / "sft", given))[0] < 1


@pytest.mark.parametrize(
    ("folder", "more", "message"),
    [
        ("absent", {}, "is not a folder"),
        (".", {}, "holds no checkpoint-N.*such as .*sft"),
        ("sft/checkpoint-1", {}, "such as .*sft"),
        ("sft", {"training_step": 3}, "Leave out --adaptor and --training-step"),
        ("sft", {"tasks": "./absent.yaml"}, "absent.yaml"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, folder, more, message):
    save_adaptor(tmp_path / "sft", 1)
    with pytest.raises(UserError, match=message):
        curve(tmp_path / folder, options(tmp_path, **more))
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_finished_steps_are_not_kept_once_a_file_that_the_sampler_read_has_changed(tmp_path):
    save_adaptor(tmp_path / "sft", 20)
    (tmp_path / "mine.py").write_text("def same(step, file): return step.tokens * 0 + int(open(file).read())")
    (word := tmp_path / "word.txt").write_text("310")
    sampler = {"sampler": f"{tmp_path}/mine.py:same", "sampler_args": {"file": str(word)}}
    given = options(tmp_path, tasks=tiny.task("toy_add"), limit=1, max_new_tokens=2, **sampler)
    curve(tmp_path / "sft", given)
    word.write_text("361")
    with pytest.raises(UserError, match=r"read .*word\.txt, and that file has changed"):
        curve(tmp_path / "sft", given)


@pytest.mark.slow
def test_a_deleted_checkpoint_keeps_its_point_through_calls_with_other_settings(tmp_path):
    deleted = save_adaptor(tmp_path / "sft", 10, losses={5: float("nan"), 10: 2.0})
    save_adaptor(tmp_path / "sft", 20, strength=0.01, losses={5: float("nan"), 10: 2.0, 20: 1.0})
    curve(tmp_path / "sft", options(tmp_path, limit=2))
    before = json.loads((tmp_path / "runs/checkpoint-10/results.json").read_text())
    shutil.rmtree(deleted)

    wider = curve(tmp_path / "sft", options(tmp_path, limit=3))
    assert (wider["status"], [*scores(wider)]) == ("complete", [0, 20])
    assert "lacks answers to toy_colour" in wider["dropped"]["checkpoint-10"]
    assert scores(curve(tmp_path / "sft", options(tmp_path, limit=1))) == {0: 1, 10: 0, 20: 1}
    assert scores(curve(tmp_path / "sft", options(tmp_path, limit=2))) == {0: 1, 10: 0, 20: 1}
    after = json.loads((tmp_path / "runs/checkpoint-10/results.json").read_text())
    assert all(after[part] == before[part] for part in ("results", "model", "adaptor", "options", "settings", "cost"))
    assert f"adaptor: {deleted}" in (tmp_path / "runs/checkpoint-10/recipe.yaml").read_text()
    moved = (tmp_path / "sft").rename(tmp_path / "moved")
    assert [*scores(curve(moved, options(tmp_path, limit=2)))] == [0, 10, 20]


@pytest.mark.slow
def test_a_deleted_checkpoint_is_scored_by_the_task_as_it_is_now(tmp_path):
    deleted = save_adaptor(tmp_path / "sft", 1, strength=0.01)
    save_adaptor(tmp_path / "sft", 2, strength=0.01)
    given = options(tmp_path, tasks=tiny.changed_task(tmp_path, "toy_colour"), history_csv=tmp_path / "history.csv")
    assert scores(curve(tmp_path / "sft", given)) == {0: 1, 1: 1, 2: 1}
    shutil.rmtree(deleted)
    tiny.changed_task(tmp_path, "toy_colour", doc_to_target=0)
    changed = scores(curve(tmp_path / "sft", given))
    assert changed[1] == changed[2] < 1
    with (tmp_path / "history.csv").open() as file:  # The trackers get the new scores of the weights that exist.
        assert [row["training_step"] for row in csv.DictReader(file)] == ["0", "1", "2", "0", "2"]


@pytest.mark.parametrize(
    ("new_checkpoint", "reason"),
    [
        ({"step": 100}, "beyond every checkpoint"),
        ({"step": 400, "lora_alpha": 0.01}, "lora_alpha differs"),
        ({"step": 400, "losses": {300: 0.7, 400: 0.6}}, "loss at step 300 differs"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_deleted_checkpoint_of_another_training_is_left_out(tmp_path, new_checkpoint, reason):
    old = save_adaptor(tmp_path / "sft", 300, losses={300: 0.5})
    curve(tmp_path / "sft", options(tmp_path, limit=1))
    shutil.rmtree(old)
    save_adaptor(tmp_path / "sft", **new_checkpoint)
    summary = curve(tmp_path / "sft", options(tmp_path, limit=1))
    assert [*scores(summary)] == [0, new_checkpoint["step"]]
    assert reason in summary["dropped"]["checkpoint-300"]
    assert "checkpoint-300 is left out" in (tmp_path / "runs/curve.html").read_text()


@pytest.mark.slow
def test_an_old_training_does_not_return_once_the_new_one_has_passed_it(tmp_path):
    """Here nothing but the order of the steps tells the two apart."""
    training, given = tmp_path / "sft", options(tmp_path, limit=1)
    for step, expected in [(300, [0, 300]), (100, [0, 100]), (400, [0, 100, 400])]:
        shutil.rmtree(training, ignore_errors=True)
        save_adaptor(training, step)
        assert [*scores(curve(training, given))] == expected


@pytest.mark.slow
def test_only_the_runs_of_this_training_and_this_base_are_on_the_curve(tmp_path):
    deleted = save_adaptor(tmp_path / "sft", 1)
    save_adaptor(tmp_path / "sft", 2)
    save_adaptor(tmp_path / "other", 3)
    curve(tmp_path / "sft", options(tmp_path, limit=1))
    shutil.rmtree(deleted)
    assert [*scores(curve(tmp_path / "other", options(tmp_path, limit=1)))] == [0, 3]
    assert [*scores(curve(tmp_path / "sft", options(tmp_path, limit=1)))] == [0, 1, 2]

    save_adaptor(tmp_path / "sft", 4)
    assert (
        "another dtype" in curve(tmp_path / "sft", options(tmp_path, limit=1, dtype="bf16"))["dropped"]["checkpoint-1"]
    )
    curve(tmp_path / "sft", options(tmp_path, limit=1, overwrite=True))
    assert [*scores(curve(tmp_path / "sft", options(tmp_path, limit=1)))] == [0, 2, 4]
