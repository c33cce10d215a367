"""The transformer's two elementwise steps, each as one GPU kernel. `transformer.py` has their portable forms."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In place."""
    tokens, count, width = heads.shape
    with torch.cuda.device(heads.device):
        _rotate[(tokens,)](heads, cos, sin, count, width // 2, *map(triton.next_power_of_2, (count, width // 2)))
    return heads


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """In place."""
    tokens, width = gate.shape
    with torch.cuda.device(gate.device):
        _gated[(tokens, triton.cdiv(width, 2048))](gate, up, width, 2048)
    return gate


@triton.jit
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    count: tl.constexpr,
    half: tl.constexpr,
    padded_count: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, padded_count)[:, None], tl.arange(0, padded_half)[None, :]
    cos = tl.load(cosines + token * half + column, mask=column < half)
    sin = tl.load(sines + token * half + column, mask=column < half)
    inside = (head < count) & (column < half)
    firsts = heads + (token * count + head) * 2 * half + column
    first = tl.load(firsts, mask=inside).to(tl.float32)
    second = tl.load(firsts + half, mask=inside).to(tl.float32)
    tl.store(firsts, first * cos - second * sin, mask=inside)
    tl.store(firsts + half, second * cos + first * sin, mask=inside)


@triton.jit
def _gated(gates: tl.tensor, ups: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    offsets = tl.program_id(0).to(tl.int64) * width + column
    gate = tl.load(gates + offsets, mask=column < width).to(tl.float32)
    up = tl.load(ups + offsets, mask=column < width).to(tl.float32)
    tl.store(gates + offsets, gate * tl.sigmoid(gate) * up, mask=column < width)
