"""What differs on a GPU, against the portable path."""

import pytest
import torch

from dllm_runner.models.attention import Packing
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.layout import Layout
from tests import tiny

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


def relative_error(found, expected):
    return float((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())


@pytest.mark.parametrize("key_heads", [8, 2])
@pytest.mark.parametrize("windows", [(5, 32, 17), (1, 1, 1)])
def test_fused_attention_reads_only_each_sequences_slot(key_heads, windows):
    slots = [range(400, 700), range(3, 50), range(90, 300)]
    feeds = [Feed((0,) * window, [0], 0, slot) for window, slot in zip(windows, slots, strict=True)]
    queries = torch.randn(sum(windows), 8, 64, device=GPU, dtype=torch.bfloat16)
    cache = torch.full((2, 800, key_heads, 64), torch.nan, device=GPU, dtype=torch.bfloat16)
    for slot in slots:
        cache[:, slot.start : slot.stop].normal_()
    packing = Packing(Layout(feeds), GPU)
    expected = packing._by_sequence(queries.float(), *cache.float())

    for fused in (packing._flash, packing._efficient):
        assert relative_error(fused(queries, *cache), expected) < 1e-2


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_accurate_as_on_the_cpu(family, dtype):
    """On any device, 16-bit rounding changes the replies that hang on a near tie: about a fifth in bfloat16."""
    cases = tiny.cases("generation", family, False)
    ids = cases[0]["prompt_ids"] + cases[0]["canvas"]
    exact = tiny.logits(tiny.engine(family).denoiser, ids)
    errors, matches = {}, {}
    for device in ("cpu", "cuda"):
        engine = tiny.engine(family, dtype=dtype, device=device)
        errors[device] = relative_error(tiny.logits(engine.denoiser, ids), exact)
        answers = tiny.answers(engine, map(tiny.generation, cases))
        matches[device] = sum(answer.text == case["reply"] for case, answer in zip(cases, answers, strict=True))

    assert errors["cuda"] < 1.5 * errors["cpu"]
    assert matches["cuda"] >= matches["cpu"] - 0.1 * len(cases)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampled_replies_are_those_of_the_cpu(family):
    cases = tiny.cases("generation", family, False)
    requests = [tiny.generation(case, temperature=0.8, top_p=0.9) for case in cases]
    on_cpu, on_gpu = (tiny.answers(tiny.engine(family, device=device), requests) for device in ("cpu", "cuda"))

    assert [answer.text for answer in on_gpu] == [answer.text for answer in on_cpu]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_one_model_over_two_devices(family):
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    engine = tiny.engine(family, True, device=f"cuda:0,{second}", model_parallel=True)
    cases = tiny.cases("generation", family, True)
    requests = [tiny.generation(case, cache=cache) for case in cases for cache in ("none", "dual")]

    assert engine.denoiser.devices == {GPU, torch.device(second)}
    assert [answer.text for answer in tiny.answers(engine, requests)] == [
        answer.text for answer in tiny.answers(tiny.engine(family, True), requests)
    ]


def test_a_pass_waits_for_the_gpu_once_however_many_requests_it_holds():
    engine = tiny.engine("llada", dtype="bfloat16", device="cuda")
    cases = tiny.cases("generation", "llada", False)
    groups = [{str(index): tiny.generation(case, cache="dual")} for index, case in enumerate(cases)]
    list(engine.run(groups))  # Constants go to the device the first time.

    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            passes = len(list(engine.run(groups)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) <= passes
