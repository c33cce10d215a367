"""Which of a task's metrics leads. It imports nothing heavy, since reports on stored runs use it too."""

import re
from collections.abc import Sequence

# The filters that we add beside a task's own.
AUTHORS = "authors"
SANITIZED = "sanitized"
TOLERANT = "tolerant"

FIRST = "first"  # As `primary_metric`: the metric that the task lists first, which is the one lm-eval prints first.

# HellaSwag, ARC, PIQA and OpenBookQA, and their translations. Their choices differ in length, so papers give acc_norm.
_LENGTH_NORMALISED = re.compile(r"hellaswag|piqa|openbook_?qa|(?<![a-z])arc(?![a-z])", re.IGNORECASE)


def choose_headline(keys: Sequence[str], tasks: Sequence[str], wanted: str | None = None) -> str | None:
    """Among keys such as "acc,none", in the task's order: the one that is wanted, else the sound one, else the first.

    `tasks` has the task's name, or those of a group's members. A wanted metric without a filter is the task's own.
    """
    asked = (key for key in keys if wanted in (FIRST, key, key.rpartition(",")[0]))
    return next(asked, None) or sound_metric(keys, tasks) or next(iter(keys), None)


def sound_metric(keys: Sequence[str], tasks: Sequence[str]) -> str | None:
    """The key that leads by default, where there is a reason to prefer one."""
    for filter_name in (AUTHORS, TOLERANT, SANITIZED):  # A paper's own task is run to compare with that paper.
        if key := next((key for key in keys if key.endswith(f",{filter_name}")), None):
            return key
    if "acc_norm,none" in keys and all(map(_LENGTH_NORMALISED.search, tasks)):
        return "acc_norm,none"
    # As on LAMBADA. A diffusion model's perplexity is only a bound, and a few documents dominate it.
    return "acc,none" if {"acc,none", "perplexity,none"} <= set(keys) else None
