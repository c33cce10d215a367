"""Nemotron, Stable-DiffCoder, SDAR's experts and LLaDA2.2: their authors' outputs, their likelihoods and configs."""

import itertools
import json
import random
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from dllm_runner import UserError
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import CAUSAL, BlockGrid
from dllm_runner.engine import memory, prefixes
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Likelihood
from dllm_runner.errors import AutoregressiveError
from dllm_runner.families import FAMILIES
from dllm_runner.families.configs import check_unknown_keys
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.network import build_skeleton, rotary_frequencies
from dllm_runner.options import Options
from tests import stand_in_card, tiny
from tests.models.test_experts import request_for

NEWEST = ("nemotron", "stable-diffcoder", "sdar-moe", "llada2.2")
GRIDS = {
    "nemotron": BlockGrid.opening_at(33, 8),
    "stable-diffcoder": BlockGrid(4, 0),
    "sdar-moe": BlockGrid(4, 0),
    "llada2.2": BlockGrid(16, 0),
}


def cases(family):
    return tiny.cases("generation", family, False)


def load(family, **placement):
    """Nemotron comes with its draft adaptor, which may change no reply."""
    return tiny.load(tiny.model(family), tiny.DRAFT_ADAPTOR if family == "nemotron" else None, **placement)


def words(rng, count):
    return tuple(rng.choices(range(250, 480), k=count))


@pytest.mark.parametrize("family", NEWEST)
@torch.no_grad()
def test_logits_beside_other_sequences(family):
    saved, grid = load_file(tiny.TINY / "expected" / f"logits-{family}.safetensors"), GRIDS[family]
    ids, denoiser = tuple(saved["input_ids"].tolist()), load(family)[1]
    rows = list(range(len(ids)))
    feeds = {"logits": Feed(ids, rows, grid=grid)}
    if family == "nemotron":
        feeds["logits_causal"] = Feed(ids, rows, grid=CAUSAL)
        feeds["logits_with_adaptor"] = Feed(ids, rows, grid=grid, is_draft=True)
    found = denoiser.logits(denoiser.encode([Feed(ids[:2:-1], [0], grid=grid), *feeds.values()]))[1:]

    assert grid.stop_of(torch.arange(len(ids))).unique(return_inverse=True)[1].tolist() == saved["blocks"].tolist()
    torch.testing.assert_close(found, torch.cat([saved[name] for name in feeds]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", NEWEST)
@pytest.mark.parametrize(
    ("batch_size", "device"),
    [
        pytest.param(1, "cpu", marks=pytest.mark.slow),
        (None, "cpu"),
        pytest.param(None, "stand-in", marks=pytest.mark.slow),
        pytest.param(None, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_generation(family, batch_size, device):
    with stand_in_card.cards() if device == "stand-in" else nullcontext():
        for adaptor, alike in itertools.groupby(cases(family), lambda case: case["adaptor"]):
            place = {"device": "cpu" if device == "cpu" else "cuda"}
            checkpoint, denoiser = tiny.load.__wrapped__(tiny.model(family), adaptor and tiny.DRAFT_ADAPTOR, **place)
            alike = list(alike)
            requests = [request_for(case, checkpoint) for case in alike]
            answers = tiny.answers(Engine.for_checkpoint(denoiser, checkpoint, batch_size), requests)

            assert (checkpoint.family.name, checkpoint.warnings) == (family.replace("-", "_"), [])
            for case, request, answer in zip(alike, requests, answers, strict=True):
                assert answer.text == case["reply"], case
                assert all(a in (b, None) for a, b in zip(answer.trace.tokens, case["canvas"], strict=False)), case
                passes = answer.cost.forward_passes + answer.cost.shared_passes
                assert passes <= min(case["reference_passes"], request.most_passes), case


@pytest.mark.parametrize("family", ["nemotron", "llada2.2"])
def test_watching_a_full_cache_and_small_passes_change_no_reply(family, monkeypatch):
    checkpoint, denoiser = load(family)
    engine = Engine.for_checkpoint(denoiser, checkpoint)
    requests = [tiny.generation(case, temperature=number % 2) for number, case in enumerate(cases(family)[4:])]
    expected = [answer.trace.tokens for answer in tiny.answers(engine, requests)]

    monkeypatch.setattr(prefixes, "cache_limit", lambda _: 200)
    monkeypatch.setitem(memory._MOST_TOKENS, "cpu", 40)
    watched = tiny.answers(engine, [replace(request, watched=True) for request in requests])
    assert [answer.trace.tokens for answer in watched] == expected
    assert all(any(answer.trace.runners_up) for answer in watched)


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_self_speculation_gives_the_autoregressive_reply(temperature):
    def answers(engine, **settings):
        settings |= {"max_new_tokens": 21, "temperature": temperature, "threshold": None}
        return tiny.answers(engine, [tiny.generation(case, **settings) for case in cases("nemotron")[:6]])

    plain, adapted = tiny.engine("nemotron"), Engine.for_checkpoint(*reversed(load("nemotron")))
    expected, passes = answers(plain, mode="autoregressive"), []
    for engine, block_length in ((plain, 8), (adapted, 8), (adapted, 32), (adapted, 1)):
        found = answers(engine, mode="self_speculation", block_length=block_length)
        assert [(a.text, a.finish_reason) for a in found] == [(a.text, a.finish_reason) for a in expected]
        passes.append(sum(answer.cost.forward_passes for answer in found))
    assert passes[0] != passes[1], "The draft adaptor has no effect."
    if not temperature:
        assert max(passes[:2]) < sum(answer.cost.forward_passes for answer in expected)


def test_nemotron_feeds_each_finished_token_only_once_more():
    case = cases("nemotron")[0]
    requests = [
        tiny.generation(case, max_new_tokens=8, block_length=4, mode=m) for m in ("autoregressive", "diffusion")
    ]
    fed = [tiny.answers(tiny.engine("nemotron"), [request])[0].cost.tokens_fed for request in requests]
    assert [count - len(case["prompt_ids"]) for count in fed] == [7, 2 * 3 * 4 + 4]


@pytest.mark.parametrize("family", NEWEST)
def test_a_samplers_logits_are_those_of_a_pass_with_no_cache(family, monkeypatch):
    monkeypatch.setattr("dllm_runner.engine.replies.ReplyReader.is_settled", lambda *_: False)
    checkpoint, denoiser = load(family)
    seen = []

    def look(step):
        seen.append((step.canvas.prompt, step.canvas.tokens[: step.block.stop], step.block, step.logits))
        return step.with_proposals(step.propose(), range(len(step.masks))[-3:])

    request = tiny.generation(cases(family)[0], max_new_tokens=11, block_length=8, threshold=None)
    asked = [tiny.with_sampler(replace(request, prompt=request.prompt[:length]), look) for length in (9, 16)]
    tiny.answers(Engine.for_checkpoint(denoiser, checkpoint), asked)

    assert len(seen) >= 8
    for prompt, canvas, block, logits in seen:
        start, rows, grid = len(prompt) + block.start, [len(prompt) + at for at in block], BlockGrid(8, 0)
        if family == "nemotron":  # A block's first token is predicted by the causal row before it.
            rows, grid = [start - 1, *rows[1:]], BlockGrid.opening_at(start, 8)
        whole = tiny.logits(denoiser, (*prompt, *canvas), grid)
        torch.testing.assert_close(logits[:, :500], whole[rows, :500], atol=1e-3, rtol=0)
        assert not logits[:, list(checkpoint.family.edit_ids)].isfinite().any()


@pytest.mark.parametrize(("family", "size"), [*zip(NEWEST, (4, 4, 4, 8), strict=True), ("nemotron", 1)])
def test_the_likelihood_is_the_mean_over_each_blocks_orders(family, size):
    checkpoint, denoiser = load(family)
    rng, mask, is_causal = random.Random(1), checkpoint.tokenizer.mask_id, family == "nemotron"
    prompt, answer = words(rng, 5), words(rng, 6)
    known, expected = (*prompt, *answer), 0.0

    def log_probability(start, shown, position):
        if is_causal and position == start:
            return tiny.logits(denoiser, known[:start], CAUSAL)[-1].log_softmax(-1)[known[position]]
        tokens = [known[at] if at < max(start, 5) or at in shown else mask for at in range(start + size)]
        grid = BlockGrid.opening_at(start, size) if is_causal else BlockGrid(size, 0)
        return tiny.logits(denoiser, tokens, grid)[position].log_softmax(-1)[known[position]]

    for start in range(5 if is_causal else 5 // size * size, len(known), size):
        block = range(max(start, 5), min(start + size, len(known)))
        orders = [order for order in itertools.permutations(block) if order[0] == start or not is_causal]
        steps = [(order[:at], order[at]) for order in orders for at in range(len(order))]
        expected += sum(float(log_probability(start, *step)) for step in steps) / len(orders)
    asked = Likelihood(spans=(Span(prompt, answer, ()),), mc_num=15, block_length=size)
    (found,) = tiny.answers(Engine.for_checkpoint(denoiser, checkpoint), [asked])

    assert (found.loglikelihood, found.finish_reason) == (pytest.approx(expected, abs=1e-3), "exact")
    assert found.cost.forward_passes <= (1 if size == 1 else asked.most_passes)


def test_nemotron_knows_its_greedy_reply_and_scores_a_text_without_context():
    checkpoint, denoiser = load("nemotron")
    case = cases("nemotron")[9]
    prompt, reply = tuple(case["prompt_ids"]), tuple(case["canvas"])
    spans = [(prompt, reply), (prompt, (*reply[:-1], 300)), ((), reply), (checkpoint.special("bos"), reply)]
    asked = [Likelihood(spans=(Span(*span, ()),), mc_num=1, block_length=1, check_greedy=True) for span in spans]
    greedy, other, bare, after_bos = tiny.answers(Engine.for_checkpoint(denoiser, checkpoint), asked)

    assert (greedy.is_greedy, other.is_greedy) == (True, False)
    assert bare.loglikelihood == pytest.approx(after_bos.loglikelihood)


def test_a_draft_adaptor_is_known_by_its_name_or_as_the_models_own(tmp_path):
    def drafts(folder):
        return open_checkpoint(Options(model=tiny.model("nemotron"), adaptor=folder)).adaptor_drafts

    copy = shutil.copytree(tiny.DRAFT_ADAPTOR, tmp_path / "copy")
    assert drafts(copy)
    tuned = {name: 2 * factor for name, factor in load_file(copy / "adapter_model.safetensors").items()}
    save_file(tuned, copy / "adapter_model.safetensors")
    assert not drafts(copy)
    named = copy.rename(tmp_path / "my_linear_spec_lora")
    assert drafts(named)

    save_file({name.replace("o_proj", "q_proj"): tuned[name] for name in tuned}, named / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"named as a draft adaptor.*q_proj.*rename its folder"):
        tiny.load(tiny.model("nemotron"), str(named))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("nemotron", {"dlm_paradigm": "autoregressive"}, "dlm_paradigm to 'autoregressive'"),
        ("nemotron", {"sliding_window": 64}, "sliding_window to 64"),
        ("nemotron", {"vision_config": {"patch_size": 14}}, "vision_config.*unknown here"),
        ("nemotron", {"rope_scaling": {"interleaved": True}}, "interleaved.*unknown here"),
        ("stable-diffcoder", {"final_logit_softcapping": 30}, "final_logit_softcapping.*unknown here"),
        ("stable-diffcoder", {"partial_rotary_factor": 0.5}, "partial_rotary_factor.*unknown here"),
        ("sdar-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("sdar-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("sdar-moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size.*unknown here"),
        ("llada2.2", {"use_mla_attention": True}, "use_mla_attention.*unknown here"),
        ("llada2.2", {"expert_capacity": 3}, "expert_capacity to 3, which must be from 4 to 16"),
        ("llada2.2", {"split_token_id": None}, "split_token_id is 156931, which is outside"),
    ],
)
def test_a_key_that_changes_the_network_is_refused(family, change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_checkpoint(Options(model=tiny.copy_of(family, tmp_path / "model", **change)))


@pytest.mark.parametrize("family", NEWEST)
def test_the_name_and_a_trainers_keys_do_not_matter_and_any_other_key_is_a_warning(family, tmp_path):
    saved = {"_name_or_path": "x", "unsloth_version": "1", "resid_pdrop": 0.1, "layer_norm_eps": None, "top_k": 50}
    folder = tiny.copy_of(family, tmp_path / "LLaDA2.1-mdlm", **saved, flavour="mint")
    checkpoint = open_checkpoint(Options(model=folder, trust_remote_code=True))
    assert checkpoint.family.name == family.replace("-", "_")
    assert ["flavour" in warning for warning in checkpoint.warnings] == [True]


def test_stable_diffcoder_without_its_class_is_a_plain_llama(tmp_path):
    folder = tmp_path / "Stable-DiffCoder"
    tiny.copy_of("stable-diffcoder", folder, without=["auto_map"], architectures=["LlamaForCausalLM"])
    with pytest.raises(AutoregressiveError):
        open_checkpoint(Options(model=folder))


@pytest.mark.parametrize("family", ["nemotron", "stable-diffcoder"])
def test_a_plain_prompt_gets_bos_if_the_tokenizer_adds_it(family, tmp_path):
    folder = tiny.copy_of(family, tmp_path / "model")
    assert open_checkpoint(Options(model=folder)).family.opening is None

    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", 500)])
    backend.save(str(folder / "tokenizer.json"))
    assert open_checkpoint(Options(model=folder)).family.opening == "bos"


def test_nemotrons_quoted_config_has_its_published_size_and_yarn_does_not_amplify(shared, caplog):
    config = json.loads((shared / "hub-files" / "Nemotron-Labs-Diffusion-8B" / "config.json").read_text())
    family = FAMILIES["nemotron"]
    shape = family.read_architecture(config)
    assert sum(weight.numel() for weight in build_skeleton(shape).parameters()) == 8_489_553_920
    assert not list(check_unknown_keys(config, family.config_keys))

    config["rope_parameters"]["factor"] = 0.25  # As in the 3B base model.
    (usual, amplitude), (faster, _) = map(rotary_frequencies, (shape, family.read_architecture(config)))
    assert (amplitude, float(faster[-1] / usual[-1]), caplog.text) == (1, pytest.approx(64), "")


@pytest.mark.parametrize(("folder", "family"), [("SDAR-30B-A3B-Chat", "sdar_moe"), ("LLaDA2.1-mini", "llada2.2")])
def test_no_key_of_a_real_config_is_unknown(shared, folder, family):
    config = json.loads((shared / "hub-files" / folder / "config.json").read_text())
    assert not list(check_unknown_keys(config, FAMILIES[family].config_keys))
