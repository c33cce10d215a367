import math
import random
import threading
from dataclasses import replace

import pytest
import torch

from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine import memory
from dllm_runner.engine.requests import Likelihood
from dllm_runner.errors import Stopped, UserError
from tests import tiny


def random_requests(family, rng, count):
    """Every control, mixed."""
    replies, likelihoods = tiny.cases("generation", family, False), tiny.cases("likelihood", family, False)
    for _ in range(count):
        controls = {
            "max_new_tokens": rng.choice([7, 16]),
            "steps": rng.choice([5, 16]),
            "block_length": rng.choice([4, 7]),
            "temperature": rng.choice([0, 0.7, 1.5]),
            "top_p": rng.choice([1, 0.9]),
            "top_k": rng.choice([0, 5]),
            "cfg_scale": rng.choice([0, 0, 1]),
            "remasking": rng.choice(["low_confidence", "entropy", "topk_margin", "random"]),
            "logits_eos_inf": rng.random() < 0.2,
            "confidence_eos_eot_inf": rng.random() < 0.2,
            "cache": "none" if family == "bert" else rng.choice(["none", "prefix", "dual"]),
            **rng.choice([{}, {}, {"threshold": 0.7}, {"factor": 1}]),
        }
        yield replace(tiny.generation(rng.choice(replies), **controls), seed=rng.randrange(99), stops=("\n\n",))
        yield tiny.likelihood(rng.choice(likelihoods), mc_num=rng.choice([1, 3, 12]), seed=rng.randrange(99))


def assert_same(found, expected):
    assert [answer.text for answer in found] == [answer.text for answer in expected]
    assert [answer.loglikelihood for answer in found] == pytest.approx([a.loglikelihood for a in expected], abs=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_batch_size_order_and_neighbours_change_no_answer(family):
    rng = random.Random(0)
    requests = list(random_requests(family, rng, 20))
    alone = tiny.answers(tiny.engine(family, batch_size=1), requests)

    for batch_size in (5, None):
        order = rng.sample(range(len(requests)), len(requests))
        found = tiny.answers(tiny.engine(family, batch_size=batch_size), [requests[index] for index in order])
        assert_same(found, [alone[index] for index in order])


@pytest.mark.slow
def test_requests_wait_for_cache_memory_and_reuse_it(monkeypatch):
    requests = [tiny.generation(case, cache="dual") for case in tiny.cases("generation", "llada", False)[:12]]
    expected = tiny.answers(tiny.engine("llada"), requests)
    monkeypatch.setattr(memory, "_MOST_CACHED_REQUESTS", 3)

    groups = [{str(index): request} for index, request in enumerate(requests)]
    assert 2 <= max(len(update.in_flight) for update in tiny.engine("llada").run(groups)) <= 4
    assert_same(tiny.answers(tiny.engine("llada"), requests), expected)


def cached_requests(*prompt_lengths):
    case, rng = tiny.cases("generation", "llada", False)[0], random.Random(0)
    endless = {"logits_eos_inf": True, "confidence_eos_eot_inf": True}
    request = tiny.generation(case, cache="dual", max_new_tokens=8, steps=8, block_length=4, temperature=1.0, **endless)
    prompts = [tuple(rng.choices(range(250, 480), k=length)) for length in prompt_lengths]
    return [replace(request, prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts)]


def most_in_flight(engine, requests):
    return max(len(update.in_flight) for update in engine.run({str(at): item} for at, item in enumerate(requests)))


def position_bytes(engine):
    return sum(layer.nbytes for layer in engine.denoiser.new_cache(1, "meta"))


def test_the_cache_grows_for_long_requests_that_follow_a_short_one():
    requests = cached_requests(3, *[60] * 7)

    assert most_in_flight(tiny.engine("llada", batch_size=8), requests) == 8
    assert_same(*(tiny.answers(tiny.engine("llada", batch_size=size), requests) for size in (8, 1)))


def test_the_cache_keeps_to_its_share_of_the_free_memory(monkeypatch):
    engine, requests = tiny.engine("llada"), cached_requests(*[92] * 8)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 4 * 350 * position_bytes(engine))

    assert most_in_flight(engine, requests) == 3


def test_requests_wait_when_the_cache_fails_to_grow(monkeypatch):
    engine, requests, allowed = tiny.engine("llada"), cached_requests(*[92] * 6), iter(range(4))
    expected = tiny.answers(engine, requests)

    def new_empty(tensor, *size):
        if next(allowed, None) is None:  # Part of the way through the three layers' second growth.
            raise torch.OutOfMemoryError
        return torch.full(size, torch.nan)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    assert_same(tiny.answers(engine, requests), expected)
    assert next(allowed, None) is None


@pytest.mark.parametrize("room", [450, 110, 99])
def test_a_cache_that_leaves_no_room_for_a_pass_is_given_back(monkeypatch, room):
    """As when another process takes memory after it was measured. A request holds 100 positions."""
    engine, requests = (
        tiny.engine("llada"),
        [*cached_requests(*[92] * 8), *random_requests("llada", random.Random(1), 2)],
    )
    expected, encode = tiny.answers(engine, requests), engine.denoiser.encode

    def encode_if_there_is_room(feeds, cache):
        if cache and cache[0].shape[1] > room:
            raise torch.OutOfMemoryError
        return encode(feeds, cache)

    monkeypatch.setattr(engine.denoiser, "encode", encode_if_there_is_room)
    if room < 100:
        with pytest.raises(UserError, match="One request of 100 tokens runs out of memory"):
            tiny.answers(engine, requests)
    else:
        assert_same(tiny.answers(engine, requests), expected)


def passes_under_shortage(monkeypatch, is_short):
    """The passes that succeed and those that fail, for many likelihoods. `is_short` gets a pass's number and size."""
    engine, outcomes = tiny.engine("llada"), []
    requests = [Likelihood(spans=(Span((index,) * 30, (1, 2, 3), ()),), mc_num=7) for index in range(100)]
    expected, encode = tiny.answers(engine, requests), engine.denoiser.encode

    def encode_unless_short(feeds, cache):
        outcomes.append(is_short(len(outcomes), len(feeds)))
        if outcomes[-1]:
            raise torch.OutOfMemoryError
        return encode(feeds, cache)

    monkeypatch.setattr(engine.denoiser, "encode", encode_unless_short)
    assert_same(tiny.answers(engine, requests), expected)
    return outcomes.count(False), outcomes.count(True)


@pytest.mark.slow
def test_the_pass_grows_back_after_a_passing_shortage(monkeypatch):
    good, failed = passes_under_shortage(monkeypatch, lambda number, size: number < 7 and size > 1)
    assert failed >= 6 and good < 20  # Of 700 inputs.


@pytest.mark.slow
def test_a_lasting_shortage_is_seldom_tried_again(monkeypatch):
    good, failed = passes_under_shortage(monkeypatch, lambda _, size: size > 4)
    assert good <= math.ceil(700 / 3) and failed < 15


def test_a_finished_request_makes_room_for_the_next():
    case = tiny.cases("generation", "llada", False)[0]
    short = [replace(tiny.generation(case, max_new_tokens=2), prompt=(index,)) for index in range(5)]
    groups = [{str(index): request} for index, request in enumerate([tiny.generation(case), *short])]

    finished = [key for update in tiny.engine("llada", batch_size=2).run(groups) for key in update.finished]
    assert finished == ["1", "2", "3", "4", "5", "0"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_reply_takes_more_passes_than_were_announced(family):
    requests = list(random_requests(family, random.Random(2), 20))[::2]
    if family != "bert":
        case = tiny.cases("generation", family, False)[0]
        requests.append(tiny.generation(case, cache="dual", steps=4, block_length=8, logits_eos_inf=True))

    for request, answer in zip(requests, tiny.answers(tiny.engine(family), requests), strict=True):
        assert answer.cost.forward_passes + answer.cost.shared_passes <= request.most_passes


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize("cfg_scale", [0, 1])
def test_one_token_choices_share_one_pass(batch_size, cfg_scale):
    spans = [Span((1, 2, 3), (token,), ()) for token in range(40, 48)]
    requests = [Likelihood(spans=(span,), mc_num=128, cfg_scale=cfg_scale, check_greedy=True) for span in spans]

    answers = tiny.answers(tiny.engine("llada", batch_size=batch_size), requests, together=True)
    assert sum(answer.cost.forward_passes for answer in answers) == 1 + cfg_scale
    assert len({answer.loglikelihood for answer in answers}) == 8


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_head_runs_only_on_the_blocks_masks(family, monkeypatch):
    engine, rows = tiny.engine(family), []
    head = engine.denoiser.logits
    monkeypatch.setattr(engine.denoiser, "logits", lambda hidden: rows.append(len(hidden)) or head(hidden))

    tiny.answers(engine, [tiny.generation(tiny.cases("generation", family, False)[0], block_length=4, steps=32)])
    assert (rows[0], max(rows)) == (4, 4)


def test_a_settled_reply_ends_the_request():
    case = next(case for case in tiny.cases("generation", "llada", False) if case["reply"].count(".") == 3)
    request = replace(tiny.generation(case, block_length=4, steps=32), stops=(".",))

    (answer,) = tiny.answers(tiny.engine("llada"), [request])
    (whole,) = tiny.answers(tiny.engine("llada"), [replace(request, stops=())])
    assert (answer.text, answer.finish_reason) == (whole.text.split(".")[0], "stop")
    assert answer.cost.forward_passes <= 8
    assert answer.trace.tokens[8:] == answer.trace.steps[8:] == [None] * 24
    assert "".join(filter(None, answer.trace.pieces)).startswith(answer.text)


def test_seeds_give_different_samples_and_only_speakable_tokens():
    engine = tiny.engine("llada")
    request = tiny.generation(tiny.cases("generation", "llada", False)[0], temperature=100, steps=1)

    answers = tiny.answers(engine, [replace(request, seed=seed) for seed in range(60)])
    tokens = {token for answer in answers for token in answer.trace.tokens}
    assert len({answer.text for answer in answers}) > 50
    assert len(tokens) > 450
    assert not tokens & {502, *range(506, 512)}


def test_a_cancel_takes_effect_within_a_pass():
    engine, cancel, reached = tiny.engine("llada"), threading.Event(), []
    first, last = (engine.denoiser.network.get_submodule(f"model.transformer.blocks.{at}.q_proj") for at in (0, 2))
    request = tiny.generation(tiny.cases("generation", "llada", False)[0])

    with (
        first.register_forward_hook(lambda *_: cancel.set()),
        last.register_forward_hook(lambda *_: reached.append(1)),
        pytest.raises(Stopped),
    ):
        list(engine.run([{"only": request}], cancel))
    assert not reached


@pytest.mark.cuda
def test_a_real_shortage_of_gpu_memory_shrinks_the_batch(monkeypatch):
    engine = tiny.engine("llada", device="cuda")
    requests = [Likelihood(spans=(Span((index,) * 900, (1, 2, 3), ()),), mc_num=7) for index in range(12)]
    expected = tiny.answers(engine, requests)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**40)
    torch.cuda.empty_cache()
    shortages = torch.cuda.memory_stats()["num_ooms"]

    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / torch.cuda.mem_get_info()[1])
    try:
        assert_same(tiny.answers(engine, requests), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > shortages
