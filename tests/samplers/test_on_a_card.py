"""Samplers whose logits are on a GPU."""

from dataclasses import replace

import pytest
import torch

from dllm_runner import UserError
from tests import stand_in_card, tiny
from tests.samplers.test_shipped import OUT_OF_REACH, request

SHIPPED = {
    "entropy_bounded": {},
    "klass": {},
    "remdm": {"remdm_number": 2},
    "early_commit": {"answer_start": 3, **OUT_OF_REACH},
    **{name: {"threshold": 1} for name in ("remix", "streaming")},
    **{name: {} for name in ("dawn", "dkv_cache")},
}


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_shipped_sampler_waits_at_most_twice_for_each_request_in_a_pass(name, temperature, gpu):
    engine, sizes = tiny.engine("llada", device="cuda"), {"max_new_tokens": 8, "steps": 8, "block_length": 4}
    plain = [request(number=number, temperature=temperature, **sizes) for number in (0, 7, 14)]
    requests = [tiny.with_sampler(item, name, **SHIPPED[name]) for item in plain]
    tiny.answers(engine, requests[:1])  # Constants go to the device the first time.

    with stand_in_card.counting_waits() as waits:
        answers = tiny.answers(engine, requests, together=True)

    passes = [answer.cost.forward_passes + answer.cost.shared_passes for answer in answers]
    if name in ("dkv_cache", "streaming"):  # They read no logits.
        assert waits.total() == max(passes)
        return
    # The engine itself waits once a pass. The first request with hooks has a pass alone, to measure what they return.
    engine_passes = max(passes[0], 1 + max(passes[1:])) if name == "dawn" else max(passes)
    assert engine_passes < waits.total() <= engine_passes + 2 * sum(passes), waits


def test_with_proposals_gives_tokens_on_the_card_and_keeps_the_samplers_changes(gpu):
    devices = set()

    def last_then_first(step):
        step.tokens[step.masks[-1]] = 40
        tokens = step.with_proposals(step.propose(), [0])
        devices.update((tokens.device, step.tokens.device, step.with_proposals(step.propose(), []).device))
        return tokens

    (answer,) = tiny.answers(tiny.engine("llada", device="cuda"), [tiny.with_sampler(request(), last_then_first)])
    assert devices == {torch.device("cuda", 0)} and answer.trace.tokens[4:8] == [40] * 4


def test_an_id_outside_the_vocabulary_never_reaches_a_kernel(gpu):
    with pytest.raises(UserError, match="id 9999, which is not in the vocabulary"):
        tiny.answers(
            tiny.engine("llada", device="cuda"), [tiny.with_sampler(request(), lambda step: step.tokens * 0 + 9999)]
        )


def noisy(step):
    """As published samplers do, it draws from torch's own generator, and says "cuda" for the logits' device."""
    return (step.logits + 40 * torch.rand(step.logits.shape, device="cuda")).argmax(-1)


def check_seeded(engine):
    generators = torch.cuda.default_generators
    before = [generator.get_state().tolist() for generator in generators]
    requests = [tiny.with_sampler(replace(request(), seed=seed), noisy) for seed in (0, 1)]

    first, other, again = (answer.trace.tokens for answer in tiny.answers(engine, [*requests, requests[0]]))
    assert first == again == tiny.answers(engine, requests[:1])[0].trace.tokens != other
    assert [generator.get_state().tolist() for generator in generators] == before


def test_draws_on_the_card_follow_the_requests_seed(gpu):
    check_seeded(tiny.engine("llada", device="cuda"))


def test_draws_on_a_card_that_is_not_the_models_first_do_too(gpu):
    check_seeded(tiny.engine("llada", device="cpu,cuda:0", model_parallel=True))


def test_draws_under_model_parallel_do_too():
    with stand_in_card.cards(2):
        check_seeded(tiny.engine("llada", device="cuda", model_parallel=True))
