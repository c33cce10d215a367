"""Our transformer against transformers' layers, on the same weights of Dream's kind: python -m benchmarks.layers

About 100M in float32, on one thread of a CPU. Each figure is the least CPU time of three passes.
"""

import time
from dataclasses import replace

import torch

from benchmarks.random_llada import SHAPES, random_weights
from dllm_runner.families.llama_like import read_as
from dllm_runner.models.borrowed_layers import BorrowedLayers
from dllm_runner.models.denoiser import Denoiser, Feed
from dllm_runner.models.kernels import pack_linear_layers
from dllm_runner.models.loading import fill_network
from dllm_runner.models.placement import Placement
from dllm_runner.models.transformer import Transformer


def seconds(denoiser: Denoiser, feeds: list[Feed]) -> float:
    started = time.process_time()
    denoiser.encode(feeds)
    return time.process_time() - started


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    borrowed, cpu = (
        read_as(
            "qwen2", SHAPES["SDAR-100M"] | {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
        ),
        torch.device("cpu"),
    )
    own, denoisers = replace(borrowed, transformers_config=None), []
    for kind, shape in ((Transformer, own), (BorrowedLayers, borrowed)):
        network = fill_network(shape, random_weights(own, cpu), Placement((cpu,), torch.float32))
        pack_linear_layers(network)
        denoisers.append(kind(network, shape))
    for count, length in ((1, 640), (8, 32), (1, 32)):
        feeds = [Feed(tuple(range(length)), list(range(16)))] * count
        ours, theirs = map(min, zip(*([seconds(each, feeds) for each in denoisers] for _ in range(3)), strict=True))
        print(
            f"{count} x {length} tokens: ours {ours:.3f} s, transformers' {theirs:.3f} s, {theirs / ours:.2f}x the time"
        )


if __name__ == "__main__":
    main()
