"""The one likelihood estimator."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dllm_runner.diffusion.masks import Mask, is_exact, plan_masks
from dllm_runner.diffusion.queries import CAUSAL, BlockGrid, Conventions, Lookup, Query, Reading, Steps, Tokens


class Span(NamedTuple):
    """An answer to score, between tokens that are never masked."""

    prompt: Tokens
    answer: Tokens
    suffix: Tokens


class _Part(NamedTuple):
    span: Span
    prompt_length: int  # Without the answer's earlier blocks, which guidance leaves in view.
    grid: BlockGrid | None = None


def _parts(span: Span, conventions: Conventions, block_length: int | None) -> Iterator[_Part]:
    """Under block-causal attention, the bound is the sum of each block's, given the clean blocks before it.

    See Arriola et al. (2025), arXiv:2503.09573. Masks that are never scored fill up the last block, as in decoding.
    """
    start, known = len(span.prompt), (*span.prompt, *span.answer)
    if not (grid := conventions.grid(start, block_length)):
        yield _Part(span, start)
    while grid and start < len(known):
        stop = grid.stop_of(start)
        rest = (*span.suffix, *[conventions.mask_id] * grid.length)[: max(stop - len(known), 0)]
        if not conventions.causal_context:
            yield _Part(Span(known[:start], known[start:stop], rest), len(span.prompt), grid)
        elif answer := known[start + 1 : stop]:  # `_first_tokens` scores the block's first token, which stays in view.
            opened = BlockGrid.opening_at(start, grid.length)
            yield _Part(Span(known[: start + 1], answer, rest), len(span.prompt), opened)
        start = stop


class Estimator:
    """Sums the bound over spans: one for a likelihood request, or the windows of a rolling one.

    Requests with one seed and one length try the same masks, and those of unequal length unmask their beginnings and
    their ends in the same order. The choices of a question then share much of their noise, which cancels when they are
    compared, and share a pass wherever the mask hides all that differs.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        conventions: Conventions,
        *,
        mc_num: int,
        cfg_scale: float,
        check_greedy: bool,
        seed: int,
        block_length: int | None = None,
    ) -> None:
        self.loglikelihood = 0.0
        self.is_greedy = True if check_greedy else None
        self._spans = [span._replace(prompt=span.prompt or conventions.empty_prompt) for span in spans if span.answer]
        self._parts = [part for span in self._spans for part in _parts(span, conventions, block_length)]
        self._block_length = block_length
        self.exact = all(is_exact(len(part.span.answer), mc_num) for part in self._parts)
        self._spans_done, self._estimating = 0, False
        self._conventions, self._mc_num, self._seed = conventions, mc_num, seed
        banned_ids = (conventions.mask_id, *conventions.ids_without_token, *conventions.edit_ids)
        self._readout = Lookup(cfg_scale=cfg_scale, banned_ids=banned_ids if check_greedy else (), greedy=check_greedy)

    def progress(self, answered: float) -> float:
        return (self._spans_done + (answered if self._estimating else 0)) / max(len(self._parts), 1)

    def steps(self) -> Steps:
        for span in self._spans if self._conventions.causal_context else ():
            yield from self._first_tokens(span)
        for number, part in enumerate(self._parts):
            span = part.span
            # A stream for each part, so that choices stay in step however many numbers their earlier parts drew.
            plan = plan_masks(len(span.answer), self._mc_num, np.random.default_rng([self._seed, number]))
            rows = {mask: sorted(weights) for mask, weights in plan.items()}
            if self.is_greedy:  # Asked for with the others, the first greedy step shares their pass.
                rows[frozenset(range(len(span.answer)))] = list(range(len(span.answer)))
            self._estimating = True
            readings = yield [self._query(part, mask, positions) for mask, positions in rows.items()]
            self._spans_done, self._estimating = self._spans_done + 1, False
            by_mask = dict(zip(rows, readings, strict=True))
            for mask, weights in plan.items():
                scores = dict(zip(rows[mask], by_mask[mask].scores, strict=True))
                self.loglikelihood += sum(weight * scores[position] for position, weight in weights.items())
            if self.is_greedy:
                yield from self._check_greedy(part, by_mask)

    def _first_tokens(self, span: Span) -> Steps:
        """One causal pass scores the first token of every block. With blocks of 1, that is the exact likelihood."""
        positions = range(0, len(span.answer), self._block_length or 1)
        targets, offset = [span.answer[position] for position in positions], len(span.prompt)
        tokens, rows = (*span.prompt, *span.answer[: positions[-1]]), [offset + position - 1 for position in positions]
        (reading,) = yield [Query(tokens, rows, self._readout, np.array(targets, dtype=np.int64), offset, grid=CAUSAL)]
        self.loglikelihood += sum(reading.scores)
        self.is_greedy = self.is_greedy and reading.tokens == targets

    def _check_greedy(self, part: _Part, known: dict[Mask, Reading]) -> Steps:
        """Commit the most confident token at each pass, until one is wrong."""
        span = part.span
        masked = list(range(len(span.answer)))
        while masked:
            reading = known.get(frozenset(masked))
            if reading is None or len(reading.tokens) < len(masked):
                (reading,) = yield [self._query(part, masked, masked)]
            best = max(range(len(masked)), key=reading.probabilities.__getitem__)
            if reading.tokens[best] != span.answer[masked.pop(best)]:
                self.is_greedy = False
                return

    def _query(self, part: _Part, mask: Iterable[int], positions: list[int]) -> Query:
        span, answer = part.span, list(part.span.answer)
        for position in mask:
            answer[position] = self._conventions.mask_id
        return Query(
            tokens=(*span.prompt, *answer, *span.suffix),
            rows=self._conventions.rows_of(len(span.prompt), positions),
            readout=self._readout,
            operands=np.array([span.answer[position] for position in positions], dtype=np.int64),
            prompt_length=part.prompt_length,
            grid=part.grid,
        )
