"""Passes that reach inside the network: what a sampler may ask of one, and what its hooks are shown."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dllm_runner.errors import UserError

Hook = Callable[["Layer"], Any]


class Network(Protocol):
    """A network whose layers the engine calls itself."""

    @property
    def layers(self) -> int: ...

    def embed(self, ids: Tensor) -> Tensor:
        """[..., width] in float32, on the embedding's device. `ids` may be on any device."""


class OutOfReachError(UserError):
    """A sampler reaches inside the network, and this model or these options do not allow that."""


class Reach(NamedTuple):
    """The keywords of an ask that reaches inside the network. Positions count from the start of the reply."""

    hooks: Mapping[int, Hook]
    fed: list[int] | None
    without: list[int]


@dataclass(eq=False, slots=True)
class Inside:
    """A `Reach` as the engine needs it. Indices count from the start of the sequence."""

    hooks: Mapping[int, Hook]
    prompt_length: int
    keys: np.ndarray | None = None  # The indices that are attended to, in order. None under block-causal attention.
    fed: np.ndarray | None = None  # Which of `keys` are computed, as places in `keys`.
    first_hooked: int = 0  # Hooks are shown the rows from this index on.
    seen: dict[int, Any] = field(default_factory=dict)  # By depth, what each hook has returned.


class Heads(NamedTuple):
    """One sequence's rotated queries and keys in one layer."""

    queries: Tensor  # [rows, heads, head width]
    keys: Tensor  # [keys, key heads, head width]
    ends: np.ndarray | None  # Under block-causal attention, how many of the keys each row sees.


class Layer:
    """What a hook is given: one sequence's rows, after some of the network's layers."""

    def __init__(
        self, hidden: Tensor, positions: np.ndarray, keys: np.ndarray, heads: Callable[[], Heads] | None
    ) -> None:
        self.hidden = hidden  # [rows, width], a float32 copy. The network goes on with whatever the hook leaves here.
        self._positions, self._keys, self._heads = positions, keys, heads

    @cached_property
    def positions(self) -> list[int]:
        """The position of each row."""
        return self._positions.tolist()

    @cached_property
    def keys(self) -> list[int]:
        """The position of each column of `attention`."""
        return self._keys.tolist()

    def rows(self, positions: Iterable[int]) -> list[int]:
        """The row of each position."""
        wanted = np.array(list(map(int, positions)), dtype=np.int64)
        rows = self._positions.searchsorted(wanted).clip(max=len(self._positions) - 1)
        if len(missing := wanted[self._positions[rows] != wanted]):
            raise UserError(
                f"Its hook wants the row of position {missing[0]}, which this pass does not compute. "
                "Name only positions that are in `layer.positions`."
            )
        return rows.tolist()

    def attention(self, positions: Iterable[int] | None = None) -> Tensor:
        """[heads, positions, keys] in float32: the attention weights of the layer that has just run."""
        if self._heads is None:
            raise UserError("Call `layer.attention` within the hook, at a depth of 1 or more. Depth 0 has no layer.")
        queries, keys, ends = self._heads()
        if positions is not None:
            rows = np.array(self.rows(positions), dtype=np.int64)
            queries = queries[torch.from_numpy(rows).to(queries.device, non_blocking=True)]
            ends = None if ends is None else ends[rows]
        grouped = queries.float().unflatten(1, (keys.shape[1], -1)) / math.sqrt(queries.shape[-1])
        scores = torch.einsum("qhgw,khw->hgqk", grouped, keys.float()).flatten(0, 1)
        if ends is not None:
            limits = torch.from_numpy(ends).to(scores.device, non_blocking=True)
            scores.masked_fill_(torch.arange(len(keys), device=scores.device) >= limits[:, None], -math.inf)
        return scores.softmax(-1)

    def close(self) -> None:
        """Called once the hook has returned, since later layers and passes overwrite the queries and keys."""
        self._heads = None
