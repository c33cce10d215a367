"""A perplexity's intervals are made on the log scale."""

import math

import numpy as np
import pytest
from scipy import stats

from dllm_runner.report.checkpoints import checkpoint_curve
from dllm_runner.report.comparison import compare
from dllm_runner.results import Results

KEY = "perplexity,none"


@pytest.fixture
def lambada(make_run):
    """As release 1.0.0 wrote one, with lm-eval's resampled standard error, which is far larger than the score."""

    def make(name, mean, spread, documents=40):
        likelihoods = np.random.default_rng(documents + mean).normal(-mean, spread, documents)
        score = math.exp(-likelihoods.mean())
        results = {"lambada": {KEY: score, "perplexity_stderr,none": 50 * score}}
        described = {"lambada": {KEY: {"scale": "number", "aggregation": "perplexity"}}}
        more = {"results": results, "metrics": described, "higher_is_better": {"lambada": {"perplexity": False}}}
        return make_run(name, {"lambada": likelihoods.tolist()}, metric=KEY, **more), likelihoods

    return make


def test_the_interval_is_that_of_the_mean_log_likelihood(lambada):
    folder, likelihoods = lambada("wild", 66, 30)
    expected = np.exp(stats.ttest_1samp(-likelihoods, 0).confidence_interval())
    assert Results.load(folder).tasks["lambada"].score(KEY).interval == pytest.approx(tuple(expected))

    (folder / "samples.jsonl").unlink()
    score = Results.load(folder).tasks["lambada"].score(KEY)
    assert 1 <= score.interval.low < score.value < score.interval.high
    assert score.interval.low * score.interval.high == pytest.approx(score.value**2)


def test_a_perplexity_per_word_has_an_interval_too(make_run):
    generator = np.random.default_rng(0)
    words = generator.integers(50, 500, 200)
    pairs = np.stack([-words * generator.normal(3, 0.5, 200), words], axis=1)

    def perplexity(rows):
        return np.exp(-np.sum(rows, axis=-2)[..., 0] / np.sum(rows, axis=-2)[..., 1])

    folder = make_run(
        "text", {"text": pairs.tolist()}, metric="word_perplexity,none", total=lambda rows: float(perplexity(rows))
    )
    resampled = np.percentile(perplexity(pairs[generator.integers(0, 200, (2000, 200))]), [2.5, 97.5])
    interval = Results.load(folder).tasks["text"].score("word_perplexity,none").interval
    assert interval == pytest.approx(tuple(resampled), rel=0.01)


@pytest.mark.parametrize("paired", [True, False])
def test_many_orders_of_magnitude_are_not_within_noise(lambada, paired):
    runs = [lambada("good", 8, 3)[0], lambada("wild", 66, 30)[0]]
    if not paired:
        (runs[1] / "samples.jsonl").unlink()
    assert [point["verdict"] for point in checkpoint_curve(dict(enumerate(runs)))["tasks"]["lambada"]["points"]] == [
        "best",
        "worse",
    ]
    (score,) = compare(runs)["comparisons"][0]["scores"]
    assert 0 < score["interval"][0] < score["difference"] < score["interval"][1]
    (score,) = compare(runs[::-1])["comparisons"][0]["scores"]
    assert score["verdict"] == "better"


def test_nor_are_they_on_a_handful_of_documents(lambada):
    runs = [lambada("good", 8, 3, documents=4)[0], lambada("wild", 66, 30, documents=4)[0]]
    assert checkpoint_curve(dict(enumerate(runs)))["tasks"]["lambada"]["points"][1]["verdict"] == "too few to tell"
