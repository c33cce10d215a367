"""Attention as one GPU kernel, which reads each key where it lies in the cache. `tiles.py` plans its work.

This is FlashAttention's running softmax (Dao et al., 2022). A tile's rows are some consecutive queries of one sequence,
for all the query heads that share a key head, so that the head's keys are read once for all of them.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROOMY_SHARED_MEMORY = 160 * 1024  # Per multiprocessor: an A100 or an H100 has more, and a consumer card 100 KiB.


def store(kept: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> None:
    """Writes each token's key and value to its row of a layer's cache. A token whose row is -1 is padding."""
    width = keys.shape[1] * keys.shape[2]
    with torch.cuda.device_of(kept):
        _store[(len(rows),)](
            kept[0], kept[1], rows, keys, values, keys.stride(0), values.stride(0), width, triton.next_power_of_2(width)
        )


@triton.jit
def _store(
    kept_keys: tl.tensor,
    kept_values: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.constexpr,
    value_stride: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, padded_width)
    row = tl.load(rows + token).to(tl.int64)
    inside = (column < width) & (row >= 0)
    tl.store(kept_keys + row * width + column, tl.load(keys + token * key_stride + column, inside), inside)
    tl.store(kept_values + row * width + column, tl.load(values + token * value_stride + column, inside), inside)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    tiles: Tensor,
    height: int,
    ends: Tensor,
    key_rows: Tensor | None,
) -> None:
    """Fills the tiles' rows of `output`. Each tile is its first query, its number of queries, and its first key.

    A query sees as many keys as its entry in `ends` says. With `key_rows`, a tile's first key is an index into that
    list of rows of the cache. Without it, the first key is a row itself, and the other keys follow it.
    """
    (_, heads, width), key_heads = queries.shape, keys.shape[1]
    padded_width = max(triton.next_power_of_2(width), 16)
    step, warps, stages = _launch_settings(queries.device, height, padded_width * queries.itemsize)
    with torch.cuda.device_of(queries):
        _attend[(len(tiles) // 3, key_heads)](
            queries, keys, values, output, tiles, ends, key_rows, queries.stride(0), keys.stride(0), values.stride(0),
            math.log2(math.e) / math.sqrt(width), heads, heads // key_heads, width, padded_width, height, step,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip


@cache
def _launch_settings(device: torch.device, height: int, key_bytes: int) -> tuple[int, int, int]:
    """Keys in one step, warps, and the steps that are loaded ahead."""
    shared = device.type == "cuda" and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    warps = 8 if height > 64 else 4
    if key_bytes > 256:
        return 16, warps, 1
    return (64, warps, 3) if shared >= _ROOMY_SHARED_MEMORY else (32, warps, 2)


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    ends: tl.tensor,
    key_rows: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    scale: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    height: tl.constexpr,
    step: tl.constexpr,
) -> None:
    tile, key_head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    first, count, first_key = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count > 0:  # Else the tile is padding.
        row, column = tl.arange(0, height), tl.arange(0, padded_width)[None, :]
        token = (first + tl.minimum(row // group, count - 1)).to(tl.int64)  # Spare rows repeat the last query.
        channel = (key_head * group + row % group)[:, None] * width + column
        query = tl.load(queries + token[:, None] * query_stride + channel, column < width, 0)
        end, length = tl.load(ends + token), tl.load(ends + first + count - 1)
        seen_by_all = tl.load(ends + first) // step * step

        top, total = tl.full((height,), float("-inf"), tl.float32), tl.zeros((height,), tl.float32)
        mixed = tl.zeros((height, padded_width), tl.float32)
        for needs_mask in tl.static_range(2):  # First the steps whose keys every query sees, and then the rest.
            for start in range(seen_by_all if needs_mask else 0, length if needs_mask else seen_by_all, step):
                position = start + tl.arange(0, step)
                place = first_key + (tl.minimum(position, length - 1) if needs_mask else position)
                if key_rows is not None:
                    place = tl.load(key_rows + place)
                key_row, key_channel = place.to(tl.int64)[:, None], key_head * width + column
                key = tl.load(keys + key_row * key_stride + key_channel, column < width, 0)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
                if needs_mask:
                    scores = tl.where(position[None, :] < end[:, None], scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1) * scale)
                weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
                value = tl.load(values + key_row * value_stride + key_channel, column < width, 0)
                mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
                top, total = new_top, total * decay + tl.sum(weights, 1)
        is_real = (row < count * group)[:, None] & (column < width)
        tl.store(output + token[:, None] * heads * width + channel, mixed / total[:, None], is_real)
