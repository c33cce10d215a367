"""The one denoising loop: blocks left to right, and within a block the most confident masks first."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.queries import Conventions, Propose, Query, Reading, Steps, Tokens
from dllm_runner.diffusion.readout import DRAW_LEVELS
from dllm_runner.options import is_approximate


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The decoding options, resolved. `options.py` explains each."""

    max_new_tokens: int
    steps: int
    block_length: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    cfg_scale: float = 0.0
    remasking: str = "low_confidence"
    logits_eos_inf: bool = False
    confidence_eos_eot_inf: bool = False
    threshold: float | None = None
    factor: float | None = None
    cache: str = "none"

    @property
    def adaptive(self) -> bool:
        """Whether confidence, rather than a schedule, decides how many masks a step fills."""
        return self.threshold is not None or self.factor is not None

    @property
    def exact(self) -> bool:
        return not is_approximate(vars(self))

    @property
    def varies(self) -> bool:
        """Whether another seed can give another reply."""
        return self.temperature > 0 or (self.remasking == "random" and not self.adaptive)

    @property
    def steps_per_block(self) -> int:
        return math.ceil(self.steps / math.ceil(self.max_new_tokens / self.block_length))


class Sampler:
    """Fills the canvas between a prompt and a suffix, until it is full or `is_settled` accepts its start."""

    def __init__(
        self,
        prompt: Tokens,
        suffix: Tokens,
        sampling: Sampling,
        conventions: Conventions,
        seed: int,
        is_settled: Callable[[list[int]], bool],
    ) -> None:
        self.canvas = [conventions.mask_id] * sampling.max_new_tokens
        self.commits: dict[int, tuple[int, float]] = {}  # By position: the step, and the token's probability.
        self.unbroken = 0  # The length of the run of committed tokens at the canvas's start.
        self._passes = 0
        self._prompt, self._suffix = prompt, suffix
        self._sampling, self._conventions = sampling, conventions
        self._is_settled = is_settled
        self._rng = np.random.default_rng(seed)
        self._remasking = "low_confidence" if sampling.adaptive else sampling.remasking
        eos_ids = conventions.eos_ids if sampling.logits_eos_inf else ()
        self._readout = Propose(
            cfg_scale=sampling.cfg_scale,
            banned_ids=(conventions.mask_id, *conventions.ids_without_token, *eos_ids),
            delayed_ids=conventions.end_ids if sampling.confidence_eos_eot_inf else (),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            confidence_after_filters=conventions.confidence_after_filters,
            remasking=self._remasking,
        )

    def progress(self, answered: float) -> float:
        return len(self.commits) / len(self.canvas)

    def steps(self) -> Steps:
        cached = self._sampling.cache != "none"
        for start in range(0, len(self.canvas), self._sampling.block_length):
            block = range(start, min(start + self._sampling.block_length, len(self.canvas)))
            for step in count():
                masks = [position for position in block if position not in self.commits]
                if not masks:
                    break
                quota: int | None
                if cached and step == 0 and self._conventions.shift:
                    # The row that predicts this position lies before the block, where cached passes do not reach.
                    masks, quota = masks[:1], 1
                elif (quota := self._scheduled_quota(block, len(masks), step)) == 0:
                    continue
                (reading,) = yield [self._query(masks, self._window(block, step) if cached else None)]
                grew = self._commit(masks, reading, quota or self._adaptive_quota(reading))
                if grew and self._is_settled(self.canvas[: self.unbroken]):
                    return

    def _scheduled_quota(self, block: range, masks: int, step: int) -> int | None:
        if self._sampling.adaptive:
            return None
        steps = self._sampling.steps_per_block
        if self._conventions.timed_steps:
            return schedule.timed_quota(masks, steps, step, self._rng if self._remasking == "random" else None)
        return schedule.even_quota(len(block), steps, step)

    def _adaptive_quota(self, reading: Reading) -> int:
        if self._sampling.factor is not None:
            return schedule.factor_quota(reading.probabilities, self._sampling.factor)
        assert self._sampling.threshold is not None
        return schedule.threshold_quota(reading.probabilities, self._sampling.threshold)

    def _window(self, block: range, step: int) -> range:
        """A block opens with a full pass, which fills the cache. Later passes feed only what is not frozen."""
        start = len(self._prompt)
        end = start + len(self.canvas) + len(self._suffix)
        if step == 0:
            return range(end)
        return range(start + block.start, start + block.stop if self._sampling.cache == "dual" else end)

    def _query(self, masks: list[int], window: range | None) -> Query:
        return Query(
            tokens=(*self._prompt, *self.canvas, *self._suffix),
            rows=[self._conventions.row_of(len(self._prompt) + position) for position in masks],
            readout=self._readout,
            operands=self._rng.random((len(masks), DRAW_LEVELS)) if self._sampling.temperature > 0 else None,
            prompt_length=len(self._prompt),
            window=window,
        )

    def _commit(self, masks: list[int], reading: Reading, quota: int) -> bool:
        """Commit the best proposals, and say whether the unbroken run grew."""
        scores = reading.scores
        if self._remasking == "random":
            # A delayed token keeps its score of minus infinity.
            scores = [score if score == -math.inf else self._rng.random() for score in scores]
        # The sort is stable, so ties go to the leftmost position.
        for index in sorted(range(len(masks)), key=scores.__getitem__, reverse=True)[:quota]:
            self.canvas[masks[index]] = reading.tokens[index]
            self.commits[masks[index]] = (self._passes, reading.probabilities[index])
        self._passes += 1
        before = self.unbroken
        while self.unbroken in self.commits:
            self.unbroken += 1
        return self.unbroken > before
