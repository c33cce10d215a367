"""The memory budget of a pass, and the pool that holds the keys and values of the approximate caches."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from dllm_runner.errors import UserError
from dllm_runner.models.denoiser import Cache, Denoiser
from dllm_runner.models.placement import free_bytes, is_out_of_memory
from dllm_runner.wording import flag

# Larger passes are no faster: a CPU's activations fall out of its caches, and a GPU is already full.
_ACTIVATION_BYTES = {"cpu": 2**27, "cuda": 2**32}
_MOST_TOKENS = {"cpu": 4096, "cuda": 65_536}
_MOST_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_BYTES_PER_LOGIT = 48  # Guidance, filters and a sort each hold their own copies.
_MOST_HELD_LOGITS = {"cpu": 2**26, "cuda": 2**29}
_BYTES_PER_HELD_LOGIT = 16  # This pass's logits and the previous pass's, and as much again in the sampler's state.
_MOST_SEEN = {"cpu": 2**29, "cuda": 2**32}  # In bytes.
_MOST_CACHED_REQUESTS = 64
# The cache's share of the free memory. Activations and logits may take a quarter each, and seldom do.
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.5}


def _least_free(denoiser: Denoiser) -> int:
    return min(map(free_bytes, denoiser.devices))


def cache_limit(denoiser: Denoiser) -> int:
    """The most positions that a cache may hold."""
    position_bytes = sum(layer.nbytes for layer in denoiser.new_cache(1, "meta"))
    return int(_least_free(denoiser) * _CACHE_SHARE[denoiser.device.type]) // position_bytes


def grow_cache(cache: Cache, used: int, capacity: int) -> None:
    for index, layer in enumerate(cache):  # Layer by layer, so that only one layer is ever in memory twice.
        grown = layer.new_empty(2, capacity, *layer.shape[2:])
        grown[:, :used] = layer[:, :used]
        cache[index] = grown


def length_options() -> str:
    """For messages: the options that shorten a request."""
    return f"{flag('max_length')}, {flag('num_fewshot')} or {flag('max_new_tokens')}"


@dataclass
class SeenMemory:
    """The memory that requests hold in `canvas.seen`. Only running their hooks tells how much that is."""

    limit: int  # In bytes, for all the requests in flight.
    _most_bytes: int = 0  # The most that one request has held.
    _longest: int = 0  # The length of the longest request that was measured.

    @property
    def is_measured(self) -> bool:
        return self._longest > 0

    def measure(self, seen: object, length: int) -> None:
        self._most_bytes = max(self._most_bytes, sum(map(_bytes_of, tree_leaves(seen))))
        self._longest = max(self._longest, length)

    def fitting(self, lengths: Iterable[int]) -> int:
        """How many requests of these lengths have room, counting from the first, which always has."""
        # An attention map grows with the square of the length.
        needs = (self._most_bytes * max(length / self._longest, 1) ** 2 for length in lengths)
        return max(sum(total <= self.limit for total in accumulate(needs)), 1)


def _bytes_of(value: object) -> int:
    if isinstance(value, torch.Tensor):  # A view keeps the whole of its storage alive.
        return value.untyped_storage().nbytes() if value.layout == torch.strided else 0
    if isinstance(value, np.ndarray):
        return value.nbytes
    attributes = tree_leaves(getattr(value, "__dict__", {}))  # Such as a dataclass's.
    return sys.getsizeof(value) + sum(_bytes_of(item) for item in attributes if isinstance(item, torch.Tensor))


@dataclass
class Budget:
    """The most that one pass may hold. A single sequence always runs, whatever its size."""

    tokens: int
    sequences: int
    logit_rows: int  # In one call of the head.
    held_rows: int  # Rows of logits that are handed to samplers.
    seen: SeenMemory

    def __post_init__(self) -> None:
        self._whole = self.tokens, self.logit_rows
        self._patience = self._wait = 1  # The passes that must succeed before the budget grows again.
        self._has_grown = False

    def shrink(self, tokens: int, *, alone: bool) -> None:
        """Called when a pass of `tokens` runs out of memory. If it had one input `alone`, only logits can shrink."""
        self.tokens = max(min(tokens, self.tokens) // 2, 1)
        self.logit_rows = max(self.logit_rows // (8 if alone else 2), 1)
        # Each growth that fails doubles the wait for the next, so a lasting shortage costs few passes.
        self._wait = self._patience = self._patience * (2 if self._has_grown else 1)
        self._has_grown = False

    def grow_back(self) -> None:
        """Called when a pass succeeds."""
        self._wait -= 1
        if self._wait < 1 and (self.tokens, self.logit_rows) != self._whole:
            self.tokens, self.logit_rows = map(min, (2 * self.tokens, 2 * self.logit_rows), self._whole)
            self._has_grown = True

    def restore(self) -> None:
        self.tokens, self.logit_rows = self._whole

    @classmethod
    def measure(cls, denoiser: Denoiser, batch_size: int | None) -> "Budget":
        kind, share = denoiser.device.type, _least_free(denoiser) // 4
        tokens = min(_ACTIVATION_BYTES[kind], share) // denoiser.working_bytes_per_token
        tokens = max(min(tokens, _MOST_TOKENS[kind]), 1)
        logits = min(_MOST_LOGITS[kind], share // _BYTES_PER_LOGIT)
        held = min(_MOST_HELD_LOGITS[kind], share // _BYTES_PER_HELD_LOGIT)
        logit_rows, held_rows = max(logits // denoiser.vocabulary, 1), max(held // denoiser.vocabulary, 1)
        # Half, since a request holds the last pass's results while the next pass makes its own.
        return cls(tokens, batch_size or tokens, logit_rows, held_rows, SeenMemory(min(_MOST_SEEN[kind], share // 2)))


class CachePool:
    """One cache in which each request holds a slot, so that a single attention call can serve all requests.

    It grows as requests come, up to a share of the free memory. A single request always gets a slot.
    """

    def __init__(self, denoiser: Denoiser, budget: Budget) -> None:
        self.cache: Cache | None = None
        self._denoiser, self._budget = denoiser, budget
        self._capacity = self._limit = 0  # In positions.
        self._is_measured = False
        self._taken: list[range] = []

    def take(self, length: int) -> range | None:
        """Takes the first free slot that is long enough. Returns None if the request has to wait for one."""
        if len(self._taken) >= min(_MOST_CACHED_REQUESTS, self._budget.sequences):
            return None
        index = start = 0
        while index < len(self._taken) and self._taken[index].start - start < length:
            index, start = index + 1, self._taken[index].stop
        if start + length > self._capacity:
            if not self._taken:
                self._start_afresh(length)
            elif not self._grow_to_hold(start + length):
                return None
        self._taken.insert(index, range(start, start + length))
        return self._taken[index]

    def release(self, slot: range) -> None:
        if slot in self._taken:  # `shrink` may have dropped it.
            self._taken.remove(slot)

    def shrink(self) -> bool:
        """Drops every slot and halves the limit. Returns False, and drops nothing, if it is down to one request."""
        if not self._capacity or (self._taken and self._capacity > self._limit):
            return False
        self._limit = self._capacity // 2
        self.cache, self._capacity, self._taken = None, 0, []
        return True

    def _start_afresh(self, length: int) -> None:
        self.cache, self._capacity = None, length
        if not self._is_measured:
            self._limit, self._is_measured = cache_limit(self._denoiser), True
        try:
            self.cache = self._denoiser.new_cache(length)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"The cache for one request of {length} tokens does not fit on {self._denoiser.device}. "
                f"Lower {length_options()}, or decode without a cache."
            ) from error

    def _grow_to_hold(self, positions: int) -> bool:
        assert self.cache
        if positions > self._limit:
            return False
        capacity = min(max(positions, 2 * self._capacity), self._limit)
        try:
            grow_cache(self.cache, self._capacity, capacity)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._limit = self._capacity
            return False
        self._capacity = capacity
        return True
