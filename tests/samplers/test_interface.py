"""A user's sampler in the engine, at both levels."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from dllm_runner.engine import memory
from dllm_runner.engine.replies import ReplyReader
from dllm_runner.errors import UserError
from dllm_runner.samplers import declare
from tests import tiny

MASK, END = 502, 501


def two_at_a_time(step, count=2):
    confidence, proposals = step.logits.softmax(-1).max(-1)
    masked = step.tokens == step.mask_id
    chosen = confidence.masked_fill(~masked, -1).topk(min(count, int(masked.sum()))).indices
    return step.tokens.index_put((chosen,), proposals[chosen])


def request(family="llada", number=0, **changes):
    case = tiny.cases("generation", family, False)[number]
    return tiny.generation(case | {"settings": {"max_new_tokens": 16, "steps": 16, "block_length": 8} | changes})


def answer(sampler, family="llada", **changes):
    return tiny.answers(tiny.engine(family), [tiny.with_sampler(request(family, **changes), sampler)])[0]


@pytest.mark.parametrize("changes", [{}, {"cfg_scale": 1.0}, {"cache": "dual"}, {"cache": "prefix", "cfg_scale": 1.0}])
def test_the_plain_rule_as_a_function_gives_the_plain_replies(changes):
    plain = [request(number=number, steps=steps, **changes) for number in (0, 9) for steps in (16, 8)]
    own = [tiny.with_sampler(item, two_at_a_time, count=16 // item.sampling.steps) for item in plain]
    answers = tiny.answers(tiny.engine("llada"), plain + own)
    for expected, found in zip(answers[:4], answers[4:], strict=True):
        assert found.text == expected.text
        assert found.trace.confidences[0] == pytest.approx(expected.trace.confidences[0], abs=2e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_row_i_predicts_position_i_guided_and_with_bans(family):
    checkpoint, denoiser = tiny.load(tiny.model(family))
    conventions, asked, seen = checkpoint.conventions(denoiser.vocabulary), request(family), []

    @declare(reads=lambda step: [15, 0])
    def look(step):
        seen.append((step.canvas.tokens, [*step.block, 15, 0], torch.cat([step.logits, step.other_logits])))
        return two_at_a_time(step, 4)

    answer(look, family, cfg_scale=1.0, logits_eos_inf=True, confidence_eos_eot_inf=True)
    banned = sorted({conventions.mask_id, *conventions.ids_without_token, *conventions.eos_ids})
    for canvas, positions, logits in seen[:3]:
        rows = [len(asked.prompt) + position - (family == "dream") for position in positions]
        conditional, unconditional = (
            tiny.logits(denoiser, (*prompt, *canvas, *asked.suffix))[rows]
            for prompt in (asked.prompt, [conventions.mask_id] * len(asked.prompt))
        )
        expected = (2 * conditional - unconditional).index_fill(1, torch.tensor(banned), -torch.inf)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_the_global_generators_belong_to_the_request_while_it_runs():
    def noisy(step):
        step.logits += 5 * (torch.rand_like(step.logits) + torch.tensor(np.random.rand(512))) * random.random()
        return two_at_a_time(step)

    requests = [tiny.with_sampler(replace(request(), seed=seed), noisy) for seed in range(4)]
    before = random.getstate(), torch.get_rng_state().tolist()
    together, alone = (tiny.answers(tiny.engine("llada", batch_size=size), requests) for size in (None, 1))
    assert [a.trace.tokens for a in together] == [a.trace.tokens for a in alone]
    assert len({a.text for a in together}) > 1
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_an_end_token_that_is_taken_back_does_not_end_the_request():
    def second_thoughts(step):
        if step.block.start == 0 and step.number < 2:
            step.stays = True
            return torch.full((8,), step.mask_id if step.number else END)
        return two_at_a_time(step)

    found = answer(second_thoughts)
    assert found.text == answer(two_at_a_time).text != ""
    assert [(position, *steps) for position, _, *steps in found.trace.taken_back] == [(at, 0, 1) for at in range(8)]


def test_a_sampler_can_end_its_request():
    def hasty(step):
        step.finish()
        return step.tokens.index_fill(0, torch.tensor([0, 1, 3]), 310)

    found = answer(hasty)
    assert (found.text, found.finish_reason, found.cost.forward_passes) == (" The The", "stop", 1)


@pytest.mark.parametrize("cache", ["none", "dual"])
def test_several_passes_at_once_each_get_their_own_reading(cache):
    trials, found = [(token, *[MASK] * 15) for token in (310, 361, 344)], {}

    def at_once(canvas):
        found["at once"] = yield [canvas.ask_logits([1], range(8), tokens) for tokens in trials]
        canvas.finish()

    def in_turn(canvas):
        found["in turn"] = []
        for tokens in trials:
            found["in turn"].append((yield canvas.ask_logits([1], range(8), tokens)))
        canvas.finish()

    assert [answer(sampler, cache=cache).cost.forward_passes for sampler in (at_once, in_turn)] == [3, 3]
    torch.testing.assert_close(found["at once"], found["in turn"], atol=1e-4, rtol=0)
    assert not torch.allclose(found["at once"][0], found["at once"][1], atol=0.1)


def test_a_token_that_changes_outside_the_block_is_fed_again():
    def far_away(canvas):
        yield canvas.ask_logits([0], range(4))
        canvas.commit(10, 310)
        yield canvas.ask_logits([0], range(4))
        yield canvas.ask_logits([0], range(4))
        canvas.finish()

    assert answer(far_away, cache="dual").cost.tokens_fed == request().length + 11 + 4


@pytest.mark.parametrize("cache", ["none", "dual"])
def test_a_canvas_can_start_short_and_grow(cache, monkeypatch):
    monkeypatch.setattr(ReplyReader, "is_settled", lambda *_: False)

    def growing(canvas):
        canvas.truncate(4)
        for position in (4, 2, None):
            masks = canvas.masks()
            canvas.commit_best(masks, (yield canvas.ask_proposals(masks, range(len(canvas)))), len(masks))
            if position:
                canvas.insert_masks(position, 3)

    found = answer(growing, cache=cache, cfg_scale=1.0)
    assert found.trace.steps == [0, 0, 2, 2, 2, 0, 0, 1, 1, 1]
    assert found.cost.tokens_fed == 2 * (3 * len(request().prompt) + 4 + 7 + 10)


def test_logits_for_samplers_keep_to_the_budget(monkeypatch):
    monkeypatch.setitem(memory._MOST_HELD_LOGITS, "cpu", 3 * 8 * 512)
    groups = [{str(at): tiny.with_sampler(request(number=at), two_at_a_time)} for at in range(8)]
    assert max(len(update.in_flight) for update in tiny.engine("llada").run(groups)) == 3


def unfinished(canvas):
    yield canvas.ask_logits([0])


def unsettling(step):
    if step.block.start:
        step.canvas.commit(0, MASK)
    return torch.full((8,), 310)


def yields_nonsense(canvas):
    yield 3


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda step: 1 / 0, r"ZeroDivisionError.*\n.*test_interface.py, line \d+: .*1 / 0"),
        (lambda step: None, r"returned NoneType.*shape \[8\]"),
        (lambda step: step.tokens[None], r"shape \[1, 8\]"),
        (lambda step: step.tokens.float(), "float32"),
        (lambda step: torch.full((8,), 512), "id 512"),
        (lambda step: torch.full((8,), 510), "id 510"),
        (lambda step: torch.full((8,), -1), "id -1"),
        (lambda step: step.tokens, "never finishes"),
        (lambda step: torch.tensor([310 + step.number, *[MASK] * 7]), "never finishes"),
        (declare(takes_back=False)(lambda step: torch.tensor([310 + step.number, *[MASK] * 7])), "takes_back"),
        (unfinished, "16 masks left"),
        (unsettling, "settled"),
        (yields_nonsense, "ask_logits"),
    ],
)
def test_a_faulty_sampler_gets_one_message(sampler, message):
    with pytest.raises(UserError, match=f"(?s)failed on a request.*{message}"):
        answer(sampler)


def test_what_finished_in_the_pass_of_a_failure_is_kept():
    def filling(step, fails):
        assert not fails
        return torch.full((8,), END)

    groups = [{str(at): tiny.with_sampler(request(), filling, fails=at == 1)} for at in range(3)]
    finished = {}
    with pytest.raises(UserError, match="AssertionError"):
        for update in tiny.engine("llada").run(groups):
            finished |= update.finished
    assert sorted(finished) == ["0", "2"]
