"""What the engine needs from a network, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dllm_runner.diffusion.inside import Inside
from dllm_runner.diffusion.queries import BlockGrid, Tokens
from dllm_runner.families.family import Architecture
from dllm_runner.models.linear import find_head, float32_output, widens_for_free
from dllm_runner.models.steps import PORTABLE

Cache = list[Tensor]  # For each layer, [keys and values, positions, key heads, head width].


class Feed(NamedTuple):
    """One sequence of a pass, as the network gets it."""

    tokens: Tokens
    rows: list[int]  # The outputs that are wanted, as indices into `tokens`.
    # With a cache, `tokens` are a window that begins at `start`, and `slot` holds the whole sequence's keys and values.
    start: int = 0
    slot: range | np.ndarray | None = None
    grid: BlockGrid | None = None  # For block-causal attention. `slot` then lists each position's row in the cache.
    is_draft: bool = False  # A draft adaptor acts on its tokens from `grid.causal_until` on.
    inside: Inside | None = None  # With `inside.keys`, `tokens` are the fed ones, and `slot` has a row per key.


class Denoiser(ABC):
    """A network as the engine sees it. Body and head are separate calls, so only a few rows have logits at once."""

    steps = PORTABLE
    overlaps_passes = False  # Whether a second pass may be put on the device before the first is read.
    uses_graphs = False  # Whether small passes are replayed as CUDA graphs, where the network allows that.

    def __init__(self, network: nn.Module, embedding: nn.Module) -> None:
        self.network = network
        table = next(embedding.parameters())
        self.device, self.dtype, self.vocabulary = table.device, table.dtype, len(table)
        self.devices = {weight.device for weight in network.parameters()}

    @abstractmethod
    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        """[rows, width]: the hidden state of every wanted row, in order. No sequence sees another."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in the model's dtype, or under `float32_head` in float32."""

    def float32_head(self, *, at_any_cost: bool) -> AbstractContextManager[None]:
        """A context in which the head returns float32. On a CPU that is slower, so there it needs `at_any_cost`."""
        head = self._rounding_head
        if head and (at_any_cost or widens_for_free(head.weight.device, head.weight.dtype)):
            return float32_output(head)
        return nullcontext()

    @cached_property
    def _rounding_head(self) -> nn.Linear | None:
        head = find_head(self.network)
        return head if head and head.weight.dtype in (torch.bfloat16, torch.float16) else None

    @property
    @abstractmethod
    def working_bytes_per_token(self) -> int:
        """A generous estimate of the activations alive at once."""

    def new_cache(self, positions: int, device: str | None = None) -> Cache:
        raise NotImplementedError


class LayeredDenoiser(Denoiser):
    """A Llama-like transformer, which can cache its keys and values. `devices` has each layer's device."""

    def __init__(
        self, network: nn.Module, embedding: nn.Module, shape: Architecture, devices: list[torch.device]
    ) -> None:
        super().__init__(network, embedding)
        self._embedding, self._shape, self._devices, self.layers = embedding, shape, devices, shape.layers

    @torch.no_grad()
    def embed(self, ids: Tensor) -> Tensor:
        return self._embedding(ids.to(self.device, non_blocking=ids.is_cpu)).float()

    @property
    def working_bytes_per_token(self) -> int:
        shape = self._shape
        routed = shape.routing.chosen * (3 * shape.routing.width + 4 * shape.width) if shape.routing else 0
        return 4 * (8 * shape.width + max(3 * shape.mlp_width, routed))

    def new_cache(self, positions: int, device: str | None = None) -> Cache:
        size = (2, positions, self._shape.kv_heads, self._shape.head_width)
        return [torch.empty(size, dtype=self.dtype, device=device or own) for own in self._devices]


def upload(values: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """Copies values to the device, without waiting for the work that is queued there."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)
