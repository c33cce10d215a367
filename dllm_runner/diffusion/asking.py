"""Turns the passes that a sampler asks of one canvas into the engine's queries, and the readings into its answers."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.canvas import Ask, Canvas
from dllm_runner.diffusion.inside import Inside, Reach
from dllm_runner.diffusion.queries import (
    CAUSAL,
    BlockGrid,
    Logits,
    Propose,
    Query,
    Reading,
    Readout,
    Shortlists,
    Tokens,
)
from dllm_runner.errors import UserError

_BANNED = -1e30  # In place of minus infinity, which `readout.read` takes for an overflow.


class Asker:
    def __init__(self, canvas: Canvas) -> None:
        self.canvas = canvas
        # The start of the prompt that stays cached after the first pass. The prompt's last block may be fed again.
        grid = CAUSAL if canvas.conventions.causal_context else canvas.grid
        self._before = canvas.prompt[: grid.start_of(len(canvas.prompt) - 1)] if grid else canvas.prompt
        # The latest cached pass: its sequence's length, its canvas, its block, and the tokens around the block.
        self._cached: tuple[int, Tokens, range | None, tuple[Tokens, Tokens] | None] = (0, (), None, None)
        # For a sampler's own cache: which positions the latest pass that fed everything attended to.
        self._stored = np.empty(0, dtype=bool)

    def queries(self, asks: list[Ask]) -> Iterator[Query]:
        """A query for each of some asks that share one pass."""
        shared = self.query(asks[0]._replace(positions=[at for ask in asks for at in ask.positions]))
        shared_rows = iter(shared.rows)
        for ask in asks:
            kind, operands = self._readout(ask)
            yield shared._replace(rows=list(islice(shared_rows, len(ask.positions))), readout=kind, operands=operands)

    def query(self, ask: Ask) -> Query:
        canvas, shown, options = self.canvas, ask.tokens, self.canvas.options
        offset, grid = len(canvas.prompt), canvas.grid
        if canvas.conventions.causal_context:
            rows, grid = self._after_causal_context(ask)
        else:
            rows = canvas.conventions.rows_of(offset, ask.positions)
        first, last = min(rows), max(rows)
        if ask.reach:  # A hook may want an asked position's own row, even if the row before predicts that position.
            last = max(last, offset + max(ask.positions))
        # Under block-causal attention, later blocks are invisible.
        length = min(grid.stop_of(last), offset + len(shown)) if grid else offset + len(shown) + len(canvas.suffix)
        window = None if options.cache == "none" else self._window(length, shown, ask.block, first, last)
        is_prompt_known = canvas.step >= 0 and first >= len(self._before) if grid else window and window.start >= offset
        before = self._before if is_prompt_known and not options.cfg_scale else ()
        tokens = (canvas.prompt[len(before) :] + shown + canvas.suffix)[: length - len(before)]
        fixed = tuple(offset + at for at in canvas.fixed if offset + at < length) if canvas.fixed else ()
        inside = None
        if ask.reach and grid:
            inside = Inside(ask.reach.hooks, offset, first_hooked=grid.start_of(first))
        elif ask.reach:
            inside = self._inside(ask.reach, rows, length)
            window = None if ask.reach.fed is None else range(length)
        return Query(
            tokens, rows, *self._readout(ask), offset, window, fixed, grid, before, ask.is_draft, ask.member, inside
        )

    def answer(self, ask: Ask, reading: Reading | Shortlists | Tensor) -> Any:
        if isinstance(reading, tuple):
            return reading
        if ask.causal_until is not None or ask.tokens == self.canvas.tokens:
            self.canvas.latest_logits |= {position: (reading, row) for row, position in enumerate(ask.positions)}
        if not isinstance(ask.readout, Propose):
            return reading
        # The request is watched, so it got logits in place of the proposals that it asked for.
        uniforms = (
            None if ask.uniforms is None else torch.from_numpy(ask.uniforms).to(reading.device, non_blocking=True)
        )
        table = readout.read(reading.clamp(min=_BANNED), ask.readout, uniforms)
        return next(readout.split_table(table.cpu().numpy(), [len(table)]))

    def _after_causal_context(self, ask: Ask) -> tuple[list[int], BlockGrid]:
        """The rows to read, and the attention. A causal row predicts the next position, and any other row its own."""
        canvas, start = self.canvas, ask.causal_until
        offset, size = len(canvas.prompt), canvas.options.block_length
        if start is None:
            if (first := min(ask.positions)) < 0:  # The prompt is always causal, so the first asked mask decides.
                first = min((at for at in ask.positions if at >= 0 and ask.tokens[at] == canvas.mask_id), default=0)
            start = first // size * size
        rows = [max(offset + position - (position <= start), 0) for position in ask.positions]
        return rows, CAUSAL if max(ask.positions) <= start else BlockGrid.opening_at(offset + start, size)

    def _readout(self, ask: Ask) -> tuple[Readout, np.ndarray | None]:
        if self.canvas.keeps_runners_up:  # The runners-up are found from the logits.
            return Logits(cfg_scale=ask.readout.cfg_scale, banned_ids=ask.readout.banned_ids), None
        return ask.readout, ask.uniforms

    def _inside(self, reach: Reach, rows: list[int], length: int) -> Inside:
        """Which keys a pass under full attention has, and which of them it computes."""
        offset, is_key = len(self.canvas.prompt), np.ones(length, dtype=bool)
        is_key[np.array(reach.without, dtype=np.int64) + offset] = False
        if not is_key[rows].all():
            absent = next(row for row in rows if not is_key[row]) - offset
            raise UserError(
                f"It asks for a prediction that the row of position {absent} makes, and `without` leaves that "
                "position out. Take it out of `without`."
            )
        is_fed = np.full(length, reach.fed is None)
        if reach.fed is not None:
            is_fed[rows] = is_fed[np.array(reach.fed, dtype=np.int64) + offset] = True
            if is_fed[is_key].all():
                self._stored = is_key
            elif not np.array_equal(is_key, self._stored):  # The cache holds other keys, or another request's.
                raise UserError(
                    "Its `fed` leaves out positions that the cache does not hold. Pass `fed=canvas.whole` first, and "
                    "again whenever the canvas's length or `without` changes."
                )
        return Inside(reach.hooks, offset, np.flatnonzero(is_key), np.flatnonzero(is_fed[is_key]))

    def _window(self, length: int, shown: Tokens, block: range | None, first_row: int, last_row: int) -> range:
        """The positions that a pass feeds under an approximate cache.

        A block's first pass feeds everything, which fills the cache. Later passes take the other positions from there.
        """
        canvas, (length_before, before, block_before, frozen_before) = self.canvas, self._cached
        frozen = None if block is None else (shown[: max(block.start, 0)], shown[block.stop :])
        self._cached, offset = (length, shown, block, frozen), len(canvas.prompt)
        if block is None or length != length_before or len(shown) != len(before):
            return range(length)
        if block != block_before:
            if not canvas.grid:
                return range(length)
            frozen_before = before[: max(block.start, 0)], before[block.stop :]
        start, stop, is_changed = offset + block.start, offset + block.stop, frozen != frozen_before
        if canvas.grid:  # Fast-dLLM v2 feeds a sub-block alone, if that holds every row that is asked for.
            is_inside = canvas.grid.start_of(length - 1) <= start <= first_row and last_row < stop <= length
            return range(start, stop) if is_inside and not is_changed else range(length)
        if is_changed:
            changed = [offset + at for at, (now, then) in enumerate(zip(shown, before, strict=True)) if now != then]
            first_row, last_row = min(first_row, changed[0]), max(last_row, changed[-1])
        stop = min(stop, length) if canvas.options.cache == "dual" else length
        return range(min(start, first_row), max(stop, last_row + 1))
