"""Suites: named sets of tasks, with summaries that average several of their scores."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    summaries: dict[str, tuple[tuple[str, str], ...]]  # By name, the (task, metric) pairs that it averages.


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
