"""The engine against what the authors' own code makes of the tiny models."""

import math
import statistics

import pytest

from tests import tiny

MODELS = [(family, flag) for family in tiny.FAMILIES for flag in (False, True)]
each_placement = pytest.mark.parametrize(
    ("batch_size", "device"),
    [pytest.param(1, "cpu", marks=pytest.mark.slow), (16, "cpu"), pytest.param(None, "cuda", marks=pytest.mark.cuda)],
)


def assert_follows_the_reference(answer, case):
    pairs = zip(answer.trace.tokens, case["canvas"], strict=True)
    assert all(ours in (theirs, None) for ours, theirs in pairs), case
    assert answer.cost.forward_passes + answer.cost.shared_passes <= case.get("reference_passes", math.inf)


@pytest.mark.parametrize(("family", "with_adaptor"), MODELS)
@each_placement
def test_generation(family, with_adaptor, batch_size, device):
    cases = tiny.cases("generation", family, with_adaptor)
    answers = tiny.answers(tiny.engine(family, with_adaptor, batch_size, device=device), map(tiny.generation, cases))

    assert cases
    for case, answer in zip(cases, answers, strict=True):
        assert answer.text == case["reply"], case
        assert_follows_the_reference(answer, case)


@each_placement
def test_dreams_caches_are_fast_dllms(batch_size, device):
    cases = tiny.read_lines(tiny.TINY / "expected" / "dream-cached.jsonl")
    answers = tiny.answers(tiny.engine("dream", False, batch_size, device=device), map(tiny.generation, cases))

    assert len(cases) == 36
    for case, answer in zip(cases, answers, strict=True):
        assert_follows_the_reference(answer, case)


@pytest.mark.parametrize(("family", "with_adaptor"), [*MODELS, ("a2d-qwen3", False), ("llada-moe", False)])
@each_placement
def test_exact_likelihood(family, with_adaptor, batch_size, device):
    cases = tiny.cases("likelihood", family, with_adaptor)
    requests = [tiny.likelihood(case, mc_num=2 ** len(case["target_ids"]) - 1, check_greedy=True) for case in cases]
    answers = tiny.answers(tiny.engine(family, with_adaptor, batch_size, device=device), requests)

    assert cases
    for case, answer in zip(cases, answers, strict=True):
        assert answer.loglikelihood == pytest.approx(case["exact"], abs=1e-3), case
        assert (answer.is_greedy, answer.finish_reason) == (case["is_greedy"], "exact"), case


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_estimates_are_less_noisy_than_the_published_ones(family):
    cases = [case for case in tiny.cases("likelihood", family, False) if len(case["target_ids"]) > 7]
    ratios = []
    for case in cases:
        requests = [tiny.likelihood(case, mc_num=128, check_greedy=True, seed=seed) for seed in range(6)]
        answers = tiny.answers(tiny.engine(family), requests, together=True)
        assert {(answer.is_greedy, answer.finish_reason) for answer in answers} == {(case["is_greedy"], "estimated")}
        ratios += [((answer.loglikelihood - case["exact"]) / case["reference_sd_128"]) ** 2 for answer in answers]

    assert 0 < statistics.mean(ratios) < 1
