"""Each metric's scale and aggregation, as `metrics` in results.json records them, and how its figures are written."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from statistics import fmean
from typing import Any

# lm-eval's aggregations that never give a share, even where the score lies between 0 and 1.
_NUMBERS = {"perplexity", "weighted_perplexity", "bits_per_byte", "matthews_corrcoef", "brier_score"}
_NUMBERS |= {"bleu", "chrf", "chrf++", "ter"}


class Scale(StrEnum):
    SHARE = "share"  # From 0 to 1. Written as `45.9%`, and a difference as `+1.2`, in points.
    NUMBER = "number"  # Written as it is.

    @classmethod
    def common(cls, scales: Iterable[str]) -> "Scale":
        """A metric on 0 to 100 looks like a share in a run that scored 0, so every run must agree on a share."""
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


def scale_of(metric: str, score: float | None, aggregation: str | None = None, values: Iterable[Any] = ()) -> Scale:
    """A share is an average of values from 0 to 1. The name decides only where documents have no number each."""
    if aggregation in _NUMBERS or not 0 <= (score or 0) <= 1:
        return Scale.NUMBER
    values = [value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value))]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    in_range = bool(parts) and all(isinstance(part, int | float) and 0 <= part <= 1 for part in parts)
    is_average = in_range and (score is None or aggregation == "median" or abs(fmean(parts) - score) < 1e-6)
    have_numbers = bool(values) and all(isinstance(value, int | float) for value in values)
    is_share = aggregation == "f1" or is_average or (not have_numbers and is_named_like_accuracy(metric))
    return Scale.SHARE if is_share else Scale.NUMBER


def is_named_like_accuracy(metric: str) -> bool:
    return bool(re.search(r"acc|match|pass[@_]|math_verify|judge", metric.partition(",")[0]))
