"""The denoising loop. It runs a sampler, and turns the passes that the sampler asks for into the engine's queries."""

import math
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.canvas import Ask, Canvas, Passes
from dllm_runner.diffusion.queries import (
    CAUSAL,
    BlockGrid,
    Logits,
    Propose,
    Query,
    Reading,
    Readout,
    Shortlists,
    Steps,
    Tokens,
)
from dllm_runner.errors import UserError
from dllm_runner.wording import flag

# A sampler may take this many passes without filling the canvas further, plus 4 for each position of a block.
_IDLE_PASSES = 64
_BANNED = -1e30  # In place of minus infinity, which `readout.read` takes for an overflow.


class Decoding:
    def __init__(self, canvas: Canvas, passes: Passes) -> None:
        self.canvas, self._passes = canvas, passes
        # The start of the prompt that stays cached after the first pass. The prompt's last block may be fed again.
        grid = CAUSAL if canvas.conventions.causal_context else canvas.grid
        self._before = canvas.prompt[: grid.start_of(len(canvas.prompt) - 1)] if grid else canvas.prompt
        # The latest cached pass: its sequence's length, its canvas, its block, and the tokens around the block.
        self._cached: tuple[int, Tokens, range | None, tuple[Tokens, Tokens] | None] = (0, (), None, None)

    def progress(self, answered: float) -> float:
        return len(self.canvas.commits) / self.canvas.longest

    def steps(self) -> Steps:
        canvas, options = self.canvas, self.canvas.options
        idle_passes = max(_IDLE_PASSES + 4 * options.block_length, options.steps) + (options.max_post_steps or 0)
        patience = idle_passes if options.sampler else math.inf  # The families' own samplers always finish.
        fullest = idle = 0
        asked = next(self._passes, None)
        while asked is not None and not canvas.is_over:
            fullest, idle = (filled, 0) if (filled := len(canvas.commits)) > fullest else (fullest, idle + 1)
            if idle > patience:
                raise UserError(
                    f"It never finishes: the canvas has grown no fuller in {patience} passes. "
                    f"Commit at least one token a pass, or raise {flag('steps')} if it needs that many."
                )
            canvas.latest_logits = {}
            if type(asked) is Ask:
                answers = self._answer(asked, (yield [self._query(asked)])[0])
            elif isinstance(asked, list) and set(map(type, asked)) == {Ask}:
                answers = list(map(self._answer, asked, (yield list(self._queries(asked)))))
            else:
                raise UserError("It must yield what `ask_logits` or `ask_proposals` returns, or a list of those.")
            canvas.step += 1
            try:
                asked = self._passes.send(answers)
            except StopIteration:
                break
        canvas.settle()
        if not canvas.is_over and (masks := canvas.masks()):
            raise UserError(
                f"It ended with {len(masks)} masks left. Fill them, or call `finish` to cut the reply there."
            )

    def _queries(self, asks: list[Ask]) -> Iterator[Query]:
        """Consecutive asks that show the model the same canvas share one pass."""
        for _, group in groupby(asks, lambda ask: (ask.tokens, ask.block)):
            alike = list(group)
            shared = self._query(alike[0]._replace(positions=[at for ask in alike for at in ask.positions]))
            shared_rows = iter(shared.rows)
            for ask in alike:
                kind, operands = self._readout(ask)
                yield shared._replace(
                    rows=list(islice(shared_rows, len(ask.positions))), readout=kind, operands=operands
                )

    def _query(self, ask: Ask) -> Query:
        canvas, shown, options = self.canvas, ask.tokens, self.canvas.options
        offset, grid = len(canvas.prompt), canvas.grid
        if canvas.conventions.causal_context:
            rows, grid = self._after_causal_context(ask)
        else:
            rows = canvas.conventions.rows_of(offset, ask.positions)
        first, last = min(rows), max(rows)
        # Under block-causal attention, later blocks are invisible.
        length = min(grid.stop_of(last), offset + len(shown)) if grid else offset + len(shown) + len(canvas.suffix)
        window = None if options.cache == "none" else self._window(length, shown, ask.block, first, last)
        is_prompt_known = canvas.step >= 0 if grid else window and window.start >= offset
        before = self._before if is_prompt_known and not options.cfg_scale else ()
        tokens = (canvas.prompt[len(before) :] + shown + canvas.suffix)[: length - len(before)]
        fixed = tuple(offset + at for at in canvas.fixed if offset + at < length) if canvas.fixed else ()
        return Query(tokens, rows, *self._readout(ask), offset, window, fixed, grid, before, ask.is_draft)

    def _after_causal_context(self, ask: Ask) -> tuple[list[int], BlockGrid]:
        """The rows to read, and the attention. A causal row predicts the next position, and any other row its own."""
        offset, size, start = len(self.canvas.prompt), self.canvas.options.block_length, ask.causal_until
        if start is None:
            start = min(ask.positions) // size * size
        rows = [offset + position - (position <= start) for position in ask.positions]
        return rows, CAUSAL if max(ask.positions) <= start else BlockGrid.opening_at(offset + start, size)

    def _readout(self, ask: Ask) -> tuple[Readout, np.ndarray | None]:
        if self.canvas.keeps_runners_up:  # The runners-up are found from the logits.
            return Logits(cfg_scale=ask.readout.cfg_scale, banned_ids=ask.readout.banned_ids), None
        return ask.readout, ask.uniforms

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

    def _answer(self, ask: Ask, reading: Reading | Shortlists | Tensor) -> Any:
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
