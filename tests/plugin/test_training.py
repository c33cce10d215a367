"""Folders and records shaped as the app's Diffusion LLM Trainer leaves them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer
from werkzeug.utils import secure_filename

from dllm_runner.events import Started
from dllm_runner.models.masked_lm import MaskedLM
from dllm_runner.plugin.training import find_training, training_mismatches
from tests import tiny

# The trainer sets a template of its own on the tokenizer, and saves both beside the weights.
TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>\n{{ turn.content | trim }}\n{% endfor %}<assistant>\n"
TRAINING = {
    "plugin_name": "dllm_trainer_multi_gpu", "training_method": "bert", "lora": True, "load_in_4bit": False,
    "adaptor_name": "mine", "instruction_template": "Be brief.", "input_template": "{{ question }}",
}  # fmt: skip


def save_as_the_trainer_does(folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny.model("bert"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "training_args.bin").write_bytes(b"never read")
    return tokenizer


def record_training(app, number, status="COMPLETE", **changes):
    folder = app.workspace / "jobs" / str(number)
    folder.mkdir(parents=True)
    (folder / "index.json").write_text(json.dumps({"status": status, "job_data": {"config": TRAINING | changes}}))


@pytest.mark.parametrize("fused", [False, True])
def test_a_chat_prompt_has_the_tokens_of_training(current, monkeypatch, fused):
    model = current.add_model("bert")
    if fused:
        tokenizer = save_as_the_trainer_does(model)
        record = {"model_name": model.name, "parameters": TRAINING | {"lora": False}}
        (model / "_tlab_provenance.json").write_text(json.dumps(record))
    else:
        tokenizer = save_as_the_trainer_does(current.add_adaptor("bert", secure_filename(str(model)), "mine"))
        record_training(current, 1, model_name=str(model))
    fed, encode = [], MaskedLM.encode
    monkeypatch.setattr(MaskedLM, "encode", lambda self, feeds, *rest: fed.extend(feeds) or encode(self, feeds, *rest))
    form = {"model": model, "adaptor": "" if fused else "mine", "tasks": tiny.task("toy_add"), "limit": 0.01}

    matching = current.run_here(**form, max_new_tokens=2, compare_with_base=True)

    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q: What is 2 + 3?\nA:"}]
    trained_on = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert [*trained_on, tokenizer.mask_token_id, tokenizer.mask_token_id] in [list(feed.tokens) for feed in fed]
    assert not [text for text in matching.results["warnings"] if "trained" in text or "base model" in text]

    prompts = [tiny.read_lines(file)[0]["prompt"] for file in matching.folder.glob("artifacts/**/samples.jsonl")]
    assert prompts == prompts[:1] * (1 if fused else 2), "the base gets the adaptor's prompts"

    other = current.run_here(**form, system_instruction="Be kind.", max_new_tokens=2)

    assert any("the system turn 'Be brief.'" in text for text in other.results["warnings"])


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
