"""What a GPU does by default: our kernels, CUDA graphs and overlapping passes. None may change an answer."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.random_llada import random_checkpoint
from dllm_runner import UserError, evaluate
from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.engine import engine as engine_module
from dllm_runner.engine.engine import Engine
from dllm_runner.models import fast_steps, graphs
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.layout import Layout
from dllm_runner.models.tiles import plan_tiles
from tests import tiny
from tests.engine.test_engine import assert_same, random_requests
from tests.engine.test_prefixes import mixed_requests, outcome

GPU = torch.device("cuda", 0)


def fresh_engine(family, device="cpu", dtype="float32", adaptor=None, **options):
    checkpoint, denoiser = tiny.load.__wrapped__(
        tiny.model(family), adaptor, dtype, device, **tiny.told(family), **options
    )
    denoiser.uses_graphs = denoiser.overlaps_passes = device == "cuda"
    return Engine.for_checkpoint(denoiser, checkpoint)


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr(engine_module, "_FEWEST_TOKENS_TO_OVERLAP", 1)

    def engine_for(family):
        engine = fresh_engine(family)
        engine.denoiser.overlaps_passes = True
        return engine

    return engine_for


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_overlapping_changes_no_answer(family, overlapping):
    requests = list(random_requests(family, random.Random(3), 8))
    found = tiny.answers(overlapping(family), requests)

    assert_same(found, expected := tiny.answers(tiny.engine(family), requests))
    assert [answer.trace and answer.trace.steps for answer in found] == [a.trace and a.trace.steps for a in expected]


@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2", "bert", "nemotron", "llada2.2"])
def test_other_families_overlap_too(family, overlapping):
    cases = tiny.cases("generation", family, False)[:12]
    answers = tiny.answers(overlapping(family), map(tiny.generation, cases))
    assert [answer.text for answer in answers] == [case["reply"] for case in cases]


def test_the_host_reads_a_pass_only_while_another_is_on_the_device(overlapping, monkeypatch):
    others, finish = [], engine_module._Loop._finish_pass
    monkeypatch.setattr(
        engine_module._Loop,
        "_finish_pass",
        lambda loop, *arguments: others.append(len(loop._on_device)) or finish(loop, *arguments),
    )
    request = tiny.generation(tiny.cases("generation", "llada", False)[0], cache="dual", logits_eos_inf=True)
    tiny.answers(overlapping("llada"), [replace(request, seed=seed) for seed in range(8)])

    assert others == [1] * (len(others) - 1) + [0]


def test_memory_that_runs_out_beside_another_pass_changes_no_answer(overlapping, monkeypatch):
    engine, requests, rng = overlapping("llada"), list(random_requests("llada", random.Random(4), 6)), random.Random(0)
    encode = engine.denoiser.encode

    def encode_or_fail(feeds, cache):
        if len(feeds) > 2 and rng.random() < 0.3:
            raise torch.OutOfMemoryError
        return encode(feeds, cache)

    monkeypatch.setattr(engine.denoiser, "encode", encode_or_fail)
    assert_same(tiny.answers(engine, requests), tiny.answers(tiny.engine("llada"), requests))


def test_passes_are_padded_to_a_few_sizes():
    sizes = set()
    for count in range(1, 257):
        for window in (4, 8):
            layout = Layout([Feed((1,) * window, [0] * (1 + count % 3), 0, range(500), BlockGrid(4, 0))] * count)
            size = graphs.padded_size(count * window)
            assert 0 <= size - count * window < 128
            sizes.add(plan_tiles(layout, 4, size).sizes)
    assert len(sizes) <= 48


@pytest.mark.cuda
@pytest.mark.parametrize("size", ["8B", "Dream-7B", "SDAR-8B", "LLaDA2-mini"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_kernel_agrees_with_its_portable_form_at_the_published_widths(size, dtype):
    trials = fast_steps.trials(random_checkpoint(size).architecture, GPU, dtype)
    assert [name for name, trial in trials if not fast_steps.agrees(trial, fast_steps.triton_steps(), dtype)] == []


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "bd3lm", "fast-dllm-v2", "llada2"])
def test_a_gpu_gives_the_answers_of_a_cpu_through_graphs(family, monkeypatch):
    monkeypatch.setattr(engine_module, "_FEWEST_TOKENS_TO_OVERLAP", 1)
    is_dense = family in tiny.FAMILIES
    requests = list(random_requests(family, random.Random(3), 8) if is_dense else mixed_requests("sdar"))
    engine, expected = fresh_engine(family, "cuda"), tiny.answers(tiny.engine(family), requests)

    assert outcome(tiny.answers(engine, requests)) == [a.trace.tokens if a.trace else a.loglikelihood for a in expected]
    assert engine.denoiser.graphs._recordings


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["nemotron", "stable-diffcoder", "sdar-moe", "llada2.2"])
def test_the_newest_families_give_their_authors_replies_through_graphs(family, monkeypatch):
    monkeypatch.setattr(engine_module, "_FEWEST_TOKENS_TO_OVERLAP", 1)
    engine = fresh_engine(family, "cuda", adaptor=tiny.DRAFT_ADAPTOR if family == "nemotron" else None)
    cases = tiny.cases("generation", family, False)

    assert [answer.text for answer in tiny.answers(engine, map(tiny.generation, cases))] == [c["reply"] for c in cases]
    assert engine.denoiser.graphs._recordings


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8", "4 bits"])
@pytest.mark.parametrize("family", ["llada", "dream"])
@torch.no_grad()
def test_a_replay_gives_what_a_plain_pass_does_with_an_adaptor(family, dtype):
    form = {"dtype": "bfloat16", "load_in_4bit": True} if dtype == "4 bits" else {"dtype": dtype}
    denoiser = fresh_engine(family, "cuda", adaptor=tiny.adaptor(family), **form).denoiser
    cache = denoiser.new_cache(450)
    denoiser.encode([Feed(tuple(range(150)), [0], 0, range(at, at + 150)) for at in (0, 150, 300)], cache)
    for at in (0, 150, 300):  # A size is seen, then recorded, and then replayed on other inputs.
        feeds = [Feed(tuple(range(at, at + 8)), [1, 5], 100, range(at, at + 150))]
        replayed = denoiser.encode(feeds, cache).float()
    assert len(denoiser.graphs._recordings) == 1

    denoiser.graphs = None
    plain = denoiser.encode(feeds, cache).float()
    assert (replayed - plain).norm() < 2e-2 * plain.norm()


@pytest.mark.parametrize(
    ("options", "message"), [({"experimental": "graph"}, "Did you mean.*graphs"), ({"experimental": "graphs"}, "GPUs")]
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("llada"), tiny.task("toy_add"), device="cpu", **options)
