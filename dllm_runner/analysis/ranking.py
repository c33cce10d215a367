"""The best of several candidates on one score, and those that the documents cannot tell from it."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dllm_runner.analysis.headlines import with_shared_headlines
from dllm_runner.analysis.pairing import Difference, Side, difference_of_means
from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scores import headline_tasks, higher_is_better, is_finished, metrics_of
from dllm_runner.analysis.statistics import Interval, unpaired_mean_interval

Candidate = Sequence[Side]  # One run, or several whose scores are averaged.

# `better` is possible where the best was scored on other documents too.
AS_GOOD = ("best", "identical", "within noise", "better")


class Standing(NamedTuple):
    verdict: str  # "best", or against the best.
    gap: Interval | None

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "gap_interval": self.gap and list(self.gap)}


def rank(candidates: Sequence[Candidate], task: str, metric: str, costs: Sequence[float] = ()) -> list[Standing]:
    """Every run must have the score. A tie goes to the lowest cost, or else to the first."""
    higher_wins = higher_is_better(candidates[0][0].results, task, metric) is not False
    means = [round(fmean(_values(candidate, task, metric)), 12) for candidate in candidates]
    best = max(range(len(means)), key=lambda i: (means[i] if higher_wins else -means[i], -costs[i] if costs else 0))
    standings = []
    for number, candidate in enumerate(candidates):
        change = gap_between(candidates[best], candidate, task, metric)
        standings.append(Standing("best" if number == best else change.verdict(higher_wins), change.interval))
    return standings


def gap_between(best: Candidate, other: Candidate, task: str, metric: str) -> Difference:
    """Its interval covers that over documents and, where both have several runs, that over the runs."""
    change = difference_of_means(best, other, task, metric)
    assert change is not None  # Both have a score.
    over_runs = unpaired_mean_interval(_values(best, task, metric), _values(other, task, metric))
    return change.widened(over_runs)


def headline_metrics(runs: Sequence[Run]) -> dict[str, str]:
    """By task, the headline metric that the runs share, or else that of the first run that has the task."""
    metrics: dict[str, str] = {}
    for run in with_shared_headlines(runs):
        for task in headline_tasks(run.results):
            metrics.setdefault(task, metrics_of(run.results, task)[0])
    return metrics


def has_finished(run: Run, task: str, metric: str) -> bool:
    return run.results["results"].get(task, {}).get(metric) is not None and is_finished(run.results, task)


def _values(candidate: Candidate, task: str, metric: str) -> list[float]:
    return [side.results["results"][task][metric] for side in candidate]
