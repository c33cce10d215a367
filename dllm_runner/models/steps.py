"""The operations between a pass's matrix products, in portable torch. `triton_kernels.py` has faster forms."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.diffusion.readout import keep_nucleus


def add_and_norm(hidden: Tensor, update: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The residual stream with the update added, and that sum normalised. All are [tokens, width]."""
    hidden = hidden + update
    return hidden, norm(hidden)


def rotate(heads: Tensor, norm: nn.Module | None, cos: Tensor, sin: Tensor) -> Tensor:
    """Normalises heads [tokens, heads, head width], and applies rotary positions in float32.

    The angles are [tokens, 1, n]. They rotate the first 2n channels, and the other channels stay as they are.
    """
    heads, half = norm(heads) if norm else heads, cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    return torch.cat([*turned, rest], dim=-1).to(heads.dtype)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times its weight of [experts, outputs, inputs]. `ends` has where each expert's rows stop."""
    return torch._grouped_mm(rows, weights.mT, ends)


class Steps(NamedTuple):
    """One implementation of each step. A step may overwrite its first argument."""

    add_and_norm: Callable[[Tensor, Tensor, nn.Module], tuple[Tensor, Tensor]] = add_and_norm
    rotate: Callable[[Tensor, nn.Module | None, Tensor, Tensor], Tensor] = rotate
    gated: Callable[[Tensor, Tensor], Tensor] = gated
    grouped_product: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_product
    keep_nucleus: Callable[[Tensor, float], Tensor] = keep_nucleus
    attends_in_tiles: bool = False  # Attention uses the kernel in `triton_attention.py`.


PORTABLE = Steps()
