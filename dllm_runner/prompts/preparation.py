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

from dllm_runner import upgrade
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.journal import Label
from dllm_runner.lm_eval_internals import compiling_templates_once, lm_eval_seeds
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.option_types import SetBy, Trait
from dllm_runner.options import EIGHT_BITS, MAX_DRAWS, Options, names_with
from dllm_runner.prompts.encoding import Encoder, Origin, blank_answer, request_key
from dllm_runner.prompts.examples import build_requests
from dllm_runner.prompts.needs import Profile, is_chatting, profile_of, with_needs
from dllm_runner.prompts.prompt import Render, Style
from dllm_runner.prompts.prompt_guard import guarded_renderer, request_warnings
from dllm_runner.prompts.settings import (
    DEFAULT_MC_NUM,
    ignored_arguments,
    likelihood_block_length,
    likelihood_guidance,
    sampling_of,
    thinking_switch,
    with_task_and_defaults,
)
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.protocol import scorer_of
from dllm_runner.settings import Layer, resolve
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.catalog.tracing import naming_the_key
from dllm_runner.tasks.loading import load_task

Encode = Callable[[Instance, Origin], tuple[str, Any, bool]]  # Gives a key, a request, and whether the prompt was cut.


def prepare_task(selected: SelectedTask, options: Options, checkpoint: Checkpoint) -> PreparedTask:
    model = profile_of(checkpoint, options)
    prepared = build_documents(selected, options, guarded_renderer(checkpoint, options), model)
    prepared.scorer.check_scoring()
    prepared.warnings += prepared.scorer.scoring_warnings()
    encoder, greedy = Encoder(checkpoint, prepared.options), _reads_is_greedy(prepared.task)
    chat = bool(prepared.options.apply_chat_template)

    def encode(instance: Instance, origin: Origin) -> tuple[str, Request, bool]:
        request, truncated = encoder.encode(instance.request_type, instance.args, origin, chat=chat, greedy=greedy)
        return request_key(request, origin, instance.idx), request, truncated

    add_requests(prepared, encode)
    add_task_settings(prepared, checkpoint.family)
    requests = [request for document in prepared.documents for request in document.requests.values()]
    is_chat = is_chatting(model.tuning, chat=chat)
    prepared.warnings += request_warnings(prepared.name, requests, checkpoint.family, is_chat=is_chat)
    prepared.sampler = encoder.sampler if prepared.generates else None
    prepared.settings = settings_of(prepared, checkpoint)

    warnings = []
    if prepared.generates and (ignored := ignored_arguments(_generation_arguments(prepared))):
        warnings.append(f"its generation arguments {', '.join(ignored)} do not apply to a diffusion model.")
    if blank := sum(_has_blank_answer(document, checkpoint) for document in prepared.documents):
        warnings.append(f"{blank} documents have a blank answer or choice, which is scored as the end token.")
    varies = any(request.sampling.varies for request in requests if isinstance(request, Generation))
    prepared.warnings += [f"{prepared.name}: {text}" for text in (*warnings, *check_settings(prepared, varies=varies))]
    return prepared


def add_requests(prepared: PreparedTask, encode: Encode) -> None:
    """Encodes each document. One that is too long for the model is shortened first."""
    shorten, prepared.shorten = prepared.shorten, None  # It holds every prompt a second time.
    for document in prepared.documents:
        document.truncated = _encode_document(document, encode)
        if document.truncated and shorten and not upgrade.has_first_defaults(prepared.options):
            origin = Origin(prepared.name, document.doc_id, 0)
            shorten(document, lambda instance, origin=origin: not encode(instance, origin)[2])  # type: ignore[misc]
            _encode_document(document, encode)


def _encode_document(document: Document, encode: Encode) -> bool:
    """Returns whether a prompt was cut."""
    document.requests, was_cut = {}, False
    for instance in document.instances:
        if not 1 <= instance.repeats <= MAX_DRAWS:
            raise UserError(f"The task's repeats must be from 1 to {MAX_DRAWS:,}, not {instance.repeats}.")
        for repeat in range(instance.repeats):
            key, request, truncated = encode(instance, Origin(document.task, document.doc_id, repeat))
            document.requests[Label(key, document.task, document.doc_id, instance.idx, repeat)] = request
            was_cut |= truncated
    return was_cut


def build_documents(
    selected: SelectedTask, options: Options, render_chat: Render | None, model: Profile | None = None
) -> PreparedTask:
    """The documents, with the prompts that they have in a full run of lm-eval. `model` adds what it needs."""
    warnings: list[str] = []
    with lm_eval_seeds(), compiling_templates_once(), naming_the_key(selected):
        task = load_task(selected, options, warnings.append)
        needed = with_needs(options, task, model) if model else options
        total = len(getattr(task, "task_docs", None) or task.eval_docs)
        rows = scorer_of(task).scored_rows or range(total)
        chosen = [rows[place] for place in _choose_documents(selected.task_name, len(rows), options)]
        style = Style.of(needed, render_chat)
        shorten, of_examples = build_requests(task, chosen, total, needed.system_instruction, style)
    instances = defaultdict(list)
    for instance in sorted(task.instances, key=lambda instance: instance.idx):
        instances[instance.doc_id].append(instance)
    documents = [Document(selected.task_name, doc_id, instances[doc_id]) for doc_id in chosen]
    warnings = [*dict.fromkeys(warnings), *(f"{selected.task_name}: {warning}" for warning in of_examples)]
    return PreparedTask(
        selected.task_name, task, needed, documents, len(rows), warnings=warnings, asked=options, shorten=shorten
    )


def add_task_settings(prepared: PreparedTask, family: Family | None) -> None:
    """Completes its options with the last layers: the task's own settings, and the defaults."""
    config = prepared.task.config
    own = {"num_fewshot": config.num_fewshot or None, "repeats": config.repeats if config.repeats > 1 else None}
    prepared.options = resolve(prepared.options, Layer(SetBy.TASK, own))
    if prepared.generates:
        prepared.options = with_task_and_defaults(prepared.options, _generation_arguments(prepared), family)


def _generation_arguments(prepared: PreparedTask) -> dict[str, Any]:
    return next(item.args[1] for item in prepared.documents[0].instances if item.request_type == "generate_until")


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


def _has_blank_answer(document: Document, checkpoint: Checkpoint) -> bool:
    spans = (
        span for request in document.requests.values() if isinstance(request, Likelihood) for span in request.spans
    )
    return blank_answer(checkpoint) in (span.answer for span in spans)


def _reads_is_greedy(task: Task) -> bool:
    if type(task).process_results is not ConfigurableTask.process_results or task.config.process_results:
        return True  # There is no telling what its own code reads.
    return ("acc" if task.OUTPUT_TYPE == "loglikelihood" else "exact_match") in task.aggregation()


def settings_of(prepared: PreparedTask, checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings that affect a task's answers, as the journal and the results record them."""
    options, family = prepared.options, checkpoint.family
    settings = prompt_settings(prepared, checkpoint.tokenizer.chat_template or "", checkpoint.max_length)
    settings |= thinking_switch(options, family) if options.apply_chat_template else {}
    settings |= {"dtype": options.dtype} if options.dtype in EIGHT_BITS else {}
    if prepared.generates:
        digest = prepared.sampler.digest if prepared.sampler else None
        sampling = replace(sampling_of(options, family), sampler_digest=digest)
        foreign = set(names_with(Trait.FAMILY)) - family.defaults.keys()
        settings |= {name: value for name, value in asdict(sampling).items() if name not in foreign}
        settings |= {"until": list(options.until or ()), "think_end_token": options.think_end_token}
    if any(instance.request_type != "generate_until" for instance in prepared.documents[0].instances):
        settings |= {"mode": options.mode or family.defaults["mode"]} if family.modes else {}
        settings |= {"first_token_score": True} if options.first_token_score else {}
        if family.in_mode(options.mode).exact_likelihood:
            return settings | {"exact_likelihood": True}
        settings |= {"mc_num": options.mc_num or DEFAULT_MC_NUM, "cfg_scale": likelihood_guidance(options, family)}
        if block_length := likelihood_block_length(options, family):
            settings["block_length"] = block_length
    return settings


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


def check_settings(prepared: PreparedTask, *, varies: bool) -> Iterator[str]:
    """The refusal and the warnings that hold for any model. `varies` says that two replies to a prompt can differ."""
    asked, repeats = prepared.asked, prepared.documents[0].instances[0].repeats
    if prepared.generates and repeats > 1 and not varies:
        is_warm = prepared.options.temperature
        same = f"its {repeats} samples are all the same {'with one token to draw' if is_warm else 'at temperature 0'}."
        remedy = "Raise --top-k and --top-p" if is_warm else "Pass a --temperature such as 0.8"
        if asked.repeats and not upgrade.has_first_defaults(asked):
            raise UserError(f"{same} {remedy}, or leave --repeats out.")
        yield f"{same} {remedy}."
    if asked.num_fewshot not in (None, prepared.task.config.num_fewshot):
        yield f"it is fixed at 0 shots, so num_fewshot {asked.num_fewshot} does not apply."
    if truncated := sum(document.truncated for document in prepared.documents):
        yield (
            f"{truncated} of {len(prepared.documents)} prompts were cut to fit {prepared.settings['max_length']} "
            "tokens, examples first. Fewer shots or a lower --max-new-tokens would spare them."
        )
