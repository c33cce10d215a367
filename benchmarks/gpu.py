"""The published shapes on one GPU: python -m benchmarks.gpu [--quick] [ROW ...]

Weights are random and in bfloat16, prompts have 600 to 1,200 tokens, and a step commits one token. Unless a row names
another model, it is LLaDA-8B, with a canvas of 256 and blocks of 32.
A row that fails is reported, and the others go on.
"""

import argparse
import gc
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from benchmarks import baseline, block_causal, whole_run
from benchmarks.peers import FastDllm
from benchmarks.random_llada import MASK_ID, operations, random_engine, random_requests
from benchmarks.timing import Limit, answer_all, timed
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.models import loading
from dllm_runner.models.steps import PORTABLE

Lines = Iterator[str]


@dataclass
class Bench:
    device: torch.device
    few: int = 30  # Requests that are decoded one at a time, or exactly.
    many: int = 64
    canvas: int = 256
    short_canvas: int = 256  # Where a pass costs the same at any step, a shorter canvas gives about the same ratios.
    prompts: tuple[int, int] = (600, 1200)
    fast_dllm: Path | None = None

    def __post_init__(self) -> None:
        self.limit = Limit(self.device, torch.bfloat16)
        self.shape = random_engine("8B", self.device)[1]

    def engine(self, size: str = "8B", **form: Any) -> Engine:
        """Its kernels have been compiled, for full passes and for cached ones."""
        engine = random_engine(size, self.device, **form)[0]
        engine.denoiser.uses_graphs = engine.denoiser.overlaps_passes = self.device.type == "cuda"
        self.seconds_each(engine, self.requests(3, "dual" if size == "8B" else "none", 8))
        return engine

    def requests(self, count: int, cache: str = "none", canvas: int | None = None, **settings: Any) -> list[Generation]:
        canvas = canvas or (self.short_canvas if cache == "none" else self.canvas)
        requests = random_requests(count, *self.prompts, canvas, cache)
        return [replace(request, sampling=replace(request.sampling, **settings)) for request in requests]

    def seconds_each(self, engine: Engine, requests: list[Generation]) -> float:
        return timed(answer_all, engine, [[request] for request in requests])[0] / len(requests)

    def speed(self, engine: Engine, requests: list[Generation]) -> tuple[float, str]:
        seconds = self.seconds_each(engine, requests)
        share = self.limit.share(sum(operations(request, self.shape) for request in requests) / len(requests), seconds)
        return seconds, f"{seconds:.3f} s a request, {share:.0%} of the limit"

    def step_seconds(self, engine: Engine, count: int, block_length: int) -> float:
        """One step of all the requests, after prompts of 256: the difference between a long reply and a short one."""
        requests = random_requests(count, 256, 256, block_length)
        short, long = block_length, block_length + self.short_canvas

        def seconds(length: int) -> float:
            sampling = replace(requests[0].sampling, max_new_tokens=length, steps=length, block_length=block_length)
            return count * self.seconds_each(engine, [replace(request, sampling=sampling) for request in requests])

        seconds(2 * short)
        return (seconds(long) - seconds(short)) / (long - short)

    @cached_property
    def exact(self) -> tuple[float, str]:
        return self.speed(self.engine(), self.requests(self.few))

    @cached_property
    def exact_alone(self) -> float:
        return self.seconds_each(self.engine(), self.requests(1, "none", self.canvas))

    @cached_property
    def published(self) -> float:
        """Seconds a request, at the better of two batch sizes."""
        forward = baseline.plain_llada(self.engine().denoiser.network, self.shape)
        prompts = [request.prompt for request in self.requests(self.few)]

        def generate(count: int, batch: int, canvas: int) -> None:
            for start in range(0, count, batch):
                part = prompts[start : start + batch]
                baseline.generate(forward, part, (), mask_id=MASK_ID, canvas=canvas, block=32, device=self.device)

        generate(2, 2, 2)
        generate(self.few, 1, 1)  # Its attention makes a plan for each length.
        batch = min((1, 2), key=lambda batch: timed(generate, 2, batch, 8)[0])
        return timed(generate, self.few, batch, self.short_canvas)[0] / self.few


def cudnn(bench: Bench) -> Lines:
    """cuDNN makes a plan for each shape of attention, and nearly every block-causal pass has a new shape."""
    engine, shapes, attend = bench.engine("SDAR-8B"), set(), functional.scaled_dot_product_attention

    def noting_shapes(queries: torch.Tensor, keys: torch.Tensor, *rest: Any) -> torch.Tensor:
        if queries.is_cuda and torch.backends.cuda.cudnn_sdp_enabled():
            shapes.add((queries.shape, keys.shape))
        return attend(queries, keys, *rest)

    requests = bench.requests(8 * bench.many, block_length=4)
    with patch.object(functional, "scaled_dot_product_attention", noting_shapes):
        seconds = len(requests) * bench.seconds_each(engine, requests)
    yield f"SDAR-8B, {len(requests)} replies of {bench.short_canvas}: {seconds:.1f} s, and {len(shapes)} shapes to plan"


def steps(bench: Bench) -> Lines:
    for size, block_length in (("SDAR-8B", 4), ("LLaDA2-mini", 32)):
        engine, most = bench.engine(size), 4 * bench.many
        one, all_ = (1e3 * bench.step_seconds(engine, count, block_length) for count in (1, most))
        yield f"{size}: {one:.1f} ms for one request; {all_ / most:.3f} ms a request at {most}"
        del engine


def block_diffusion(bench: Bench) -> Lines:
    yield block_causal.against_the_authors(*random_engine("SDAR-8B", bench.device), 2 * bench.many, bench.short_canvas)


def exact(bench: Bench) -> Lines:
    yield f"{bench.exact[1]}, {bench.published / bench.exact[0]:.2f}x the published loop"


def caches(bench: Bench) -> Lines:
    engine = bench.engine()
    for cache, count in (("prefix", 8), ("dual", bench.many), ("dual", 1)):
        seconds, words = bench.speed(engine, bench.requests(count, cache))
        yield f"{cache}, {count} at once: {words}, {bench.exact_alone / seconds:.1f}x our exact path"


def peer(bench: Bench) -> Lines:
    if not bench.fast_dllm:
        yield "not measured. Pass --fast-dllm."
        return
    engine, requests = bench.engine(), bench.requests(bench.few, "dual")
    other = FastDllm(bench.fast_dllm, engine.denoiser.network, bench.shape)
    other.generate(*bench.requests(1, "dual", 32))
    theirs = timed(lambda: list(map(other.generate, requests)))[0] / bench.few
    alone = bench.seconds_each(engine, bench.requests(1, "dual"))
    yield f"Fast-dLLM's dual cache takes {theirs:.1f} s a request, {theirs / alone:.1f}x ours on one request"


def top_p(bench: Bench) -> Lines:
    engine, whole = bench.engine("Dream-7B"), {"block_length": bench.canvas, "steps": bench.short_canvas // 2}
    settings = [{"top_p": top_p, "remasking": "entropy", **whole} for top_p in (1, 0.95)]
    without, taken = (
        bench.seconds_each(engine, bench.requests(bench.few, "none", bench.canvas, **each)) for each in settings
    )
    yield f"Dream-7B with its default top_p takes {taken / without:.3f}x the time"


def adaptors(bench: Bench) -> Lines:
    requests = bench.requests(bench.few, canvas=max(bench.short_canvas // 4, 8))
    for name, form in (("bfloat16", {}), ("float16", {"dtype": torch.float16}), ("4 bits", {"load_in_4bit": True})):
        without, taken = (bench.seconds_each(bench.engine(**form, lora_rank=rank), requests) for rank in (0, 16))
        yield f"in {name}, a rank-16 LoRA on every projection takes {taken / without:.2f}x the time"


def run(bench: Bench) -> Lines:
    yield whole_run.measure("8B", str(bench.device), "bfloat16", bench.many, bench.canvas, bench.prompts)


def float8(bench: Bench) -> Lines:
    seconds = bench.seconds_each(bench.engine(eight_bits="float8"), bench.requests(bench.few))
    yield f"exact decoding is {bench.exact[0] / seconds:.2f}x bfloat16's"


def memory(bench: Bench) -> Lines:
    """The allocator is capped at a small card's memory, less 1 GiB for the CUDA context."""
    llada = [*bench.requests(12, "none", 8), *bench.requests(12, "dual", 8)]
    (sdar,) = bench.requests(1, "none", 8, block_length=4)
    long = [replace(sdar, prompt=(sdar.prompt * 64)[:30_000])]
    for name, size, gigabytes, form, requests in (
        ("LLaDA-8B", "8B", 24, {}, llada),
        ("LLaDA-8B in 4 bits", "8B", 12, {"load_in_4bit": True}, llada),
        ("SDAR-8B on a prompt of 30,000 tokens", "SDAR-8B", 24, {}, long),
    ):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction((gigabytes - 1) * 2**30 / torch.cuda.mem_get_info()[1])
        try:
            bench.seconds_each(bench.engine(size, **form), requests)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        yield f"{name} peaks at {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB on a {gigabytes} GB card"


def gains(bench: Bench) -> Lines:
    """What each default is worth, on a step of SDAR-8B."""
    engine, counts = bench.engine("SDAR-8B"), (1, 4 * bench.many)
    with patch.object(loading, "fastest_steps", lambda *_: PORTABLE):
        portable = bench.engine("SDAR-8B")

    def times(engine: Engine) -> str:
        return ", ".join(f"{1e3 * bench.step_seconds(engine, count, 4):.1f} ms at {count}" for count in counts)

    yield f"with all: {times(engine)}"
    for name, change in (("graphs", {"graphs": None}), ("overlap", {"overlaps_passes": False})):
        with patch.multiple(engine.denoiser, **change):
            yield f"without {name}: {times(engine)}"
    yield f"without our kernels, and so without graphs: {times(portable)}"


ROWS: dict[str, Callable[[Bench], Lines]] = {
    row.__name__: row
    for row in (cudnn, steps, exact, caches, top_p, adaptors, float8, memory, gains, block_diffusion, peer, run)
}


def report(bench: Bench, rows: list[str]) -> list[str]:
    """Returns the rows that failed."""
    print(f"The limit: {bench.limit.rate / 1e12:.0f} TFLOP/s in matrix products")
    failed = []
    for name in rows:
        try:
            for line in ROWS[name](bench):
                print(f"{name}: {line}", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        gc.collect()  # Its weights.
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"Any of {', '.join(ROWS)}.")
    parser.add_argument("--quick", action="store_true", help="2 requests for 30, and a canvas of 64 in most rows.")
    parser.add_argument("--fast-dllm", type=Path, help="A checkout of NVlabs/Fast-dLLM.")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU. For the CPU, run: python -m benchmarks.decoding")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    sizes = {"few": 2, "short_canvas": 64} if arguments.quick else {}
    if failures := report(Bench(torch.device("cuda", 0), fast_dllm=arguments.fast_dllm, **sizes), arguments.rows):
        raise SystemExit(f"These rows failed: {', '.join(failures)}")
