"""A run's scores as flat rows, for tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class ScoreRow(NamedTuple):
    task: str
    metric: str  # With its filter, as in "acc,none".
    score: float | None
    stderr: float | None
    documents: int | None
    notes: list[str]  # What a reader must know before quoting the score.
    depth: int  # How many groups lie above it.


def score_rows(results: dict[str, Any]) -> Iterator[ScoreRow]:
    """Each group before its members, and each task's headline metric before its others."""
    children = results["group_subtasks"]
    members = {member for names in children.values() for member in names}
    seen = set()

    def visit(name: str, depth: int) -> Iterator[ScoreRow]:
        if name not in seen:
            seen.add(name)
            yield from _rows(results, name, depth)
            for child in children.get(name, ()):
                yield from visit(child, depth + (name in results["results"]))

    for name in [*children, *results["results"]]:
        if name not in members:
            yield from visit(name, 0)


def _rows(results: dict[str, Any], name: str, depth: int) -> Iterator[ScoreRow]:
    scores = results["results"].get(name, {})
    keys = [key for key in scores if "," in key and "_stderr," not in key]
    leaves = _leaves(results, name)
    counts = [results["n-samples"][leaf] for leaf in leaves if leaf in results["n-samples"]]
    notes = ["partial"] * any(count["effective"] < count["original"] for count in counts)
    notes += ["approximate"] * any(not results["settings"].get(leaf, {}).get("exact", True) for leaf in leaves)
    for key in sorted(keys, key=lambda key: key != results["primary_metrics"].get(name)):
        metric, _, filter_name = key.rpartition(",")
        stderr = scores.get(f"{metric}_stderr,{filter_name}")
        bound = results["bounds"].get(name, {}).get(metric)
        stderr = None if stderr == "N/A" else stderr
        yield ScoreRow(
            name, key, scores[key], stderr, scores.get("sample_len"), [bound, *notes] if bound else notes, depth
        )


def _leaves(results: dict[str, Any], name: str) -> list[str]:
    children = results["group_subtasks"].get(name)
    return [leaf for child in children for leaf in _leaves(results, child)] if children else [name]
