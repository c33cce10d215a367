"""A task made ready to run: its documents chosen, their prompts built, and their requests encoded."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask, Task

from dllm_runner.engine.model import Encoded, Model, PromptEncoder, RequestOrigin
from dllm_runner.engine.task_settings import with_task_and_defaults
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.lm_eval_internals import compiling_templates_once, lm_eval_seeds
from dllm_runner.options import MAX_DRAWS, Options
from dllm_runner.options.declaring import SetBy
from dllm_runner.options.settings import Layer, resolve
from dllm_runner.results import upgrade
from dllm_runner.results.journal import Label
from dllm_runner.scoring.documents import Document, PreparedTask
from dllm_runner.scoring.loss import LossTask
from dllm_runner.scoring.protocol import scorer_of
from dllm_runner.tasks.catalog.selection import SelectedTask
from dllm_runner.tasks.catalog.tracing import naming_the_key
from dllm_runner.tasks.loading import load_task
from dllm_runner.tasks.prompts.examples import build_requests
from dllm_runner.tasks.prompts.loss_requests import count_scored_tokens, loss_encoding
from dllm_runner.tasks.prompts.needs import with_needs
from dllm_runner.tasks.prompts.prompt import Render, Style
from dllm_runner.wording import flag, option

Encode = Callable[[Instance, RequestOrigin], Encoded]


def prepare_task(selected: SelectedTask, options: Options, model: Model) -> PreparedTask:
    """Loads a task, and makes its requests in the form that the model takes."""
    prepared = build_documents(selected, options, partial(model.render_chat, options), model)
    prepared.scorer.check_scoring()
    prepared.warnings += prepared.scorer.scoring_warnings()
    encoder = model.encoder(prepared.options)
    if isinstance(prepared.task, LossTask):
        encoder = encoder.for_loss()
        _add_requests(prepared, loss_encoding(model, prepared.options, encoder), encoder)
        for document in prepared.documents:
            document.scored_tokens = count_scored_tokens(document, model)
    else:
        _add_requests(prepared, _usual_encoding(prepared, encoder), encoder)
    add_task_settings(prepared, model.family)
    prepared.sampler = encoder.sampler if prepared.generates else None
    prepared.settings = settings_of(prepared, model)

    requests = [list(document.requests.values()) for document in prepared.documents]
    prepared.warnings += encoder.warnings(prepared.name, requests, _generation_arguments(prepared))
    varies = any(encoder.varies(request) for of_document in requests for request in of_document)
    prepared.warnings += [f"{prepared.name}: {warning}" for warning in _check_settings(prepared, varies=varies)]
    return prepared


def _usual_encoding(prepared: PreparedTask, encoder: PromptEncoder) -> Encode:
    chat, greedy = bool(prepared.options.apply_chat_template), _reads_is_greedy(prepared.task)

    def encode(instance: Instance, origin: RequestOrigin) -> Encoded:
        return encoder.encode(
            instance.request_type, instance.args, origin, chat=chat, greedy=greedy, repeats=instance.repeats
        )

    return encode


def _add_requests(prepared: PreparedTask, encode: Encode, encoder: PromptEncoder) -> None:
    """Encodes each document. A prompt that is too long for the model is shortened first."""

    def fits(origin: RequestOrigin, instance: Instance) -> bool:
        return not encode(instance, origin).truncated

    shorten, prepared.shorten = prepared.shorten, None  # Freed, since it holds a second copy of every prompt.
    for document in prepared.documents:
        document.truncated = _encode_document(document, encode, encoder)
        if document.truncated and shorten and not upgrade.has_first_defaults(prepared.options):
            shorten(document, partial(fits, RequestOrigin(prepared.name, document.doc_id, 0)))
            _encode_document(document, encode, encoder)


def _encode_document(document: Document, encode: Encode, encoder: PromptEncoder) -> bool:
    """Fills `document.requests`, and returns whether a prompt was too long."""
    document.requests, was_cut = {}, False
    for instance in document.instances:
        if not 1 <= instance.repeats <= MAX_DRAWS:
            raise UserError(f"The task's repeats must be from 1 to {MAX_DRAWS:,}, not {instance.repeats}.")
        for repeat in range(instance.repeats):
            origin = RequestOrigin(document.task, document.doc_id, repeat)
            request, truncated = encode(instance, origin)
            key = encoder.key(request, origin, instance.idx)
            document.requests[Label(key, document.task, document.doc_id, instance.idx, repeat)] = request
            was_cut |= truncated
    return was_cut


def build_documents(
    selected: SelectedTask, options: Options, render_chat: Render | None, model: Model | None = None
) -> PreparedTask:
    """Chooses the documents, with the prompts that they have in a full run of lm-eval. `model` adds its needs."""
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
    """Completes a prepared task's options with the task's own settings, and then with the defaults."""
    config = prepared.task.config
    own = {"num_fewshot": config.num_fewshot or None, "repeats": config.repeats if config.repeats > 1 else None}
    prepared.options = resolve(prepared.options, Layer(SetBy.TASK, own))
    if prepared.generates:
        prepared.options = with_task_and_defaults(prepared.options, _generation_arguments(prepared), family)


def _generation_arguments(prepared: PreparedTask) -> dict[str, Any]:
    """The task's generation arguments, from its first document. Empty if the task only scores likelihoods."""
    instances = prepared.documents[0].instances
    return next((instance.args[1] for instance in instances if instance.request_type == "generate_until"), {})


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


def _reads_is_greedy(task: Task) -> bool:
    if type(task).process_results is not ConfigurableTask.process_results or task.config.process_results:
        return True  # The task's own code may read it.
    return ("acc" if task.OUTPUT_TYPE == "loglikelihood" else "exact_match") in task.aggregation()


def settings_of(prepared: PreparedTask, model: Model) -> dict[str, Any]:
    """The settings that affect a task's answers, as the journal and the results record them."""
    options, chat, template = prepared.options, bool(prepared.options.apply_chat_template), model.chat_template
    scores_likelihoods = any(instance.request_type != "generate_until" for instance in prepared.documents[0].instances)
    is_bare = isinstance(prepared.task, LossTask) and model.family and model.tuning.has_bare_text and not chat
    return {
        "num_fewshot": prepared.task.config.num_fewshot,
        "apply_chat_template": chat,
        "chat_template_digest": xxhash.xxh3_64_hexdigest(template.encode()) if chat and template is not None else None,
        "fewshot_as_multiturn": chat and options.fewshot_as_multiturn is not False,
        "system_instruction": options.system_instruction,
        "max_length": model.max_length if model.has_tokenizer else None,  # We cut no prompt for a server.
        "seed": options.seed or 0,
        **({"bare_text": True} if is_bare else {}),
        **model.settings(
            options, prepared.sampler, generates=prepared.generates, scores_likelihoods=scores_likelihoods
        ),
    }


def _check_settings(prepared: PreparedTask, *, varies: bool) -> Iterator[str]:
    """Warns of settings that any model would waste or ignore. `varies` says that a prompt's replies can differ."""
    asked, repeats = prepared.asked, prepared.documents[0].instances[0].repeats
    if prepared.generates and repeats > 1 and not varies:
        is_warm = prepared.options.temperature
        same = f"its {repeats} samples are all the same {'with one token to draw' if is_warm else 'at temperature 0'}."
        remedy = (
            f"Raise {flag('top_k')} and {flag('top_p')}" if is_warm else f"Pass a {flag('temperature')} such as 0.8"
        )
        if asked.repeats and not upgrade.has_first_defaults(asked):
            raise UserError(f"{same} {remedy}, or leave {flag('repeats')} out.")
        yield f"{same} {remedy}."
    if asked.num_fewshot not in (None, prepared.task.config.num_fewshot):
        yield f"it is fixed at 0 shots, so {option('num_fewshot')} {asked.num_fewshot} does not apply."
    if truncated := sum(document.truncated for document in prepared.documents):
        yield (
            f"{truncated} of {len(prepared.documents)} prompts were cut to fit {prepared.settings['max_length']} "
            f"tokens, examples first. Fewer shots or a lower {flag('max_new_tokens')} would spare them."
        )


def system_instruction_warnings(instruction: str | None, tasks: Iterable[SelectedTask]) -> Iterator[str]:
    """Warns if one system instruction applies to several tasks. The subjects of a group count as one task."""
    tasks = list(tasks)
    named = {(*selected.reached_through, selected.task_name)[0] for selected in tasks}
    mixed = len(named) > 1 or (len(tasks) > 1 and any("ifeval" in selected.task_name for selected in tasks))
    if instruction and mixed:
        yield (
            "One system_instruction applies to all the tasks, which breaks those that test a format, such as IFEval. "
            "Set it for each task in a recipe, or run the tasks apart."
        )
