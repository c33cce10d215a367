import os
import shutil
from pathlib import Path

import pytest

from dllm_runner import UserError, evaluate, events
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from dllm_runner.results import Results
from dllm_runner.run.curve import curve
from dllm_runner.run.series import Caller
from dllm_runner.run.training import find_checkpoints
from tests import dllm_output, tiny

COLOUR = {"tasks": tiny.task("toy_colour"), "limit": 1, "show_progress": False}


def found_in(folder):
    """The checkpoints' names by step, the warnings, and the name of the checkpoint that `run` takes."""
    heard = []
    steps = {step: path.name for step, path in find_checkpoints(folder, heard.append).items()}
    warnings = " ".join(event.text for event in heard if isinstance(event, events.Warned))
    return steps, warnings, open_checkpoint(Options(model=folder)).source.folder.name


@pytest.mark.parametrize(
    ("trained", "family", "blocks"), [({}, "mdlm", None), ({"block_size": 8, "right_shift_logits": True}, "bd3lm", 8)]
)
def test_the_converted_base_is_read_as_its_checkpoints_were_trained(tmp_path, trained, family, blocks):
    training = dllm_output.save(tmp_path / "out", steps=[20], **trained)
    heard, options = [], Options(model=tiny.model("a2d-qwen3"), output=tmp_path / "runs", **COLOUR)
    summary = curve(training, options, caller=Caller(listeners=[heard.append]))

    assert (summary["status"], [run["step"] for run in summary["runs"]]) == ("complete", [0, 20])
    assert not [event for event in heard if isinstance(event, events.Warned)]
    base = Results.load(tmp_path / "runs/base")
    assert (base.model["family"], base.task("toy_colour").settings.get("block_length")) == (family, blocks)

    # The base's own weights, saved as a checkpoint of this training, give the same likelihoods. So does its recipe.
    shutil.copytree(tiny.model("a2d-qwen3"), training / "checkpoint-20", dirs_exist_ok=True)
    evaluate(training / "checkpoint-20", output=tmp_path / "same", **COLOUR)
    evaluate(recipe=tmp_path / "runs/base/recipe.yaml", output=tmp_path / "again", show_progress=False)
    replies = [next(Results.load(tmp_path / name).samples())["replies"] for name in ("runs/base", "same", "again")]
    assert replies[0] == replies[1] == replies[2]


def test_the_final_weights_are_one_point_with_the_checkpoint_that_equals_them(tmp_path):
    steps, warnings, last = found_in(dllm_output.save(tmp_path))
    assert (steps, warnings, last) == ({10: "checkpoint-10", 20: "checkpoint-20"}, "", "checkpoint-final")


@pytest.mark.slow
def test_final_weights_after_the_last_checkpoint_are_at_the_trainings_last_step(tmp_path):
    training = dllm_output.save(tmp_path / "out", steps=[10], max_steps=25)
    assert found_in(training) == ({10: "checkpoint-10", 25: "checkpoint-final"}, "", "checkpoint-final")
    summary = curve(training, Options(output=tmp_path / "runs", **COLOUR))
    assert [(run["step"], run["folder"]) for run in summary["runs"]] == [(10, "checkpoint-10"), (25, "checkpoint-25")]


@pytest.mark.parametrize("sign", ["other arguments", "older"])
def test_final_weights_that_an_earlier_training_left_are_not_taken(tmp_path, sign):
    dllm_output.save(tmp_path, steps=[10], max_steps=25)
    if sign == "older":
        os.utime(tmp_path / "checkpoint-final/training_args.bin", (0, 0))
    else:
        dllm_output.save_arguments(tmp_path / "checkpoint-final", seed=1)
    steps, warnings, last = found_in(tmp_path)
    assert (steps, last) == ({10: "checkpoint-10"}, "checkpoint-10")
    assert "checkpoint-final is left out" in warnings


def test_final_weights_alone_make_a_run_but_no_curve(tmp_path):
    dllm_output.save(tmp_path / "out", steps=[])
    assert "its last checkpoint, checkpoint-final" in open_checkpoint(Options(model=tmp_path / "out")).notes[0]
    with pytest.raises(UserError, match="holds only checkpoint-final"):
        curve(tmp_path / "out", Options(output=tmp_path / "runs", **COLOUR))


@pytest.mark.parametrize(
    "layout", ["checkpoints/global_step_{}/hf_ckpt", "global_step_{}/actor/huggingface", "step_{}"]
)
@pytest.mark.slow
def test_other_trainers_layouts(tmp_path, layout):
    training, options = tmp_path / "LLaDA-Instruct", Options(output=tmp_path / "runs", **COLOUR)
    early, late = (shutil.copytree(tiny.model("llada"), training / layout.format(step)) for step in (30, 200))
    last = open_checkpoint(Options(model=training))
    assert (Path(last.source.name), last.tuning.is_chat) == (late, True)

    assert [run["step"] for run in curve(training, options)["runs"]] == [30, 200]
    shutil.rmtree(next(folder for folder in (early, *early.parents) if folder.name.endswith("30")))
    assert [run["step"] for run in curve(training, options)["runs"]] == [30, 200]


def test_a_folder_of_adaptors_stands_for_the_last(tmp_path):
    for step in (9, 10):
        shutil.copytree(tiny.adaptor("llada"), tmp_path / f"checkpoint-{step}")
    checkpoint = open_checkpoint(Options(model=tiny.model("llada"), adaptor=tmp_path))
    assert checkpoint.adaptor.source.folder.name == "checkpoint-10"
