"""What a run would feed the model and what that would cost, with no weights loaded and nothing written."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import psutil
import torch

from dllm_runner.engine.backends.calls import Call
from dllm_runner.engine.model import Model
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.placement import Placement, free_bytes, is_out_of_memory
from dllm_runner.options import Options
from dllm_runner.report.console import PlainLog, chosen_lines
from dllm_runner.report.plain_text import printable
from dllm_runner.run.estimate import CostMeter, Estimate, RandomNetwork
from dllm_runner.run.log import RunLog
from dllm_runner.run.model import EngineModel
from dllm_runner.run.plan import make_plan
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.wording import advice, flag

_FEW_DOCUMENTS, _FEW_DRAWS = 200, 32  # The values that the advice suggests for max_samples and mc_num.


def dry_run(options: Options, write: Callable[[str], object]) -> bool:
    """Makes a run's checks and writes its plan, a line at a time. Returns whether every task loaded."""
    log = RunLog([PlainLog(write)], fail_on_error=options.fail_on_error)
    with quiet_lm_eval(log.warn):
        # A dry run generates no code, so it does not need the user's consent to run any.
        plan = make_plan(replace(options, allow_code_execution=True), log, threading.Event())
    for line in chosen_lines(*plan.choices):
        write(printable(line))
    if not options.allow_code_execution and any(task.task.config.unsafe_code for task in plan.tasks):
        write(f"The run itself executes code that the model writes, and will need {flag('allow_code_execution')}.")
    benchmarks: dict[str, list[PreparedTask]] = {}
    for task in plan.tasks:
        # The subjects of a group look alike, so only the first subject's prompt is shown.
        benchmark = (*plan.selection.tasks[task.name].reached_through, task.name)[0]
        benchmarks.setdefault(benchmark, []).append(task)
        if len(benchmarks[benchmark]) == 1:
            for line in _first_input(task, plan.model):
                write("\t".join(map(printable, line.split("\t"))))
    write("")
    for task in plan.tasks:
        write(printable(f"{task.name}: {_cost([task])}"))
    if len(plan.tasks) > 1:
        write(f"In all: {_cost(plan.tasks)}")
    write("")
    if isinstance(plan.model, EngineModel):
        with quiet_lm_eval(log.warn):
            for line in _estimate_lines(plan.model.checkpoint, plan.model.placements, benchmarks):
                write(printable(line))
    else:
        write(f"Time and memory cannot be estimated for a backend or a server. Time a run with {flag('limit')}.")
    return not log.failures


def _first_input(task: PreparedTask, model: Model) -> Iterator[str]:
    """A task's first prompt. It is decoded from the request's tokens, so it shows special tokens and any cut."""
    request = next(iter(task.documents[0].requests.values()))
    if isinstance(request, Call):
        yield from ("", f"--- {task.name}, document {task.documents[0].doc_id} ---", *str(request).split("\n"), "---")
        return
    assert isinstance(model, EngineModel)
    tokenizer = model.checkpoint.tokenizer
    if isinstance(request, Generation):
        before, after, gap = request.prompt, request.suffix, f"{request.sampling.max_new_tokens} masks"
    elif request.spans:
        before, answer, after = request.spans[0]
        gap = f"scored: {tokenizer.decode(answer, keep_special=True)!r}"
    else:  # An empty text has no window to score.
        return
    opening, closing = (tokenizer.decode(ids, keep_special=True) for ids in (before, after))
    yield ""
    yield f"--- {task.name}, document {task.documents[0].doc_id}: {len(before):,} tokens of prompt ---"
    yield from f"{opening}[[{gap}]]{closing}".split("\n")
    yield "---"


def _cost(tasks: list[PreparedTask]) -> str:
    documents = [document for task in tasks for document in task.documents]
    requests: list[Request] = [request for document in documents for request in document.requests.values()]
    counts = (
        f"{len(documents):,} document{'s' * (len(documents) != 1)}, "
        f"{len(requests):,} request{'s' * (len(requests) != 1)}"
    )
    if isinstance(requests[0], Call):
        return f"{counts}, in an unknown number of forward passes"
    passes = sum(request.most_passes for request in requests)
    bound = "at one token a pass," if any(task.sampler for task in tasks) else "at most"
    tokens = sum(request.most_passes * request.length for request in requests)
    return f"{counts}, {bound} {passes:,} forward passes and {tokens:,} tokens fed"


def _estimate_lines(
    checkpoint: Checkpoint, placements: list[Placement], benchmarks: Mapping[str, Sequence[PreparedTask]]
) -> Iterator[str]:
    """The lines on time and memory, each as soon as it is measured. `benchmarks` has each group's tasks together."""
    placement, tasks = placements[0], [task for members in benchmarks.values() for task in members]
    if not checkpoint.architecture and (checkpoint.family.name != "bert" or placement.load_in_4bit):
        form = " in 4 bits" if checkpoint.family.name == "bert" else ""
        models = f"{checkpoint.family.name} models{form}"
        yield f"Time and memory cannot be estimated for {models}. Time a run with {flag('limit')}."
        return
    network, on_cpu = RandomNetwork(checkpoint, placement), placement.devices[0].type == "cpu"
    weights = network.loaded_bytes()
    free, copies = sum(map(free_bytes, placement.devices)), placements.count(placement)
    program = psutil.Process().memory_info().rss if on_cpu else 0
    # Building a layer holds it twice. Check first: where the system overcommits memory, running out kills the process.
    if weights * (network.timed_layers + 2) / network.layers > free_bytes(placement.devices[0]):
        yield f"Time cannot be estimated: {placement} lacks the memory for a few of the model's layers."
        yield f"Memory: {_size(weights)} for the weights alone, and {_size(free)} is free."
        yield from _to_cut_memory(network, placement)
        return

    yield f"Timing a few random layers of the model's shape on {placement}, in {placement.dtype_name}"
    meter = CostMeter(network, tasks[0].options.batch_size)
    replicas = 1 if on_cpu else len(set(placements))  # Replicas on one device share it.
    estimates = []
    for name, members in benchmarks.items():
        try:
            estimates.append(meter.estimate(members))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = f"Lower {flag('max_length')} or {flag('num_fewshot')}."
            yield f"{name} cannot be estimated: a pass ran out of memory. {remedy}"
            return
        if len(benchmarks) > 1:
            yield f"{name}: {_time(estimates[-1:], replicas)}"
    shared = f" on {replicas} replicas" if replicas > 1 else ""
    yield f"Time: {_time(estimates, replicas)}{shared}, without loading and scoring."
    if any(estimate.fewest_seconds < estimate.seconds for estimate in estimates):
        yield "  The upper figure is for replies that fill their whole canvas. Replies half as long take half the time."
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
    yield from _to_cut_memory(network, placement)


def _to_cut_time(tasks: list[PreparedTask], checkpoint: Checkpoint) -> Iterator[str]:
    first = [next(iter(task.documents[0].requests.values())) for task in tasks]
    samplings = [request.sampling for request in first if isinstance(request, Generation)]
    plain = [s for s in samplings if not s.adaptive and not s.sampler and s.mode in (None, "diffusion")]
    ways = []
    documents = sum(len(task.documents) for task in tasks)
    kept = sum(min(len(task.documents), _FEW_DOCUMENTS) for task in tasks)
    if kept < documents:
        ways.append(
            f"{_typed('max_samples', _FEW_DOCUMENTS)} keeps {kept / documents:.0%} of the documents, "
            "and widens intervals"
        )
    if checkpoint.architecture and not checkpoint.family.block_causal and any(s.cache == "none" for s in samplings):
        ways.append(f"{_typed('cache', 'dual')} feeds one block a pass, not the whole sequence (approximate)")
    if plain:
        ways.append(f"{_typed('threshold', 0.9)} commits several confident tokens in each pass (approximate)")
    steps = min((sampling.steps for sampling in plain), default=0)
    blocks = max((sampling.max_new_tokens / sampling.block_length for sampling in plain), default=1)
    if steps >= 2 * blocks:
        ways.append(f"{_typed('steps', steps // 2)} takes at most half the passes, and is usually less accurate")
    if any(task.settings.get("cfg_scale") for task in tasks):
        ways.append(f"{_typed('cfg_scale', 0)} halves the passes")
    likelihoods = [request for request in first if not isinstance(request, Generation)]
    if any(request.mc_num > _FEW_DRAWS and request.most_passes > 2 * _FEW_DRAWS for request in likelihoods):
        ways.append(f"{_typed('mc_num', _FEW_DRAWS)} spends fewer passes on a long answer, and is less precise")
    if any(task.settings["num_fewshot"] for task in tasks):
        ways.append(f"a lower {flag('num_fewshot')} shortens the prompts, and changes the benchmark")
    yield from _listed("To cut the time", ways)


def _to_cut_memory(network: RandomNetwork, placement: Placement) -> Iterator[str]:
    ways = []
    if placement.dtype == torch.float32 and not placement.load_in_4bit:
        size = _size(network.weight_bytes(torch.bfloat16, False))
        ways.append(f"{_typed('dtype', 'bfloat16')} makes the weights {size}")
    if not placement.load_in_4bit:
        size = _size(network.weight_bytes(placement.dtype, True))
        ways.append(f"{_typed('load_in_4bit', True)} makes the weights {size}")
    ways.append(f"{_typed('batch_size', 1)} holds one sequence at a time, and is slower")
    yield from _listed("To cut the memory", ways)


def _typed(name: str, value: object) -> str:
    """An option with its value, as typed on the command line or in the app's More options."""
    return advice(flag(name, value), app=f"{name}={'on' if value is True else value}")


def _listed(title: str, ways: list[str]) -> list[str]:
    return [title + advice(":", app=", in More options:"), *(f"  {way}" for way in ways)] if ways else []


def _time(estimates: list[Estimate], replicas: int) -> str:
    most = sum(estimate.seconds for estimate in estimates) / replicas
    fewest = sum(estimate.fewest_seconds for estimate in estimates) / replicas
    return f"about {_duration(most)}" if fewest >= most else f"from {_duration(fewest)} to about {_duration(most)}"


def _duration(seconds: float) -> str:
    unit, size = ("hours", 3600) if seconds >= 3600 else ("minutes", 60) if seconds >= 60 else ("seconds", 1)
    return f"{seconds / size:,.{0 if seconds >= 10 * size else 1}f} {unit}"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
