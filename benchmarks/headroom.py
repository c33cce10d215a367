"""What fused projections and CUDA graphs could still gain in a pass: python -m benchmarks.headroom

Alone, it runs the 105M shape on the CPU in bfloat16. `benchmarks.gpu` runs it on the 8B shape.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.random_llada import random_engine
from benchmarks.timing import timed
from dllm_runner.families.family import Architecture
from dllm_runner.models.denoiser import Denoiser, Feed

_BLOCKS = 4  # More weights than a cache holds, and few enough to hold twice.
_ROUNDS = 9


def report_headroom(denoiser: Denoiser, shape: Architecture, length: int) -> Iterator[str]:
    """For passes over sequences of `length` tokens."""
    separate, fused = block_weights(denoiser, shape)
    for name, sequences, window in (("Dual cache", 1, 32), ("Dual cache", 32, 32), ("Exact", 8, length)):
        tokens = sequences * window
        inputs = {
            width: torch.randn(tokens, width, device=denoiser.device, dtype=denoiser.dtype)
            for width in (shape.width, shape.mlp_width)
        }
        run_pass = _pass(denoiser, sequences, window, length)
        rounds = [
            (*timed(run_pass), timed(multiply, separate, inputs)[0], timed(multiply, fused, inputs)[0])
            for _ in range(_ROUNDS)
        ]
        whole, queueing, apart, together = map(median, zip(*rounds, strict=True))
        scale = shape.layers / min(_BLOCKS, shape.layers)
        yield (
            f"{name}, {sequences} x {window} tokens: {whole * 1000:.1f} ms a pass. "
            f"Its projections alone take {scale * apart / whole:.0%} of that, and fused {scale * together / whole:.0%}."
            # Near 100%, the GPU is waiting for the host, which is what a graph would mend.
            + (f" Queueing it takes {queueing / whole:.0%}." if denoiser.device.type == "cuda" else "")
        )


def block_weights(denoiser: Denoiser, shape: Architecture) -> tuple[list[Tensor], list[Tensor]]:
    """The first blocks' matrices: as they are, and with those that read the same input stacked."""
    names = shape.names
    roles = ((names.query, names.key, names.value), (names.attention_out,), (names.gate, names.up), (names.down,))
    groups = [
        [denoiser.network.get_parameter(f"{names.blocks}.{index}.{role}.weight") for role in group]
        for index in range(min(_BLOCKS, shape.layers))
        for group in roles
    ]
    return [weight for group in groups for weight in group], [torch.cat(group) for group in groups]


def multiply(weights: list[Tensor], inputs: dict[int, Tensor]) -> None:
    for weight in weights:
        functional.linear(inputs[weight.shape[1]], weight)


def _pass(denoiser: Denoiser, sequences: int, window: int, length: int) -> Callable[[], float]:
    """It returns the seconds that the host spent."""
    cache = [layer.normal_() for layer in denoiser.new_cache(sequences * length)] if window < length else None
    feeds = [
        Feed(tuple(range(2, window + 2)), [0], 0, range(index * length, (index + 1) * length) if cache else None)
        for index in range(sequences)
    ]
    encode = partial(denoiser.encode, feeds, cache)

    def run() -> float:
        started = time.perf_counter()
        encode()
        return time.perf_counter() - started

    return run


if __name__ == "__main__":
    engine, architecture = random_engine("100M", torch.device("cpu"))
    print(*report_headroom(engine.denoiser, architecture, length=640), sep="\n")
