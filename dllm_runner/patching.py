"""Temporarily replaces attributes or items, for the length of a `with` block."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: Any, **values: Any) -> Iterator[None]:
    """Sets a mapping's items or an object's own attributes, and restores the earlier values afterwards."""
    items = target if isinstance(target, MutableMapping) else vars(target)
    before = {name: items[name] for name in values if name in items}
    items.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del items[name]
        items.update(before)
