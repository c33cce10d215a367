"""The host's work between two passes of 64 requests: python -m benchmarks.host

It is the time from a pass's readings to the next pass's first layer, in which a GPU would stand idle. The requests are
those of `benchmarks.gpu`, with GSM8K's stop strings. The network is a toy without attention, since a real one would
empty the CPU's caches, which a GPU's work does not.
"""

import statistics
import time
from dataclasses import replace
from unittest.mock import patch

import torch

from benchmarks.random_llada import random_engine, random_requests
from benchmarks.timing import answer_all
from dllm_runner.engine import forward, memory
from dllm_runner.models.attention import Packing
from dllm_runner.models.denoiser import Cache
from dllm_runner.models.transformer import Transformer

REQUESTS = 64
STOPS = ("Question:", "</s>", "<|im_end|>")


def gaps(cache: str, canvas: int) -> list[float]:
    """In seconds."""
    engine, shape = random_engine("toy", torch.device("cpu"), torch.float32)
    requests = random_requests(REQUESTS, 600, 1200, canvas, cache, shape.vocabulary)
    read_at: list[float] = []
    found: list[float] = []
    wait, run = forward.Transfer.wait, Transformer.run

    def wait_and_note(transfer: forward.Transfer) -> object:
        read_at.append(time.perf_counter())
        return wait(transfer)

    def note_and_run(transformer: Transformer, packing: Packing, kept: Cache | None) -> torch.Tensor:
        packing.tensors()  # The first layer needs them.
        if read_at:
            found.append(time.perf_counter() - read_at[-1])
        return run(transformer, packing, kept)

    with (
        patch.object(forward.Transfer, "wait", wait_and_note),
        patch.object(Packing, "_attend", lambda _, queries, *__: queries),
        patch.dict(memory._MOST_TOKENS, cpu=2**20),
        patch.object(Transformer, "run", note_and_run),
    ):
        answer_all(engine, [[replace(request, stops=STOPS)] for request in requests])
    return found


def main() -> None:
    torch.set_num_threads(1)
    for cache in ("dual", "none"):
        times = [1000 * seconds for seconds in gaps(cache, 256)]
        print(
            f"Cache {cache}: a median of {statistics.median(times):.2f} ms, and a mean of {statistics.mean(times):.2f}"
        )


if __name__ == "__main__":
    main()
