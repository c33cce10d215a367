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
from tests import tiny


def save_adaptor(training, step, strength=1.0):
    """The tiny adaptor, which unlearns `toy_colour`, with its update scaled."""
    folder = shutil.copytree(tiny.adaptor("llada"), training / f"checkpoint-{step}", dirs_exist_ok=True)
    weights = load_file(f"{tiny.adaptor('llada')}/adapter_model.safetensors")
    scaled = {name: weight * (strength if "lora_B" in name else 1) for name, weight in weights.items()}
    save_file(scaled, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": tiny.model("llada")}))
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
    assert "Within its noise: step 20" in printed
    assert "flatters" in printed

    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/results.json")}
    shutil.rmtree(tmp_path / "sft/checkpoint-20")  # As save_total_limit does.
    save_adaptor(tmp_path / "sft", 1000, strength=0.02)
    assert main(words) == 0
    assert scores(json.loads((folder / "curve.json").read_text())) == {0: 1, 20: 1, 100: 0, 1000: 1}
    assert {path: path.stat().st_mtime_ns for path in written} == written
    with (tmp_path / "history.csv").open() as file:
        assert [row["training_step"] for row in csv.DictReader(file)] == ["0", "20", "100", "1000"]


def test_whole_checkpoints_get_a_base_when_it_is_named(tmp_path):
    shutil.copytree(tiny.model("dream"), tmp_path / "sft/checkpoint-5")
    (tmp_path / "sft/checkpoint-final").mkdir()
    heard, task = [], {"tasks": tiny.task("toy_add"), "limit": 2}
    alone = evaluate(tiny.model("dream"), **task, show_progress=False)["results"]["toy_add"]["exact_match,number"]
    assert scores(curve(tmp_path / "sft", options(tmp_path, **task), listeners=[heard.append]), "toy_add") == {5: alone}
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
    stopped = curve(tmp_path / "sft", given, cancel=cancel, listeners=stop)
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
