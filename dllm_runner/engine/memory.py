"""How much a pass may hold, and where each request's keys and values live."""

from dataclasses import dataclass

import torch

from dllm_runner.errors import UserError
from dllm_runner.models.denoiser import Cache, Denoiser
from dllm_runner.models.placement import free_bytes

# Larger passes are no faster: a CPU's activations fall out of its caches, and a GPU is already full.
_ACTIVATION_BYTES = {"cpu": 2**27, "cuda": 2**32}
_MOST_TOKENS = {"cpu": 4096, "cuda": 65_536}
_MOST_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_BYTES_PER_LOGIT = 48  # Guidance, filters and a sort each hold their own copies.
_MOST_CACHED_REQUESTS = 64


def _least_free(denoiser: Denoiser) -> int:
    return min(map(free_bytes, denoiser.devices))


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@dataclass
class Budget:
    """The most that one pass holds. A single sequence is always let through."""

    tokens: int
    sequences: int
    logit_rows: int

    @classmethod
    def measure(cls, denoiser: Denoiser, batch_size: int | None) -> "Budget":
        kind, share = denoiser.device.type, _least_free(denoiser) // 4
        tokens = min(_ACTIVATION_BYTES[kind], share) // denoiser.working_bytes_per_token
        tokens = max(min(tokens, _MOST_TOKENS[kind]), 1)
        logits = min(_MOST_LOGITS[kind], share // _BYTES_PER_LOGIT)
        return cls(tokens, batch_size or tokens, max(logits // denoiser.vocabulary, 1))


class CachePool:
    """One block of cache, of which each sequence holds a slot, so that a single call can attend to all of them."""

    def __init__(self, denoiser: Denoiser, budget: Budget) -> None:
        self.cache: Cache | None = None
        self._denoiser, self._budget = denoiser, budget
        self._capacity = 0
        self._taken: list[range] = []

    def take(self, length: int) -> range | None:
        """The first gap that fits; None when the request has to wait for one."""
        if not self._taken and length > self._capacity:
            self._allocate(length)
        start = 0
        for index, slot in enumerate([*self._taken, range(self._capacity, self._capacity)]):
            if slot.start - start >= length:
                self._taken.insert(index, range(start, start + length))
                return self._taken[index]
            start = slot.stop
        return None

    def release(self, slot: range) -> None:
        self._taken.remove(slot)

    def _allocate(self, length: int) -> None:
        self.cache = None
        position_bytes = sum(layer.nbytes for layer in self._denoiser.new_cache(1, "meta"))
        # Activations and logits have been promised a quarter of the free memory each, and seldom take that much.
        spare = _least_free(self._denoiser) // (4 if self._denoiser.device.type == "cpu" else 2)
        requests = min(_MOST_CACHED_REQUESTS, self._budget.sequences)
        self._capacity = max(min(requests * length, spare // position_bytes), length)
        while self.cache is None:
            try:
                self.cache = self._denoiser.new_cache(self._capacity)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._capacity == length:
                    raise UserError(
                        f"The cache for one request of {length} tokens does not fit on {self._denoiser.device}. "
                        "Pass --cache none, or lower --max-length, --num-fewshot or --max-new-tokens."
                    ) from error
                self._capacity = max(self._capacity // 2, length)
