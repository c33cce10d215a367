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
    """`y_max` is the best accuracy of any method compared. Like d3LLM's, refuses a curve that ends too low."""
    ordered = sorted(points, key=lambda point: point[0])
    if not ordered or ordered[0][0] <= 0 or y_max <= 0:
        raise ValueError("AUP needs at least one point, and TPF and y_max above 0.")
    kept = above_cut_off(ordered)
    if kept[-1] != ordered[-1]:
        raise ValueError(f"The most parallel point is over {CUT_OFF:g} points below the least parallel one.")
    weighted = [(tpf, y * min(1.0, math.exp(-alpha * (1 - y / y_max)))) for tpf, y in kept]
    first_tpf, first_y = kept[0]
    return first_tpf * first_y + sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(weighted))
