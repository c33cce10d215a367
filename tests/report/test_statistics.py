import numpy as np
import pytest
from scipy import stats

from dllm_runner.report.statistics import flips_interval
from dllm_runner.report.tradeoff import aup
from dllm_runner.results import Scale, Score


@pytest.mark.parametrize("documents", [14, 1319])
def test_the_interval_leaves_out_zero_exactly_when_mcnemars_test_is_significant(documents):
    for gained in range(1, 13):
        for lost in range(3):
            significant = stats.binomtest(gained, gained + lost).pvalue < 0.05
            assert flips_interval(gained, lost, documents).holds(0) != significant, (gained, lost)


@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.0), (0.2, 0.1), (0.3, 0.3), (0.85, 0.05)])
def test_the_interval_holds_the_true_change_95_times_in_100(gain, loss):
    documents = 12
    outcomes = [(g, lo, documents - g - lo) for g in range(documents + 1) for lo in range(documents + 1 - g)]
    chances = stats.multinomial.pmf(outcomes, documents, [gain, loss, 1 - gain - loss])
    likely = [(outcome, chance) for outcome, chance in zip(outcomes, chances, strict=True) if chance > 1e-4]
    assert sum(chance for (g, lo, _), chance in likely if flips_interval(g, lo, documents).holds(gain - loss)) >= 0.95


def test_on_many_documents_the_interval_is_no_wider_than_it_need_be():
    changes = np.repeat([1, -1, 0], [700, 600, 12_742])
    expected = stats.ttest_1samp(changes, 0).confidence_interval()
    assert flips_interval(700, 600, len(changes)) == pytest.approx(expected, abs=1e-4)


def test_a_share_has_wilsons_interval_and_other_scores_students():
    def score(value, stderr, scale, aggregation):
        return Score("t", "m,none", value, stderr, 10, (), scale, aggregation)

    for right in (0, 3, 10):
        expected = stats.binomtest(right, 10).proportion_ci(method="wilson")
        assert score(right / 10, 0.0, Scale.SHARE, "mean").interval == pytest.approx(expected)
    assert score(30.0, 2.0, Scale.NUMBER, "bleu").interval == pytest.approx(stats.t.interval(0.95, 9, 30, 2))
    assert score(30.0, None, Scale.NUMBER, "weighted_perplexity").interval is None
    assert score(0.5, 0.1, Scale.SHARE, "f1").interval == pytest.approx(stats.t.interval(0.95, 9, 0.5, 0.1))


@pytest.mark.parametrize(
    ("tpf", "accuracy", "y_max", "alpha", "expected"),
    [
        ((1, 2, 4), (80, 80, 80), 80, 3, 320.0),
        ((1, 3, 6), (75, 74, 71), 78, 3, 381.80895690015757),
        ((6, 1, 3), (71, 75, 74), 78, 1, 420.2807613470614),
        ((1, 2, 3, 4), (70, 60, 69, 68), 70, 3, 270.3651121953165),
        ((1,), (72.6,), 74.1, 3, 72.6),
    ],
)
def test_aup_equals_d3llms(tpf, accuracy, y_max, alpha, expected):
    assert aup(zip(tpf, accuracy, strict=True), y_max, alpha) == pytest.approx(expected, rel=1e-12)
