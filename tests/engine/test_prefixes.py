"""The exact cache of block-causal models, against passes that have none."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from benchmarks.simulate import simulate
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.engine import memory, prefixes
from dllm_runner.engine.model import RequestOrigin
from dllm_runner.engine.requests import Likelihood
from dllm_runner.options import Options
from dllm_runner.tasks.prompts.encoding import Encoder
from tests import tiny

FAMILIES = ("sdar", "bd3lm", "fast-dllm-v2")


def model_of(family):
    checkpoint, denoiser = tiny.load(tiny.model(family))
    return checkpoint, denoiser, checkpoint.conventions(denoiser.vocabulary)


def request(family, prompt, **settings):
    settings = {"max_new_tokens": 12, "block_length": 4} | settings
    encoder = Encoder(model_of(family)[0], Options(**settings))
    made = encoder.encode("generate_until", ("x", {}), RequestOrigin("", 0, 0), chat=False, greedy=False).request
    return replace(made, prompt=tuple(prompt))


def words(rng, count):
    return rng.choices(range(250, 480), k=count)


def mixed_requests(family):
    rng = random.Random(0)
    common = words(rng, 9)
    for number in range(12):
        prompt = common[: rng.choice([0, 4, 9])] + words(rng, rng.randrange(1, 6))
        settings = {
            "block_length": rng.choice([2, 4]),
            "temperature": rng.choice([0, 1.5]),
            "cfg_scale": rng.choice([0, 1]),
        }
        settings |= (
            {"cache": "dual", "sub_block_length": 2} if number % 3 == 0 else {"sampler": "remdm"} if number == 4 else {}
        )
        yield replace(request(family, prompt, **settings), seed=number)
        yield Likelihood(
            spans=(Span(tuple(prompt), tuple(words(rng, 5)), ()),), mc_num=15, block_length=4, check_greedy=True
        )


def outcome(answers):
    return [
        answer.trace.tokens if answer.trace else pytest.approx(answer.loglikelihood, abs=1e-3) for answer in answers
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_samplers_logits_are_those_of_a_pass_with_no_cache(family, monkeypatch):
    monkeypatch.setattr("dllm_runner.engine.replies.ReplyReader.is_settled", lambda *_: False)
    _, denoiser, conventions = model_of(family)
    seen = []

    def look(step):
        seen.append((step.canvas.prompt, step.canvas.tokens[: step.block.stop], step.block, step.logits[:, :500]))
        return step.with_proposals(step.propose(), range(min(len(step.masks), 3)))

    common = words(random.Random(0), 9)
    asked = [tiny.with_sampler(request(family, common[:length]), look) for length in (9, 8, 5, 9)]
    tiny.answers(tiny.engine(family), asked)
    assert len(seen) >= 20
    for prompt, canvas, block, logits in seen:
        whole = tiny.logits(denoiser, (*prompt, *canvas), conventions.grid(len(prompt), 4))
        torch.testing.assert_close(logits, whole[conventions.rows_of(len(prompt), block), :500], atol=1e-3, rtol=0)


@pytest.mark.parametrize("cfg_scale", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_likelihood_is_the_mean_over_each_blocks_orders(family, cfg_scale):
    _, denoiser, conventions = model_of(family)
    rng, mask = random.Random(1), conventions.mask_id
    prompt, answer = words(rng, 5), words(rng, 6)
    grid, expected = conventions.grid(5, 3), 0.0

    def log_probability(shown, position):
        tokens = [token if at in shown else mask for at, token in enumerate([*prompt, *answer, mask, mask])]
        tokens, row = tokens[: grid.stop_of(position)], position - conventions.shift
        given, alone = (tiny.logits(denoiser, start + tokens[5:], grid)[row] for start in (prompt, [mask] * 5))
        return float((alone + (cfg_scale + 1) * (given - alone)).log_softmax(-1)[answer[position - 5]])

    for _, block in itertools.groupby(range(5, 11), grid.stop_of):
        orders = list(itertools.permutations(block))
        for order in orders:
            steps = (log_probability({*range(min(order)), *order[:at]}, order[at]) for at in range(len(order)))
            expected += sum(steps) / len(orders)
    asked = Likelihood(spans=(Span(tuple(prompt), tuple(answer), ()),), mc_num=7, block_length=3, cfg_scale=cfg_scale)
    (found,) = tiny.answers(tiny.engine(family), [asked])
    assert (found.loglikelihood, found.finish_reason) == (pytest.approx(expected, abs=1e-3), "exact")
    assert found.cost.forward_passes <= asked.most_passes


def test_the_first_token_score_masks_that_token_alone():
    checkpoint, denoiser, conventions = model_of("fast-dllm-v2")
    encoder = Encoder(checkpoint, Options(first_token_score=True, block_length=16))
    asked = encoder.encode(
        "loglikelihood", ("Q: Where?\nA:", " It is red."), RequestOrigin("", 0, 0), chat=False, greedy=False
    )
    prompt, (first, *rest) = map(checkpoint.tokenizer.encode, ("Q: Where?\nA:", " It is red."))
    tokens = (*prompt, conventions.mask_id, *rest, 502, *[conventions.mask_id] * 16)[:16]
    expected = tiny.logits(denoiser, tokens, conventions.grid(0, 16))[len(prompt) - 1].log_softmax(-1)[first]
    (found,) = tiny.answers(tiny.engine("fast-dllm-v2"), [asked.request])
    assert (found.loglikelihood, found.cost.forward_passes) == (pytest.approx(float(expected), abs=1e-3), 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_batches_a_full_cache_and_failed_passes_change_no_answer(family, monkeypatch):
    engine, requests = tiny.engine(family), list(mixed_requests(family))
    alone = tiny.answers(tiny.engine(family, batch_size=1), requests)
    assert all(
        a.cost.forward_passes <= r.most_passes
        for a, r in zip(alone[::2], requests[::2], strict=True)
        if not r.sampling.sampler
    )
    expected = [answer.trace.tokens if answer.trace else answer.loglikelihood for answer in alone]
    assert outcome(tiny.answers(engine, requests)) == expected

    encode, sizes = engine.denoiser.encode, []

    def encode_or_fail(feeds, cache):
        sizes.append(cache[0].shape[1])
        if len(sizes) % 7 == 3 and len(feeds) > 2:
            raise torch.OutOfMemoryError
        return encode(feeds, cache)

    monkeypatch.setattr(prefixes, "cache_limit", lambda _: 150)
    monkeypatch.setattr(engine.denoiser, "encode", encode_or_fail)
    assert outcome(tiny.answers(engine, requests)) == expected
    assert max(sizes) == 150


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_common_start_is_computed_and_held_once_and_blocks_are_stored_in_passing(batch_size, monkeypatch):
    rng, engine, sizes = random.Random(0), tiny.engine("sdar", batch_size=batch_size), []
    common, encode = words(rng, 200), engine.denoiser.encode
    monkeypatch.setattr(
        engine.denoiser, "encode", lambda feeds, cache: sizes.append(cache[0].shape[1]) or encode(feeds, cache)
    )
    monkeypatch.setattr("dllm_runner.engine.replies.ReplyReader.is_settled", lambda *_: False)
    answers = tiny.answers(engine, [request("sdar", common + words(rng, 4), max_new_tokens=8) for _ in range(6)])

    assert [answer.cost.forward_passes for answer in answers] == [8] * 6
    assert sum(answer.cost.tokens_fed for answer in answers) == 200 + 6 * (4 + 8 * 4 + 4)
    assert max(sizes) < 2 * (200 + 6 * 12)


def test_a_long_limit_reserves_nothing(monkeypatch):
    engine, sizes = tiny.engine("sdar"), []
    case, encode = tiny.read_lines(tiny.TINY / "expected" / "generation-sdar.jsonl")[0], engine.denoiser.encode
    monkeypatch.setattr(
        engine.denoiser, "encode", lambda feeds, cache: sizes.append(cache[0].shape[1]) or encode(feeds, cache)
    )
    (answer,) = tiny.answers(engine, [tiny.generation(case, max_new_tokens=32_768, steps=32_768)])
    assert (answer.text, len(answer.trace.tokens)) == (case["reply"], len(case["canvas"]))
    assert max(sizes) < 100


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_is_fed_in_pieces_with_the_same_answers(family, monkeypatch):
    engine, rng, sizes = tiny.engine(family), random.Random(2), []
    prompt, encode = words(rng, 150), engine.denoiser.encode
    requests = [request(family, prompt, cfg_scale=1), request(family, prompt[:90] + words(rng, 50))]
    requests.append(
        Likelihood(spans=(Span(tuple(words(rng, 99)), tuple(words(rng, 5)), ()),), mc_num=15, block_length=4)
    )
    expected = [a.trace.tokens if a.trace else a.loglikelihood for a in tiny.answers(engine, requests)]

    monkeypatch.setitem(memory._MOST_TOKENS, "cpu", 26)
    monkeypatch.setattr(
        engine.denoiser,
        "encode",
        lambda feeds, cache: sizes.append(sum(len(feed.tokens) for feed in feeds)) or encode(feeds, cache),
    )
    assert outcome(tiny.answers(engine, requests)) == expected
    assert max(sizes) <= 26


@pytest.mark.parametrize("seed", range(4))
def test_prompts_that_part_anywhere_share_only_what_they_have_in_common(seed, monkeypatch):
    """The cache is small, so runs are split, dropped and stored again."""
    rng, engine = random.Random(seed), tiny.engine("sdar")
    prompts = [words(rng, 30)]
    for _ in range(15):
        prompts.append(rng.choice(prompts)[: rng.randrange(1, 30)] + words(rng, rng.randrange(12)))
    requests = [request("sdar", prompt, max_new_tokens=4, block_length=rng.choice([3, 4])) for prompt in prompts]
    expected = [tiny.answers(engine, [asked])[0].trace.tokens for asked in requests]

    monkeypatch.setattr(prefixes, "cache_limit", lambda _: 160)
    assert outcome(tiny.answers(engine, requests)) == expected


@pytest.mark.parametrize(("work", "count"), [("five-shot", 30), ("choices", 12)])
@pytest.mark.slow
def test_a_small_card_admits_only_what_it_can_finish(work, count):
    found = simulate("sdar", 18, work, count)
    assert found.tokens == found.useful_tokens
    assert found.sequences > 4 * found.passes
