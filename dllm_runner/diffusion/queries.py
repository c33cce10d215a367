"""What a stepper asks of the model, and what it gets back.

A stepper names the rows it needs and how to read them, so that the engine can read the rows of many requests at once,
on the device, and fetch three numbers a row. Only a sampler that asks for them is handed logits.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What the maths needs to know about a model."""

    mask_id: int
    vocabulary: int
    ids_without_token: Tokens = ()  # Ids that the head has and the tokenizer lacks.
    eos_ids: Tokens = ()
    end_ids: Tokens = ()  # End of text and end of turn.
    shift: int = 0  # Output i predicts position i + shift.
    timed_steps: bool = False  # Steps follow a time grid, instead of filling equal shares.
    confidence_after_filters: bool = False  # Confidence is read after temperature, top-p and top-k.

    def row_of(self, position: int) -> int:
        """The output row that predicts a position."""
        return max(position - self.shift, 0)


@dataclass(frozen=True, kw_only=True)
class Propose:
    """Read a row by proposing a token. Its operand is `DRAW_LEVELS` uniform numbers, when sampling."""

    cfg_scale: float
    banned_ids: Tokens
    delayed_ids: Tokens
    temperature: float
    top_p: float
    top_k: int
    confidence_after_filters: bool
    remasking: str


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """Read a row by looking up the log-probability of a known token. Its operand is that token."""

    cfg_scale: float
    banned_ids: Tokens
    greedy: bool  # Also find the likeliest token.


@dataclass(frozen=True, kw_only=True)
class Logits:
    """Hand over a row as it is: guided, in float32, and on the device."""

    cfg_scale: float
    banned_ids: Tokens


Readout = Propose | Lookup | Logits


@dataclass(frozen=True, eq=False)
class Query:
    tokens: Tokens
    rows: list[int]
    readout: Readout
    operands: np.ndarray | None  # [rows, ...]
    prompt_length: int  # Guidance masks this many tokens in a second sequence.
    window: range | None = None  # Feed only these positions, and take the rest from the request's cache.
    fixed: tuple[int, ...] = ()  # Further positions that guidance masks.


class Reading(NamedTuple):
    """An entry for each row of a query."""

    tokens: list[int]
    probabilities: list[float]
    scores: list[float]  # Propose: the higher, the sooner it is committed. Lookup: the known token's log-probability.


Steps = Generator[list[Query], list[Any], None]  # Each query gets a Reading, or for `Logits` a tensor.


class Stepper(Protocol):
    def progress(self, answered: float) -> float:
        """The part of the work that is done, given the part of the latest queries that has its readings."""

    def steps(self) -> Steps: ...
