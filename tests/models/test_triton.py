"""Each Triton kernel: it compiles for every card, and computes what its portable form does."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.random_llada import SHAPES, random_checkpoint, random_engine
from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.models import fast_steps, steps
from dllm_runner.models.denoiser import Feed
from tests import stand_in_card, tiny
from tests.stand_in_card import A100, H100, T4

triton_kernels = pytest.importorskip("dllm_runner.models.triton_kernels", reason="needs Triton", exc_type=ImportError)
GPU = torch.device("cuda", 0)
# Compute capability, and the shared memory that one program may have.
CARDS = {"T4": (T4, 64 * 2**10), "A100": (A100, 163 * 2**10), "4090": ((8, 9), 99 * 2**10), "H100": (H100, 227 * 2**10)}
ELEMENTWISE = {"_add_and_norm", "_rotate", "_gated", "_keep_nucleus"}
EVERY_KERNEL = {*ELEMENTWISE, "_grouped_product", "_store", "_attend"}


def load(family, **placement):
    return tiny.load(tiny.model(family), **tiny.told(family), **placement)


@pytest.mark.parametrize(
    "card", ["T4", "H100", *(pytest.param(card, marks=pytest.mark.slow) for card in ("A100", "4090"))]
)
def test_the_kernels_that_a_card_gets_compile_for_it(card, monkeypatch):
    (capability, shared_bytes), shape = CARDS[card], random_checkpoint("LLaDA2-mini").architecture
    monkeypatch.setattr(fast_steps, "agrees", lambda trial, steps, _: list(trial(steps)))  # Nothing is computed.
    with stand_in_card.cards(1, capability), stand_in_card.compiling() as compiled:
        torch.cuda.get_device_properties().shared_memory_per_multiprocessor = shared_bytes + 1024
        fast_steps.fastest_steps(shape, [GPU], torch.float16 if card == "T4" else torch.bfloat16)

    assert {kernel.name for kernel in compiled} == (ELEMENTWISE if card == "T4" else EVERY_KERNEL)
    for kernel in compiled:
        assert kernel.asm["cubin"] and f".target sm_{capability[0]}{capability[1]}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= shared_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.slow
def test_each_kernel_computes_what_its_portable_form_does(dtype, gpu):
    """At widths that are no powers of two, with three query heads to a key head, and a part of each head unturned."""
    shape = load("llada2")[0].architecture
    routing = replace(shape.routing, width=40)
    shape = replace(shape, heads=6, kv_heads=2, head_width=24, rotary_width=12, vocabulary=1500, routing=routing)
    with stand_in_card.interpreting() if gpu else nullcontext(EVERY_KERNEL) as launched:
        trials = fast_steps.trials(shape, GPU, dtype)
        assert [name for name, trial in trials if not fast_steps.agrees(trial, fast_steps.triton_steps(), dtype)] == []
    assert set(launched) == EVERY_KERNEL


@pytest.mark.parametrize("top_p", [0, 0.3, 0.95, 0.9999])
def test_the_nucleus_has_the_very_same_tokens(top_p, gpu):
    logits = torch.randn(4, 1100, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.1], [2], [9], [2]])
    logits[3] = logits[3].round()  # Ties.
    logits[:, :1030:3] = -torch.inf
    with stand_in_card.interpreting() if gpu else nullcontext():
        found = triton_kernels.keep_nucleus(logits.to(GPU), top_p).cpu()
    assert torch.equal(found, steps.keep_nucleus(logits, top_p))


def test_a_kernel_that_is_wrong_on_this_card_is_not_used(monkeypatch, caplog):
    shape = load("llada")[0].architecture
    monkeypatch.setattr(triton_kernels, "rotate", lambda heads, *_: heads)
    with stand_in_card.cards(), stand_in_card.interpreting():
        assert fast_steps.fastest_steps(shape, [GPU], torch.float16) is steps.PORTABLE
    assert "rotate computes something else" in caplog.text


@pytest.mark.parametrize("family", ["dream", "sdar"])
@torch.no_grad()
@pytest.mark.slow
def test_a_padded_replay_gives_the_cpus_states_and_writes_nothing_else(family, monkeypatch):
    monkeypatch.setattr(fast_steps, "trials", lambda *_: ())
    monkeypatch.setattr(stand_in_card.Recorder, "count", 0)

    def states(denoiser):
        cache, found = [layer.fill_(0.5) for layer in denoiser.new_cache(40)], []
        for first, length in ((0, 4), (10, 4), (24, 3)):  # A size is seen, then recorded, and then replayed.
            rows = range(first, first + 4 + length)
            slot, grid = (np.array(rows)[::-1], BlockGrid(4, 0)) if family == "sdar" else (rows, None)
            feed = Feed(tuple(range(first + 50, first + 50 + length)), [0, 2], 4, slot, grid)
            found.append(denoiser.encode([feed], cache).cpu().clone())
        return [*found, *(layer.cpu() for layer in cache)]

    expected = states(load(family)[1])
    with stand_in_card.cards(), stand_in_card.interpreting():
        torch.testing.assert_close(
            states(load(family, device="cuda", experimental="graphs")[1]), expected, atol=1e-4, rtol=1e-4
        )
    assert stand_in_card.Recorder.count == 1


@pytest.mark.parametrize("family", ["nemotron", pytest.param("llada2.2", marks=pytest.mark.slow)])
@torch.no_grad()
@pytest.mark.slow
def test_a_replay_follows_each_passs_own_drafts_and_runs_of_experts(family, monkeypatch):
    monkeypatch.setattr(fast_steps, "trials", lambda *_: ())
    monkeypatch.setattr(stand_in_card.Recorder, "count", 0)
    adaptor = tiny.DRAFT_ADAPTOR if family == "nemotron" else None

    def states(denoiser):
        cache, found = [layer.fill_(0.5) for layer in denoiser.new_cache(48)], []
        for first in (1, 2, 3):  # A size is seen, then recorded, and then replayed.
            grid = BlockGrid.opening_at(32 + first, 8 - first) if adaptor else BlockGrid(8, 0)
            feed = Feed(tuple(range(50 * first, 50 * first + 8)), [0, 7], 32, np.arange(40), grid, is_draft=first != 2)
            found.append(denoiser.encode([feed], cache).cpu().clone())
        return [*found, *(layer.cpu() for layer in cache)]

    expected = states(load(family, adaptor_folder=adaptor)[1])
    with stand_in_card.cards(), stand_in_card.interpreting():
        found = states(load(family, adaptor_folder=adaptor, device="cuda", experimental="graphs")[1])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert stand_in_card.Recorder.count == 1


@pytest.mark.parametrize(("lora_rank", "most_a_layer"), [(0, 20), (16, 28)])
@torch.no_grad()
def test_a_layer_of_sdar_takes_few_operators(lora_rank, most_a_layer, monkeypatch):
    """Kernels and allocations count, and views do not. At batch size 1, launching them is most of a pass."""
    launches, feeds = [], [Feed((1,) * 4, [0], 8, np.arange(12), BlockGrid(4, 0))]
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 64}
    monkeypatch.setitem(SHAPES, "SDAR-8B", SHAPES["SDAR-8B"] | sizes | {"vocab_size": 64})
    monkeypatch.setattr(fast_steps, "trials", lambda *_: ())
    monkeypatch.setattr("triton.runtime.JITFunction.run", lambda kernel, *_, **__: launches.append(kernel))
    with stand_in_card.cards():
        engine, shape = random_engine("SDAR-8B", GPU, lora_rank=lora_rank)
        cache = engine.denoiser.new_cache(12)
        with stand_in_card.Operations() as seen:
            engine.denoiser.encode(feeds, cache)

    assert launches and not seen.waits
    assert len(launches) + sum(not call[0].is_view for call in seen.calls) <= most_a_layer * shape.layers
