"""LLaDA-8B's shape on one GPU: python -m benchmarks.gpu [--quick] [ROW ...]

Prompts of 600 to 1,200 tokens, a canvas of 256, blocks of 32, one token a step, bfloat16 and random weights. A row that
fails is reported, and the others go on. Those of `--experimental` come last, since a bad kernel ends the process.
"""

import argparse
import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import baseline, block_causal, whole_run
from benchmarks.headroom import report_headroom
from benchmarks.peers import FastDllm
from benchmarks.random_llada import MASK_ID, operations, random_engine, random_requests
from benchmarks.timing import Limit, answer_all, timed
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.models import attention

Lines = Iterator[str]


@dataclass
class Bench:
    device: torch.device
    few: int = 30  # Requests that are decoded one at a time, or exactly.
    many: int = 64
    canvas: int = 256
    exact_canvas: int = 256  # An exact pass costs the same at any step, so a shorter one gives about the same ratios.
    prompts: tuple[int, int] = (600, 1200)
    fast_dllm: Path | None = None

    def __post_init__(self) -> None:
        self.limit = Limit(self.device, torch.bfloat16)
        self.shape = random_engine("8B", self.device)[1]

    def engine(self, *experimental: str, **form: object) -> Engine:
        """Its kernels have been compiled, for full passes and for cached ones."""
        engine = random_engine("8B", self.device, experimental=experimental, **form)[0]
        self.seconds_each(engine, self.requests(3, "dual", 32))
        return engine

    def requests(self, count: int, cache: str = "none", canvas: int | None = None) -> list[Generation]:
        canvas = canvas or (self.exact_canvas if cache == "none" else self.canvas)
        return random_requests(count, *self.prompts, canvas, cache)

    def seconds_each(self, engine: Engine, requests: list[Generation]) -> float:
        return timed(answer_all, engine, [[request] for request in requests])[0] / len(requests)

    def speed(self, engine: Engine, requests: list[Generation]) -> tuple[float, str]:
        seconds = self.seconds_each(engine, requests)
        share = self.limit.share(sum(operations(request, self.shape) for request in requests) / len(requests), seconds)
        return seconds, f"{seconds:.3f} s a request, {share:.0%} of the limit"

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
        batch = min((1, 2), key=lambda batch: timed(generate, 2, batch, 8)[0])
        return timed(generate, self.few, batch, self.exact_canvas)[0] / self.few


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
    yield f"Fast-dLLM's dual cache takes {theirs:.1f} s a request, {theirs / bench.seconds_each(engine, requests):.1f}x"


def top_p(bench: Bench) -> Lines:
    engine, settings = bench.engine(), {"temperature": 0.2, "top_p": 0.95, "remasking": "entropy"}
    requests = [replace(item, sampling=replace(item.sampling, **settings)) for item in bench.requests(bench.few)]
    seconds = bench.seconds_each(engine, requests)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            passes = len(list(engine.run([{"only": requests[0]}])))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    yield f"Dream's sampling takes {seconds / bench.exact[0]:.2f}x the time, and {len(waits) / passes:.2f} syncs a pass"


def run(bench: Bench) -> Lines:
    yield whole_run.measure("8B", str(bench.device), "bfloat16", bench.many, bench.canvas, bench.prompts)


def float8(bench: Bench, *experimental: str) -> Lines:
    seconds = bench.seconds_each(bench.engine(*experimental, eight_bits="float8"), bench.requests(bench.few))
    yield f"exact decoding is {bench.exact[0] / seconds:.2f}x bfloat16's"


def headroom(bench: Bench) -> Lines:
    yield from report_headroom(bench.engine().denoiser, bench.shape, sum(bench.prompts) // 2 + bench.canvas)


def block_diffusion(_: Bench) -> Lines:
    yield block_causal.on_a_gpu()


def memory(bench: Bench) -> Lines:
    """The allocator is capped at a small card's memory, less 1 GiB for the CUDA context."""
    for gigabytes, load_in_4bit in ((24, False), (12, True)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction((gigabytes - 1) * 2**30 / torch.cuda.mem_get_info()[1])
        try:
            engine = bench.engine(load_in_4bit=load_in_4bit)
            for cache in ("none", "dual"):
                bench.seconds_each(engine, bench.requests(12, cache, canvas=8))
            del engine
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        peak = torch.cuda.max_memory_reserved() / 2**30
        yield f"a peak of {peak:.1f} GiB on a {gigabytes} GB card, in {'4 bits' if load_in_4bit else 'bfloat16'}"


def overlap(bench: Bench) -> Lines:
    yield f"dual, {bench.many} at once: {bench.speed(bench.engine('overlap'), bench.requests(bench.many, 'dual'))[1]}"


def graphs(bench: Bench) -> Lines:
    seconds, words = bench.speed(bench.engine("graphs"), bench.requests(1, "dual"))
    yield f"dual, 1 at once: {words}, {bench.exact_alone / seconds:.1f}x our exact path"


def compiled(bench: Bench) -> Lines:
    seconds, words = bench.speed(bench.engine("compile"), bench.requests(bench.few))
    yield f"exact: {words}, {bench.published / seconds:.2f}x the published loop"
    yield from (f"in float8, {line}" for line in float8(bench, "compile"))


def together(bench: Bench) -> Lines:
    engine = bench.engine("overlap", "graphs", "compile")
    yield f"dual, {bench.many} at once: {bench.speed(engine, bench.requests(bench.many, 'dual'))[1]}"


def without_flash(bench: Bench) -> Lines:
    with patch.object(attention, "_has_flash", lambda *_: False):
        requests = bench.requests(bench.many // 2, "dual", 32)
        loop, one = (bench.seconds_each(bench.engine(*names), requests) for names in ((), ("attention",)))
    yield f"attention in one call is {loop / one:.2f}x a call for each sequence"


ROWS: dict[str, Callable[[Bench], Lines]] = {
    row.__name__: row
    for row in (
        *(exact, caches, peer, top_p, run, block_diffusion, headroom, memory, float8),
        *(overlap, without_flash, graphs, compiled, together),
    )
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
    parser.add_argument("--quick", action="store_true", help="2 requests for 30, and a canvas of 64 where it is exact.")
    parser.add_argument("--fast-dllm", type=Path, help="A checkout of NVlabs/Fast-dLLM.")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU. For the CPU, run: python -m benchmarks.decoding")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    sizes = {"few": 2, "exact_canvas": 64} if arguments.quick else {}
    if failures := report(Bench(torch.device("cuda", 0), fast_dllm=arguments.fast_dllm, **sizes), arguments.rows):
        raise SystemExit(f"These rows failed: {', '.join(failures)}")
