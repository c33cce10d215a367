"""The one likelihood estimator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dllm_runner.diffusion.masks import Mask, is_exact, plan_masks
from dllm_runner.diffusion.queries import Conventions, Lookup, Query, Reading, Steps, Tokens


class Span(NamedTuple):
    """An answer to score, between tokens that are never masked."""

    prompt: Tokens
    answer: Tokens
    suffix: Tokens


class Estimator:
    """Sums the bound over spans: one for a likelihood request, or the windows of a rolling one.

    Requests with one seed and one length try the same masks. The choices of a question then share much of their
    noise, which cancels when they are compared, and share a pass wherever the mask hides all that differs.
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
    ) -> None:
        self.loglikelihood = 0.0
        self.is_greedy = True if check_greedy else None
        self.exact = all(is_exact(len(span.answer), mc_num) for span in spans)
        self._spans_done, self._estimating = 0, True
        self._spans = [span for span in spans if span.answer]
        self._conventions, self._mc_num, self._seed = conventions, mc_num, seed
        banned_ids = (conventions.mask_id, *conventions.ids_without_token) if check_greedy else ()
        self._readout = Lookup(cfg_scale=cfg_scale, banned_ids=banned_ids, greedy=check_greedy)

    def progress(self, answered: float) -> float:
        return (self._spans_done + (answered if self._estimating else 0)) / max(len(self._spans), 1)

    def steps(self) -> Steps:
        rng = np.random.default_rng(self._seed)
        for span in self._spans:
            plan = plan_masks(len(span.answer), self._mc_num, rng)
            rows = {mask: sorted(weights) for mask, weights in plan.items()}
            if self.is_greedy:  # Asked for with the others, the first greedy step shares their pass.
                rows[frozenset(range(len(span.answer)))] = list(range(len(span.answer)))
            self._estimating = True
            readings = yield [self._query(span, mask, positions) for mask, positions in rows.items()]
            self._spans_done, self._estimating = self._spans_done + 1, False
            by_mask = dict(zip(rows, readings, strict=True))
            for mask, weights in plan.items():
                scores = dict(zip(rows[mask], by_mask[mask].scores, strict=True))
                self.loglikelihood += sum(weight * scores[position] for position, weight in weights.items())
            if self.is_greedy:
                yield from self._check_greedy(span, by_mask)

    def _check_greedy(self, span: Span, known: dict[Mask, Reading]) -> Steps:
        """Commit the most confident token at each pass, until one is wrong."""
        masked = list(range(len(span.answer)))
        while masked:
            reading = known.get(frozenset(masked))
            if reading is None or len(reading.tokens) < len(masked):
                (reading,) = yield [self._query(span, masked, masked)]
            best = max(range(len(masked)), key=reading.probabilities.__getitem__)
            if reading.tokens[best] != span.answer[masked.pop(best)]:
                self.is_greedy = False
                return

    def _query(self, span: Span, mask: Iterable[int], positions: list[int]) -> Query:
        answer = list(span.answer)
        for position in mask:
            answer[position] = self._conventions.mask_id
        return Query(
            tokens=(*span.prompt, *answer, *span.suffix),
            rows=[self._conventions.row_of(len(span.prompt) + position) for position in positions],
            readout=self._readout,
            operands=np.array([span.answer[position] for position in positions], dtype=np.int64),
            prompt_length=len(span.prompt),
        )
