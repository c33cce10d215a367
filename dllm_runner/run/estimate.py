"""A run's time and peak memory on this hardware, without its weights.

The engine rehearses some of the requests, which gives their passes. A few of those are timed on a shortened network.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch

from dllm_runner.diffusion import readout
from dllm_runner.diffusion.queries import Logits, Query
from dllm_runner.engine.memory import Budget
from dllm_runner.engine.requests import Generation
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser, Feed, upload
from dllm_runner.run.estimate_network import Shortened
from dllm_runner.run.estimate_rehearsal import Rehearsal, Requests
from dllm_runner.scoring.documents import PreparedTask

_REHEARSED_STEPS = 1500  # A tenth of a millisecond each, or so.
_MOST_REHEARSED, _STRETCHES = 32, 4
_QUANTILES = (0.5, 0.25, 0.75, 0.125, 0.875, 0.375, 0.625, 0.03, 0.97)  # Any first few are spread evenly.
_SECONDS_TO_MEASURE, _SECONDS_TO_REPEAT, _MOST_REPEATS = 2.0, 0.1, 3
_TOKENS_PER_READING = 32  # About what a pass spends on reading the weights, however few its tokens are.
_BYTES_PER_LOGIT = 16


class Estimate(NamedTuple):
    seconds: float  # On one replica, if every request takes all its passes.
    fewest_seconds: float  # If every reply that may end early does so in its first pass.
    working_bytes: int  # Activations and logits.
    cache_bytes: int  # If memory allows.


class Estimator:
    def __init__(
        self,
        checkpoint: Checkpoint,
        shortened: Shortened,
        batch_size: int | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._shortened, self._clock = shortened, clock
        self._shorter, self._longer = shortened.build()
        self._rehearsal = Rehearsal(checkpoint, self._longer, shortened.layers, batch_size)
        self._budget = Budget.measure(self._longer, batch_size)
        self._head_scale = shortened.vocabulary / self._longer.vocabulary
        self._has_end = bool(checkpoint.conventions(shortened.vocabulary).end_ids)

    @torch.no_grad()
    def estimate(self, tasks: Sequence[PreparedTask]) -> Estimate:
        """For tasks that are alike, as a group's are."""
        groups = _groups(tasks)
        if not groups:
            return Estimate(0, 0, 0, 0)
        sample = _sample(groups)
        rehearsed = self._rehearsal.run(sample, self._clock)
        scale = _work(groups) / _work(sample)
        crowding = len(groups) / len(sample)
        if isinstance(groups[0][0], Generation):
            crowding = self._rehearsal.most_in_flight(groups) / rehearsed.most_in_flight

        # Each pass is drawn in proportion to a guess at its cost, and then corrects that guess.
        passes = sorted(rehearsed.passes, key=_tokens)
        sizes = [self._crowded_size(feeds, crowding) for feeds in passes]
        guesses = [
            _tokens(feeds) + _TOKENS_PER_READING * len(feeds) / n for feeds, n in zip(passes, sizes, strict=True)
        ]
        totals, query, rates, began = np.cumsum(guesses), self._rehearsal.first_query(sample), [], self._clock()
        for index in np.searchsorted(totals, totals[-1] * np.array(_QUANTILES)):
            feeds = _repeated(passes[index], sizes[index])
            rates.append(self._seconds_of_pass(feeds, query) / (_tokens(feeds) + _TOKENS_PER_READING))
            if self._clock() - began > _SECONDS_TO_MEASURE:
                break
        seconds = scale * (float(totals[-1]) * statistics.fmean(rates) + rehearsed.seconds)

        longest = max(request.length for group in groups for request in group)
        tokens = max(longest, *(_tokens(feeds) * n // len(feeds) for feeds, n in zip(passes, sizes, strict=True)))
        rows = min(self._logit_rows, max(sum(len(feed.rows) for feed in feeds) for feeds in passes) * crowding)
        working = tokens * self._longer.working_bytes_per_token + rows * self._shortened.vocabulary * _BYTES_PER_LOGIT
        positions = max(map(_positions, passes)) * max(crowding, 1)
        cache = positions and positions * self._longer.new_cache(1, "meta")[0].nbytes * self._shortened.layers
        return Estimate(seconds, seconds * self._least_share(groups), round(working), round(cache))

    @property
    def _logit_rows(self) -> int:
        return max(int(self._budget.logit_rows / self._head_scale), 1)

    def _crowded_size(self, feeds: list[Feed], crowding: float) -> int:
        """How many such sequences a pass holds when the engine has all the requests to choose from."""
        room = min(crowding, self._budget.tokens / _tokens(feeds), self._budget.sequences / len(feeds))
        return max(int(len(feeds) * room), len(feeds))

    def _seconds_of_pass(self, feeds: list[Feed], query: Query) -> float:
        shorter, longer = (self._seconds_of_body(model, feeds) for model in (self._shorter, self._longer))
        body = shorter + max(longer - shorter, 0) * (self._shortened.layers - self._shortened.depth)

        model, rows = self._longer, sum(len(feed.rows) for feed in feeds)
        chunk, kind = min(rows, self._logit_rows), query.readout
        assert not isinstance(kind, Logits)
        hidden = model.encode([Feed((1,), [0] * chunk)])
        operands = None if query.operands is None else upload(query.operands[[0] * chunk], model.device)
        head = self._timed(lambda: readout.read(model.logits(hidden).float(), kind, operands))
        return body + head * self._head_scale * rows / chunk

    def _seconds_of_body(self, model: Denoiser, feeds: list[Feed]) -> float:
        positions = _positions(feeds)
        cache = [layer.zero_() for layer in model.new_cache(positions)] if positions else None
        return self._timed(lambda: model.encode(feeds, cache))

    def _timed(self, work: Callable[[], torch.Tensor]) -> float:
        """The first call of a shape may prepare its kernels, so a short one is repeated."""
        times: list[float] = []
        while len(times) < _MOST_REPEATS and (sum(times) < _SECONDS_TO_REPEAT or self._longer.device.type != "cpu"):
            began = self._clock()
            work()[:1].cpu()  # Waits for a GPU.
            times.append(self._clock() - began)
        return min(times)

    def _least_share(self, groups: list[Requests]) -> float:
        least = 0.0
        for request in (request for group in groups for request in group):
            may_end = isinstance(request, Generation) and bool(
                self._has_end or request.stops or request.sampling.adaptive or request.sampling.sampler
            )
            least += request.length * (1 if may_end else request.most_passes)
        return least / _work(groups)


def _groups(tasks: Sequence[PreparedTask]) -> list[Requests]:
    """A document's choices share their passes. Its repeated replies do not."""
    groups: list[Requests] = []
    for document in (document for task in tasks for document in task.documents):
        requests = [request for request in document.requests.values() if request.most_passes]
        groups += [[request] for request in requests if isinstance(request, Generation)]
        groups += filter(None, [[request for request in requests if not isinstance(request, Generation)]])
    return groups


def _sample(groups: list[Requests]) -> list[Requests]:
    """A few stretches of neighbours, since those may share the start of their prompts."""
    steps = statistics.fmean(sum(request.most_passes for request in group) for group in groups)
    count = max(min(int(_REHEARSED_STEPS / steps), _MOST_REHEARSED), 1)
    if count >= len(groups):
        return groups
    stretches = min(count, _STRETCHES)
    length = count // stretches
    starts = (int((index + 0.5) / stretches * len(groups) - length / 2) for index in range(stretches))
    return [group for start in starts for group in groups[start : start + length]]


def _work(groups: Sequence[Requests]) -> int:
    return sum(request.most_passes * request.length for group in groups for request in group)


def _tokens(feeds: list[Feed]) -> int:
    return sum(len(feed.tokens) for feed in feeds)


def _positions(feeds: list[Feed]) -> int:
    """Of the cache that they reach into."""
    slots = (feed.slot for feed in feeds if feed.slot is not None)
    return max((slot.stop if isinstance(slot, range) else int(slot.max()) + 1 for slot in slots), default=0)


def _repeated(feeds: list[Feed], count: int) -> list[Feed]:
    """Each round of copies has a part of the cache to itself."""
    copies, positions = [], _positions(feeds)
    for index, feed in enumerate(islice(cycle(feeds), count)):
        slot, shift = feed.slot, index // len(feeds) * positions
        if slot is not None:
            slot = range(slot.start + shift, slot.stop + shift) if isinstance(slot, range) else slot + shift
        copies.append(feed._replace(slot=slot))
    return copies
