"""One score of two runs, worked out again on the documents that both have."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dllm_runner.analysis import statistics
from dllm_runner.analysis.runs import Results, Sample
from dllm_runner.analysis.scores import read_score, subtasks_of
from dllm_runner.analysis.statistics import Interval, Values

Documents = dict[str, dict[int, Sample]]  # By task, then by doc_id.


class Side(NamedTuple):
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


class _Formula(NamedTuple):
    """A score as `finish(sum of numerators / sum of denominators)`, which covers most of lm-eval's."""

    terms: Callable[[Any], tuple[float, float]]  # From one document's value.
    finish: Callable[[Any], Any] = lambda ratio: ratio


def _one(value: Any) -> tuple[float, float]:
    return float(value), 1.0


def _pair(value: Any) -> tuple[float, float]:
    loglikelihood, length = value
    return float(loglikelihood), float(length)


_MEAN = _Formula(_one)
_FORMULAS = (
    _MEAN,
    _Formula(_one, lambda ratio: np.exp(-ratio)),  # perplexity
    _Formula(_pair, lambda ratio: np.exp(-ratio)),  # word_perplexity, byte_perplexity
    _Formula(_pair, lambda ratio: -ratio / math.log(2)),  # bits_per_byte
    _Formula(lambda checks: (sum(checks), len(checks))),  # IFEval's instruction level
)


@dataclass(frozen=True)
class _Aggregation:
    """How the documents make up a score. Results do not record it, so it is found by trial."""

    parts: tuple[tuple[str, str], ...]  # Task and metric.
    formula: _Formula
    by_size: bool  # Every document weighs the same; otherwise every part does.

    def terms(self, documents: Documents, ids: dict[str, list[int]]) -> Values:
        """[documents, 2]"""
        by_task: dict[str, Values] = {}
        for task, metric in self.parts:
            terms = np.array([self.formula.terms(documents[task][i]["metrics"][metric]) for i in ids[task]], float)
            by_task[task] = by_task.get(task, 0) + terms.reshape(-1, 2) / (1 if self.by_size else len(terms) or 1)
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


def difference(baseline: Side, other: Side, shared: dict[str, set[int]], task: str, metric: str) -> Difference | None:
    """None when either run has no finite score. `shared` holds, by task, the documents that may be paired."""
    before, after = (read_score(side.results, task, metric) for side in (baseline, other))
    if before.value is None or after.value is None:
        return None
    summary = baseline.results.get("summaries", {}).get(task)
    parts = tuple(map(tuple, summary or [(leaf, metric) for leaf in subtasks_of(baseline.results, task)]))
    for by_size in (False,) if summary else (True, False):
        for formula in _FORMULAS:
            aggregation = _Aggregation(parts, formula, by_size)
            if aggregation.reproduces(baseline, before.value) and aggregation.reproduces(other, after.value):
                ours, theirs = (aggregation.scored_ids(baseline.documents), aggregation.scored_ids(other.documents))
                ids = {leaf: sorted(shared.get(leaf, set()).intersection(ours[leaf], theirs[leaf])) for leaf in ours}
                if any(ids.values()):
                    return _paired(
                        aggregation, aggregation.terms(baseline.documents, ids), aggregation.terms(other.documents, ids)
                    )

    interval = None
    if before.stderr and after.stderr:
        interval = statistics.stderr_interval(
            after.value - before.value, math.hypot(before.stderr, after.stderr), min(before.documents, after.documents)
        )
    return Difference(before.value, after.value, interval, "unpaired")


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
