"""The best of several candidates on one score, and those that the documents cannot tell from it."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dllm_runner.analysis.headlines import with_shared_headlines
from dllm_runner.analysis.pairing import TOO_FEW, Difference, Side, difference_of_means
from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scores import headline_tasks, higher_is_better, is_finished, metrics_of, read_score
from dllm_runner.analysis.statistics import FEWEST_DOCUMENTS, Interval, change_from_log_ratio, unpaired_mean_interval

Candidate = Sequence[Side]  # One run, or several whose scores are averaged.

# `better` is possible where the best was scored on other documents too.
AS_GOOD = ("best", "identical", "within noise", "better")


class Standing(NamedTuple):
    verdict: str  # "best", or against the best.
    gap: Interval | None
    documents_to_settle: int | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "gap_interval": self.gap and list(self.gap),
            "documents_to_settle": self.documents_to_settle,
        }


def rank(candidates: Sequence[Candidate], task: str, metric: str, costs: Sequence[float] = ()) -> list[Standing]:
    """Every run must have the score. A tie goes to the lowest cost, or else to the first."""
    higher_wins = higher_is_better(candidates[0][0].results, task, metric) is not False
    means = [round(fmean(_values(candidate, task, metric)), 12) for candidate in candidates]
    best = max(range(len(means)), key=lambda i: (means[i] if higher_wins else -means[i], -costs[i] if costs else 0))
    standings = []
    for number, candidate in enumerate(candidates):
        change = gap_between(candidates[best], candidate, task, metric)
        verdict = "best" if number == best else change.verdict(higher_wins)
        if verdict == "identical" and change.size < FEWEST_DOCUMENTS:  # That is no ground for choosing it.
            verdict = TOO_FEW
        standings.append(Standing(verdict, change.interval, change.documents_to_settle))
    return standings


def gap_between(best: Candidate, other: Candidate, task: str, metric: str) -> Difference:
    """Its interval covers that over documents and, where both have several runs, that over the runs."""
    change = difference_of_means(best, other, task, metric)
    assert change is not None  # Both have a score.
    before, after = _values(best, task, metric), _values(other, task, metric)
    if read_score(best[0].results, task, metric).log_stderr is None:
        return change.widened(unpaired_mean_interval(before, after))
    log_ratio = unpaired_mean_interval(list(map(math.log, before)), list(map(math.log, after)))
    return change.widened(change_from_log_ratio(change.baseline, log_ratio))


def is_undecided(verdicts: Collection[str]) -> bool:
    """Whether the documents are too few to recommend any candidate. `verdicts` are those of `rank`."""
    return TOO_FEW in verdicts and not any(verdict in AS_GOOD for verdict in verdicts if verdict != "best")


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
