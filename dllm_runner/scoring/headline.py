"""Chooses a task's headline metric. This module imports nothing heavy, since reports on stored runs use it too."""

import re
from collections.abc import Sequence

# The names of the pipelines that we add beside a task's own filters.
AUTHORS = "authors"
SANITIZED = "sanitized"
TOLERANT = "tolerant"

FIRST = "first"  # As `primary_metric`: the metric that the task lists first, which is the one lm-eval prints first.

# HellaSwag, ARC, PIQA and OpenBookQA, and their translations. Their choices differ in length, so papers give acc_norm.
_LENGTH_NORMALISED = re.compile(r"hellaswag|piqa|openbook_?qa|(?<![a-z])arc(?![a-z])", re.IGNORECASE)


def choose_headline(keys: Sequence[str], tasks: Sequence[str], wanted: str | None = None) -> str | None:
    """The key of the metric that is `wanted`, else of the sound metric, else the first key.

    `keys` look like "acc,none", and are in the task's order. `tasks` has the task's name, or the names of a group's
    members. If `wanted` names no filter, it means the first key with that metric.
    """
    asked = (key for key in keys if wanted in (FIRST, key, key.rpartition(",")[0]))
    return next(asked, None) or sound_metric(keys, tasks) or next(iter(keys), None)


def sound_metric(keys: Sequence[str], tasks: Sequence[str]) -> str | None:
    """The key that is the headline by default, or None if there is no reason to prefer one."""
    for filter_name in (AUTHORS, TOLERANT, SANITIZED):  # A paper's own task is run to compare with that paper.
        if key := next((key for key in keys if key.endswith(f",{filter_name}")), None):
            return key
    if "acc_norm,none" in keys and all(map(_LENGTH_NORMALISED.search, tasks)):
        return "acc_norm,none"
    # LAMBADA reports both. A diffusion model's perplexity is only a bound, and a few documents dominate it.
    return "acc,none" if {"acc,none", "perplexity,none"} <= set(keys) else None
