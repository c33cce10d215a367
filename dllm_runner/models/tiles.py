"""A pass's `Layout` for our attention kernel: the queries are cut into tiles, and all indices go into one buffer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_runner.models.layout import Layout

# A tile has a row for each of its queries in each head of a group. A block in decoding takes a short tile, which wastes
# no arithmetic. A prompt takes tall tiles, which read its keys fewer times.
_SHORT, _TALL = 32, 128
_ALIGNMENT = 4  # In int32s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


class TilePlan(NamedTuple):
    """The buffer's contents on the host. Passes with equal `sizes` can share a CUDA graph."""

    numbers: np.ndarray
    sizes: tuple[int, ...]  # The length of each part of `numbers`, except the keys' rows, which come last.
    heights: tuple[int, int]
    lists_keys: bool


def plan_tiles(layout: Layout, group: int, padded_to: int = 0) -> TilePlan:
    """`group` query heads share a key head. Padding brings the tokens and the wanted rows up to `padded_to`."""
    heights = max(_SHORT, _power_of_two(group)), max(_TALL, _power_of_two(group))
    is_short = layout.lengths * group <= heights[0]
    tiles = [
        _cut(layout, chosen, height // group) for chosen, height in zip((is_short, ~is_short), heights, strict=True)
    ]
    parts = [layout.ids, layout.positions, layout.wanted_rows, layout.ends, layout.cache_rows, layout.is_draft]
    sizes = list(map(len, [*parts, *tiles]))
    if padded_to:
        sizes = [*[padded_to] * len(parts), *(len(table) and 3 * _power_of_two(len(table) // 3) for table in tiles)]
    starts = _starts(sizes)
    key_rows = np.empty(0) if layout.key_rows is None else layout.key_rows
    numbers = np.zeros(starts[-1] + len(key_rows), dtype=np.int32)
    numbers[starts[4] : starts[5]] = -1  # Padding has no row in the cache.
    for start, part in zip(starts, [*parts, *tiles, key_rows], strict=True):
        numbers[start : start + len(part)] = part
    return TilePlan(numbers, tuple(sizes), heights, layout.key_rows is not None)


class TiledPacking:
    """A `TilePlan` on the device. It has the same interface as a `Packing`."""

    def __init__(self, plan: TilePlan, device: torch.device, buffer: Tensor | None = None) -> None:
        """With a `buffer`, the numbers go there, where a CUDA graph expects them."""
        self._plan = plan
        buffer = torch.empty(len(plan.numbers), dtype=torch.int32, device=device) if buffer is None else buffer
        send(plan, buffer)
        *starts, first_key = _starts(plan.sizes)
        parts = (buffer[start : start + size] for start, size in zip(starts, plan.sizes, strict=True))
        self.ids, self.positions, self.wanted_rows, self._ends, self._cache_rows, self.is_draft, *self._tiles = parts
        self._key_rows = buffer[first_key:] if plan.lists_keys else None

    def to(self, device: torch.device) -> "TiledPacking":
        return TiledPacking(self._plan, device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kept: Tensor | None = None) -> Tensor:
        from dllm_runner.models import triton_attention  # Not every machine has Triton.

        if kept is not None:
            triton_attention.store(kept, self._cache_rows, keys, values)
            keys, values = kept
        output = queries.new_empty(queries.shape)
        for tiles, height in zip(self._tiles, self._plan.heights, strict=True):
            if len(tiles):
                triton_attention.attend(queries, keys, values, output, tiles, height, self._ends, self._key_rows)
        return output


def send(plan: TilePlan, buffer: Tensor) -> None:
    """Copies the plan into the buffer. It uses pinned memory, or a large copy would wait for the queued passes."""
    numbers = torch.from_numpy(plan.numbers)
    buffer[: len(numbers)].copy_(numbers.pin_memory() if buffer.is_cuda else numbers, non_blocking=True)


def _cut(layout: Layout, chosen: np.ndarray, most_queries: int) -> np.ndarray:
    """The tiles of the chosen sequences: for each its first query, its number of queries, and its first key."""
    counts = -(-layout.lengths // most_queries) * chosen
    sequences = np.repeat(np.arange(len(counts)), counts)
    skipped = (np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]) * most_queries
    queries = np.minimum(layout.lengths[sequences] - skipped, most_queries)
    return np.stack([layout.bounds[sequences] + skipped, queries, layout.key_starts[sequences]], axis=1).ravel()


def _starts(sizes: list[int] | tuple[int, ...]) -> list[int]:
    return np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
