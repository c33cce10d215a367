"""Two Ray nodes of one thread against one, on loopback: python -m benchmarks.ray_scaling

A LLaDA shape of 105M random weights in float32, 32 prompts of 64 tokens, a canvas of 32 and the dual cache. Starting
and loading are not timed. Two virtual cores may be one real one, so the limit is measured too: the same
requests in two processes that share nothing.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.random_llada import random_engine, random_requests, write_model
from benchmarks.ray_cluster import add_node, loopback_cluster
from benchmarks.timing import answer_all, timed
from dllm_runner.engine.replicas.coordinator import coordinated, open_runner, own_placements
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options

REQUESTS = [[request] for request in random_requests(32, 64, 64, 32, "dual")]


@coordinated
def measure(folder: Path) -> dict[str, float]:
    """A first job lets each replica start and load."""
    options, loader = Options(model=folder, ray="auto"), Loader(keep_base=True)
    checkpoint, placements = open_checkpoint(options), own_placements(options)
    for groups in (REQUESTS[:2], REQUESTS):
        runner = open_runner(checkpoint, options, placements, loader)
        seconds, _ = timed(answer_all, runner, groups)
    return {"seconds": seconds}


def measure_half(start: int) -> float:
    torch.set_num_threads(1)
    engine = random_engine("100M", torch.device("cpu"), torch.float32, packed=True)[0]
    return timed(answer_all, engine, REQUESTS[start::2])[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, loopback_cluster(nodes=1) as cluster:
        write_model(Path(name))
        one = measure(Path(name))["seconds"]
        add_node(cluster)
        two = measure(Path(name))["seconds"]
    print(f"One node: {one:.1f} s. Two: {two:.1f} s, {one / two:.2f}x")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        apart = max(processes.map(measure_half, (0, 1)))
    print(f"Two processes without Ray: {apart:.1f} s, {one / apart:.2f}x")


if __name__ == "__main__":
    main()
