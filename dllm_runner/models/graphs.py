"""Replays small passes as CUDA graphs, since launching their kernels one by one takes longer than running them."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dllm_runner.models.denoiser import Cache
from dllm_runner.models.layout import Layout
from dllm_runner.models.tiles import TiledPacking, plan_tiles, send

# The limit on tokens times a layer's weights. Above it, launching a layer is hidden behind running the one before.
_MOST_WORK = 2**38
_MOST_TOKENS = 4096


class Recording(NamedTuple):
    replay: Callable[[], None]
    output: Tensor  # Each replay overwrites it.


class Graphs:
    """The recorded graphs of one network.

    A graph repeats its kernels with the same sizes and addresses. So each pass is padded to a bucket size, and its
    inputs are copied into one fixed buffer.
    """

    def __init__(self, device: torch.device, group: int, layer_weights: int) -> None:
        self._device, self._group = device, group
        self._most_tokens = min(_MOST_WORK // layer_weights, _MOST_TOKENS)
        self._buffer = torch.empty(0, dtype=torch.int32, device=device)
        self._cache_place: object = None
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._recorder: Recorder | None = None

    def replay(
        self, run: Callable[[TiledPacking, Cache | None], Tensor], layout: Layout, cache: Cache | None
    ) -> Tensor | None:
        """Returns what `run` would for this pass, or None if the pass is better run without a graph."""
        rows = len(layout.wanted_rows)
        if (tokens := max(int(layout.bounds[-1]), rows)) > self._most_tokens:
            return None
        plan = plan_tiles(layout, self._group, padded_size(tokens))
        if (key := (plan.sizes, plan.lists_keys, cache is None)) not in self._seen:
            self._seen.add(key)  # Recording costs several passes, so it waits until a size comes again.
            return None
        if len(plan.numbers) > len(self._buffer):
            self._forget()
            self._buffer = self._buffer.new_empty(max(4 * len(plan.numbers), 2**20))
        if cache and (place := [(layer.data_ptr(), layer.shape) for layer in cache]) != self._cache_place:
            self._forget()  # The cache has moved: it has grown, or belongs to another run.
            self._cache_place = place
        if key in self._recordings:
            send(plan, self._buffer)
        else:
            packing = TiledPacking(plan, self._device, self._buffer)
            self._recorder = self._recorder or Recorder(self._device)
            self._recordings[key] = self._recorder.record(lambda: run(packing, cache))
        replay, output = self._recordings[key]
        replay()
        return output[:rows]

    def _forget(self) -> None:
        self._recordings, self._recorder = {}, None


def padded_size(tokens: int) -> int:
    """Rounds up to a bucket size. Padding to the tiles of a matrix product, or to 64 tokens, costs almost no time."""
    step = 16 if tokens <= 16 else 64 if tokens <= 1024 else 128
    return tokens + -tokens % step


@cache  # Each stream keeps memory of its own.
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Recorder:
    """Records CUDA graphs. They share one memory pool, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._pool: Any = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Tensor]) -> Recording:
        """Avoids `torch.cuda.graph`, which would wait for the GPU and empty the allocator's cache each time."""
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            work()  # A warm-up, so that kernels compile and cuBLAS allocates before the recording.
            main.wait_stream(self._stream)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        return Recording(graph.replay, output)
