"""Chooses a GPU's `Steps`. Our Triton kernels are used only once they have matched the portable steps on that GPU."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from dllm_runner.diffusion.queries import BlockGrid
from dllm_runner.errors import explain
from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import packing_for
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.layout import Layout
from dllm_runner.models.placement import FIRST_WITH_BFLOAT16
from dllm_runner.models.steps import PORTABLE, Steps
from dllm_runner.models.tiles import TiledPacking, plan_tiles

Trial = Callable[[Steps], Iterable[Tensor]]  # Runs one step, always on the same inputs.
_TOKENS = 5


def fastest_steps(shape: Architecture, devices: Iterable[torch.device], dtype: torch.dtype) -> Steps:
    found = {_checked_steps(shape, device, dtype) for device in devices}
    return found.pop() if len(found) == 1 else PORTABLE


@cache
def _checked_steps(shape: Architecture, device: torch.device, dtype: torch.dtype) -> Steps:
    if device.type != "cuda":
        return PORTABLE
    try:
        steps = triton_steps()
        if torch.version.hip or torch.cuda.get_device_capability(device) < FIRST_WITH_BFLOAT16:
            # Triton's matrix products would not use an older card's tensor cores.
            steps = steps._replace(grouped_product=PORTABLE.grouped_product, attends_in_tiles=False)
        for name, trial in trials(shape, device, dtype):
            if not agrees(trial, steps, dtype):
                raise RuntimeError(f"The kernel {name} computes something else")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton is missing on some platforms, and needs a C compiler on the others.
        logging.getLogger(__name__).warning("Running slower, without Triton's kernels. %s", explain(error))
        return PORTABLE
    return steps


def triton_steps() -> Steps:
    from dllm_runner.models import triton_kernels as kernels

    return Steps(
        kernels.add_and_norm, kernels.rotate, kernels.gated, kernels.grouped_product, kernels.keep_nucleus, True
    )


@torch.no_grad()
def agrees(trial: Trial, steps: Steps, dtype: torch.dtype) -> bool:
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    pairs = ((found.float(), expected.float()) for found, expected in zip(trial(steps), trial(PORTABLE), strict=True))
    return all((found - expected).norm() <= tolerance * expected.norm() for found, expected in pairs)


def trials(shape: Architecture, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    """A named trial for each step that this network uses, at the network's own widths."""

    def random(*size: int) -> Tensor:
        generator = torch.Generator().manual_seed(sum(size))
        return torch.randn(size, generator=generator).to(device, dtype)

    def norm(width: int) -> nn.Module:
        layer = nn.RMSNorm(width, shape.norm_eps, device="meta")
        layer.weight = nn.Parameter(random(width), requires_grad=False)
        return layer

    def add_and_norm(steps: Steps) -> Iterable[Tensor]:
        return steps.add_and_norm(random(_TOKENS, shape.width), random(1, _TOKENS, shape.width)[0], norm(shape.width))

    def rotate(steps: Steps) -> Iterable[Tensor]:
        angles = random(_TOKENS, 1, (shape.rotary_width or shape.head_width) // 2).float()
        for head_norm in (None, norm(shape.head_width)):
            heads = random(_TOKENS, shape.heads + 2 * shape.kv_heads, shape.head_width)[:, : shape.heads]
            yield steps.rotate(heads, head_norm, angles.cos(), angles.sin())

    def gated(steps: Steps) -> Iterable[Tensor]:
        yield steps.gated(*random(_TOKENS, 2 * shape.mlp_width).chunk(2, dim=-1))

    def keep_nucleus(steps: Steps) -> Iterable[Tensor]:
        logits = random(_TOKENS, shape.vocabulary).float() * torch.arange(1, 2 * _TOKENS, 2, device=device)[:, None]
        yield steps.keep_nucleus(logits, 0.9).softmax(-1)

    def grouped_product(steps: Steps) -> Iterable[Tensor]:
        assert shape.routing
        for counts in ((3, 0, 20), (70, 0, 9)):
            ends = torch.tensor(np.cumsum(counts), dtype=torch.int32, device=device)
            weights = random(len(counts), shape.routing.width, shape.width)
            yield steps.grouped_product(random(sum(counts), shape.width), weights, ends)

    def attend(feeds: list[Feed], steps: Steps) -> Iterable[Tensor]:
        layout, heads = Layout(feeds), [shape.heads, shape.kv_heads, shape.kv_heads]
        plan, kept = plan_tiles(layout, shape.heads // shape.kv_heads), random(2, 320, shape.kv_heads, shape.head_width)
        packing = TiledPacking(plan, device) if steps.attends_in_tiles else packing_for(layout, device)
        queries, keys, values = random(len(layout.ids), sum(heads), shape.head_width).split(heads, dim=1)
        return packing.attend(queries, keys, values, kept), kept

    for trial in (add_and_norm, rotate, gated, keep_nucleus, *([grouped_product] if shape.routing else [])):
        yield trial.__name__, trial
    slots, short, long = (range(3, 140), range(170, 320)), (0,) * 2, (0,) * 140
    feeds = [Feed(short, [0], 135, slots[0]), Feed(long, [0], 10, slots[1])]
    yield "attend", partial(attend, feeds)
    yield (
        "attend in blocks",
        partial(attend, [f._replace(slot=np.array(f.slot)[::-1], grid=BlockGrid(4, 1)) for f in feeds]),
    )
