"""The speed-ups of `experimental`: on a GPU, and without one against stand-ins for its kernels."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from dllm_runner import UserError, evaluate
from dllm_runner.engine import engine as engine_module
from dllm_runner.engine.engine import Engine
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.experiments import with_experiments
from dllm_runner.models.graphs import pad
from dllm_runner.models.loading import check_placement
from dllm_runner.models.placement import Placement
from tests import stand_in_card, tiny
from tests.engine.test_engine import assert_same, random_requests

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def engine_with(family, *names, device="cpu", dtype="float32", adaptor=None):
    checkpoint, denoiser = tiny.load.__wrapped__(tiny.model(family), adaptor, dtype, device, **tiny.told(family))
    return Engine.for_checkpoint(with_experiments(denoiser, names), checkpoint)


@pytest.fixture
def card(device, monkeypatch):
    monkeypatch.setattr(engine_module, "_FEWEST_TOKENS_TO_OVERLAP", 1)
    with stand_in_card.standing_in() if device == "cpu" else nullcontext():
        yield


@each_device
@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("names", ["attention", "overlap", "graphs", "graphs,overlap,attention"])
def test_no_answer_changes(family, names, device, card):
    requests = list(random_requests(family, random.Random(3), 8))
    found = tiny.answers(engine_with(family, *names.split(","), device=device), requests)

    assert_same(found, expected := tiny.answers(tiny.engine(family), requests))
    assert [answer.trace and answer.trace.steps for answer in found] == [a.trace and a.trace.steps for a in expected]


@each_device
@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2", "bert"])
def test_other_families_overlap_too(family, device, card):
    cases = tiny.cases("generation", family, False)
    answers = tiny.answers(engine_with(family, "overlap", device=device), map(tiny.generation, cases[:12]))
    assert [answer.text for answer in answers] == [case["reply"] for case in cases[:12]]


@pytest.mark.parametrize("device", ["cpu"])
def test_the_host_reads_a_pass_only_while_another_is_on_the_device(card, monkeypatch):
    others, finish = [], engine_module._Loop._finish_pass
    monkeypatch.setattr(
        engine_module._Loop,
        "_finish_pass",
        lambda loop, done: others.append(len(loop._on_device)) or finish(loop, done),
    )
    request = tiny.generation(tiny.cases("generation", "llada", False)[0], cache="dual", logits_eos_inf=True)
    tiny.answers(engine_with("llada", "overlap"), [replace(request, seed=seed) for seed in range(8)])

    assert others == [1] * (len(others) - 1) + [0]


@pytest.mark.parametrize("device", ["cpu"])
def test_memory_that_runs_out_beside_another_pass_changes_no_answer(card, monkeypatch):
    engine, requests, rng = (
        engine_with("llada", "overlap"),
        list(random_requests("llada", random.Random(4), 6)),
        random.Random(0),
    )
    encode = engine.denoiser.encode

    def encode_or_fail(feeds, cache):
        if len(feeds) > 2 and rng.random() < 0.3:
            raise torch.OutOfMemoryError
        return encode(feeds, cache)

    monkeypatch.setattr(engine.denoiser, "encode", encode_or_fail)
    assert_same(tiny.answers(engine, requests), tiny.answers(tiny.engine("llada"), requests))


@pytest.mark.parametrize("device", ["cpu"])
def test_one_graph_serves_every_cached_pass_of_a_request(card, monkeypatch):
    monkeypatch.setattr(stand_in_card.Recorder, "count", 0)
    case = tiny.cases("generation", "llada", False)[0]
    request = tiny.generation(case, cache="dual", block_length=8, max_new_tokens=16, steps=16, logits_eos_inf=True)
    request = replace(request, prompt=request.prompt[:8] * 20)  # So that the passes which open a block are too long.

    (answer,) = tiny.answers(engine_with("llada", "graphs"), [request])
    assert stand_in_card.Recorder.count == 1 < answer.cost.forward_passes


def test_passes_are_padded_to_a_few_sizes():
    sizes = set()
    for window in (32, 33):
        for count in range(1, 65):
            padded = pad([Feed((1,) * window, [0] * (1 + count % 7), 0, range(500))] * count)
            tokens, rows = (sum(len(feed[part]) for feed in padded) for part in (0, 1))
            assert tokens == rows < count * window + 128
            sizes.add((tokens, len(padded)))
    assert len(sizes) <= 18


@pytest.mark.parametrize("form", [{}, {"dtype": "bfloat16", "adaptor": tiny.adaptor("llada")}, {"dtype": "float8"}])
def test_a_block_compiles_without_a_break_and_once_for_all_layers_and_sizes(form):
    engine, compiled = engine_with("llada", **form), []
    expected = [tiny.logits(engine.denoiser, range(length)) for length in (9, 20, 31)]
    torch.compiler.reset()
    engine.denoiser.compile(backend=lambda graph, _: compiled.append(graph) or graph)  # A break would raise.

    assert all(torch.equal(tiny.logits(engine.denoiser, range(len(logits))), logits) for logits in expected)
    assert len(compiled) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compiled_graphs_give_the_plain_logits(family, dtype):
    """In bfloat16, through flash attention."""
    states = []
    for names in ((), ("compile", "graphs")):
        torch.compiler.reset()
        denoiser = engine_with(family, *names, device="cuda", dtype=dtype).denoiser
        cache = denoiser.new_cache(300)
        with torch.no_grad():
            denoiser.encode([Feed(tuple(range(150)), [0], 0, range(at, at + 150)) for at in (0, 150)], cache)
            for at in (0, 150):  # The second is a replay on other inputs.
                hidden = denoiser.encode([Feed(tuple(range(at, at + 8)), [1, 5], 100, range(at, at + 150))], cache)
        states.append(hidden.float())
    assert (states[1] - states[0]).norm() < (1e-4 if dtype == "float32" else 3e-2) * states[0].norm()


@pytest.mark.parametrize(
    ("options", "message"), [({"experimental": "graph"}, "Did you mean.*graphs"), ({"experimental": "graphs"}, "GPUs")]
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("llada"), tiny.task("toy_add"), device="cpu", **options)


@pytest.mark.parametrize(("family", "name"), [("bert", "graphs"), ("sdar", "attention"), ("a2d-qwen3", "compile")])
def test_a_family_refuses_what_it_would_ignore(family, name):
    checkpoint = tiny.load(tiny.model(family), **tiny.told(family))[0]
    with pytest.raises(UserError, match=f"{name} is not for"):
        check_placement(checkpoint, Placement((), torch.float32, experimental=(name,)))
