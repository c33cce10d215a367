"""Small cached passes as CUDA graphs. Launching their kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dllm_runner.models.attention import Packing
from dllm_runner.models.denoiser import Cache, Feed
from dllm_runner.models.transformer import Transformer

_LONGEST_WINDOW = 128  # A pass that opens a block is longer, and keeps the card busy by itself.
_SIZES = (64, *range(128, 2305, 128))  # In tokens. The last holds 64 of Dream's windows, which are of 33.


class Recording(NamedTuple):
    replay: Callable[[], None]
    output: Tensor  # Each replay overwrites it.


class Graphs:
    """A graph repeats its kernels on the same addresses, so a pass is padded to its size and copied into its inputs."""

    def __init__(self, transformer: Transformer) -> None:
        self._transformer, self._without = transformer, transformer.encode
        self._graphs: dict[tuple[int, int], tuple[list[Tensor], Recording]] = {}
        self._recorded_on: object = None

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        if not cache or not (padded := pad(feeds)):
            return self._without(feeds, cache)
        device = self._transformer.device
        if (place := [(layer.data_ptr(), layer.shape) for layer in cache]) != self._recorded_on:  # The cache has grown.
            self._recorded_on, self._graphs, self._recorder = place, {}, Recorder(device)
        packing = Packing(padded, device, one_call=True, longest=(_LONGEST_WINDOW, cache[0].shape[1]))
        inputs, size = packing.tensors(), (packing.queries[-1].stop, len(padded))
        if size not in self._graphs:
            self._graphs[size] = inputs, self._recorder.record(lambda: self._transformer.run(packing, cache))
        else:
            for recorded, given in zip(self._graphs[size][0], inputs, strict=True):
                recorded.copy_(given)
        replay, output = self._graphs[size][1]
        replay()
        return output[: sum(len(feed.rows) for feed in feeds)]


def pad(feeds: Sequence[Feed]) -> list[Feed] | None:
    """To one of a few numbers of tokens, as many wanted rows, and a power of two of sequences. None if it is too large.

    The filling repeats the start of a window. It sees the same keys, so it writes to the cache what the window does.
    """
    longest, tokens = max(feeds, key=lambda feed: len(feed.tokens)), sum(len(feed.tokens) for feed in feeds)
    rows = sum(len(feed.rows) for feed in feeds)
    if len(longest.tokens) > _LONGEST_WINDOW or max(tokens, rows) > _SIZES[-1]:
        return None
    size, padded = next(size for size in _SIZES if size >= max(tokens, rows)), list(feeds)
    for start in range(tokens, size, len(longest.tokens)):
        padded.append(longest._replace(tokens=longest.tokens[: size - start], rows=[]))
    padded[-1] = padded[-1]._replace(rows=padded[-1].rows + [0] * (size - rows))
    sequences = 1 << (max(len(padded), size // 16) - 1).bit_length()
    return padded + [longest._replace(tokens=(), rows=[])] * (sequences - len(padded))


class Recorder:
    """Its graphs share their memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool: Any = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Tensor]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()  # Kernels compile, and cuBLAS takes its workspace, before the recording.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                output = work()
        return Recording(graph.replay, output)
