"""The difference in one score between runs, worked out on the documents that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dllm_runner.report import statistics
from dllm_runner.report.statistics import Floats
from dllm_runner.results import Results, Sample, Score, TaskResults
from dllm_runner.results.scores import Interval, ratio_stderr, stderr_interval

TOO_FEW = "too few to tell"

Parts = Sequence[tuple[str, str]]  # The tasks and metrics that make up a score.


@dataclass(frozen=True)
class Difference:
    baseline: float
    other: float
    interval: Interval | None  # The 95% interval of `other - baseline`.
    method: str
    size: int  # The number of paired documents, or without pairing the number in the smaller run.
    changed: int | None = None  # Documents whose value differs. None when the runs could not be paired.
    gained: int | None = None
    lost: int | None = None
    needed: int | None = None  # About how many documents would show a true difference of this size.

    @property
    def documents(self) -> int | None:
        """The number of paired documents, or None without pairing."""
        return None if self.changed is None else self.size

    @property
    def is_significant(self) -> bool:
        enough_changed = self.changed is None or self.changed >= statistics.FEWEST_CHANGES
        return enough_changed and self.interval is not None and not self.interval.holds(0)

    @property
    def documents_to_settle(self) -> int | None:
        return None if self.is_significant else self.needed

    def verdict(self, higher_wins: bool | None) -> str:
        if self.changed == 0:
            return "identical"
        if self.is_significant:
            rose = self.other > self.baseline
            if higher_wins is None:
                return "higher" if rose else "lower"
            return "better" if rose == higher_wins else "worse"
        is_tested = self.interval is not None or (self.changed or math.inf) < statistics.FEWEST_CHANGES
        # If the documents cannot even tell a score from half of it, "within noise" would say nothing.
        low, high = sorted([self.baseline, self.other])
        if self.size < statistics.FEWEST_DOCUMENTS or (is_tested and 0 <= 2 * low <= high > 0):
            return TOO_FEW
        return "within noise" if is_tested else "not tested"

    def widened(self, other: Interval | None) -> "Difference":
        """Widens the interval to cover one over seeds. More documents cannot settle what only the seeds leave open."""
        if self.interval is None or other is None:
            return self
        interval = Interval(min(self.interval.low, other.low), max(self.interval.high, other.high))
        return replace(self, interval=interval, needed=self.documents_to_settle)


def shared_documents(runs: Sequence[Results], tasks: Iterable[str]) -> dict[str, set[int]]:
    """By task, the ids that stand for the same document in every run. A task that lacks samples is left out."""
    shared = {}
    for task in tasks:
        first, *rest = (run.documents.get(task, {}) for run in runs)
        if first and all(rest):
            shared[task] = {i for i in first if all(i in own and _same_document(first[i], own[i]) for own in rest)}
    return shared


def _same_document(ours: Sample, theirs: Sample) -> bool:
    """Only the fields that both have count, since a task may add fields of its own."""
    return all(ours["doc"][field] == theirs["doc"][field] for field in ours["doc"].keys() & theirs["doc"].keys())


class _Formula(NamedTuple):
    """A score as `finish(sum of numerators / sum of denominators)`, which covers most of lm-eval's metrics."""

    terms: Callable[[Any], tuple[float, float]]  # Turns a document's value into its numerator and denominator.
    finish: Callable[[Any], Any] = lambda ratio: ratio


_MEAN = _Formula(lambda value: (value, 1))
FORMULAS = {  # By the name of the aggregation.
    "mean": _MEAN,
    "ratio_of_sums": _Formula(tuple),  # A loss: nats over tokens.
    "perplexity": _Formula(_MEAN.terms, lambda ratio: np.exp(-ratio)),
    "weighted_perplexity": _Formula(tuple, lambda ratio: np.exp(-ratio)),
    "bits_per_byte": _Formula(tuple, lambda ratio: -ratio / math.log(2)),
    "agg_inst_level_acc": _Formula(lambda checks: (sum(checks), len(checks))),  # IFEval's
}
_NO_FORMULA = ("median", "f1", "matthews_corrcoef")  # Their scores could match a formula by chance.


@dataclass(frozen=True)
class _Aggregation:
    """A guess at how the documents make up a score. A guess is right if it reproduces the reported score."""

    parts: Parts
    formula: _Formula
    by_size: bool  # If true, every document weighs the same. Otherwise every part does.

    def terms(self, run: Results, ids: dict[str, list[int]]) -> Floats:
        """Each document's numerator and denominator, as [documents, 2]."""
        by_task: dict[str, Floats] = {}
        for task, metric in self.parts:
            values = (run.documents[task][i]["metrics"][metric] for i in ids[task])
            terms = np.array(list(map(self.formula.terms, values)), float).reshape(len(ids[task]), 2)
            by_task[task] = by_task.get(task, 0) + terms / (1 if self.by_size else len(terms) or 1)
        return np.concatenate(list(by_task.values()))

    def score(self, terms: Floats) -> Any:
        """Turns terms of shape [..., documents, 2] into scores of shape [...]."""
        sums = terms.sum(axis=-2)
        with np.errstate(all="ignore"):
            return self.formula.finish(sums[..., 0] / sums[..., 1])

    def scored_ids(self, run: Results) -> dict[str, list[int]]:
        return {
            task: [i for i, line in run.documents.get(task, {}).items() if line["metrics"].get(metric) is not None]
            for task, metric in self.parts
        }

    def reproduces(self, run: Results, reported: float) -> bool:
        try:
            terms = self.terms(run, self.scored_ids(run))
        except (TypeError, ValueError):  # The values do not have this formula's shape.
            return False
        return math.isclose(self.score(terms), reported, rel_tol=1e-6, abs_tol=1e-9)


def difference(baselines: Sequence[Results], others: Sequence[Results], task: str, metric: str) -> Difference | None:
    """None when some run has no finite score. Where a side has several runs, a document's value is their mean."""
    runs, split = [*baselines, *others], len(baselines)
    values = [value for run in runs if (value := run.task(task).value(metric)) is not None]
    if len(values) < len(runs):
        return None
    first = runs[0].tasks[task]
    parts = [(name, key) for name, key in first.averaged] or [(subtask.name, metric) for subtask in first.subtasks]
    shared = shared_documents(runs, [name for name, _ in parts])
    for by_size, formula in product((False,) if first.averaged else (True, False), _formulas(runs, parts)):
        aggregation = _Aggregation(parts, formula, by_size)
        if all(map(aggregation.reproduces, runs, values)):
            scored = list(map(aggregation.scored_ids, runs))
            ids = {
                name: sorted(shared.get(name, set()).intersection(*(own[name] for own in scored))) for name, _ in parts
            }
            if any(ids.values()):
                terms = np.array([aggregation.terms(run, ids) for run in runs])
                return _paired(aggregation, terms[:split].mean(axis=0), terms[split:].mean(axis=0))

    scores = [run.tasks[task].score(metric) for run in runs]
    return _unpaired(scores[:split], scores[split:])


def aggregation_of(task: TaskResults, metric: str) -> str | None:
    """The name in `FORMULAS` of the formula that makes this score from its documents' values, if there is one."""
    parts, value = [(subtask.name, metric) for subtask in task.subtasks], task.value(metric)
    candidates = _formulas([task.run], parts) if value is not None and not task.averaged else []
    for (name, formula), by_size in product(FORMULAS.items(), (True, False)):
        if formula in candidates and _Aggregation(parts, formula, by_size).reproduces(task.run, value or 0):
            return name
    return None


def _unpaired(baselines: Sequence[Score], others: Sequence[Score]) -> Difference:
    """Uses the standard errors. Runs on the same documents share their error, so averaging them does not shrink it."""
    size = min(score.documents for score in (*baselines, *others))
    before, after = (fmean(score.value or 0 for score in side) for side in (baselines, others))
    on_log_scale = all(score.log_stderr for score in (*baselines, *others))
    errors = [
        [(score.log_stderr if on_log_scale else score.stderr) or 0 for score in side] for side in (baselines, others)
    ]
    if not all(map(all, errors)):
        return Difference(before, after, None, "unpaired", size)
    change, stderr = math.log(after / before) if on_log_scale else after - before, math.hypot(*map(fmean, errors))
    interval = stderr_interval(change, stderr, size)
    interval = statistics.change_from_log_ratio(before, interval) if on_log_scale else interval
    return Difference(
        before, after, interval, "unpaired", size, needed=statistics.documents_to_settle(change, stderr, size)
    )


def _formulas(runs: Sequence[Results], parts: Parts) -> list[_Formula]:
    """The formula of the recorded aggregation. For a task's own function, or with no record, all are candidates."""
    names = {kind["aggregation"] for run in runs for task, key in parts if (kind := run.task(task).metrics.get(key))}
    if names.intersection(_NO_FORMULA):
        return []
    return [formula for name, formula in FORMULAS.items() if name in names] or list(FORMULAS.values())


def _paired(aggregation: _Aggregation, before: Floats, after: Floats) -> Difference:
    documents, score = len(before), aggregation.score
    gained = lost = None
    changed = int((~np.isclose(before, after, rtol=1e-9, atol=0)).any(axis=1).sum())
    if aggregation.formula is not _MEAN or not aggregation.by_size:
        # A perplexity needs no log scale here: a percentile interval excludes zero on both scales, or on neither.
        method = "paired bootstrap"
        interval = statistics.resampled_interval(lambda rows: score(after[rows]) - score(before[rows]), documents)
    elif np.isin([before[:, 0], after[:, 0]], (0, 1)).all():
        gained, lost = int((after > before).sum()), int((after < before).sum())
        method, interval = "McNemar", statistics.flips_interval(gained, lost, documents)
    else:
        method, interval = "paired t", statistics.paired_mean_interval(before[:, 0], after[:, 0])
    if changed < statistics.FEWEST_CHANGES and gained is None:
        interval = None  # With so few changes, only McNemar's exact interval is valid.

    changes = np.stack([after[:, 0] - before[:, 0], before[:, 1]], axis=1)  # A document weighs alike in both runs.
    change, stderr = changes[:, 0].sum() / changes[:, 1].sum(), ratio_stderr(changes) or 0
    for_enough_changes = documents * statistics.FEWEST_CHANGES / max(changed, 1)
    needed = statistics.documents_to_settle(change, stderr, documents, for_enough_changes)
    return Difference(
        float(score(before)), float(score(after)), interval, method, documents, changed, gained, lost, needed
    )
