"""95% intervals for the difference between two scores, and for a mean of scores."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy  # It imports `stats` only when that is first used, which takes most of a second.
from numpy.typing import NDArray

from dllm_runner.results.scores import CONFIDENCE, LARGEST_LOG, Interval

Floats = NDArray[np.float64]

TAIL = (1 - CONFIDENCE) / 2
RESAMPLES = 2000
FEWEST_CHANGES = 6  # Five documents all change the same way by chance 1 time in 16.
FEWEST_TO_RESAMPLE = 10  # With fewer documents, a bootstrap interval is far too narrow.
FEWEST_DOCUMENTS = 30  # With fewer, even a loss of 15 points is within noise, so finding no difference says nothing.
_ERRORS_TO_SETTLE = 1.96 + 0.84  # A true change of this many standard errors is significant 80% of the time.


def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Groups (key, value) pairs into {key: [values]}."""
    groups: dict[Any, list[Any]] = {}
    for key, member in pairs:
        groups.setdefault(key, []).append(member)
    return groups


def change_from_log_ratio(baseline: float, log_ratio: Interval | None) -> Interval | None:
    """Turns the interval of log(other / baseline) into the interval of other - baseline."""
    room = LARGEST_LOG - math.log(baseline)
    return log_ratio and Interval(*(baseline * math.expm1(min(end, room, LARGEST_LOG)) for end in log_ratio))


def documents_to_settle(change: float, stderr: float, documents: int, at_least: float = 0) -> int | None:
    """About how many documents would show a true change of this size, four times in five. None for no change."""
    if not 1e-12 < abs(change) < math.inf:
        return None
    needed = max(documents * (_ERRORS_TO_SETTLE * stderr / change) ** 2, at_least, documents + 1, FEWEST_DOCUMENTS)
    step = 10 ** (len(str(int(needed))) - 2)  # Two significant digits.
    return int(math.ceil(needed / step) * step)


def flips_interval(gained: int, lost: int, documents: int) -> Interval:
    """The change in accuracy on the same documents: the melded interval of Fay and Lumbard (2021).

    It leaves out zero exactly when McNemar's exact test is significant, and holds for a handful of documents.
    """
    return Interval(_lowest_change(gained, lost, documents), 0.0 - _lowest_change(lost, gained, documents))


def _lowest_change(gained: int, lost: int, documents: int) -> float:
    # The change is F(2G - 1), where F is the share of documents that flip, and G the share of flips that gain.
    # Each is drawn from the beta distribution behind the pessimistic end of its Clopper-Pearson interval.
    flips = gained + lost
    fewest, most = (flips, documents - flips + 1), (flips + 1, documents - flips)
    if gained == 0:
        return -1.0 if flips == documents else -float(scipy.stats.beta.ppf(1 - TAIL, *most))
    surely_gains = scipy.stats.beta.cdf(0.5, gained, lost + 1) <= TAIL
    quantiles = (np.arange(512) + 0.5) / 512
    shape = fewest if surely_gains else most
    flip_shares = scipy.stats.beta.ppf(quantiles, *shape) if shape[1] else np.ones(1)

    def excess_tail(change: float) -> float:
        return float(scipy.stats.beta.cdf((1 + change / flip_shares) / 2, gained, lost + 1).mean()) - TAIL

    return float(scipy.optimize.brentq(excess_tail, -1, 1, xtol=1e-9))


def paired_mean_interval(before: Floats, after: Floats) -> Interval | None:
    """The paired t interval. There is none if all the changes are equal, since their spread is then unknown."""
    if np.ptp(after - before) < 1e-12:
        return None
    return Interval(*map(float, scipy.stats.ttest_rel(after, before).confidence_interval(CONFIDENCE)))


def unpaired_mean_interval(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    """Welch's interval for the change in a mean over a few runs."""
    if min(len(before), len(after)) < 2 or max(np.ptp(before), np.ptp(after)) < 1e-12:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if one side never varies.
        test = scipy.stats.ttest_ind(after, before, equal_var=False)
    return Interval(*map(float, test.confidence_interval(CONFIDENCE)))


def mean_interval(values: Sequence[float], intervals: Sequence[Sequence[float]]) -> Interval:
    """The interval of the plain mean of independent scores. On each side, their margins add in squares."""
    below, above = np.linalg.norm(np.array(intervals) - np.array(values)[:, None], axis=0) / len(values)
    return Interval(float(np.mean(values) - below), float(np.mean(values) + above))


def resampled_interval(change: Callable[[NDArray[np.int64]], Floats], documents: int) -> Interval | None:
    """A paired bootstrap. `change` takes resamples of the documents' indices, and gives the difference on each."""
    if documents < FEWEST_TO_RESAMPLE:
        return None
    low, high = scipy.stats.bootstrap(
        (np.arange(documents),),
        lambda rows, axis: change(rows.astype(np.int64)),
        n_resamples=RESAMPLES,
        batch=100,
        confidence_level=CONFIDENCE,
        method="percentile",
        random_state=0,
    ).confidence_interval
    return Interval(float(low), float(high)) if math.isfinite(low) and math.isfinite(high) else None
