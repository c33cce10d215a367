"""One score: its scale, its 95% interval, and how its figures are written.

A score's key joins a metric and a filter, as lm-eval does: "acc,none", or "exact_match,strict-match".
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy  # It imports `stats` only when that is first used, which takes most of a second.
from numpy.typing import NDArray

CONFIDENCE = 0.95
LARGEST_LOG = 700.0  # The exponential of a much larger number overflows a float.

# lm-eval's aggregations that never give a share, even where the score lies between 0 and 1.
_NEVER_SHARES = {"perplexity", "weighted_perplexity", "bits_per_byte", "matthews_corrcoef", "brier_score"}
_NEVER_SHARES |= {"bleu", "chrf", "chrf++", "ter"}


class Interval(NamedTuple):
    low: float
    high: float

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


class Scale(StrEnum):
    SHARE = "share"  # From 0 to 1. It is written as `45.9%`, and a difference as `+1.2`, in points.
    NUMBER = "number"  # It is written as it is.

    @classmethod
    def common(cls, scales: Iterable[str]) -> "Scale":
        """A share only if all are. A metric that runs from 0 to 100 looks like a share in a run that scored 0."""
        return cls.SHARE if set(scales) == {cls.SHARE} else cls.NUMBER

    def score(self, value: float | None) -> str:
        return "n/a" if value is None else f"{value:.1%}" if self is Scale.SHARE else f"{value:.5g}"

    def figure(self, value: float) -> str:
        """A score without its percent sign, as in a paper's table."""
        return self.score(value).removesuffix("%")

    def change(self, value: float | None) -> str:
        return "n/a" if value is None else f"{100 * value:+.1f}" if self is Scale.SHARE else f"{value:+.4g}"

    def scores(self, interval: Sequence[float] | None) -> str:
        return " to ".join(map(self.score, interval or ()))

    def changes(self, interval: Sequence[float] | None) -> str:
        return " to ".join(map(self.change, interval or ()))


@dataclass(frozen=True)
class Score:
    task: str  # The name of a task, a group or a suite's summary.
    metric: str  # The score's key.
    value: float | None  # None where it is not a finite number.
    stderr: float | None
    documents: int
    marks: tuple[str, ...]  # Caveats, such as "partial", "approximate", "sampler klass" and "upper bound".
    scale: Scale
    aggregation: str | None  # None where the results do not record it.
    log_stderr: float | None = None  # The standard error of a perplexity's logarithm. Other scores have none.
    is_primary: bool = True  # Whether this is its task's headline metric.
    depth: int = 0  # How many groups with a total contain its task.

    @property
    def interval(self) -> Interval | None:
        """Wilson's for an accuracy, and otherwise Student's t, which for a perplexity is on the log scale."""
        if self.value is not None and self.log_stderr is not None:
            return _log_scale_interval(self.value, self.log_stderr, self.documents)
        if self.value is None or self.stderr is None or not self.documents:
            return None
        right = self.value * self.documents
        is_share = self.scale is Scale.SHARE
        is_count = self.aggregation not in ("f1", "median") and math.isclose(right, round(right), abs_tol=1e-6)
        # Partial credit can add up to a whole number too, but it varies less than right-or-wrong values do.
        binomial_variance = self.value * (1 - self.value) / self.documents
        has_partial_credit = self.aggregation == "mean" and 0 < self.stderr**2 < 0.999 * binomial_variance
        if is_share and is_count and not has_partial_credit:
            return share_interval(round(right), self.documents)
        interval = stderr_interval(self.value, self.stderr, self.documents)
        return Interval(max(interval.low, 0), min(interval.high, 1)) if is_share and interval else interval

    def to_published(self) -> float | None:
        """The score as a recipe gives it, which for a share is in percent."""
        if self.value is None:
            return None
        return round(100 * self.value if self._is_percent(100 * self.value) else self.value, 10)

    def from_published(self, figure: float) -> float:
        """Converts a recipe's figure for this metric to the scale of the results."""
        return figure / 100 if self._is_percent(figure) else figure

    def _is_percent(self, figure: float) -> bool:
        # Stored recipes give a share as a fraction unless it is named like an accuracy, and must keep their meaning.
        return self.scale is Scale.SHARE and (round(figure, 10) > 1 or is_named_like_accuracy(self.metric))


def metric_name(key: str) -> str:
    """A score's key without its filter."""
    return key.partition(",")[0]


def metric_label(key: str) -> str:
    """A score's key as a reader sees it: "acc", or "exact_match, strict-match"."""
    return key.removesuffix(",none").replace(",", ", ")


def stderr_key(key: str) -> str:
    return key.replace(",", "_stderr,", 1)


def is_named_like_accuracy(key: str) -> bool:
    return bool(re.search(r"acc|match|pass[@_]|math_verify|judge", metric_name(key)))


def is_perplexity(key: str, aggregation: str | None) -> bool:
    """Whether a score is the exponential of a mean, so that it is compared on the log scale."""
    is_own_function = aggregation is not None and "perplexity" not in aggregation and "of tasks" not in aggregation
    return not is_own_function and "perplexity" in f"{key} {aggregation}"


def scale_of(key: str, score: float | None, aggregation: str | None = None, values: Iterable[Any] = ()) -> Scale:
    """A score is a share if it averages documents' values from 0 to 1. Without such values, its name decides."""
    if aggregation in _NEVER_SHARES or not 0 <= (score or 0) <= 1:
        return Scale.NUMBER
    values = [value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value))]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    in_range = bool(parts) and all(isinstance(part, int | float) and 0 <= part <= 1 for part in parts)
    is_average = in_range and (score is None or aggregation == "median" or abs(fmean(parts) - score) < 1e-6)
    have_numbers = bool(values) and all(isinstance(value, int | float) for value in values)
    is_share = aggregation == "f1" or is_average or (not have_numbers and is_named_like_accuracy(key))
    return Scale.SHARE if is_share else Scale.NUMBER


def share_interval(right: int, documents: int) -> Interval:
    """Wilson's interval, which keeps a width at 0% and at 100%."""
    return Interval(*map(float, scipy.stats.binomtest(right, documents).proportion_ci(CONFIDENCE, "wilson")))


def stderr_interval(value: float, stderr: float, documents: int) -> Interval | None:
    """Student's t interval."""
    if documents < 2 or stderr <= 0:
        return None
    return Interval(*map(float, scipy.stats.t.interval(CONFIDENCE, documents - 1, value, stderr)))


def _log_scale_interval(value: float, log_stderr: float, documents: int) -> Interval | None:
    """A perplexity's logarithm is a mean over documents, and so has an interval like that of any mean."""
    interval = stderr_interval(math.log(value), log_stderr, documents) if value > 0 else None
    return interval and Interval(*(max(1.0, math.exp(min(end, LARGEST_LOG))) for end in interval))


def ratio_stderr(terms: NDArray[np.float64]) -> float | None:
    """The standard error of sum(numerators) / sum(denominators), by the delta method. `terms` is [documents, 2]."""
    if len(terms) < 2 or not np.isfinite(terms).all() or not terms[:, 1].sum():
        return None
    numerators, denominators = terms.T
    residuals = numerators - denominators * numerators.sum() / denominators.sum()
    return float(residuals.std(ddof=1) / math.sqrt(len(terms)) / denominators.mean())
