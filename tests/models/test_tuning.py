"""Telling what a checkpoint was trained on, and with which blocks."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dllm_runner import evaluate
from dllm_runner.errors import AutoregressiveError, UserError
from dllm_runner.models import sources
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.training import tuning_by_name
from dllm_runner.options import Options
from dllm_runner.options.recipes.reading import load_recipe, recipe_names
from tests import tiny


def copy(source, folder, **config):
    """Without its weights."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    if config:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def is_chat(model, adaptor=None, **options):
    return open_checkpoint(Options(model=model, adaptor=adaptor, **options)).tuning.is_chat


def test_every_checkpoint_of_a_shipped_recipe_is_told_by_its_name():
    told = {(options["model"], options["apply_chat_template"]) for options in _recipes_options()}
    assert len(told) > 20
    assert {(model, tuning_by_name([Path(model).name]).is_chat) for model, _ in told} == told


def _recipes_options():
    return (load_recipe(name).options for name in recipe_names())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LLaDA-8B-Instruct", True),
        ("llada-base-sft", True),
        ("DiffuCoder-7B-cpGRPO", True),
        ("LLaDA-8B-Instruct/checkpoint-500", True),
        ("models--GSAI-ML--LLaDA-1.5/snapshots/" + "a" * 40, True),
        ("LLaDA-8B-Base", False),
        ("LLaDA2.0-mini-base", False),
        ("database-model", None),
        ("chat/with-gravity", None),
    ],
)
def test_a_name_tells(tmp_path, name, expected):
    assert is_chat(copy(tiny.model("llada"), tmp_path / "models" / name)) is expected


@pytest.mark.parametrize("family", ["sdar", "llada2", "fast-dllm-v2"])
def test_some_families_have_only_chat_models(tmp_path, family):
    assert is_chat(copy(tiny.model(family), tmp_path / "mine"), **tiny.told(family)) is True


def test_a_fine_tune_is_a_chat_model_if_it_saved_a_template_or_began_as_one(tmp_path):
    base, chat = (copy(tiny.model("llada"), tmp_path / name) for name in ("LLaDA-8B-Base", "LLaDA-8B-Instruct"))
    adaptor = copy(tiny.adaptor("llada"), tmp_path / "mine")
    assert (is_chat(base, adaptor), is_chat(chat, adaptor)) == (None, True)
    (adaptor / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert is_chat(base, adaptor) is True
    assert is_chat(copy(tiny.model("llada"), tmp_path / "copy", _name_or_path="GSAI-ML/LLaDA-8B-Instruct")) is True
    (base / "training_args.bin").touch()
    assert is_chat(base) is True


def save_as_dllms_scripts_do(folder, monkeypatch, **arguments):
    kind = type("TrainingArguments", (SimpleNamespace,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "TrainingArguments", kind, raising=False)
    torch.save(kind(right_shift_logits=False, **arguments), folder / "training_args.bin")


def test_a_trainers_record_beats_the_name(tmp_path, monkeypatch):
    base, chat = (copy(tiny.model("llada"), tmp_path / name) for name in ("x-Base", "x-Instruct"))
    save_as_dllms_scripts_do(base, monkeypatch, group_by_length=True)
    save_as_dllms_scripts_do(chat, monkeypatch, group_by_length=False)
    assert (is_chat(base), is_chat(chat)) == (True, False)

    torch.save(SimpleNamespace(group_by_length=False), chat / "training_args.bin")  # Any trainer's default.
    assert is_chat(chat) is True
    (chat / "all_results.json").write_text('{"perplexity": 3.5}')
    assert is_chat(chat) is False
    (chat / "_tlab_provenance.json").write_text('{"parameters": {"plugin_name": "dllm_trainer_multi_gpu"}}')
    assert is_chat(chat) is True


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("SDAR-tiny-b32-Thinking", 32),
        ("SDAR-8B-Chat-b16/checkpoint-100", 16),
        ("models--JetLM--SDAR-8B-Chat-b64/snapshots/" + "a" * 40, 64),
        ("sdar_8b_chat_B8_v2", 8),
        ("mine-b16", 16),
        ("SDAR-30B-A3B-Chat", 4),
        ("run-b16-lr2e-4", 4),
    ],
)
def test_sdars_blocks_are_in_its_name(tmp_path, name, length):
    assert open_checkpoint(Options(model=copy(tiny.model("sdar"), tmp_path / name))).family.block_length == length


def test_a_trainers_arguments_are_fetched_from_the_hub(tmp_path, monkeypatch):
    remote = copy(tiny.model("bd3lm"), tmp_path / "remote")
    torch.save(SimpleNamespace(right_shift_logits=True, block_size=16), remote / "training_args.bin")

    def download(repo_id, allow_patterns, **_):
        (snapshot := tmp_path / ("f" * 40)).mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(sources, "snapshot_download", download)
    family = open_checkpoint(Options(model="org/mine")).family
    assert (family.name, family.block_length, family.shift) == ("bd3lm", 16, 1)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "architectures": ["NewDiffusionForCausalLM"], "auto_map": {}},
        {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "auto_map": {"AutoModel": "own.Denoiser"}},
        {"model_type": "gemma2", "architectures": ["GemmaDiffusion"], "auto_map": {}},
    ],
)
def test_a_class_that_we_do_not_know_is_never_scored_as_autoregressive(tmp_path, config):
    model = copy(tiny.model("a2d-llama"), tmp_path / "mine", **config)
    with pytest.raises(UserError, match=r"--backend hf.*--trust-remote-code") as refusal:
        evaluate(model, tiny.task("toy_add"))
    assert not isinstance(refusal.value, AutoregressiveError)
