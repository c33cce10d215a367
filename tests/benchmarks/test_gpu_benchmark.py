"""The GPU benchmark on the CPU, at a toy size: it runs, and what it compares and counts is right. Nothing is timed."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baseline, gpu, random_llada
from benchmarks.timing import Limit, answer_all

CPU = torch.device("cpu")
TOY = {"d_model": 64, "n_heads": 2, "n_layers": 3, "mlp_hidden_size": 128, "vocab_size": 8192}
TOY_LLAMA = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
TOY_LLAMA |= {"intermediate_size": 64, "vocab_size": 8192, "moe_intermediate_size": 16}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setitem(random_llada.SHAPES, "8B", TOY)
    for name in ("SDAR-8B", "Dream-7B", "LLaDA2-mini"):
        monkeypatch.setitem(random_llada.SHAPES, name, random_llada.SHAPES[name] | TOY_LLAMA)
    monkeypatch.setattr(gpu, "Limit", partial(Limit, seconds=0.01, side=16))
    return gpu.Bench(CPU, few=2, many=1, canvas=32, short_canvas=8, prompts=(10, 30))


@pytest.mark.slow
def test_every_row_that_can_run_on_a_cpu_is_printed(bench, capsys):
    rows = [name for name in gpu.ROWS if name != "memory"]
    assert gpu.report(bench, rows) == []
    assert list(dict.fromkeys(line.split(":")[0] for line in capsys.readouterr().out.splitlines()))[1:] == rows


@pytest.mark.slow
def test_a_row_that_fails_leaves_the_others(bench, capsys):
    assert gpu.report(bench, ["memory", "peer"]) == ["memory"]  # It asks CUDA.
    assert "peer: " in capsys.readouterr().out


@pytest.mark.slow
def test_both_sides_decode_the_same_canvases(bench):
    engine, shape = random_llada.random_engine("8B", CPU, torch.float64)
    requests = bench.requests(2, canvas=64)
    forward, prompts = baseline.plain_llada(engine.denoiser.network, shape), [request.prompt for request in requests]

    published = baseline.generate(forward, prompts, (), mask_id=random_llada.MASK_ID, canvas=64, block=32, device=CPU)
    assert [answer.trace.tokens for answer in answer_all(engine, [requests])] == published


@pytest.mark.parametrize("cache", ["none", "prefix", "dual"])
@pytest.mark.slow
def test_no_operation_is_claimed_that_torch_does_not_count(bench, cache):
    engine, shape = random_llada.random_engine("8B", CPU, torch.float32)
    (request,) = bench.requests(1, cache, 64)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It cannot see into a fused kernel.
        answer_all(engine, [[request]])

    assert random_llada.operations(request, shape) == counter.get_total_flops()
