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
from dllm_runner.analysis.scores import Score, read_score, subtasks_of
from dllm_runner.analysis.statistics import Interval, Values

Documents = dict[str, dict[int, Sample]]  # By task, then by doc_id.
Shared = dict[str, set[int]]  # By task, the ids of the documents that may be paired.

TOO_FEW = "too few to tell"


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
    size: int  # The documents that it rests on: those that are paired, or else the smaller run's.
    changed: int | None = None  # Documents whose value differs. None when the runs could not be paired.
    gained: int | None = None
    lost: int | None = None
    needed: int | None = None  # About how many documents would show a true difference of this size.

    @property
    def documents(self) -> int | None:
        """Those that are paired."""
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
        # Documents that cannot tell a score from half of it cannot vouch for it either.
        low, high = sorted([self.baseline, self.other])
        if self.size < statistics.FEWEST_DOCUMENTS or (is_tested and 0 <= 2 * low <= high > 0):
            return TOO_FEW
        return "within noise" if is_tested else "not tested"

    def widened(self, other: Interval | None) -> "Difference":
        """To hold an interval over seeds too. More documents do not settle what only the seeds leave open."""
        if self.interval is None or other is None:
            return self
        interval = Interval(min(self.interval.low, other.low), max(self.interval.high, other.high))
        return replace(self, interval=interval, needed=self.documents_to_settle)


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

    return _unpaired(scores[:split], scores[split:])


def _unpaired(baselines: Sequence[Score], others: Sequence[Score]) -> Difference:
    """From the standard errors. Runs on the same documents share their error, so averaging them does not shrink it."""
    size = min(score.documents for score in (*baselines, *others))
    before, after = (fmean(score.value or 0 for score in side) for side in (baselines, others))
    on_log_scale = all(score.log_stderr for score in (*baselines, *others))
    errors = [
        [(score.log_stderr if on_log_scale else score.stderr) or 0 for score in side] for side in (baselines, others)
    ]
    if not all(map(all, errors)):
        return Difference(before, after, None, "unpaired", size)
    change, stderr = math.log(after / before) if on_log_scale else after - before, math.hypot(*map(fmean, errors))
    interval = statistics.stderr_interval(change, stderr, size)
    interval = statistics.change_from_log_ratio(before, interval) if on_log_scale else interval
    return Difference(
        before, after, interval, "unpaired", size, needed=statistics.documents_to_settle(change, stderr, size)
    )


def _formulas(sides: Sequence[Side], parts: tuple[tuple[str, str], ...]) -> list[_Formula]:
    """That of the recorded aggregation. Any may fit a task's own function, or a run that records none."""
    records = (side.results["metrics"].get(task, {}).get(key, {}) for side in sides for task, key in parts)
    names = {record.get("aggregation") for record in records}
    if names.intersection(_NO_FORMULA):
        return []
    return [formula for name, formula in _FORMULAS.items() if name in names] or list(_FORMULAS.values())


def _paired(aggregation: _Aggregation, before: Values, after: Values) -> Difference:
    documents, score = len(before), aggregation.score
    gained = lost = None
    changed = int((~np.isclose(before, after, rtol=1e-9, atol=0)).any(axis=1).sum())
    if aggregation.formula is not _MEAN or not aggregation.by_size:
        # A percentile interval leaves out zero on the log scale exactly when it does on this one.
        method = "paired bootstrap"
        interval = statistics.resampled_interval(lambda rows: score(after[rows]) - score(before[rows]), documents)
    elif np.isin([before[:, 0], after[:, 0]], (0, 1)).all():
        gained, lost = int((after > before).sum()), int((after < before).sum())
        method, interval = "McNemar", statistics.flips_interval(gained, lost, documents)
    else:
        method, interval = "paired t", statistics.paired_mean_interval(before[:, 0], after[:, 0])
    if changed < statistics.FEWEST_CHANGES and gained is None:
        interval = None  # Only the exact method's holds for so few.

    changes = np.stack([after[:, 0] - before[:, 0], before[:, 1]], axis=1)  # A document weighs alike in both runs.
    change, stderr = changes[:, 0].sum() / changes[:, 1].sum(), statistics.ratio_stderr(changes) or 0
    for_enough_changes = documents * statistics.FEWEST_CHANGES / max(changed, 1)
    needed = statistics.documents_to_settle(change, stderr, documents, for_enough_changes)
    return Difference(
        float(score(before)), float(score(after)), interval, method, documents, changed, gained, lost, needed
    )
