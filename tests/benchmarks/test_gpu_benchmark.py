"""The GPU benchmark on the CPU, at a toy size: it runs, and what it compares and counts is right. Nothing is timed."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baseline, gpu, headroom, random_llada
from benchmarks.timing import answer_all

CPU = torch.device("cpu")
TOY = {"d_model": 32, "n_heads": 2, "n_layers": 3, "mlp_hidden_size": 96, "vocab_size": 8192}


@pytest.fixture(autouse=True)
def toy_size(monkeypatch):
    monkeypatch.setitem(random_llada.SHAPES, "8B", TOY)
    for name, value in {"GPU": CPU, "PROMPTS": (10, 30), "CANVAS": 64, "PRODUCT_SIDE": 16}.items():
        monkeypatch.setattr(gpu, name, value)


def test_every_row_is_printed(capsys, monkeypatch):
    monkeypatch.setattr(gpu, "CANVAS", 32)
    gpu.compare_speeds(2)

    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        *("Matrix products", "Exact", "Published loop, batch 1", "Published loop, batch 2"),
        *("Cache prefix", "Cache dual"),
        *("Dual cache, 1 x 32 tokens", "Dual cache, 32 x 32 tokens", "Exact, 8 x 52 tokens"),
    ]  # fmt: skip


def test_both_sides_decode_the_same_canvases():
    engine, shape = random_llada.random_engine("8B", CPU, torch.float64)
    requests = gpu.requests_of(2)
    forward, prompts = baseline.plain_llada(engine.denoiser.network, shape), [request.prompt for request in requests]

    published = baseline.generate(forward, prompts, (), mask_id=random_llada.MASK_ID, canvas=64, block=32, device=CPU)
    assert [answer.trace.tokens for answer in answer_all(engine, [requests])] == published


def test_no_operation_is_claimed_that_torch_does_not_count():
    engine, shape = random_llada.random_engine("8B", CPU, torch.float32)
    (request,) = gpu.requests_of(1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It cannot see into a fused kernel.
        answer_all(engine, [[request]])

    assert gpu.operations(request, shape) == counter.get_total_flops()


def test_fused_projections_are_timed_on_the_same_work():
    engine, shape = gpu.build_engine()
    separate, fused = headroom.block_weights(engine.denoiser, shape)

    assert (len(separate), len(fused)) == (3 * 7, 3 * 4)
    assert torch.equal(*(torch.cat([weight.flatten() for weight in side]) for side in (separate, fused)))
