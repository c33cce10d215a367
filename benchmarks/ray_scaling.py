"""Two Ray nodes of one thread against one, on loopback: python -m benchmarks.ray_scaling

A LLaDA shape of 105M random weights in float32, 8 prompts of 64 tokens, a canvas of 32 and the dual cache. Starting and
loading are not timed. It needs two idle cores.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.random_llada import random_requests, write_model
from benchmarks.ray_cluster import add_node, loopback_cluster
from benchmarks.timing import answer_all, timed
from dllm_runner.distributed.coordinator import coordinated, open_runner
from dllm_runner.distributed.worker import own_placements
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options


@coordinated
def measure(folder: Path) -> dict[str, float]:
    """A first job lets each replica start and load."""
    options, loader = Options(model=folder, ray="auto"), Loader(keep_base=True)
    checkpoint, placements = open_checkpoint(options), own_placements(options)
    for count in (2, 8):
        runner = open_runner(checkpoint, options, placements, loader)
        seconds, _ = timed(answer_all, runner, [[request] for request in random_requests(count, 64, 64, 32, "dual")])
    return {"seconds": seconds}


def main() -> None:
    print(f"Load average before: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name, loopback_cluster(nodes=1) as cluster:
        write_model(Path(name))
        one = measure(Path(name))["seconds"]
        add_node(cluster)
        two = measure(Path(name))["seconds"]
    print(f"One node: {one:.1f} s. Two: {two:.1f} s, {one / two:.2f}x")


if __name__ == "__main__":
    main()
