"""Accuracy under parallelism (AUP), as d3LLM defines it: the weighted area under accuracy against TPF."""

import math
from collections.abc import Iterable
from itertools import pairwise

ALPHA = 3.0
CUT_OFF = 5.0  # Points of accuracy below the least parallel setting.

Point = tuple[float, float]  # Tokens per forward pass, and accuracy from 0 to 100.


def above_cut_off(points: Iterable[Point]) -> list[Point]:
    """The points that count, from the least parallel to the most."""
    ordered = sorted(points, key=lambda point: point[0])
    return [point for point in ordered if point[1] >= ordered[0][1] - CUT_OFF]


def aup(points: Iterable[Point], y_max: float, alpha: float = ALPHA) -> float:
    """`y_max` is the best accuracy of any method compared."""
    kept = above_cut_off(points)
    weighted = [(tpf, y * min(1.0, math.exp(-alpha * (1 - y / y_max)))) for tpf, y in kept]
    first_tpf, first_y = kept[0]
    return first_tpf * first_y + sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(weighted))
