"""Verdicts in words, with how many documents would settle one that is open."""

from collections.abc import Iterable, Mapping
from typing import Any


def verdict_cell(compared: Mapping[str, Any]) -> str:
    """`compared` is a score of a comparison, or a point of a sweep or a curve."""
    needed = compared["documents_to_settle"]
    return compared["verdict"] + (f"; about {needed:,} documents would tell" if needed else "")


def to_settle(compared: Mapping[str, Any]) -> str:
    """A sentence with a space before it, or nothing where there is no difference to settle."""
    needed = compared["documents_to_settle"]
    return f" About {needed:,} documents would settle a difference of that size." if needed else ""


def to_settle_the_largest(points: Iterable[Mapping[str, Any]]) -> str:
    """Likewise, for the gap to the best that the fewest documents would settle."""
    needed = min((point["documents_to_settle"] for point in points if point["documents_to_settle"]), default=None)
    return f" About {needed:,} documents would settle the clearest open gap." if needed else ""
