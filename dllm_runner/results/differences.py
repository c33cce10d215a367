"""The settings that differ between two records.

Resuming, comparisons, tables and recipes all list differences through `changed_settings`, so they agree on what is one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_LONGEST_VALUE = 60


class ChangedSetting(NamedTuple):
    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        """Such as "num_fewshot 5, not 0"."""
        if self.name.endswith("_digest"):
            return f"another {self.name.removesuffix('_digest').replace('_', ' ')}"
        return f"{self.name} {_in_words(self.after)}, not {_in_words(self.before)}"


def changed_settings(
    before: Mapping[str, Any], after: Mapping[str, Any], *, only_shared: bool = False
) -> list[ChangedSetting]:
    """All the ways of being off count as one value. So a setting that a later release added is no change while unused.

    With `only_shared`, a setting that one side lacks is taken as unknown, and is left out.
    """
    names = [name for name in {**before, **after} if not only_shared or (name in before and name in after)]
    changes = (ChangedSetting(name, before.get(name), after.get(name)) for name in names)
    return [
        each for each in changes if each.before != each.after and not (_is_off(each.before) and _is_off(each.after))
    ]


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ({}, [], (), "none")


def _in_words(value: Any) -> str:
    text = "off" if _is_off(value) else "on" if value is True else str(value)
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}…{text[1 - half :]}"
