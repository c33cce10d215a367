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
        self._cached: Tokens = ()  # The sequence whose keys and values the cache holds.
        self._cached_block: range | None = None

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
            if not asks or not all(isinstance(ask, Ask) for ask in asks):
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
        canvas, queries = self.canvas, []
        offset = len(canvas.prompt)
        guided = canvas.commits.items() if canvas.options.cfg_scale else ()
        fixed = tuple(sorted(offset + position for position, commit in guided if commit.fixed))
        for (shown, block), alike in groupby(asks, lambda ask: (ask.tokens, ask.block)):  # These share a pass.
            tokens = (*canvas.prompt, *shown, *canvas.suffix)
            wanted = [(ask, [canvas.conventions.row_of(offset + at) for at in ask.positions]) for ask in alike]
            every_row = [row for _, rows in wanted for row in rows]
            tokens = tokens[: canvas.grid.stop_of(max(every_row))] if canvas.grid else tokens  # The rest is invisible.
            window = self._window(tokens, block, every_row)
            for ask, rows in wanted:
                readout, operands = (
                    (canvas.logits_readout, None) if canvas.keeps_runners_up else (ask.readout, ask.uniforms)
                )
                queries.append(
                    Query(
                        tokens,
                        rows,
                        readout,
                        operands,
                        offset,
                        window,
                        tuple(at for at in fixed if at < len(tokens)),
                        canvas.grid,
                    )
                )
        return queries

    def _window(self, tokens: Tokens, block: range | None, rows: list[int]) -> range | None:
        """A block opens with a full pass, which fills the cache. Later passes feed only what is not frozen."""
        cache, offset = self.canvas.options.cache, len(self.canvas.prompt)
        if cache == "none":
            return None
        before, block_before, self._cached, self._cached_block = self._cached, self._cached_block, tokens, block
        if block is None or len(tokens) != len(before):
            return range(len(tokens))
        if grid := self.canvas.grid:  # Fast-dLLM v2 feeds a sub-block alone when all that it needs lies within.
            part = range(offset + block.start, offset + block.stop)
            is_frozen = tokens[: part.start] == before[: part.start] and tokens[part.stop :] == before[part.stop :]
            is_inside = grid.start_of(len(tokens) - 1) <= part.start and part.stop <= len(tokens)
            return part if is_frozen and is_inside and all(row in part for row in rows) else range(len(tokens))
        if block != block_before:
            return range(len(tokens))
        stop = min(offset + block.stop, len(tokens)) if cache == "dual" else len(tokens)
        start, stop = min(offset + block.start, *rows), max(stop - 1, *rows) + 1
        if tokens[:start] != before[:start] or tokens[stop:] != before[stop:]:  # What has changed is not frozen.
            changed = [at for at, (now, then) in enumerate(zip(tokens, before, strict=True)) if now != then]
            start, stop = min(start, changed[0]), max(stop, changed[-1] + 1)
        return range(start, stop)

    def _answer(self, ask: Ask, reading: Reading | Tensor) -> Any:
        if not isinstance(reading, Tensor):
            return reading
        if ask.tokens == self.canvas.tokens:
            self.canvas.latest_logits |= {position: (reading, row) for row, position in enumerate(ask.positions)}
        return self.canvas.propose(reading, ask) if isinstance(ask.readout, Propose) else reading
