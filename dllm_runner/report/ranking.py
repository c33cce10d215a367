"""Ranks candidates on one score: the best, and those that the documents cannot tell from the best."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dllm_runner.report.pairing import TOO_FEW, Difference, difference
from dllm_runner.report.run_sets import with_shared_headlines
from dllm_runner.report.statistics import FEWEST_DOCUMENTS, change_from_log_ratio, unpaired_mean_interval
from dllm_runner.results import Results
from dllm_runner.results.scores import Interval

Candidate = Sequence[Results]  # One run, or several whose scores are averaged.

# A candidate can be `better` than the best on the documents that they share, if the best was scored on others too.
AS_GOOD = ("best", "identical", "within noise", "better")


class Standing(NamedTuple):
    verdict: str  # "best", or how it compares with the best.
    gap: Interval | None
    documents_to_settle: int | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "gap_interval": self.gap and list(self.gap),
            "documents_to_settle": self.documents_to_settle,
        }


def rank(candidates: Sequence[Candidate], task: str, metric: str, costs: Sequence[float] = ()) -> list[Standing]:
    """Every run must have the score. A tie goes to the lowest cost, or else to the first candidate."""
    higher_wins = candidates[0][0].tasks[task].higher_wins(metric) is not False
    means = [round(fmean(_values(candidate, task, metric)), 12) for candidate in candidates]
    best = max(range(len(means)), key=lambda i: (means[i] if higher_wins else -means[i], -costs[i] if costs else 0))
    standings = []
    for number, candidate in enumerate(candidates):
        change = gap_between(candidates[best], candidate, task, metric)
        verdict = "best" if number == best else change.verdict(higher_wins)
        if verdict == "identical" and change.size < FEWEST_DOCUMENTS:  # Agreeing on so few is no reason to choose it.
            verdict = TOO_FEW
        standings.append(Standing(verdict, change.interval, change.documents_to_settle))
    return standings


def gap_between(best: Candidate, other: Candidate, task: str, metric: str) -> Difference:
    """The gap's interval covers the noise of the documents and, where both have several runs, that of the runs."""
    change = difference(best, other, task, metric)
    assert change is not None  # Both have a score.
    before, after = _values(best, task, metric), _values(other, task, metric)
    if best[0].tasks[task].score(metric).log_stderr is None:
        return change.widened(unpaired_mean_interval(before, after))
    log_ratio = unpaired_mean_interval(list(map(math.log, before)), list(map(math.log, after)))
    return change.widened(change_from_log_ratio(change.baseline, log_ratio))


def is_undecided(verdicts: Collection[str]) -> bool:
    """Whether the documents are too few to recommend any candidate. `verdicts` come from `rank`."""
    return TOO_FEW in verdicts and not any(verdict in AS_GOOD for verdict in verdicts if verdict != "best")


def headline_metrics(runs: Sequence[Results]) -> dict[str, str]:
    """By task, the headline metric that the runs share, or else that of the first run that has the task."""
    metrics: dict[str, str] = {}
    for run in with_shared_headlines(runs):
        for task in run.headline_tasks:
            metrics.setdefault(task.name, task.keys[0])
    return metrics


def has_finished(run: Results, task: str, metric: str) -> bool:
    """Whether a run can be ranked on a task: it has the score, on all the documents that were asked for."""
    return run.task(task).value(metric) is not None and run.task(task).finished


def _values(candidate: Candidate, task: str, metric: str) -> list[float]:
    return [run.tasks[task].values[metric] for run in candidate]
