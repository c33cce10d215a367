"""What a run would feed the model and what that would cost, with no weights loaded and nothing written."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from dllm_runner.backends.calls import Call
from dllm_runner.engine.requests import Generation, Request
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.options import Options
from dllm_runner.report.chosen import chosen_lines
from dllm_runner.report.console import PlainLog
from dllm_runner.report.plain_text import printable
from dllm_runner.run.diffusion_model import DiffusionModel
from dllm_runner.run.estimate_lines import estimate_lines
from dllm_runner.run.model import Model
from dllm_runner.run.plan import make_plan
from dllm_runner.scoring.documents import PreparedTask


def dry_run(options: Options, write: Callable[[str], object]) -> bool:
    """Makes a run's checks and writes its plan, a line at a time. Returns whether every task loaded."""
    log = RunLog([PlainLog(write)], fail_on_error=options.fail_on_error)
    with quiet_lm_eval(log.warn):
        # There is no reply here, and so no generated code that would need the user's consent.
        plan = make_plan(replace(options, allow_code_execution=True), log, threading.Event())
    for line in chosen_lines(*plan.choices):
        write(printable(line))
    if not options.allow_code_execution and any(task.task.config.unsafe_code for task in plan.tasks):
        write("The run itself executes code that the model writes, and will need --allow-code-execution.")
    benchmarks: dict[str, list[PreparedTask]] = {}
    for task in plan.tasks:
        # The subjects of a group look alike, so the first stands for them all.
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
    if isinstance(plan.model, DiffusionModel):
        with quiet_lm_eval(log.warn):
            for line in estimate_lines(plan.model.checkpoint, plan.model.placements, benchmarks):
                write(printable(line))
    else:
        write("Time and memory cannot be estimated for a backend or a server. Time a run with --limit.")
    return not log.failures


def _first_input(task: PreparedTask, model: Model) -> Iterator[str]:
    """Decoded from the request's tokens, so that it shows special tokens and any cut."""
    request = next(iter(task.documents[0].requests.values()))
    if isinstance(request, Call):
        yield from ("", f"--- {task.name}, document {task.documents[0].doc_id} ---", *str(request).split("\n"), "---")
        return
    assert isinstance(model, DiffusionModel)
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
