"""A checkpoint's own class, and any module, under our samplers and estimator."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerFast

from benchmarks.block_causal import in_transformers
from dllm_runner import UserError, evaluate, generate
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Likelihood
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from tests import tiny

# Like several published classes, it takes an attention mask and ignores it.
SOURCE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

open({mark!r}, "w").close()


class MixerConfig(PretrainedConfig):
    model_type = "mean_mixer"


class Mixer(PreTrainedModel):
    config_class = MixerConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.head = torch.nn.Embedding(512, 8), torch.nn.Linear(8, 512, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        hidden = self.embedding(input_ids)
        return (self.head(hidden + 3 * hidden.mean(1, keepdim=True)),)
"""
TRUSTED = {"trust_remote_code": True, "mask_token": 502}


@pytest.fixture
def mixer(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    folder = shutil.copytree(tiny.model("llada"), tmp_path / tmp_path.name, ignore=shutil.ignore_patterns("model*"))
    (folder / "mixer.py").write_text(SOURCE.format(mark=str(tmp_path / "executed")))
    classes = {"AutoConfig": "mixer.MixerConfig", "AutoModel": "mixer.Mixer"}
    (folder / "config.json").write_text(json.dumps({"model_type": "mean_mixer", "auto_map": classes}))
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(512, 8, generator=generator) for name in ("embedding.weight", "head.weight")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_its_code_runs_only_with_consent_which_no_recipe_can_give(mixer, tmp_path):
    (tmp_path / "recipe.yaml").write_text("options: {trust_remote_code: true}")
    run = {"model": mixer, "tasks": tiny.task("toy_colour"), "show_progress": False}
    for options, message in [
        ({}, "--trust-remote-code"),
        ({"model_type": "custom"}, "--trust-remote-code"),
        ({"recipe": tmp_path / "recipe.yaml"}, "cannot set trust_remote_code"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(**run, **options)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_class_that_ignores_the_mask_is_never_padded(mixer, shift):
    checkpoint, denoiser = tiny.load(str(mixer), logit_shift=shift, **TRUSTED)
    prompts = [tuple(range(100, 100 + length)) for length in (70, 71, 72)]  # Near enough to be padded.
    requests = [Likelihood(spans=(Span(prompt, (7,), ()),), mc_num=1) for prompt in prompts]
    answers = tiny.answers(Engine.for_checkpoint(denoiser, checkpoint), requests, together=True)
    expected = [
        denoiser.network(torch.tensor([[*prompt, 502]]))[0][0, -1 - shift].log_softmax(-1)[7] for prompt in prompts
    ]
    assert [answer.loglikelihood for answer in answers] == pytest.approx(list(map(float, expected)), abs=1e-4)


def test_its_code_and_how_it_is_read_are_part_of_the_fingerprint(mixer, tmp_path):
    run = {"model": mixer, "tasks": tiny.task("toy_colour"), "limit": 1, "mc_num": 1, "show_progress": False}
    run |= TRUSTED | {"output": tmp_path / "run"}
    assert evaluate(**run)["model"]["family"] == "custom"
    with pytest.raises(UserError, match="shift 0"):
        evaluate(**run, logit_shift=1)
    with pytest.raises(UserError, match="does not attend in causal blocks of 4"):
        evaluate(**run | {"output": None}, attention="block_causal", block_length=4)
    (mixer / "mixer.py").write_text((mixer / "mixer.py").read_text().replace("3 *", "2 *"))
    with pytest.raises(UserError, match="another model"):
        evaluate(**run)


def test_a_family_that_we_know_keeps_our_network():
    assert open_checkpoint(Options(model=tiny.model("llada"), trust_remote_code=True)).family.name == "llada"
    with pytest.raises(UserError, match="own class"):
        open_checkpoint(Options(model=tiny.model("llada"), logit_shift=1))


class Bare(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, attention_mask):
        return self.network(ids, attention_mask=attention_mask).logits


def test_any_module_will_do_also_with_block_causal_attention():
    folder = tiny.TINY / "tiny-sdar"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny.load(str(folder))[0].tokenizer.backend, eos_token="<|endoftext|>"
    )
    cases = tiny.read_lines(tiny.TINY / "expected" / "generation-sdar.jsonl")
    cases = [case for case in cases if case["settings"] == {"max_new_tokens": 32, "steps": 32, "block_length": 4}]
    replies = generate(
        Bare(in_transformers(tiny.engine("sdar"), tiny.load(str(folder))[0].architecture)),
        [case["prompt"] for case in cases],
        tokenizer=tokenizer,
        mask_token="<|MASK|>",
        attention="block_causal",
        **cases[0]["settings"],
    )
    assert replies == [case["reply"] for case in cases] and len(cases) > 1
