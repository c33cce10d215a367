"""Folders and records shaped as the app's Diffusion LLM Trainer leaves them."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
from transformers import AutoTokenizer
from werkzeug.utils import secure_filename

from dllm_runner.events import Started
from dllm_runner.models.masked_lm import MaskedLM
from dllm_runner.plugin.training import find_training, training_mismatches
from dllm_runner.results import Results
from tests import tiny

# The trainer sets a template of its own on the tokenizer, and saves both beside the weights.
TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>\n{{ turn.content | trim }}\n{% endfor %}<assistant>\n"
TRAINING = {
    "plugin_name": "dllm_trainer_multi_gpu", "training_method": "bert", "lora": True, "load_in_4bit": False,
    "adaptor_name": "mine", "instruction_template": "Be brief.", "input_template": "{{ question }}",
}  # fmt: skip


def record_training(app, number, status="COMPLETE", checkpoints=None, **changes):
    folder = app.workspace / "jobs" / str(number)
    folder.mkdir(parents=True)
    job_data = {"config": TRAINING | changes, "tensorboard_output_dir": checkpoints and str(checkpoints)}
    (folder / "index.json").write_text(json.dumps({"id": number, "status": status, "job_data": job_data}))


def train_as_the_app_does(app, *, lora):
    """Leaves the files and the record of a real training in 0.30.3. Returns the form that selects the result.

    The trainer fails to write a fused model's provenance. It saves its checkpoints among its TensorBoard logs.
    """
    base, logs = app.add_model("bert"), app.workspace / "experiments" / "alpha" / "tensorboards" / "my training"
    adaptor, fused = app.workspace / "adaptors" / secure_filename(str(base)) / "mine", base.with_name("tiny-bert_mine")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    checkpoints = {step: logs / f"checkpoint-{step}" for step in (10, 20)}
    for folder in (adaptor if lora else fused, *checkpoints.values()):
        shutil.copytree(tiny.adaptor("bert") if lora else base, folder)
        tokenizer.save_pretrained(folder)
        torch.save(Namespace(max_steps=20, group_by_length=False), folder / "training_args.bin")
        if lora:
            config = json.loads((folder / "adapter_config.json").read_text())
            (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    for step, folder in checkpoints.items():
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 20}))
    for name in ("job_1_my training", "runs"):
        (logs / name).mkdir()
    (logs / "metrics.json").write_text('{"loss": 0.1}')
    if not lora:
        record = {"model_id": f"TransformerLab/{fused.name}", "json_data": {"source": "transformerlab"}}
        (fused / "index.json").write_text(json.dumps(record))
    record_training(app, 1, checkpoints=logs, model_name=str(base), lora=lora)
    return {"model": base, "adaptor": "mine"} if lora else {"model": fused}


@pytest.mark.parametrize("weights", ["adaptor", "fused", "fused, with only its provenance"])
def test_a_chat_prompt_has_the_tokens_of_training(current, monkeypatch, weights):
    fused = weights != "adaptor"
    form = train_as_the_app_does(current, lora=not fused) | {"tasks": tiny.task("toy_add"), "limit": 0.01}
    if "provenance" in weights:
        shutil.rmtree(current.workspace / "jobs")
        (form["model"] / "_tlab_provenance.json").write_text(json.dumps({"parameters": TRAINING | {"lora": False}}))
    tokenizer = AutoTokenizer.from_pretrained(tiny.model("bert"))
    tokenizer.chat_template = TEMPLATE
    fed, encode = [], MaskedLM.encode
    monkeypatch.setattr(MaskedLM, "encode", lambda self, feeds, *rest: fed.extend(feeds) or encode(self, feeds, *rest))

    matching = current.run_here(**form, max_new_tokens=2, compare_with_base=True)

    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q: What is 2 + 3?\nA:"}]
    trained_on = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert [*trained_on, tokenizer.mask_token_id, tokenizer.mask_token_id] in [list(feed.tokens) for feed in fed]
    assert not [text for text in matching.results["warnings"] if "trained" in text or "base model" in text]

    prompts = [tiny.read_lines(file)[0]["prompt"] for file in matching.folder.glob("artifacts/**/samples.jsonl")]
    assert prompts == prompts[:1] * (1 if fused else 2), "the base gets the adaptor's prompts"

    other = current.run_here(**form, system_instruction="Be kind.", max_new_tokens=2)

    assert any("the system turn 'Be brief.'" in text for text in other.results["warnings"])


@pytest.mark.parametrize(("lora", "name"), [(True, "tiny-bert + mine"), (False, "tiny-bert_mine")])
@pytest.mark.slow
def test_a_trainings_checkpoints_and_its_base_get_the_prompts_of_training(current, lora, name):
    form = train_as_the_app_does(current, lora=lora) | {"tasks": tiny.task("toy_add"), "limit": 0.01}

    job = current.run_here(**form, max_new_tokens=2, more_options="checkpoints=on")

    assert job.data["completion_details"].startswith(f"{name}: toy_add: "), job.log
    assert sorted(row["test_case_id"] for row in job.tables[3]) == ["step=0", "step=10", "step=20"]
    runs = {run.name: Results.load(run) for run in job.folder.glob("artifacts/*/")}
    assert runs["base"].weights == (str(current.workspace / "models" / "tiny-bert"), None)
    assert runs["checkpoint-10"].weights[lora].endswith("my training/checkpoint-10")
    prompts = {sample["prompt"] for run in runs.values() for sample in run.samples()}
    assert len(prompts) == 1
    assert "<system>\nBe brief.\n<user>" in prompts.pop()


@pytest.mark.slow
def test_a_sweep_of_adaptors_gives_each_the_prompts_of_its_training(current):
    model = train_as_the_app_does(current, lora=True)["model"]

    job = current.run_here(
        model=model, tasks=tiny.task("toy_add"), limit=0.01, max_new_tokens=2, more_options="vary=adaptor=none,mine"
    )

    prompts = [tiny.read_lines(file)[0]["prompt"] for file in job.folder.glob("artifacts/*/samples.jsonl")]
    assert ["<system>\nBe brief.\n<user>" in prompt for prompt in prompts] == [True, True], job.log


def test_the_latest_training_of_that_very_adaptor_counts(current, workspace):
    adaptor = str(current.add_adaptor("bert", "org_base", "mine"))
    record_training(current, 2, model_name="org/base", batch_size="overwritten")
    record_training(current, 10, model_name="org/base", batch_size="this one")
    record_training(current, 11, "FAILED", model_name="org/base")
    record_training(current, 12, model_name="org/other")
    record_training(current, 13, model_name="org/base", lora=False)
    record_training(current, 14, model_name="org/base", adaptor_name="another")

    assert find_training(workspace, "org/base", adaptor)["batch_size"] == "this one"
    shutil.rmtree(current.workspace / "jobs")
    assert find_training(workspace, "org/base", adaptor) is None


@pytest.mark.parametrize(
    ("training", "family", "chat_template", "warning"),
    [
        ({}, "bert", None, None),
        ({}, "bert", "mine.jinja", "this job uses mine.jinja"),
        ({"input_template": ""}, "bert", None, "with no system turn, and this job has the system turn 'Be brief.'"),
        ({"load_in_4bit": True}, "bert", None, "Pass --load-in-4bit"),
        ({}, "dream", None, "train again with the dream method"),
        ({}, "llada", None, "the scores still hold"),
    ],
)
def test_each_departure_from_training_gets_one_warning(training, family, chat_template, warning):
    settings = {"piqa": {"apply_chat_template": True, "system_instruction": "Be brief."}}
    started = Started({"family": family, "load_in_4bit": False}, {"name": "mine"}, settings, documents=1)

    warnings = list(training_mismatches(TRAINING | training, started, chat_template))

    assert [warning in text for text in warnings] == ([True] if warning else [])
