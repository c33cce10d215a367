"""Too few documents give no recommendation, and an open verdict says how many would settle it."""

import numpy as np
import pytest

from dllm_runner.report.checkpoints import checkpoint_curve
from dllm_runner.report.comparison import compare
from dllm_runner.report.comparison_views import verdict_lines
from dllm_runner.report.curve_views import curve_lines
from dllm_runner.report.paper_table import build_table
from dllm_runner.report.statistics import flips_interval
from dllm_runner.report.sweep_views import sweep_lines
from dllm_runner.report.tradeoff import Setting, tradeoffs


@pytest.fixture
def two_runs(make_run):
    """A slow run and a fast one, with so many of the documents right."""

    def make(documents, *rights):
        cost = {"forward_passes": 10, "shared_passes": 0}
        return [
            make_run(name, {"quiz": [1] * right + [0] * (documents - right)}, cost={"quiz": cost | {"seconds": time}})
            for name, right, time in zip(("slow", "fast"), rights, (9, 1), strict=True)
        ]

    return make


def sweep_of(runs):
    tasks = tradeoffs([Setting({"steps": run.name}, run) for run in runs], y_max=None)
    return tasks["quiz"], " ".join(sweep_lines({"runs": [], "tasks": tasks}))


@pytest.mark.parametrize(
    ("documents", "rights"), [(12, (5, 0)), (12, (6, 5)), (12, (6, 6)), (29, (20, 19)), (40, (5, 0)), (200, (8, 4))]
)
def test_too_few_documents_recommend_nothing(two_runs, documents, rights):
    runs = two_runs(documents, *rights)
    found, said = sweep_of(runs)
    assert (found["fastest_within_noise"], "too few to tell" in said, "fastest" in said) == (None, True, False)
    curve = checkpoint_curve(dict(enumerate(runs)))
    assert curve["tasks"]["quiz"]["within_noise"] == []
    assert not any("The best is" in line for line in curve_lines(curve))
    if rights[0] != rights[1]:
        assert "too few to tell fast from slow" in verdict_lines(compare(runs))[0]
        assert "In quiz, the documents are too few to tell which row is best." in build_table(runs).legend


def test_a_few_documents_still_show_a_large_difference(two_runs):
    found, _ = sweep_of(two_runs(12, 12, 0))
    assert [point["verdict"] for point in found["points"]] == ["best", "worse"]
    assert (found["fastest_within_noise"], found["points"][1]["documents_to_settle"]) == ("steps=slow", None)


def test_within_noise_comes_with_the_documents_that_would_settle_it(two_runs):
    runs = two_runs(100, 57, 52)
    said = "About 160 documents would settle a difference of that size."
    assert "within noise" in (line := verdict_lines(compare(runs))[0]) and line.endswith(said)
    assert said in sweep_of(runs)[1]
    lines = curve_lines(checkpoint_curve(dict(enumerate(runs))))
    assert "1: 52.0% (within noise; about 160 documents would tell)" in lines


def test_that_many_documents_settle_it_about_four_times_in_five(make_run):
    before = make_run("before", {"quiz": [0] * 14 + [1] * 86})
    after = make_run("after", {"quiz": [1] * 14 + [0] * 8 + [1] * 78})
    (score,) = compare([before, after])["comparisons"][0]["scores"]
    needed = score["documents_to_settle"]
    draws = np.random.default_rng(0).multinomial(needed, [0.14, 0.08, 0.78], 100)
    assert 0.7 <= np.mean([flips_interval(gained, lost, needed).low > 0 for gained, lost, _ in draws]) <= 0.9
