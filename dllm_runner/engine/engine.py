"""Continuous batching: admit the requests that fit, run a pass, step each request on, and return those that ended."""

import gc
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial

import torch

from dllm_runner.engine.forward import Pass, encode_in_pieces, whole_attention_feeds
from dllm_runner.engine.jobs import Job, JobFactory, Order, orders_for
from dllm_runner.engine.memory import Budget, CachePool, length_options
from dllm_runner.engine.prefixes import CacheFull, PrefixCache, Wish
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.engine.scheduler import Input, Scheduler
from dllm_runner.engine.turns import model_clock, model_turn
from dllm_runner.engine.uniform import UniformEngine
from dllm_runner.errors import Stopped, UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser, LayeredDenoiser
from dllm_runner.models.encoder_decoder import EncoderDecoder
from dllm_runner.models.placement import is_out_of_memory
from dllm_runner.results.answers import Answer
from dllm_runner.wording import flag

# Likelihood requests are admitted until this many passes are waiting, so that the scheduler can batch similar lengths.
# A generation request needs a place in every pass, so admitting more than one pass of those would only delay each.
_LIKELIHOOD_DEPTH = 6
# A block-causal pass feeds only a few tokens of each reply. Beyond this many replies, a larger batch is no faster.
_MOST_BLOCK_CAUSAL_REPLIES = {"cpu": 64, "cuda": 256}
# The positions of cache that are reserved at first for each such reply to grow. Most end long before their limit.
_FIRST_HEADROOM = 256
# A pass with fewer tokens spends its time reading the weights, so splitting a batch into two such passes is slower.
_FEWEST_TOKENS_TO_OVERLAP = 512
# Each pass makes thousands of objects. At Python's default of 700, the garbage collector would run in every pass.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class Engine:
    def __init__(self, denoiser: Denoiser, jobs: JobFactory, batch_size: int | None = None) -> None:
        self.denoiser, self._jobs, self._batch_size = denoiser, jobs, batch_size

    @classmethod
    def for_checkpoint(cls, denoiser: Denoiser, checkpoint: Checkpoint, batch_size: int | None = None) -> Runner:
        if isinstance(denoiser, EncoderDecoder):
            return UniformEngine(denoiser, checkpoint, batch_size)
        conventions = checkpoint.conventions(denoiser.vocabulary)
        network = denoiser if isinstance(denoiser, LayeredDenoiser) else None
        jobs = JobFactory(checkpoint.tokenizer, conventions, checkpoint.family.end_of_turn, denoiser.device, network)
        return cls(denoiser, jobs, batch_size)

    def run(self, groups: Iterable[Group], cancel: threading.Event | None = None) -> Generator[Update, None, None]:
        def check_cancel(*_: object) -> None:
            if cancel and cancel.is_set():
                raise Stopped

        loop = _Loop(self.denoiser, self._jobs, Budget.measure(self.denoiser, self._batch_size), iter(groups))
        with ExitStack() as hooks:
            hooks.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(max(_OBJECTS_BETWEEN_COLLECTIONS, gc.get_threshold()[0]))
            # On a CPU, one pass through a large model can take a minute, so check for a stop between layers too.
            if cancel and self.denoiser.device.type == "cpu":
                for layer in self.denoiser.network.modules():
                    if type(layer).__name__.endswith("Norm"):
                        hooks.enter_context(layer.register_forward_pre_hook(check_cancel))
            while True:
                check_cancel()
                try:
                    update = loop.step()
                except UserError:  # One request's sampler has failed, and others may have finished in that pass.
                    yield loop.update()
                    raise
                if update is None:
                    return
                yield update


class _Loop:
    """The state of one call to `Engine.run`."""

    def __init__(self, denoiser: Denoiser, jobs: JobFactory, budget: Budget, groups: Iterator[Group]) -> None:
        self._denoiser, self._jobs, self._budget, self._groups = denoiser, jobs, budget, groups
        keeps_blocks = bool(jobs.conventions.block_causal) and isinstance(denoiser, LayeredDenoiser)
        self._scheduler, self._pool = Scheduler(budget, keeps_blocks=keeps_blocks), CachePool(denoiser, budget)
        self._admitting: deque[Order] = deque()  # Taken from a group, and not yet admitted.
        self._prefixes = PrefixCache(denoiser, jobs.conventions.mask_id) if keeps_blocks else None
        self._most_in_flight = math.inf  # Lowered when the prefix cache turns out to be full.
        self._headroom = _FIRST_HEADROOM
        self._depth, self._exhausted = 1, False
        self._in_flight: dict[Job, None] = {}  # Oldest first.
        self._finished: dict[str, Answer] = {}
        self._on_device: deque[Pass] = deque()

    def step(self) -> Update | None:
        began = model_clock()
        with model_turn():
            if self._budget.seen.is_measured and not self._on_device:  # Hooks may return more than there is room for.
                holders = [job for job in self._in_flight if _has_sampler(job.request)]
                self._restart(holders[self._budget.seen.fitting(job.request.length for job in holders) :])
            self._admit()
            if self._scheduler:
                self._start_pass()
            if self._scheduler and len(self._on_device) == 1 and self._denoiser.overlaps_passes:
                self._start_pass()
        if self._on_device:
            self._finish_pass(self._on_device.popleft(), began)
        elif self._exhausted and not (self._finished or self._scheduler or self._admitting):
            return None
        return self.update()

    def _finish_pass(self, done: Pass, began: float) -> None:
        values, failures = done.transfer.wait(), []
        with model_turn():
            for job in {entry.waiting[0][0] for entry in done.batch if entry.query.inside and entry.query.inside.hooks}:
                seen = [query.inside.seen for query in job.queries if query.inside]
                self._budget.seen.measure(seen, job.request.length)
            for job, index, reading in done.readings(values):
                try:
                    if job.accept(index, reading):
                        self._step_on(job)
                except UserError as error:
                    failures.append(error)
        _charge(done.batch, model_clock() - began)  # Only now, so that a sampler's own time counts too.
        if failures:
            raise failures[0]

    def update(self) -> Update:
        finished, self._finished = self._finished, {}
        jobs = self._in_flight
        canvases = {key: job.watched[at].tokens for job in jobs if job.watched for key, at in job.order.members.items()}
        return Update(finished, {key: job.progress for job in jobs for key in job.order.members}, canvases)

    def _admit(self) -> None:
        while self._admitting or self._scheduler.passes_waiting < self._depth:
            if len(self._in_flight) >= self._most_in_flight:
                return
            if not self._admitting:
                if not (group := next(self._groups, None)):
                    self._exhausted = group is None
                    return
                self._admitting.extend(orders_for(group))
                continue
            request, slot = self._admitting[0].request, None
            if isinstance(request, Generation):
                if self._scheduler.passes_waiting >= 1:
                    return
                if self._budget.seen.is_measured and _has_sampler(request):
                    lengths = [job.request.length for job in self._in_flight if _has_sampler(job.request)]
                    if self._budget.seen.fitting([*lengths, request.length]) <= len(lengths):
                        return
                if self._prefixes:
                    if len(self._in_flight) >= _MOST_BLOCK_CAUSAL_REPLIES[self._denoiser.device.type]:
                        return
                elif (length := self._jobs.slot_length(request)) and not (slot := self._pool.take(length)):
                    return
            if self._prefixes and self._in_flight and not self._has_room_for(request, self._prefixes):
                return
            self._depth = 1 if isinstance(request, Generation) else _LIKELIHOOD_DEPTH
            self._step_on(self._jobs.start(self._admitting.popleft(), slot))

    def _has_room_for(self, request: Request, prefixes: PrefixCache) -> bool:
        """Whether the prefix cache has room to grow. If it fills up, requests are restarted and their work is lost."""
        promised = sum(self._growth(job.request, prefixes.stored_length(job)) for job in self._in_flight)
        return promised + self._growth(request, 0) <= prefixes.room

    def _growth(self, request: Request, stored: int) -> int:
        """The positions of cache that a request will soon need, beyond the `stored` ones that it has."""
        if not isinstance(request, Generation):
            return max(request.length - stored, 0) * (2 if request.cfg_scale else 1)
        length = min(request.length, max(stored, len(request.prompt)) + self._headroom)
        sequences = len(request.seeds) * (2 if request.sampling.cfg_scale else 1)
        return (length - stored + request.sampling.block_length) * sequences

    def _step_on(self, job: Job) -> None:
        if job.queries:
            self._in_flight[job] = None
            self._scheduler.add(job)
            return
        self._finished |= job.answers()
        self._most_in_flight += 1
        self._release(job)

    def _release(self, job: Job) -> None:
        self._in_flight.pop(job, None)
        if job.slot:
            self._pool.release(job.slot)
        if self._prefixes:
            self._prefixes.release(job)

    def _encode(self, batch: list[Input], wishes: list[Wish]) -> torch.Tensor:
        if not self._prefixes:
            feeds = list(whole_attention_feeds(wishes))
            return self._denoiser.encode(feeds, self._pool.cache if batch[0].slot else None)
        with self._prefixes.feeding(wishes, alone=len(self._in_flight) == 1) as feeds:
            lengths = (len(feed.tokens) for feed in feeds)
            for entry in batch:
                entry.fed = sum(next(lengths) for _ in range(entry.sequences))
            return encode_in_pieces(self._denoiser, feeds, self._prefixes.cache, self._budget.tokens)

    def _next_batch(self) -> list[Input]:
        batch = self._scheduler.next_pass()
        if self._denoiser.overlaps_passes and not self._on_device and len(batch) == len(self._scheduler):
            half = batch[: len(batch) // 2]  # The other half keeps the GPU busy while the host steps these on.
            if sum(entry.tokens for entry in half) >= _FEWEST_TOKENS_TO_OVERLAP:
                return half
        return batch

    def _start_pass(self) -> None:
        """Starts the next pass, with a smaller batch if memory runs out. While another pass runs, it waits instead."""
        budget, mask_id = self._budget, self._jobs.conventions.mask_id
        while True:
            batch = self._next_batch()
            try:
                started = Pass(self._denoiser, batch, partial(self._encode, batch), mask_id, budget.logit_rows)
            except CacheFull:
                if not self._on_device:
                    self._headroom *= 2
                    self._most_in_flight = len(self._in_flight) * 7 // 8
                    self._restart(list(self._in_flight)[self._most_in_flight :])  # The newest.
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._on_device:
                    return
                is_smallest = len(batch) == 1 and budget.logit_rows == 1
                if is_smallest and not self._pool.shrink():
                    raise UserError(
                        f"One request of {batch[0].length} tokens runs out of memory on {self._denoiser.device}."
                        f" Lower {length_options()}, or {flag('dtype', 'bfloat16', verb='pass')} or"
                        f" {flag('load_in_4bit', True)}."
                    ) from error
            else:
                self._scheduler.remove(batch)
                self._on_device.append(started)
                budget.grow_back()
                return
            # Memory is freed outside the `except` block, since the traceback keeps the failed pass's tensors alive.
            for inside in (entry.query.inside for entry in batch if entry.query.inside):
                inside.seen.clear()
            if self._denoiser.device.type == "cuda":
                gc.collect()
                torch.cuda.empty_cache()
            if is_smallest:
                self._restart([job for job in self._in_flight if job.slot])  # Their caches are gone.
                budget.restore()
                return
            budget.shrink(sum(entry.tokens for entry in batch), alone=len(batch) == 1)

    def _restart(self, jobs: list[Job]) -> None:
        """Puts the jobs back in the queue. Each request has its own seed, so it will get the same answer."""
        if jobs:
            self._scheduler.forget(set(jobs))
        for job in reversed(jobs):
            self._admitting.appendleft(job.order)
            self._release(job)


def _has_sampler(request: Request) -> bool:
    return isinstance(request, Generation) and bool(request.sampling.sampler)


def _charge(batch: list[Input], seconds: float) -> None:
    """Adds a pass to the cost of each canvas in it. A shared input is charged to the first that asked for it."""
    tokens = sum(entry.fed for entry in batch)
    for entry in batch:
        (payer, member), *others = entry.canvases
        cost = payer.costs[member]
        cost.forward_passes += entry.sequences
        cost.tokens_fed += entry.fed
        cost.seconds += seconds * entry.fed / tokens
        for job, member in others:
            job.costs[member].shared_passes += entry.sequences
