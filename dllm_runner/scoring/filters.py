"""The filters that we add to a task, beside its own."""

from collections.abc import Callable, Iterable
from typing import Any

from lm_eval.api.filter import Filter, FilterEnsemble
from lm_eval.api.registry import register_filter
from lm_eval.filters import build_filter_ensemble

from dllm_runner.scoring.short_answers import final_letter


@register_filter("final_letter")
class FinalLetter(Filter):
    """For task files: each reply becomes the letter of the choice that it makes."""

    def apply(self, resps: Iterable[list[str]], docs: Any) -> list[list[str]]:
        return [list(map(final_letter, replies)) for replies in resps]


def build_filter(name: str, extract: Callable[[list[str], Any], Any]) -> FilterEnsemble:
    """`extract` takes one document's replies, and the document."""
    return build_filter_ensemble(
        name, [("custom", {"filter_fn": lambda replies, docs: list(map(extract, replies, docs))})]
    )
