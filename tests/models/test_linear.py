"""The faster forms of linear layers and LoRA, and the head's output in float32."""

import json

import pytest
import torch
import transformers

from benchmarks.random_llada import SHAPES, random_engine, random_weights
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine.requests import Likelihood
from dllm_runner.families.configs import read_as
from dllm_runner.models.linear import LowRankUpdate
from dllm_runner.models.loading import fill_network, layered_denoiser
from dllm_runner.models.placement import Placement
from dllm_runner.models.transformer import Transformer
from tests import tiny
from tests.stand_in_card import Operations

CPU = torch.device("cpu")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


@each_device
@pytest.mark.parametrize("with_adaptor", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_choices_do_not_tie_in_bfloat16(family, with_adaptor, device):
    prompt = tuple(tiny.cases("likelihood", family, False)[0]["prompt_ids"])
    requests = [Likelihood(spans=(Span(prompt, (token,), ()),), mc_num=1) for token in range(100, 300)]
    answers = tiny.answers(tiny.engine(family, with_adaptor, dtype="bfloat16", device=device), requests, together=True)
    assert len({answer.loglikelihood for answer in answers}) > 195


@each_device
@pytest.mark.parametrize(
    "form", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"dtype": "float16", "load_in_4bit": True}]
)
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_every_16_bit_adaptor_takes_the_fast_path_at_pefts_accuracy(family, form, device, monkeypatch):
    def load(**options):
        return tiny.load.__wrapped__(tiny.model(family), tiny.adaptor(family), device=device, **options)[1]

    exact, ours = tiny.logits(load(**form | {"dtype": "float32"}), range(40)), load(**form)
    monkeypatch.setattr("dllm_runner.models.loading.lighten_lora", lambda *_: None)
    pefts = load(**form)

    adapted = [
        name for name, layer in pefts.network.named_modules() if hasattr(layer, "lora_A") and layer is not pefts._head
    ]
    assert adapted and all(isinstance(ours.network.get_submodule(name), LowRankUpdate) for name in adapted)
    assert error_of(tiny.logits(ours, range(40)), exact) < 1.5 * error_of(tiny.logits(pefts, range(40)), exact)


def with_experts(monkeypatch, count, device=CPU, lora_rank=0):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "moe_intermediate_size": 16}
    monkeypatch.setitem(SHAPES, "LLaDA2-mini", SHAPES["LLaDA2-mini"] | sizes | {"num_experts": count})
    engine, shape = random_engine("LLaDA2-mini", torch.device(device), torch.float16, lora_rank=lora_rank)
    return engine.denoiser, shape


@each_device
def test_experts_with_lora_of_mixed_ranks_equal_those_that_run_one_by_one(device, monkeypatch):
    base, shape = with_experts(monkeypatch, 16, device)
    network, without = base.network, tiny.logits(base, range(40))
    torch.manual_seed(0)
    for index, expert in enumerate(network.get_submodule("model.layers.1.mlp.experts")):
        for name, layer in list(expert.named_children()) if (rank := index % 4) else ():
            down, up = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            setattr(expert, name, LowRankUpdate(layer, down.to(layer.weight) / 4, up.to(layer.weight) / 4))

    grouped = layered_denoiser(network, shape)
    assert not any(layer.waits_for_the_host for layer in grouped._layers)
    monkeypatch.setattr("dllm_runner.models.experts.Mixture.stack", lambda _: None)
    expected = tiny.logits(Transformer(network, shape), range(40))
    assert error_of(tiny.logits(grouped, range(40)), expected) < error_of(without, expected) / 20


def test_a_pass_with_lora_takes_no_more_operations_for_more_experts(monkeypatch):
    def operations(count):
        denoiser, _ = with_experts(monkeypatch, count, lora_rank=4)
        with Operations() as seen:
            tiny.logits(denoiser, range(20))
        assert not seen.waits
        return len(seen.calls)

    assert operations(16) == operations(64)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
        ("qwen3", {"attention_bias": True, "head_dim": 24}),
        (
            "llama",
            {
                "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
                | {"original_max_position_embeddings": 32}
            },
        ),
    ],
)
@torch.no_grad()
def test_our_network_computes_what_transformers_does(model_type, settings):
    config = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "rope_theta": 1e3}
    config |= {"vocab_size": 64, "head_dim": 8, "tie_word_embeddings": False} | settings
    shape = read_as(model_type, json.loads(json.dumps(config)))
    weights = {name: 8 * weight.float() for name, weight in random_weights(shape, CPU)}
    weights |= {name: weight / 8 for name, weight in weights.items() if "norm" in name}
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **config))
    theirs.load_state_dict(weights)
    ours = Transformer(fill_network(shape, weights.items(), Placement((CPU,), torch.float32)), shape)

    expected = theirs.eval()(torch.arange(60)[None], attention_mask=torch.zeros(1, 1, 60, 60)).logits[0]
    torch.testing.assert_close(tiny.logits(ours, range(60)), expected, atol=1e-3, rtol=0)
