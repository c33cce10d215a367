"""The one denoising loop: it runs a sampler, and turns what that asks into the engine's queries."""

from itertools import groupby
from typing import Any

from torch import Tensor

from dllm_runner.diffusion.canvas import Ask, Canvas, Passes
from dllm_runner.diffusion.queries import Propose, Query, Reading, Steps, Tokens
from dllm_runner.errors import UserError

_IDLE_PASSES = 64  # With 4 more for each position of a block. ReMDM revises for one pass a position.


class Decoding:
    def __init__(self, canvas: Canvas, passes: Passes) -> None:
        self.canvas, self._passes = canvas, passes
        # What the cache holds: the sequence's length, the canvas, and the block that was being filled.
        self._cached: tuple[int, Tokens, range | None] = (0, (), None)

    def progress(self, answered: float) -> float:
        return len(self.canvas.commits) / self.canvas.longest

    def steps(self) -> Steps:
        canvas, options = self.canvas, self.canvas.options
        patience = max(_IDLE_PASSES + 4 * options.block_length, options.steps) + (options.max_post_steps or 0)
        fullest = idle = 0
        asked = next(self._passes, None)
        while asked is not None and not canvas.is_over:
            fullest, idle = (len(canvas.commits), 0) if len(canvas.commits) > fullest else (fullest, idle + 1)
            if idle > patience:
                raise UserError(
                    f"It never finishes: the canvas has grown no fuller in {patience} passes. "
                    "Commit at least one token a pass, or raise --steps if it needs that many."
                )
            asks = asked if isinstance(asked, list) else [asked]
            if set(map(type, asks)) != {Ask}:
                raise UserError("It must yield what `ask_logits` or `ask_proposals` returns, or a list of those.")
            canvas.latest_logits = {}
            readings = yield self._queries(asks)
            canvas.step += 1
            answers = list(map(self._answer, asks, readings))
            try:
                asked = self._passes.send(answers if isinstance(asked, list) else answers[0])
            except StopIteration:
                break
        canvas.settle()
        if not canvas.is_over and (masks := canvas.masks()):
            raise UserError(
                f"It ended with {len(masks)} masks left. Fill them, or call `finish` to cut the reply there."
            )

    def _queries(self, asks: list[Ask]) -> list[Query]:
        if len(asks) == 1:
            return self._sharing_a_pass(asks)
        groups = groupby(asks, lambda ask: (ask.tokens, ask.block))
        return [query for _, alike in groups for query in self._sharing_a_pass(list(alike))]

    def _sharing_a_pass(self, asks: list[Ask]) -> list[Query]:
        canvas, shown, block = self.canvas, asks[0].tokens, asks[0].block
        offset, grid = len(canvas.prompt), canvas.grid
        rows = [canvas.conventions.rows_of(offset, ask.positions) for ask in asks]
        wanted = range(min(map(min, rows)), max(map(max, rows)) + 1)
        if grid:  # Later blocks are invisible.
            tokens = (canvas.prompt + shown[: max(grid.stop_of(wanted[-1]) - offset, 0)])[: grid.stop_of(wanted[-1])]
        else:
            tokens = canvas.prompt + shown + canvas.suffix
        window = None if canvas.options.cache == "none" else self._window(len(tokens), shown, block, wanted)
        fixed = tuple(offset + at for at in canvas.fixed if offset + at < len(tokens)) if canvas.fixed else ()
        if canvas.keeps_runners_up:
            asks = [ask._replace(readout=canvas.logits_readout, uniforms=None) for ask in asks]
        return [
            Query(tokens, own, ask.readout, ask.uniforms, offset, window, fixed, grid)
            for ask, own in zip(asks, rows, strict=True)
        ]

    def _window(self, length: int, shown: Tokens, block: range | None, wanted: range) -> range:
        """A block opens with a full pass, which fills the cache. Later passes feed only what is not frozen."""
        canvas, (length_before, before, block_before) = self.canvas, self._cached
        self._cached, offset = (length, shown, block), len(canvas.prompt)
        if block is None or length != length_before or len(shown) != len(before):
            return range(length)
        first, last = max(block.start, 0), block.stop
        changed = []
        if shown[:first] != before[:first] or shown[last:] != before[last:]:
            changed = [offset + at for at, (now, then) in enumerate(zip(shown, before, strict=True)) if now != then]
        start, stop = offset + block.start, offset + block.stop
        if canvas.grid:  # Fast-dLLM v2 feeds a sub-block alone when all that it needs lies within.
            is_inside = canvas.grid.start_of(length - 1) <= start <= wanted.start and wanted.stop <= stop <= length
            return range(start, stop) if is_inside and not changed else range(length)
        if block != block_before:
            return range(length)
        stop = min(stop, length) if canvas.options.cache == "dual" else length
        return range(min(start, wanted.start, *changed), max(stop - 1, wanted[-1], *changed) + 1)

    def _answer(self, ask: Ask, reading: Reading | Tensor) -> Any:
        if not isinstance(reading, Tensor):
            return reading
        if ask.tokens == self.canvas.tokens:
            self.canvas.latest_logits |= {position: (reading, row) for row, position in enumerate(ask.positions)}
        return self.canvas.propose(reading, ask) if isinstance(ask.readout, Propose) else reading
