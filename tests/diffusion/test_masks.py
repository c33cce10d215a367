import math
from collections import Counter

import numpy as np
import pytest

from dllm_runner.diffusion.masks import plan_masks


def estimate(plan, log_probability):
    return sum(weight * log_probability(mask, at) for mask, weights in plan.items() for at, weight in weights.items())


@pytest.mark.parametrize("budget", [1, 2, 3, 6, 9, 14, 21, 30])
def test_every_mask_and_position_gets_its_exact_weight_on_average(budget):
    """That is unbiasedness for any model at all."""
    length, runs, rng = 5, 1500, np.random.default_rng(0)
    totals, squares = Counter(), Counter()
    for _ in range(runs):
        for mask, weights in plan_masks(length, budget, rng).items():
            for position, weight in weights.items():
                totals[mask, position] += weight
                squares[mask, position] += weight**2

    assert len(totals) == length * 2 ** (length - 1)
    for (mask, position), total in totals.items():
        mean = total / runs
        error = math.sqrt(max(squares[mask, position] / runs - mean**2, 0) / runs)
        assert abs(mean - 1 / (len(mask) * math.comb(length, len(mask)))) <= 4.5 * error + 1e-9


@pytest.mark.parametrize("length", [1, 2, 7, 8, 11, 12, 64, 65, 200, 1024])
@pytest.mark.parametrize("budget", [1, 2, 5, 128])
def test_a_plan_keeps_to_its_budget_and_scores_only_masks(length, budget):
    plan = plan_masks(length, budget, np.random.default_rng(length))

    assert len(plan) <= budget
    assert all(weights.keys() <= mask for mask, weights in plan.items())
    assert estimate(plan, lambda *_: 1) == pytest.approx(length)


@pytest.mark.parametrize("length", [9, 30])
def test_effects_between_pairs_of_tokens_leave_no_noise(length):
    effects = np.random.default_rng(0).normal(size=(length, length))

    def log_probability(mask, position):
        return sum(effects[position, other] for other in mask)

    exact = (effects.sum() + effects.trace()) / 2  # Another token is still masked half of the time.
    for seed in range(3):
        assert estimate(plan_masks(length, 128, np.random.default_rng(seed)), log_probability) == pytest.approx(exact)


@pytest.mark.parametrize("budget", [16, 128])
@pytest.mark.parametrize("place", [0, 15, 30])
def test_answers_of_unequal_length_share_the_noise_of_their_common_tokens(budget, place):
    """In this model a token's log-probability hangs on which of the four nearest tokens are masked."""
    common = list(range(30))
    answers = ([*common[:place], *words, *common[place:]] for words in ((30, 31), (32,)))
    effects = np.random.default_rng(0).normal(size=(33, 2, 2, 2, 2))

    def likelihood(answer, seed):
        def log_probability(mask, at):
            return effects[answer[at], *(int(at + offset in mask) for offset in (-2, -1, 1, 2))]

        return estimate(plan_masks(len(answer), budget, np.random.default_rng(seed)), log_probability)

    first, second = (np.array([likelihood(answer, seed) for seed in range(200)]) for answer in answers)
    assert (first - second).var() < (first.var() + second.var()) / 1.2  # Independent orders would give 1.
