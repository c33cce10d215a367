"""LLaDA-8B's shape on one GPU: python -m benchmarks.gpu

Prompts of 600 to 1,200 tokens, a canvas of 256, blocks of 32, one token a step, bfloat16 and random weights.
"""

import argparse
from importlib.util import find_spec

import torch
from torch import nn

from benchmarks import baseline, block_causal
from benchmarks.headroom import report_headroom
from benchmarks.random_llada import MASK_ID, random_engine, random_requests
from benchmarks.timing import answer_all, timed
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.families.family import Architecture

GPU = torch.device("cuda", 0)
PROMPTS = (600, 1200)
CANVAS = 256
PRODUCT_SIDE = 8192


def build_engine(load_in_4bit: bool = False) -> tuple[Engine, Architecture]:
    return random_engine("8B", GPU, load_in_4bit=load_in_4bit)


def requests_of(count: int, cache: str = "none", canvas: int | None = None) -> list[Generation]:
    return random_requests(count, *PROMPTS, canvas or CANVAS, cache)


def seconds_each(engine: Engine, requests: list[Generation]) -> float:
    return timed(answer_all, engine, [[request] for request in requests])[0] / len(requests)


def product_rate(repeats: int) -> float:
    """Operations a second, in square products of random numbers."""
    left, right = torch.randn(2, PRODUCT_SIDE, PRODUCT_SIDE, device=GPU, dtype=torch.bfloat16)
    left @ right
    return 2 * PRODUCT_SIDE**3 * repeats / timed(lambda: all((left @ right) is not None for _ in range(repeats)))[0]


def operations(request: Generation, shape: Architecture) -> float:
    """What exact decoding computes: the last block's second half and the head run only on the block's masks."""
    length, rows = request.length, (request.sampling.block_length + 1) / 2
    projections, rest = 3 * shape.width**2, shape.width**2 + 3 * shape.width * shape.mlp_width
    body = length * (shape.layers * (projections + 2 * length * shape.width) + (shape.layers - 1) * rest)
    return 2 * request.sampling.steps * (body + rows * (rest + shape.width * shape.vocabulary))


def time_published_loop(network: nn.Module, shape: Architecture, requests: list[Generation], batch: int) -> float:
    forward, prompts = baseline.plain_llada(network, shape), [request.prompt for request in requests]
    settings = {"mask_id": MASK_ID, "block": 32, "device": GPU}
    baseline.generate(forward, prompts[:batch], (), canvas=2, **settings)
    batches = [prompts[start : start + batch] for start in range(0, len(prompts), batch)]
    return sum(timed(baseline.generate, forward, part, (), canvas=CANVAS, **settings)[0] for part in batches) / len(
        prompts
    )


def compare_speeds(exact_requests: int) -> None:
    burst, sustained = product_rate(10), product_rate(2000)
    print(f"Matrix products: {burst / 1e12:.0f} TFLOP/s over 10, {sustained / 1e12:.0f} over 2,000")
    engine, shape = build_engine()
    seconds_each(engine, requests_of(2, "dual", canvas=32))  # Compiles the kernels.

    requests = requests_of(exact_requests)
    exact = seconds_each(engine, requests)
    rate = sum(operations(request, shape) for request in requests) / len(requests) / exact
    print(f"Exact: {exact:.2f} s a request, {rate / 1e12:.0f} TFLOP/s", end=", ")
    print(f"{rate / burst:.0%} of the short product rate, {rate / sustained:.0%} of the long")
    for batch in (1, 2):
        seconds = time_published_loop(engine.denoiser.network, shape, requests, batch)
        print(f"Published loop, batch {batch}: {seconds:.2f} s a request; ours is {seconds / exact:.2f}x")
    for cache in ("prefix", "dual"):
        seconds = seconds_each(engine, requests_of(32 if cache == "dual" else 8, cache))
        print(f"Cache {cache}: {seconds:.3f} s a request, {exact / seconds:.1f}x our exact path")
    report_headroom(engine.denoiser, shape, length=sum(PROMPTS) // 2 + CANVAS)


def check_memory(gigabytes: int, load_in_4bit: bool) -> None:
    """The allocator is capped at a small card's memory, less 1 GiB for the CUDA context."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((gigabytes - 1) * 2**30 / torch.cuda.mem_get_info(GPU)[1])
    engine, _ = build_engine(load_in_4bit)
    for cache in ("none", "dual"):
        seconds_each(engine, requests_of(12, cache, canvas=8))
    peak = torch.cuda.max_memory_reserved() / 2**30
    print(
        f"Held to a {gigabytes} GB card, {'4-bit' if load_in_4bit else 'bfloat16'}: ran, with a peak of {peak:.1f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact-requests", type=int, default=8)
    count = parser.parse_args().exact_requests
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU. For the CPU, run: python -m benchmarks.decoding")
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}")
    compare_speeds(count)
    block_causal.on_a_gpu()
    check_memory(24, load_in_4bit=False)
    if find_spec("bitsandbytes"):
        check_memory(12, load_in_4bit=True)
    else:
        print("4-bit: not measured. Install bitsandbytes for it.")
