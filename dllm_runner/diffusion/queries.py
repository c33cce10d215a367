"""What a stepper asks of the model, and what it gets back.

A stepper names the rows it needs and how to read them, so that the engine can read the rows of many requests at once,
on the device, and fetch three numbers a row. A sampler gets logits only if it asks for them.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from dllm_runner.diffusion.inside import Inside
from dllm_runner.families.family import Grid, Schedule

Tokens = tuple[int, ...]


class BlockGrid(NamedTuple):
    """The blocks of block-causal attention. Their bounds lie at `phase`, and at every `length` from there."""

    length: int
    phase: int
    causal_until: int = 0  # One of those bounds. Each position before it is a block of its own.

    def stop_of(self, position: Any) -> Any:
        """The end of the block that holds a position. `position` may be an array."""
        return position + 1 + (position >= self.causal_until) * ((self.phase - position - 1) % self.length)

    def start_of(self, position: int) -> int:
        return max(position if position < self.causal_until else self.stop_of(position) - self.length, 0)

    @classmethod
    def opening_at(cls, start: int, length: int) -> "BlockGrid":
        """Causal attention up to `start`, and blocks from there on."""
        return cls(length, start % length, start)


CAUSAL = BlockGrid(1, 0)  # An autoregressive model's attention.


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What sampling and likelihood need to know about a model. `Family` explains the fields that come from it."""

    mask_id: int
    vocabulary: int
    ids_without_token: Tokens = ()  # Ids that the head has and the tokenizer lacks.
    eos_ids: Tokens = ()
    end_ids: Tokens = ()  # End of text and end of turn.
    shift: int = 0  # Output i predicts position i + shift.
    block_causal: Grid | None = None
    causal_context: bool = False
    empty_prompt: Tokens = ()  # What stands in for an empty prompt, if the first token is predicted from the prompt.
    pads_last_block: bool = False
    edit_ids: Tokens = ()
    schedule: Schedule = "even"
    confidence_after_filters: bool = False  # Confidence is read after temperature, top-p and top-k.

    @cached_property
    def unspoken(self) -> frozenset[int]:
        return frozenset(self.ids_without_token)

    def rows_of(self, offset: int, positions: Iterable[int]) -> list[int]:
        """The output rows that predict these positions. The positions count from `offset` in the sequence."""
        first = offset - self.shift
        rows = [first + position for position in positions]
        # No row comes before the sequence's first position, which is then read from its own.
        return [max(row, 0) for row in rows] if self.shift and -1 in rows else rows

    def grid(self, prompt_length: int, block_length: int | None) -> BlockGrid | None:
        if not self.block_causal:
            return None
        assert block_length
        return BlockGrid(block_length, prompt_length % block_length if self.block_causal == "reply" else 0)


@dataclass(frozen=True, kw_only=True)
class Propose:
    """A readout that proposes a token. When sampling, each row's operand is `DRAW_LEVELS` uniform numbers."""

    cfg_scale: float
    banned_ids: Tokens
    delayed_ids: Tokens
    temperature: float
    top_p: float
    top_k: int
    confidence_after_filters: bool
    remasking: str
    shortlist: int = 0  # Also list this many of the likeliest tokens.


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """A readout that looks up the log-probability of a known token. Each row's operand is that token."""

    cfg_scale: float
    banned_ids: Tokens
    greedy: bool  # Also find the likeliest token.


@dataclass(frozen=True, kw_only=True)
class Logits:
    """A readout that returns the logits themselves: after guidance, in float32, and on the device."""

    cfg_scale: float
    banned_ids: Tokens


Readout = Propose | Lookup | Logits  # How a row of logits is reduced to what a stepper needs.


class Query(NamedTuple):
    """One sequence to run through the model, the output rows that are wanted, and how to read them."""

    tokens: Tokens
    rows: list[int]
    readout: Readout
    operands: np.ndarray | None  # [rows, ...]
    prompt_length: int  # Guidance feeds a second sequence, in which this many tokens at the start are masked.
    window: range | None = None  # Feed only these positions, and take the rest from the request's cache.
    fixed: tuple[int, ...] = ()  # Further positions that guidance masks.
    grid: BlockGrid | None = None  # With a grid, `tokens` end with the last block that has a wanted row.
    # The prompt tokens before `tokens`, once an earlier query has fed them. Joining the two in every pass is slow.
    before: Tokens = ()
    is_draft: bool = False  # A draft adaptor acts on the positions from `grid.causal_until` on.
    member: int = 0  # Which canvas of its group it is for.
    inside: Inside | None = None  # For a pass that reaches inside the network. `inside.fed` narrows any `window`.


class Reading(NamedTuple):
    """What a readout made of a query's rows. Each list has an entry for each row."""

    tokens: list[int]
    probabilities: list[float]
    scores: list[float]  # Propose: the higher, the sooner it is committed. Lookup: the known token's log-probability.


class Shortlists(NamedTuple):
    """The answer to a `Propose` that has a `shortlist`."""

    proposals: Reading
    tokens: list[list[int]]  # For each row, the likeliest first.
    probabilities: list[list[float]]


Steps = Generator[list[Query], list[Any], None]  # Each query gets a Reading or Shortlists, or for `Logits` a tensor.


class Stepper(Protocol):
    def progress(self, answered: float) -> float:
        """The fraction of the work that is done. `answered` is the fraction of the latest queries that is."""

    def steps(self) -> Steps: ...
