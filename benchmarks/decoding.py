"""Caches and replicas on the CPU: python -m benchmarks.decoding

A LLaDA shape of 105M random weights in float32, 8 prompts of 512 tokens, a canvas of 128 and blocks of 32.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.random_llada import random_requests, random_weights, write_config
from benchmarks.timing import answer_all, timed
from dllm_runner.distributed.coordinator import coordinated, open_runner
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options


def write_model(folder: Path) -> None:
    write_config(folder, "100M")
    shape = open_checkpoint(Options(model=folder)).architecture
    assert shape
    save_file(dict(random_weights(shape, torch.device("cpu"))), folder / "model.safetensors")


@coordinated
def measure(folder: Path, device: str, threads: int, cache: str, count: int = 8) -> dict[str, float]:
    """`threads` is for all the replicas together. A first job lets each of them start and load."""
    torch.set_num_threads(threads)
    options, loader = Options(model=folder, device=device), Loader(keep_base=True)
    for requests in (random_requests(8, 512, 512, 32, "dual"), random_requests(count, 512, 512, 128, cache)):
        runner = open_runner(open_checkpoint(options), options, choose_placements(options), loader)
        seconds, _ = timed(answer_all, runner, [[request] for request in requests])
    return {"seconds": seconds / len(requests)}


def main(exact_requests: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder)
        exact, dual = (
            measure(folder, "cpu", 2, "none", exact_requests)["seconds"],
            measure(folder, "cpu", 2, "dual")["seconds"],
        )
        print(f"Exact: {exact:.2f} s a request. Dual cache: {dual:.2f} s, {exact / dual:.1f}x")
        one, two = measure(folder, "cpu", 1, "dual")["seconds"], measure(folder, "cpu,cpu", 2, "dual")["seconds"]
        print(f"One replica of one thread: {one:.2f} s a request. Two: {two:.2f} s, {one / two:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact-requests", type=int, default=8, help="Each takes a minute or two.")
    main(parser.parse_args().exact_requests)
