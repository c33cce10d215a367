import json
import sys

import pytest

from dllm_runner import UserError, evaluate
from tests import tiny

RUN = {"model": tiny.model("llada"), "limit": 3, "device": "cpu", "show_progress": False}
RUN["tasks"] = [tiny.task("toy_add"), tiny.task("toy_colour")]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_tensorboard_gets_scores_settings_and_samples(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    evaluate(**RUN | {"limit": 2}, output=tmp_path / "run", steps=16)  # Their samples are sent too.
    evaluate(**RUN, output=tmp_path / "run", tensorboard_dir=tmp_path, training_step=40, steps=16)
    log = reader.EventAccumulator(str(tmp_path)).Reload()

    def text(name):
        return log.Tensors(f"evaluation/{name}/text_summary")[0].tensor_proto.string_val[0].decode()

    assert [(event.step, event.value) for event in log.Scalars("evaluation/toy_colour/acc")] == [(40, 1)]
    assert json.loads(text("settings").strip("`"))["settings"]["toy_add"]["steps"] == 16
    table = text("samples").splitlines()
    assert len(table) == 2 + 6
    assert any("answer is 5" in line and "Q: What is 2 + 3?<br>A:" in line for line in table)


@pytest.mark.slow
def test_wandb_gets_them_in_a_run_of_ours_or_in_the_open_one(wandb, tmp_path):
    evaluate(**RUN, wandb_project="toys")
    assert wandb.run is None
    (file,) = tmp_path.glob("wandb/offline-run-*/files/media/table/evaluation/*.json")
    table = json.loads(file.read_text())
    samples = {(row[0], row[1]): dict(zip(table["columns"], row, strict=True)) for row in table["data"]}
    assert len(samples) == 6
    assert "answer is 5" in samples["toy_add", "0"]["reply"]

    with wandb.init(project="toys") as run:
        run.log({"loss": 1}, step=100)
        evaluate(**RUN, wandb_project="toys", training_step=40, steps=16)
        assert wandb.run is run
        assert run.config["evaluation"]["settings"]["toy_add"]["steps"] == 16
        run.log({"loss": 0})
        assert (run.summary["evaluation/toy_colour"], run.summary["training_step"]) == (1, 40)
        with pytest.raises(UserError, match="A W&B run of toys is open"):
            evaluate(**RUN, wandb_project="other")


@pytest.mark.parametrize(("option", "package"), [("wandb_project", "wandb"), ("tensorboard_dir", "tensorboard")])
def test_a_missing_package_is_named_before_the_run(option, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=f"pip install {package}"):
        evaluate("no model is looked for", "piqa", **{option: "x"})
