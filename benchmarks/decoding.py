"""Caches and replicas on the CPU: python -m benchmarks.decoding [--fast-dllm CHECKOUT]

A LLaDA shape of 105M random weights in float32, prompts of 512 tokens, a canvas of 128 and blocks of 32.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.peers import FastDllm
from benchmarks.random_llada import operations, random_engine, random_requests, write_model
from benchmarks.timing import Limit, answer_all, timed
from dllm_runner.engine.replicas.coordinator import coordinated, open_runner
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options

CPU = torch.device("cpu")


@coordinated
def measure(folder: Path, device: str, threads: int) -> dict[str, float]:
    """`threads` is for all the replicas together. A first job lets each of them start and load."""
    torch.set_num_threads(threads)
    options, loader = Options(model=folder, device=device), Loader(keep_base=True)
    for requests in (random_requests(2, 8, 8, 32, "dual"), random_requests(8, 512, 512, 32, "dual")):
        runner = open_runner(open_checkpoint(options), options, choose_placements(options), loader)
        seconds, _ = timed(answer_all, runner, [[request] for request in requests])
    return {"seconds": seconds / len(requests)}


def compare_caches(documents: int, fast_dllm: Path | None) -> None:
    (engine, shape), limit = random_engine("100M", CPU, torch.float32, packed=True), Limit(CPU, torch.float32)
    seconds = {}
    for cache, count in (("none", 1), ("dual", documents)):
        requests = random_requests(count, 512, 512, 128, cache)
        taken, answers = timed(answer_all, engine, [[request] for request in requests])
        seconds[cache], share = taken / count, limit.share(sum(operations(item, shape) for item in requests), taken)
        print(f"Cache {cache}: {seconds[cache]:.2f} s a request, {share:.0%} of the limit", flush=True)
    print(f"The dual cache is {seconds['none'] / seconds['dual']:.1f}x our exact path")
    if fast_dllm:
        peer = FastDllm(fast_dllm, random_engine("100M", CPU, torch.float32)[0].denoiser.network, shape)
        theirs, replies = timed(lambda: list(map(peer.generate, requests)))
        same = sum(answer.trace.tokens == reply for answer, reply in zip(answers, replies, strict=True))
        print(f"And {theirs / taken:.2f}x Fast-dLLM's, with the same reply to {same} of {documents}", flush=True)


def compare_replicas() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name))
        one, two = measure(Path(name), "cpu", 1)["seconds"], measure(Path(name), "cpu,cpu", 2)["seconds"]
    print(f"One block on one replica of one thread: {one:.2f} s a request. On two: {two:.2f} s, {one / two:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fast-dllm", type=Path, help="A checkout of NVlabs/Fast-dLLM.")
    parser.add_argument("--documents", type=int, default=30)
    compare_caches(**vars(parser.parse_args()))
    compare_replicas()
