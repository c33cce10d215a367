"""One score of two runs, worked out again on the documents that both have."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dllm_runner.analysis import statistics
from dllm_runner.analysis.runs import Results, Run, Sample
from dllm_runner.analysis.scores import read_score, subtasks_of
from dllm_runner.analysis.statistics import Interval, Values

Documents = dict[str, dict[int, Sample]]  # By task, then by doc_id.
Shared = dict[str, set[int]]  # By task, the ids of the documents that may be paired.


class Side(NamedTuple):
    """One of the two runs, with its samples in memory."""

    results: Results
    documents: Documents


@dataclass(frozen=True)
class Difference:
    baseline: float
    other: float
    interval: Interval | None  # Of `other - baseline`.
    method: str
    documents: int | None = None  # None when the runs could not be paired.
    changed: int | None = None  # Documents whose value differs.
    gained: int | None = None
    lost: int | None = None

    def verdict(self, higher_wins: bool | None) -> str:
        if self.changed is not None and self.changed < statistics.FEWEST_CHANGES:
            return "within noise" if self.changed else "identical"
        if self.interval is None:
            return "not tested"
        if self.interval.holds(0):
            return "within noise"
        rose = self.interval.low > 0
        if higher_wins is None:
            return "higher" if rose else "lower"
        return "better" if rose == higher_wins else "worse"

    def widened(self, other: Interval | None) -> "Difference":
        if self.interval is None or other is None:
            return self
        return replace(self, interval=Interval(min(self.interval.low, other.low), max(self.interval.high, other.high)))


def load_side(run: Run, fields: Sequence[str] = ()) -> Side:
    documents: Documents = {}
    for sample in run.samples():
        kept = {field: sample[field] for field in fields} or sample
        documents.setdefault(sample["task"], {})[sample["doc_id"]] = kept
    return Side(run.results, documents)


def load_metrics(run: Run) -> Side:
    """Without prompts and replies, so that many runs fit in memory."""
    return load_side(run, ("doc", "metrics"))


def shared_documents(baseline: Side, other: Side) -> Shared:
    """By task, the ids whose documents agree in the fields that both runs have. A task may add fields of its own."""
    return {
        task: {i for i in ours.keys() & theirs.keys() if _agree(ours[i]["doc"], theirs[i]["doc"])}
        for task, ours in baseline.documents.items()
        if (theirs := other.documents.get(task))
    }


def _agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return all(a[field] == b[field] for field in a.keys() & b.keys())


class _Formula(NamedTuple):
    """A score as `finish(sum of numerators / sum of denominators)`, which covers most of lm-eval's."""

    terms: Callable[[Any], tuple[float, float]]  # From one document's value.
    finish: Callable[[Any], Any] = lambda ratio: ratio


_MEAN = _Formula(lambda value: (value, 1))
_FORMULAS = {  # By the name of the aggregation.
    "mean": _MEAN,
    "perplexity": _Formula(_MEAN.terms, lambda ratio: np.exp(-ratio)),
    "weighted_perplexity": _Formula(tuple, lambda ratio: np.exp(-ratio)),
    "bits_per_byte": _Formula(tuple, lambda ratio: -ratio / math.log(2)),
    "agg_inst_level_acc": _Formula(lambda checks: (sum(checks), len(checks))),  # IFEval's
}
_NO_FORMULA = ("median", "f1", "matthews_corrcoef")  # Their values could fit one by chance.


@dataclass(frozen=True)
class _Aggregation:
    """How the documents make up a score. The right one is that which reproduces the reported score."""

    parts: tuple[tuple[str, str], ...]  # Task and metric.
    formula: _Formula
    by_size: bool  # Every document weighs the same; otherwise every part does.

    def terms(self, documents: Documents, ids: dict[str, list[int]]) -> Values:
        """[documents, 2]"""
        by_task: dict[str, Values] = {}
        for task, metric in self.parts:
            terms = np.array([self.formula.terms(documents[task][i]["metrics"][metric]) for i in ids[task]], float)
            by_task[task] = by_task.get(task, 0) + terms.reshape(len(terms), 2) / (
                1 if self.by_size else len(terms) or 1
            )
        return np.concatenate(list(by_task.values()))

    def score(self, terms: Values) -> Any:
        """[..., documents, 2] to [...]"""
        sums = terms.sum(axis=-2)
        with np.errstate(all="ignore"):
            return self.formula.finish(sums[..., 0] / sums[..., 1])

    def scored_ids(self, documents: Documents) -> dict[str, list[int]]:
        return {
            task: [i for i, sample in documents.get(task, {}).items() if sample["metrics"].get(metric) is not None]
            for task, metric in self.parts
        }

    def reproduces(self, side: Side, reported: float) -> bool:
        try:
            terms = self.terms(side.documents, self.scored_ids(side.documents))
        except (TypeError, ValueError):  # The values do not have this formula's shape.
            return False
        return math.isclose(self.score(terms), reported, rel_tol=1e-6, abs_tol=1e-9)


def difference(baseline: Side, other: Side, shared: Shared, task: str, metric: str) -> Difference | None:
    """None when either run has no finite score."""
    return _difference([baseline], [other], shared, task, metric)


def difference_of_means(baselines: Sequence[Side], others: Sequence[Side], task: str, metric: str) -> Difference | None:
    """Between two sets of runs. A document's value on each side is its mean over that side's runs."""
    first, *rest = *baselines, *others
    own = Side(first.results, {name: first.documents.get(name, {}) for name in subtasks_of(first.results, task)})
    pairs = [shared_documents(own, side) for side in rest]
    shared = {name: set.intersection(*(pair.get(name, set()) for pair in pairs)) for name in own.documents}
    return _difference(baselines, others, shared, task, metric)


def _difference(
    baselines: Sequence[Side], others: Sequence[Side], shared: Shared, task: str, metric: str
) -> Difference | None:
    sides, split = [*baselines, *others], len(baselines)
    scores = [read_score(side.results, task, metric) for side in sides]
    values = [score.value for score in scores if score.value is not None]
    if len(values) < len(sides):
        return None
    summary = sides[0].results.get("summaries", {}).get(task)
    parts = tuple(map(tuple, summary or [(subtask, metric) for subtask in subtasks_of(sides[0].results, task)]))
    for by_size, formula in product((False,) if summary else (True, False), _formulas(sides, parts)):
        aggregation = _Aggregation(parts, formula, by_size)
        if all(map(aggregation.reproduces, sides, values)):
            scored = [aggregation.scored_ids(side.documents) for side in sides]
            ids = {
                name: sorted(shared.get(name, set()).intersection(*(own[name] for own in scored))) for name, _ in parts
            }
            if any(ids.values()):
                terms = np.array([aggregation.terms(side.documents, ids) for side in sides])
                return _paired(aggregation, terms[:split].mean(axis=0), terms[split:].mean(axis=0))

    before, after, interval = fmean(values[:split]), fmean(values[split:]), None
    if all(errors := [score.stderr or 0 for score in scores]):
        # Runs on the same documents share their error, so averaging them does not shrink it.
        stderr = math.hypot(fmean(errors[:split]), fmean(errors[split:]))
        interval = statistics.stderr_interval(after - before, stderr, min(score.documents for score in scores))
    return Difference(before, after, interval, "unpaired")


def _formulas(sides: Sequence[Side], parts: tuple[tuple[str, str], ...]) -> list[_Formula]:
    """That of the recorded aggregation. Any may fit a task's own function, or a run that records none."""
    records = (side.results["metrics"].get(task, {}).get(key, {}) for side in sides for task, key in parts)
    names = {record.get("aggregation") for record in records}
    if names.intersection(_NO_FORMULA):
        return []
    return [formula for name, formula in _FORMULAS.items() if name in names] or list(_FORMULAS.values())


def _paired(aggregation: _Aggregation, before: Values, after: Values) -> Difference:
    documents = len(before)
    score = aggregation.score
    gained = lost = None
    changed = int((~np.isclose(before, after, rtol=1e-9, atol=0)).any(axis=1).sum())
    if aggregation.formula is not _MEAN or not aggregation.by_size:
        method = "paired bootstrap"
        interval = statistics.resampled_interval(lambda rows: score(after[rows]) - score(before[rows]), documents)
    elif np.isin([before[:, 0], after[:, 0]], (0, 1)).all():
        gained, lost = int((after > before).sum()), int((after < before).sum())
        method, interval = "McNemar", statistics.flips_interval(gained, lost, documents)
    else:
        method, interval = "paired t", statistics.paired_mean_interval(before[:, 0], after[:, 0])
    if changed < statistics.FEWEST_CHANGES and gained is None:
        interval = None  # Only the exact method's holds for so few.
    return Difference(float(score(before)), float(score(after)), interval, method, documents, changed, gained, lost)
