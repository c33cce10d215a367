"""A user's sampler against ours, and against the published loop, on the CPU: python -m benchmarks.samplers

The shape and prompts of benchmarks.decoding, with LLaDA's vocabulary: float32, 512 tokens, a canvas of 128 in blocks
of 32. The time is the process's CPU time, on one thread.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from benchmarks import baseline
from benchmarks.random_llada import MASK_ID, random_engine, random_requests
from benchmarks.timing import answer_all
from dllm_runner.engine.requests import Generation
from dllm_runner.samplers import Step
from dllm_runner.samplers.loading import load_sampler

Result = TypeVar("Result")
_BLOCK, _CANVAS = 32, 128


def two_at_a_time(step: Step, count: int = 2) -> torch.Tensor:
    confidence, proposals = step.logits.softmax(-1).max(-1)
    masked = step.tokens == step.mask_id
    chosen = confidence.masked_fill(~masked, -1).topk(min(count, int(masked.sum()))).indices
    return step.tokens.index_put((chosen,), proposals[chosen])


def with_own_sampler(request: Generation) -> Generation:
    sampler = load_sampler(source := f"{__file__}:two_at_a_time")
    own = replace(request.sampling, sampler=sampler.name, sampler_args={"count": 1}, sampler_digest=sampler.digest)
    return replace(request, sampling=own, sampler_source=source)


def cpu_seconds(work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def main(blocks: int, cached_requests: int) -> None:
    torch.set_num_threads(1)
    engine, shape = random_engine("100M-wide", torch.device("cpu"), torch.float32, packed=True)
    canvas = blocks * _BLOCK
    rest = (MASK_ID,) * (_CANVAS - canvas)  # The blocks that are not decoded are fed all the same.

    def run(count: int, cache: str, *, own: bool) -> tuple[float, list[list[int | None]]]:
        requests = [replace(request, suffix=rest) for request in random_requests(count, 512, 512, canvas, cache)]
        groups = [[with_own_sampler(request) if own else request] for request in requests]
        seconds, answers = cpu_seconds(lambda: answer_all(engine, groups))
        return seconds / count, [answer.trace.tokens for answer in answers if answer.trace]

    seconds = {}
    for cache, count in (("none", 1), ("dual", cached_requests)):
        (ours, expected), (seconds[cache], found) = run(count, cache, own=False), run(count, cache, own=True)
        print(
            f"cache {cache}: ours {ours:.1f} s a request, the function {seconds[cache]:.1f} s, "
            f"{seconds[cache] / ours:.2f}x the time; {'the same' if found == expected else 'OTHER'} replies",
            flush=True,
        )
    forward, prompts = baseline.plain_llada(engine.denoiser.network, shape), [random_requests(1, 512, 512, 1)[0].prompt]
    settings = {"mask_id": MASK_ID, "canvas": canvas, "block": _BLOCK, "device": engine.denoiser.device}
    published, _ = cpu_seconds(lambda: baseline.generate(forward, prompts, rest, **settings))
    print(
        f"The published loop: {published:.1f} s. The function with the dual cache is {published / seconds['dual']:.1f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4, choices=range(1, 5), help="Each costs the same: 5 minutes.")
    parser.add_argument("--cached-requests", type=int, default=8)
    main(**vars(parser.parse_args()))
