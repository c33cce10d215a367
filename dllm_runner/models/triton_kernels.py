"""The steps of `steps.py`, each as one GPU kernel. An input may be a slice of columns of a wider tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_padded = triton.next_power_of_2  # Triton needs the sides of a block to be powers of two.


def add_and_norm(hidden: Tensor, update: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    (tokens, width), normed = hidden.shape, torch.empty_like(hidden)
    with torch.cuda.device_of(hidden):
        _add_and_norm[(tokens,)](hidden, update, norm.weight, normed, norm.eps, width, _padded(width), num_warps=8)
    return hidden, normed


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    updates: tl.tensor,
    weights: tl.tensor,
    normed: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    column = tl.arange(0, padded_width)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(hidden + offsets, inside, 0).to(tl.float32) + tl.load(updates + offsets, inside, 0).to(tl.float32)
    tl.store(hidden + offsets, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    tl.store(normed + offsets, total * scale * tl.load(weights + column, inside).to(tl.float32), inside)


def rotate(heads: Tensor, norm: Any, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, count, width), half = heads.shape, cos.shape[-1]
    weights, eps = (norm.weight, norm.eps) if norm else (None, None)
    sizes = count, width, half, _padded(count), _padded(half), _padded(max(width - 2 * half, 1))
    with torch.cuda.device_of(heads):
        _rotate[(tokens,)](heads, weights, cos, sin, heads.stride(0), eps, *sizes)
    return heads


@triton.jit
def _rotate(
    heads: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    stride: tl.constexpr,
    eps: tl.constexpr,
    count: tl.constexpr,
    width: tl.constexpr,
    half: tl.constexpr,
    padded_count: tl.constexpr,
    padded_half: tl.constexpr,
    padded_rest: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, padded_count)[:, None], tl.arange(0, padded_half)[None, :]
    starts, inside = heads + token * stride + head * width, (head < count) & (column < half)
    first = tl.load(starts + column, inside, 0).to(tl.float32)
    second = tl.load(starts + half + column, inside, 0).to(tl.float32)
    if weights is not None:
        rest_column = 2 * half + tl.arange(0, padded_rest)[None, :]
        rest_inside = (head < count) & (rest_column < width)
        rest = tl.load(starts + rest_column, rest_inside, 0).to(tl.float32)
        squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / width + eps)[:, None]
        first *= scale * tl.load(weights + column, column < half).to(tl.float32)
        second *= scale * tl.load(weights + half + column, column < half).to(tl.float32)
        rest *= scale * tl.load(weights + rest_column, rest_column < width).to(tl.float32)
        tl.store(starts + rest_column, rest, rest_inside)
    cos = tl.load(cosines + token * half + column, column < half)
    sin = tl.load(sines + token * half + column, column < half)
    tl.store(starts + column, first * cos - second * sin, inside)
    tl.store(starts + half + column, second * cos + first * sin, inside)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    (tokens, width), output = gate.shape, gate.new_empty(gate.shape)
    tile = min(_padded(width), 2048)
    with torch.cuda.device_of(gate):
        _gated[(tokens, triton.cdiv(width, tile))](gate, up, output, gate.stride(0), up.stride(0), width, tile)
    return output


@triton.jit
def _gated(
    gates: tl.tensor,
    ups: tl.tensor,
    output: tl.tensor,
    gate_stride: tl.constexpr,
    up_stride: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    gate = tl.load(gates + token * gate_stride + column, column < width).to(tl.float32)
    up = tl.load(ups + token * up_stride + column, column < width).to(tl.float32)
    tl.store(output + token * width + column, gate * tl.sigmoid(gate) * up, column < width)


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """One launch for all experts. torch's own operator loops over them, except in bfloat16 on Hopper and Blackwell."""
    (experts, outputs, inputs), output = weights.shape, rows.new_empty(len(rows), weights.shape[1])
    height = 16 if len(rows) <= 16 * experts else 64
    breadth = min(max(_padded(outputs), 16), 128)
    depth = min(max(_padded(inputs), 16), 128 // rows.itemsize)
    most_tiles = len(rows) // height + min(experts, len(rows))  # Each expert's last tile may be nearly empty.
    with torch.cuda.device_of(rows):
        _grouped_product[(most_tiles * triton.cdiv(outputs, breadth),)](
            rows, weights, output, ends, experts, outputs, inputs, _padded(experts), height, breadth, depth
        )
    return output


@triton.jit
def _grouped_product(
    rows: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    ends: tl.tensor,
    experts: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    padded_experts: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    # Each expert's rows are cut into tiles. A program finds its expert by counting the tiles of those before it.
    tile, part = tl.program_id(0) // tl.cdiv(outputs, breadth), tl.program_id(0) % tl.cdiv(outputs, breadth)
    each = tl.arange(0, padded_experts)
    stops = tl.load(ends + each, each < experts, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < experts), 0)
    tiles = tl.cdiv(stops - starts, height)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < experts:
        first = tl.sum(tl.where(each == expert, starts, 0)) + (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * height
        row, column = (first + tl.arange(0, height)).to(tl.int64), part * breadth + tl.arange(0, breadth)
        is_row, is_column = row[:, None] < tl.load(ends + expert), column[None, :] < outputs
        weights += expert.to(tl.int64) * outputs * inputs
        total = tl.zeros((height, breadth), tl.float32)
        for start in range(0, inputs, depth):
            inner = start + tl.arange(0, depth)
            left = tl.load(rows + row[:, None] * inputs + inner[None, :], is_row & (inner[None, :] < inputs), 0)
            right = tl.load(
                weights + column[None, :] * inputs + inner[:, None], is_column & (inner[:, None] < inputs), 0
            )
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(output + row[:, None] * outputs + column[None, :], total, is_row & is_column)


def keep_nucleus(logits: Tensor, top_p: float) -> Tensor:
    with torch.cuda.device_of(logits):
        _keep_nucleus[(len(logits),)](logits, top_p, logits.shape[1], 1024, num_warps=8)
    return logits


@triton.jit
def _keep_nucleus(logits: tl.tensor, top_p: tl.float32, vocabulary: tl.constexpr, tile: tl.constexpr) -> None:
    logits += tl.program_id(0).to(tl.int64) * vocabulary
    lane = tl.arange(0, tile)
    tops, sums = tl.full((tile,), -3e38, tl.float32), tl.zeros((tile,), tl.float32)
    for start in range(0, vocabulary, tile):
        values = tl.load(logits + start + lane, start + lane < vocabulary, float("-inf"))
        new_tops = tl.maximum(tops, values)
        tops, sums = new_tops, sums * tl.exp(tops - new_tops) + tl.exp(values - new_tops)
    top = tl.max(tops)
    total = tl.sum(sums * tl.exp(tops - top))

    # A token's weight is exp(logit - top). We seek the highest floor such that the weights at or above it sum to more
    # than top_p of the total. Floats are ordered as their bits are, so each round tries 16 floors from `low` to `high`.
    # The first `low` is safe, since all the weights below it together are less than what top_p leaves out.
    low = tl.where(top_p * total < 1, 1.0, (1 - top_p) * total / vocabulary).to(tl.int32, bitcast=True)
    high = tl.full((), 1.0, tl.float32).to(tl.int32, bitcast=True) + 1
    while high - low > 1:
        gap = tl.cdiv(high - low, 16)
        floors = (low + gap * tl.arange(0, 16)).to(tl.float32, bitcast=True)[:, None]
        masses = tl.zeros((16, tile), tl.float32)
        for start in range(0, vocabulary, tile):
            weights = tl.exp(tl.load(logits + start + lane, start + lane < vocabulary, float("-inf")) - top)[None, :]
            masses += tl.where(weights >= floors, weights, 0.0)
        low += gap * tl.maximum(tl.sum((tl.sum(masses, 1) > top_p * total).to(tl.int32)) - 1, 0)
        high = tl.minimum(high, low + gap)

    floor = low.to(tl.float32, bitcast=True)
    for start in range(0, vocabulary, tile):
        values = tl.load(logits + start + lane, start + lane < vocabulary)
        values = tl.where(tl.exp(values - top) < floor, float("-inf"), values)
        tl.store(logits + start + lane, values, start + lane < vocabulary)
