"""What a paper's reader takes and gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Doc = Mapping[str, Any]


class Reply(str):
    """A whole reply, with its thinking."""

    conclusion: str  # What follows the thinking.
    is_cut_off: bool  # It filled the canvas, and has no end token.


class Verdict(NamedTuple):
    answer: str  # Empty when the reply has none.
    score: float


Reader = Callable[[Reply, Doc], Verdict]
