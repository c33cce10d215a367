"""A task made ready to run: its documents chosen, their prompts built, and their requests encoded."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.engine.requests import Likelihood, Request
from dllm_runner.errors import UserError
from dllm_runner.journal import Label
from dllm_runner.lm_eval_internals import lm_eval_seeds
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.option_types import Trait
from dllm_runner.options import EIGHT_BITS, MAX_DRAWS, Options, names_with
from dllm_runner.prompts.encoding import Encoder, Origin, blank_answer, request_key
from dllm_runner.prompts.examples import build_requests
from dllm_runner.prompts.prompt_guard import fit_warnings, guarded_renderer, kind_of, request_warnings
from dllm_runner.prompts.settings import (
    DEFAULT_MC_NUM,
    ignored_arguments,
    likelihood_block_length,
    resolve_sampling,
    thinking_switch,
)
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.protocol import scorer_of
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.catalog.tracing import naming_the_key
from dllm_runner.tasks.loading import load_task

_NO_REAL_LIMIT = 8192  # A task that allows this many tokens means "until the model stops".
_LONG_CANVAS = 1024  # The longest in LLaDA's and Dream's own evaluations.


def prepare_task(selected: SelectedTask, options: Options, checkpoint: Checkpoint) -> PreparedTask:
    prepared = build_documents(selected, options, guarded_renderer(checkpoint, options))
    prepared.scorer.check_scoring()
    model = (checkpoint.adaptor or checkpoint).source.name
    prepared.warnings += fit_warnings(prepared.name, prepared.task, options, model, kind_of(checkpoint))
    prepared.warnings += prepared.scorer.scoring_warnings()
    _fit_canvas(prepared, checkpoint)
    encoder, greedy = Encoder(checkpoint, prepared.options), _reads_is_greedy(prepared.task)

    def encode(instance: Instance, origin: Origin) -> tuple[str, Request, bool]:
        request, truncated = encoder.encode(
            instance.request_type, instance.args, origin, chat=bool(options.apply_chat_template), greedy=greedy
        )
        return request_key(request, origin, instance.idx), request, truncated

    add_requests(prepared, encode)
    requests = [request for document in prepared.documents for request in document.requests.values()]
    prepared.warnings += request_warnings(prepared.name, requests, bool(options.apply_chat_template), checkpoint)
    prepared.sampler = encoder.sampler if prepared.generates else None
    settle(prepared, checkpoint)
    return prepared


def add_requests(prepared: PreparedTask, encode: Callable[[Instance, Origin], tuple[str, Any, bool]]) -> None:
    """`encode` gives a key, the request as the runner takes it, and whether its prompt was cut."""
    for document in prepared.documents:
        for instance in document.instances:
            if not 1 <= instance.repeats <= MAX_DRAWS:
                raise UserError(f"The task's repeats must be from 1 to {MAX_DRAWS:,}, not {instance.repeats}.")
            for repeat in range(instance.repeats):
                key, request, truncated = encode(instance, Origin(prepared.name, document.doc_id, repeat))
                document.requests[Label(key, prepared.name, document.doc_id, instance.idx, repeat)] = request
                document.truncated |= truncated


def build_documents(selected: SelectedTask, options: Options, render_chat: Callable[..., str] | None) -> PreparedTask:
    """The part that needs no model: the documents, with the prompts that they have in a full run of lm-eval."""
    warnings: list[str] = []
    with lm_eval_seeds(), naming_the_key(selected):
        task = load_task(selected, options, warnings.append)
        total = len(getattr(task, "task_docs", None) or task.eval_docs)
        rows = scorer_of(task).scored_rows or range(total)
        chosen = [rows[place] for place in _choose_documents(selected.task_name, len(rows), options)]
        chat = bool(options.apply_chat_template)
        of_examples = build_requests(
            task,
            chosen,
            total,
            system_instruction=options.system_instruction,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat and options.fewshot_as_multiturn is not False,
            chat_template=render_chat if chat else None,
        )
    instances = defaultdict(list)
    for instance in sorted(task.instances, key=lambda instance: instance.idx):
        instances[instance.doc_id].append(instance)
    documents = [Document(selected.task_name, doc_id, instances[doc_id]) for doc_id in chosen]
    warnings = [*dict.fromkeys(warnings), *(f"{selected.task_name}: {warning}" for warning in of_examples)]
    return PreparedTask(selected.task_name, task, options, documents, len(rows), warnings=warnings)


def _choose_documents(task_name: str, total: int, options: Options) -> list[int]:
    if not total:
        raise ValueError("its split has no documents")
    limit = options.limit or total
    count = min(total, math.ceil(total * limit) if isinstance(limit, float) else limit)
    if not options.max_samples:
        return list(range(count))
    order = list(range(total))
    random.Random(f"{options.seed or 0} {task_name}").shuffle(order)  # A larger sample contains a smaller one.
    return sorted(order[: min(count, options.max_samples)])


def _fit_canvas(prepared: PreparedTask, checkpoint: Checkpoint) -> None:
    """A task's limit, such as AIME's 32,768 tokens, costs other models nothing. Here every pass would hold it all."""
    if prepared.options.max_new_tokens or not prepared.generates:
        return
    arguments = prepared.task.config.generation_kwargs or {}
    asked = resolve_sampling(prepared.options, arguments, checkpoint.family).max_new_tokens
    if asked >= min(checkpoint.max_length, _NO_REAL_LIMIT):
        canvas = min(checkpoint.max_length // 2, _LONG_CANVAS)
        prepared.options = replace(prepared.options, max_new_tokens=canvas)
        prepared.warnings.append(
            f"{prepared.name}: a reply of {asked:,} tokens is more than the model can hold, so it gets {canvas:,}. "
            "Pass --max-new-tokens for another length."
        )


def _has_blank_answer(document: Document, checkpoint: Checkpoint) -> bool:
    spans = (
        span for request in document.requests.values() if isinstance(request, Likelihood) for span in request.spans
    )
    return blank_answer(checkpoint) in (span.answer for span in spans)


def _reads_is_greedy(task: Task) -> bool:
    if type(task).process_results is not ConfigurableTask.process_results or task.config.process_results:
        return True  # There is no telling what its own code reads.
    return ("acc" if task.OUTPUT_TYPE == "loglikelihood" else "exact_match") in task.aggregation()


def settle(prepared: PreparedTask, checkpoint: Checkpoint) -> None:
    """Record the settings, and warn of those that will not do what they seem to."""
    task, options, first = prepared.task, prepared.options, prepared.documents[0].instances[0]
    prepared.settings = prompt_settings(prepared, checkpoint.tokenizer.chat_template or "", checkpoint.max_length)
    prepared.settings |= thinking_switch(options, checkpoint.family) if options.apply_chat_template else {}
    prepared.settings |= {"dtype": options.dtype} if options.dtype in EIGHT_BITS else {}
    warnings, varies = [], False
    if prepared.generates:
        arguments = task.config.generation_kwargs or (first.args[1] if first.request_type == "generate_until" else {})
        sampling = resolve_sampling(options, arguments, checkpoint.family)
        sampling = replace(sampling, sampler_digest=prepared.sampler.digest) if prepared.sampler else sampling
        foreign = set(names_with(Trait.FAMILY)) - checkpoint.family.defaults.keys()
        used = {name: value for name, value in asdict(sampling).items() if name not in foreign}
        prepared.settings |= used | {"until": list(options.stops_for(arguments))}
        prepared.settings["think_end_token"] = options.think_end_token
        if ignored := ignored_arguments(arguments):
            warnings.append(f"its generation arguments {', '.join(ignored)} do not apply to a diffusion model.")
        varies = sampling.varies
    if any(instance.request_type != "generate_until" for instance in prepared.documents[0].instances):
        prepared.settings |= {"mc_num": options.mc_num or DEFAULT_MC_NUM, "cfg_scale": options.cfg_scale or 0.0}
        prepared.settings |= {"first_token_score": True} if options.first_token_score else {}
        if block_length := likelihood_block_length(options, checkpoint.family):
            prepared.settings["block_length"] = block_length
    if blank := sum(_has_blank_answer(document, checkpoint) for document in prepared.documents):
        warnings.append(f"{blank} documents have a blank answer or choice, which is scored as the end token.")
    prepared.warnings += [f"{prepared.name}: {text}" for text in (*warnings, *task_warnings(prepared, varies=varies))]


def prompt_settings(prepared: PreparedTask, template: str | None, max_length: int | None) -> dict[str, Any]:
    """Those that any model has. `template` and `max_length` are None where only a server knows them."""
    options, chat = prepared.options, bool(prepared.options.apply_chat_template)
    return {
        "num_fewshot": prepared.task.config.num_fewshot,
        "apply_chat_template": chat,
        "chat_template_digest": xxhash.xxh3_64_hexdigest(template.encode()) if chat and template is not None else None,
        "fewshot_as_multiturn": chat and options.fewshot_as_multiturn is not False,
        "system_instruction": options.system_instruction,
        "max_length": max_length,
        "seed": options.seed or 0,
    }


def task_warnings(prepared: PreparedTask, *, varies: bool) -> Iterator[str]:
    """Those that hold for any model. `varies` says that two replies to one prompt can differ."""
    options, repeats = prepared.options, prepared.documents[0].instances[0].repeats
    if prepared.generates and repeats > 1 and not varies:
        yield f"its {repeats} samples are all the same at temperature 0. Raise --temperature."
    if options.num_fewshot not in (None, prepared.task.config.num_fewshot):
        yield f"it is fixed at 0 shots, so num_fewshot {options.num_fewshot} does not apply."
    if truncated := sum(document.truncated for document in prepared.documents):
        yield (
            f"{truncated} of {len(prepared.documents)} prompts were cut from the left to fit "
            f"{prepared.settings['max_length']} tokens. Fewer shots or a lower --max-new-tokens would spare them."
        )
