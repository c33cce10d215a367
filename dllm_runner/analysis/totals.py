"""A group's scores, from those of its tasks."""

import math
from collections.abc import Sequence
from typing import Any

from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import Results, metrics_of, stderr_key, subtasks_of

BY_SIZE, PLAIN = "weighted mean of tasks", "mean of tasks"  # A total's `aggregation` in the results.


def total_of(tasks: Sequence[dict[str, Any]], key: str, aggregation: str) -> dict[str, Any]:
    """The score and its standard error, by lm-eval's formulas. `tasks` are entries of `results` that have the key."""
    values = [task[key] for task in tasks]
    errors = [error for task in tasks if isinstance(error := task.get(stderr_key(key)), int | float)]
    sizes = [task["sample_len"] if aggregation == BY_SIZE else 1 for task in tasks]
    score = None if None in values else sum(v * size for v, size in zip(values, sizes, strict=True)) / sum(sizes)
    stderr: float | str = "N/A"
    if len(errors) == len(tasks) and aggregation == BY_SIZE:
        squares = sum((size - 1) * size * error**2 for error, size in zip(errors, sizes, strict=True))
        stderr = math.sqrt(squares / (sum(sizes) - len(sizes)) / sum(sizes))
    elif len(errors) == len(tasks):
        stderr = math.hypot(*errors) / len(errors)
    return {key: score, stderr_key(key): stderr}


def add_shared_totals(results: Results, group: str, aggregation: str) -> None:
    """Totals every mean that all of a group's tasks report, such as the tolerant score, which no group file names."""
    tasks = subtasks_of(results, group)
    for key in metrics_of(results, tasks[0]):
        records = [results["metrics"].get(task, {}).get(key, {}) for task in tasks]
        if key not in results["results"][group] and all(record.get("aggregation") == "mean" for record in records):
            results["results"][group] |= total_of([results["results"][task] for task in tasks], key, aggregation)
            scale = Scale.common(record["scale"] for record in records)
            results["metrics"].setdefault(group, {})[key] = {"scale": scale.value, "aggregation": aggregation}
