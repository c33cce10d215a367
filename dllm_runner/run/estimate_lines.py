"""What a dry run says of time and memory, and of the ways to cut them."""

from collections.abc import Iterator, Mapping, Sequence

import psutil
import torch

from dllm_runner.engine.memory import is_out_of_memory
from dllm_runner.engine.requests import Generation
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.placement import Placement, free_bytes
from dllm_runner.run.estimate import Estimate, Estimator
from dllm_runner.run.estimate_network import Shortened
from dllm_runner.scoring.documents import PreparedTask

_FEW_DOCUMENTS, _FEW_DRAWS = 200, 32


def estimate_lines(
    checkpoint: Checkpoint, placements: list[Placement], benchmarks: Mapping[str, Sequence[PreparedTask]]
) -> Iterator[str]:
    """`benchmarks` has the tasks of each group together. Measuring happens between the lines."""
    placement, tasks = placements[0], [task for members in benchmarks.values() for task in members]
    if not checkpoint.architecture and (checkpoint.family.name != "bert" or placement.load_in_4bit):
        form = " in 4 bits" if checkpoint.family.name == "bert" else ""
        yield f"Time and memory cannot be estimated for {checkpoint.family.name} models{form}. Time a run with --limit."
        return
    shortened, on_cpu = Shortened(checkpoint, placement), placement.devices[0].type == "cpu"
    weights = shortened.weight_bytes(placement.dtype, placement.load_in_4bit)
    free, copies = sum(map(free_bytes, placement.devices)), placements.count(placement)
    program = psutil.Process().memory_info().rss if on_cpu else 0
    # Filling and packing hold a layer twice. Where the system overcommits memory, running out would kill the process.
    if weights * (2 * shortened.depth + 2) / shortened.layers > free_bytes(placement.devices[0]):
        yield f"Time cannot be estimated: {placement} lacks the memory for a few of the model's layers."
        yield f"Memory: {_size(weights)} for the weights alone, and {_size(free)} is free."
        yield from _to_cut_memory(shortened, placement)
        return

    yield f"Timing a few random layers of the model's shape on {placement}, in {placement.dtype_name}"
    estimator = Estimator(checkpoint, shortened, tasks[0].options.batch_size)
    replicas = 1 if on_cpu else len(set(placements))  # Replicas on one device share it.
    estimates = []
    for name, members in benchmarks.items():
        try:
            estimates.append(estimator.estimate(members))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            yield f"{name} cannot be estimated: a pass ran out of memory. Lower --max-length or --num-fewshot."
            return
        if len(benchmarks) > 1:
            yield f"{name}: {_time(estimates[-1:], replicas)}"
    shared = f" on {replicas} replicas" if replicas > 1 else ""
    yield f"Time: {_time(estimates, replicas)}{shared}, without loading and scoring."
    if any(estimate.fewest_seconds < estimate.seconds for estimate in estimates):
        yield "  The most is for replies that fill their canvas in the most passes. Half as long takes half the time."
    if any(task.sampler for task in tasks):
        yield "  A sampler's own work is not counted, and one that takes tokens back can need more passes."
    if checkpoint.adaptor and not placement.merges_adaptors:
        yield "  The adaptor stays unmerged, and its layers are not counted."

    working = max(estimate.working_bytes for estimate in estimates)
    cache = min(max(estimate.cache_bytes for estimate in estimates), max(free // copies - weights, 0) // 2)
    peak = copies * (weights + working + cache)
    parts = {"weights": weights, "a pass": working, "the cache": cache, "the program": program}
    listed = ", ".join(f"{_size(copies * size)} for {part}" for part, size in parts.items() if size)
    yield f"Peak memory: about {_size(peak + copies * program)} on {placement} ({listed})."
    if peak > free:
        yield f"  That will not fit: {_size(free)} is free."
    yield from _to_cut_time(tasks, checkpoint)
    yield from _to_cut_memory(shortened, placement)


def _to_cut_time(tasks: list[PreparedTask], checkpoint: Checkpoint) -> Iterator[str]:
    first = [next(iter(task.documents[0].requests.values())) for task in tasks]
    samplings = [request.sampling for request in first if isinstance(request, Generation)]
    plain = [sampling for sampling in samplings if not sampling.adaptive and not sampling.sampler]
    ways = []
    if (documents := sum(len(task.documents) for task in tasks)) > (
        kept := sum(min(len(task.documents), _FEW_DOCUMENTS) for task in tasks)
    ):
        ways.append(
            f"--max-samples {_FEW_DOCUMENTS} keeps {kept / documents:.0%} of the documents, and widens intervals"
        )
    if checkpoint.architecture and not checkpoint.family.block_causal and any(s.cache == "none" for s in samplings):
        ways.append("--cache dual feeds one block a pass, not the whole sequence (approximate)")
    if plain:
        ways.append("--threshold 0.9 commits several sure tokens a pass (approximate)")
    if (steps := min((sampling.steps for sampling in plain), default=0)) >= 2 * max(
        (sampling.max_new_tokens / sampling.block_length for sampling in plain), default=1
    ):
        ways.append(f"--steps {steps // 2} takes at most half the passes, and is usually less accurate")
    if any(task.settings.get("cfg_scale") for task in tasks):
        ways.append("--cfg-scale 0 halves the passes")
    if any(not isinstance(request, Generation) and request.most_passes > 2 * _FEW_DRAWS for request in first):
        ways.append(f"--mc-num {_FEW_DRAWS} spends fewer passes on a long answer, and is less precise")
    if any(task.settings["num_fewshot"] for task in tasks):
        ways.append("a lower --num-fewshot shortens the prompts, and changes the benchmark")
    yield from _listed("To cut the time:", ways)


def _to_cut_memory(shortened: Shortened, placement: Placement) -> Iterator[str]:
    ways = []
    if placement.dtype == torch.float32 and not placement.load_in_4bit:
        ways.append(f"--dtype bfloat16 makes the weights {_size(shortened.weight_bytes(torch.bfloat16, False))}")
    if not placement.load_in_4bit:
        ways.append(f"--load-in-4bit makes the weights {_size(shortened.weight_bytes(placement.dtype, True))}")
    yield from _listed("To cut the memory:", [*ways, "--batch-size 1 holds one sequence at a time, and is slower"])


def _listed(title: str, ways: list[str]) -> list[str]:
    return [title, *(f"  {way}" for way in ways)] if ways else []


def _time(estimates: list[Estimate], replicas: int) -> str:
    most = sum(estimate.seconds for estimate in estimates) / replicas
    fewest = sum(estimate.fewest_seconds for estimate in estimates) / replicas
    return f"about {_duration(most)}" if fewest >= most else f"from {_duration(fewest)} to about {_duration(most)}"


def _duration(seconds: float) -> str:
    unit, size = ("hours", 3600) if seconds >= 3600 else ("minutes", 60) if seconds >= 60 else ("seconds", 1)
    return f"{seconds / size:,.{0 if seconds >= 10 * size else 1}f} {unit}"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
