"""The denoising loop. It runs a sampler, and gets it the passes that it asks for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from dllm_runner.diffusion.asking import Asker
from dllm_runner.diffusion.canvas import Ask, Canvas, Passes
from dllm_runner.diffusion.queries import Query, Steps
from dllm_runner.errors import UserError
from dllm_runner.wording import flag

# A sampler may take this many passes without filling the canvas further, plus 4 for each position of a block.
_IDLE_PASSES = 64


class Decoding:
    def __init__(self, canvases: Sequence[Canvas], passes: Passes) -> None:
        """There is one canvas, unless the sampler fills a group of them."""
        self.canvases, self._passes, self._askers = canvases, passes, list(map(Asker, canvases))
        self._fullest = self._idle = 0

    def progress(self, answered: float) -> float:
        return self._filled() / (self.canvases[0].longest * len(self.canvases))

    def steps(self) -> Steps:
        canvases, first, askers = self.canvases, self.canvases[0], self._askers
        asked = next(self._passes, None)
        while asked is not None and not (first.is_over and all(canvas.is_over for canvas in canvases)):
            if first.options.sampler:  # The families' own samplers always finish.
                self._check_progress()
            if type(asked) is Ask:
                asker = askers[asked.member]
                asker.canvas.latest_logits = {}
                query = self._prepared(asker.query(asked))
                answers = asker.answer(asked, (yield [query])[0])
                asker.canvas.step += 1
                seen: Any = query.inside.seen if query.inside else {}
            elif isinstance(asked, list) and set(map(type, asked)) == {Ask}:
                members = [canvases[member] for member in {ask.member for ask in asked}]
                for canvas in members:
                    canvas.latest_logits = {}
                queries = list(map(self._prepared, self._queries(asked)))
                readings = zip(asked, (yield queries), strict=True)
                answers = [askers[ask.member].answer(ask, reading) for ask, reading in readings]
                for canvas in members:
                    canvas.step += 1
                seen = [query.inside.seen if query.inside else {} for query in queries]
            else:
                raise UserError("It must yield what `ask_logits` or `ask_proposals` returns, or a list of those.")
            for canvas in canvases:
                canvas.seen = seen
            try:
                asked = self._passes.send(answers)
            except StopIteration:
                break
        for canvas in canvases:
            canvas.settle()
            if not canvas.is_over and (masks := canvas.masks()):
                where = f" in `canvas.group[{canvas.member}]`" if len(canvases) > 1 else ""
                raise UserError(
                    f"It ended with {len(masks)} masks left{where}. Fill them, or call `finish` to cut the reply there."
                )

    def _prepared(self, query: Query) -> Query:
        """A subclass's chance to change a query before the engine gets it."""
        return query

    def _queries(self, asks: list[Ask]) -> Iterator[Query]:
        """Consecutive asks that show the model the same canvas share one pass, unless they reach inside the network."""
        for _, group in groupby(asks, lambda ask: (ask.member, ask.tokens, ask.block, ask.reach and object())):
            alike = list(group)
            yield from self._askers[alike[0].member].queries(alike)

    def _filled(self) -> int:
        canvases = self.canvases
        return len(canvases[0].commits) if len(canvases) == 1 else sum(len(canvas.commits) for canvas in canvases)

    def _check_progress(self) -> None:
        options, filled = self.canvases[0].options, self._filled()
        self._fullest, self._idle = (filled, 0) if filled > self._fullest else (self._fullest, self._idle + 1)
        patience = max(_IDLE_PASSES + 4 * options.block_length, options.steps) + (options.max_post_steps or 0)
        if self._idle > patience * len(self.canvases):
            raise UserError(
                f"It never finishes: the canvas has grown no fuller in {self._idle - 1} passes. "
                f"Commit at least one token a pass, or raise {flag('steps')} if it needs that many."
            )
