"""Samplers that reach inside the network, on the CPU: python -m benchmarks.inside {plain,hook,dual,dkv}

The shape and prompts of benchmarks.decoding: 105M random weights in float32, prompts of 512 tokens, and a canvas of 128
in blocks of 32. The time is CPU time on one thread. The sides take turns, so that the machine's load favours neither.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import DkvCache
from benchmarks.random_llada import MASK_ID, random_engine, random_requests
from dllm_runner.engine.requests import Generation
from dllm_runner.engine.runner import Runner
from dllm_runner.samplers import Canvas, Passes, declare
from dllm_runner.samplers.loading import load_sampler
from dllm_runner.samplers.shipped.dkv_cache import dkv_cache

Replies = list[list[Any]]
Side = Generator[float, None, Replies]  # Yields the fraction of its work that is done.

_CPU = torch.device("cpu")
_PROMPT, _CANVAS, _BLOCK = 512, 128, 32
# Runs in either checkout. It prints the seconds of some plain decoding each time that it reads a line.
_PLAIN_WORKER = """
import sys, time, torch
from benchmarks.random_llada import random_engine, random_requests
from benchmarks.timing import answer_all
from dataclasses import replace
torch.set_num_threads(1)
shape, count, cache, steps = sys.argv[1:]
engine, _ = random_engine(shape, torch.device("cpu"), torch.float32, packed=True)
length = 512 if shape == "100M" else 16
requests = random_requests(int(count), length, length, 128, cache, engine.denoiser.vocabulary)
groups = [[replace(request, sampling=replace(request.sampling, steps=int(steps)))] for request in requests]
for _ in sys.stdin:
    started = time.process_time()
    answers = answer_all(engine, groups)
    print(time.process_time() - started, hash(tuple(tuple(answer.trace.tokens) for answer in answers)), flush=True)
"""


def idle_hook(canvas: Canvas) -> Passes:
    for block in canvas.blocks():
        while masks := canvas.masks(block):
            canvas.commit_best(masks, (yield canvas.ask_proposals(masks, hooks={0: lambda _: None})), 1)


@declare(cache=True)
def dual_cache(canvas: Canvas) -> Passes:
    for block in canvas.blocks():
        fed = canvas.whole
        while masks := canvas.masks(block):
            canvas.commit_best(masks, (yield canvas.ask_proposals(masks, fed=fed)), 1)
            fed = block


@declare(cache=True)
def start_of_dkv_cache(canvas: Canvas, passes: int) -> Passes:
    asks = dkv_cache(canvas)
    ask = next(asks)
    for _ in range(passes):
        try:
            ask = asks.send((yield ask))
        except StopIteration:
            break
    canvas.finish()


def with_sampler(requests: Sequence[Generation], name: str, **arguments: int) -> list[Generation]:
    sampler = load_sampler(source := f"{__file__}:{name}")
    own = {"sampler": sampler.name, "sampler_args": arguments, "sampler_digest": sampler.digest}
    return [replace(item, sampling=replace(item.sampling, **own), sampler_source=source) for item in requests]


def decoding(runner: Runner, requests: Sequence[Generation], length: int) -> Side:
    """`length` is the number of tokens that each request commits."""
    finished = {}
    for update in runner.run({str(number): request} for number, request in enumerate(requests)):
        finished |= update.finished
        under_way = sum(update.in_flight.values()) * requests[0].sampling.max_new_tokens / length
        yield (len(finished) + under_way) / len(requests)
    return [finished[str(number)].trace.tokens[:length] for number in range(len(requests))]


def in_turns(*sides: Side) -> tuple[list[float], list[Replies]]:
    """Each side's seconds and replies. Whichever side is furthest behind goes next."""
    seconds, replies, done = [0.0] * len(sides), [Replies() for _ in sides], dict.fromkeys(range(len(sides)), 0.0)
    while done:
        number, started = min(done, key=done.__getitem__), time.process_time()
        try:
            done[number] = next(sides[number])
        except StopIteration as end:
            replies[number] = end.value
            del done[number]
        seconds[number] += time.process_time() - started
    return seconds, replies


def report(what: str, against: str, seconds: list[float], replies: list[Replies]) -> None:
    same = sum(first == second for first, second in zip(*replies, strict=True))
    print(
        f"{what}: {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.3f}x the {seconds[0]:.1f} s of {against}; "
        f"the same reply to {same} of {len(replies[0])}",
        flush=True,
    )


def compare_plain(checkout: Path, rounds: int = 12) -> None:
    """The toy shape shows the engine's own work, which the matrix products hide at 100M."""
    for case in (("100M", "1", "none", "4"), ("toy", "32", "none", "128"), ("toy", "32", "dual", "128")):
        command = [sys.executable, "-c", _PLAIN_WORKER, *case]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with (
            subprocess.Popen(command, cwd=checkout, **pipes) as before,
            subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as after,
        ):
            lines = [[_ask(worker) for worker in (before, after)] for _ in range(rounds)]
        old, new = (min(float(seconds) for seconds, _ in column) for column in zip(*lines, strict=True))
        same = "the same" if len({digest for line in lines for _, digest in line}) == 1 else "OTHER"
        print(f"Plain, {case[0]}, cache {case[2]}: {new:.3f} s, {new / old:.3f}x the checkout's; {same} replies")


def _ask(worker: Any) -> list[str]:
    worker.stdin.write("\n")
    return worker.stdout.readline().split()


def compare_with_built_in(name: str, cache: str, count: int, blocks: int) -> None:
    engine, _ = random_engine("100M", _CPU, torch.float32, packed=True)
    length = blocks * _BLOCK
    rest = (MASK_ID,) * (_CANVAS - length)  # The blocks that are not decoded are fed all the same.
    built_in, own = (
        [replace(request, suffix=rest) for request in random_requests(count, _PROMPT, _PROMPT, length, kind)]
        for kind in (cache, "none")
    )
    sides = decoding(engine, built_in, length), decoding(engine, with_sampler(own, name), length)
    report(name, f"plain decoding with cache {cache}", *in_turns(*sides))


def compare_dkv(checkout: Path, count: int, blocks: int, batch: int) -> None:
    engine, shape = random_engine("100M", _CPU, torch.float32, packed=True)
    peer = DkvCache(checkout, random_engine("100M", _CPU, torch.float32)[0].denoiser.network, shape)
    requests, length = random_requests(count, _PROMPT, _PROMPT, _CANVAS), blocks * _BLOCK

    def authors() -> Side:
        replies: Replies = []
        for start in range(0, count, batch):
            replies += (reply[:length] for reply in peer.generate(requests[start : start + batch], passes=length))
            yield len(replies) / count
        return replies

    ours = decoding(engine, with_sampler(requests, "start_of_dkv_cache", passes=length), length)
    in_products = [0.0, 0.0]
    for side, network in enumerate((engine.denoiser.network, peer.network)):
        for layer in _linear_layers(network):
            _add_time_of(layer, in_products, side)
    seconds, replies = in_turns(ours, authors())
    report("The authors' dKV-Cache", "dkv_cache", seconds, replies)
    print(f"In the linear layers: the authors' {in_products[1]:.1f} s, and ours {in_products[0]:.1f} s")


def _linear_layers(network: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return (layer for layer in network.modules() if "Linear" in type(layer).__name__)


def _add_time_of(layer: torch.nn.Module, totals: list[float], side: int) -> None:
    def add(sign: int) -> None:
        totals[side] += sign * time.process_time()

    layer.register_forward_pre_hook(lambda *_: add(-1))
    layer.register_forward_hook(lambda *_: add(1))


def main(row: str, checkout: Path | None, requests: int | None, blocks: int, batch: int) -> None:
    torch.set_num_threads(1)
    if row == "hook":
        compare_with_built_in("idle_hook", "none", requests or 1, blocks)
    elif row == "dual":
        compare_with_built_in("dual_cache", "dual", requests or 30, blocks)
    elif not checkout:
        sys.exit(f"{row} needs --checkout.")
    elif row == "plain":
        compare_plain(checkout)
    else:
        compare_dkv(checkout, requests or 30, blocks, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["plain", "hook", "dual", "dkv"])
    parser.add_argument("--checkout", type=Path, help="For plain, an earlier version. For dkv, horseee/dKV-Cache.")
    parser.add_argument("--requests", type=int, help="1 for hook, and 30 for dual and dkv.")
    parser.add_argument("--blocks", type=int, default=4, choices=range(1, 5), help="Decode only the first so many.")
    parser.add_argument("--batch", type=int, default=1, help="The batch size of the authors' dKV-Cache.")
    main(**vars(parser.parse_args()))
