"""A run's scores as flat rows, for tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dllm_runner.analysis.scores import scores_of
from dllm_runner.analysis.statistics import Interval


class ScoreRow(NamedTuple):
    task: str
    metric: str  # With its filter, as in "acc,none".
    score: float | None
    stderr: float | None
    documents: int | None
    notes: list[str]  # What a reader must know before quoting the score.
    depth: int  # How many groups lie above it.
    scale: str
    aggregation: str | None
    interval: Interval | None


def score_rows(results: dict[str, Any]) -> Iterator[ScoreRow]:
    """Each group before its members, and each task's headline metric before its others."""
    children = results.get("group_subtasks", {})
    members = {member for names in children.values() for member in names}
    seen = set()

    def visit(name: str, depth: int) -> Iterator[ScoreRow]:
        if name not in seen:
            seen.add(name)
            for score in scores_of(results, name):
                documents = results["results"][name].get("sample_len", score.documents or None)
                figures = score.value, score.stderr, documents
                kind = score.scale.value, score.aggregation
                yield ScoreRow(name, score.metric, *figures, list(score.marks), depth, *kind, score.interval)
            for child in children.get(name, ()):
                yield from visit(child, depth + (name in results["results"]))

    for name in [*children, *results["results"]]:
        if name not in members:
            yield from visit(name, 0)
