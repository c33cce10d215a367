"""The filters that we add to a task, beside its own."""

from collections.abc import Callable
from typing import Any

from lm_eval.api.filter import FilterEnsemble
from lm_eval.filters import build_filter_ensemble


def build_filter(name: str, extract: Callable[[list[str], Any], Any]) -> FilterEnsemble:
    """`extract` takes one document's replies, and the document."""
    return build_filter_ensemble(
        name, [("custom", {"filter_fn": lambda replies, docs: list(map(extract, replies, docs))})]
    )
