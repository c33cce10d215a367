"""Suites: named sets of tasks, with summaries that average several of their scores."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dllm_runner.analysis.scores import add_intervals, read_score, stderr_key

SUMMARY_METRIC = "acc,none"


@dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    summaries: dict[str, tuple[tuple[str, str], ...]]  # Each is the plain mean of these tasks' metrics.


# The tasks and summaries are those of the federated learning framework Plato.
_QUICK = Suite(
    tasks=("ifeval", "hellaswag", "arc_easy", "arc_challenge", "piqa"),
    summaries={
        "ifeval_avg": (("ifeval", "prompt_level_strict_acc,none"), ("ifeval", "prompt_level_loose_acc,none")),
        "arc_avg": (("arc_easy", "acc,none"), ("arc_challenge", "acc,none")),
    },
)
SUITES = {"quick": _QUICK, "smollm_round_fast": _QUICK}


def expand_suites(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(task for name in names for task in (SUITES[name].tasks if name in SUITES else [name])))


def add_summaries(results: dict[str, Any], names: Iterable[str]) -> None:
    """Adds the summaries of the suites among `names`, each only if all its parts have a score."""
    for suite in (SUITES[name] for name in names if name in SUITES):
        for name, parts in suite.summaries.items():
            if all(results["results"].get(task, {}).get(metric) is not None for task, metric in parts):
                results["results"][name] = _average(results, parts)
                results["primary_metrics"][name] = SUMMARY_METRIC
                results["higher_is_better"][name] = {"acc": True}
                described = {"scale": "share", "aggregation": "mean of scores"}
                results.setdefault("metrics", {})[name] = {SUMMARY_METRIC: described}
                results.setdefault("summaries", {})[name] = [list(part) for part in parts]
        add_intervals(results)


def _average(results: dict[str, Any], parts: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    scores = [read_score(results, *part) for part in parts]
    # Tasks are independent, so their errors add in squares. One task's metrics move together, so theirs simply add.
    errors: dict[str, float] = defaultdict(float)
    for score in scores:
        errors[score.task] += math.nan if score.stderr is None else score.stderr
    stderr = math.hypot(*errors.values()) / len(parts)
    return {
        "sample_len": sum({score.task: score.documents for score in scores}.values()),
        SUMMARY_METRIC: sum(results["results"][task][metric] for task, metric in parts) / len(parts),
        stderr_key(SUMMARY_METRIC): "N/A" if math.isnan(stderr) else stderr,
    }
