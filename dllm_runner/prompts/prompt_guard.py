"""Whether a task, a model and the chat template fit together."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from lm_eval.api.task import Task

from dllm_runner.engine.requests import Generation, Request
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import Options
from dllm_runner.prompts.settings import thinking_switch
from dllm_runner.tasks.catalog.selection import SelectedTask

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")
_CHAT_NAME = re.compile(r"instruct|chat|(?<![a-z])(?:sft|it)(?![a-z])|llada-1\.5", re.IGNORECASE)
_BASE_NAME = re.compile(r"(?<![a-z])base(?![a-z])", re.IGNORECASE)
_FOR_CHAT = re.compile(r"_instruct$|_chat$|^reversal_(?:for|back)ward$|^ifeval$|^d1_|^math500$")
_INSTRUCT_VARIANTS = {
    "humaneval": "humaneval_instruct",
    "humaneval_plus": "humaneval_instruct",
    "humaneval_64": "humaneval_64_instruct",
    "mbpp": "mbpp_instruct",
    "mbpp_plus": "mbpp_plus_instruct",
}
_INFILLING = re.compile(r"^humaneval_(?:fim|\w+_infilling)")


def guarded_renderer(checkpoint: Checkpoint, options: Options) -> Callable[..., str]:
    """The chat template, refusing text that has been through it already."""
    render = checkpoint.tokenizer.render_chat

    @cache
    def markers() -> set[str]:
        return set(_MARKER.findall(render([{"role": "user", "content": "x"}])))

    def render_once(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        for message in messages:
            found = sorted(marker for marker in markers() if marker in message["content"])
            # One `[Answer]` or `<s>` may well be the text's own.
            if len(found) > 1 or any(marker.startswith("<|") for marker in found):
                raise UserError(
                    f"The prompt already holds the chat template's {', '.join(found)}, and would be wrapped twice. "
                    "Take the markers out of the task, or pass --no-apply-chat-template."
                )
        return render(messages, add_generation_prompt, **thinking_switch(options, checkpoint.family))

    return render_once


def fit_warnings(name: str, task: Task, options: Options, model: str, kind: str | None) -> Iterator[str]:
    """Warnings of a poor fit. Those about the model name no task, so that a run shows them once."""
    instruct = _INSTRUCT_VARIANTS.get(name)
    if options.apply_chat_template:
        if instruct and not (options.recipe and options.primary_metric):  # Fast-dLLM's recipes mean it.
            yield f"{name}: it is made to be continued, and scores near 0 under the chat template. Use {instruct}."
        if _INFILLING.match(name):
            yield f"{name}: the chat template comes between the code and its gap. Pass --no-apply-chat-template."
        if kind == "base":
            yield f"{model} looks like a base model, which never learnt a chat template. Pass --no-apply-chat-template."
    elif _FOR_CHAT.search(name):
        plain = next((plain for plain, variant in _INSTRUCT_VARIANTS.items() if variant == name), None)
        alternative = f", or for a base model use {plain}" if plain else ""
        yield f"{name}: it is made for the chat template, which is off. Pass --apply-chat-template{alternative}."
    elif kind == "chat" and instruct:
        yield f"{name}: it is made for base models. For {model}, use {instruct} with --apply-chat-template."
    elif kind == "chat" and not _INFILLING.match(name) and task.OUTPUT_TYPE != "loglikelihood_rolling":
        yield f"{model} looks like a chat model, and the chat template is off. Pass --apply-chat-template."


def request_warnings(name: str, requests: Sequence[Request], chat: bool, checkpoint: Checkpoint) -> Iterator[str]:
    """Warnings of where a task's requests depart from how the model was trained and measured."""
    family, kind = checkpoint.family, kind_of(checkpoint)
    generations = [request for request in requests if isinstance(request, Generation)]
    is_chat = kind == "chat" or (chat and kind != "base")
    if is_chat and family.chat_temperature and any(not request.sampling.temperature for request in generations):
        yield (
            f"At temperature 0, {family.name} chat models can lose many points. "
            f"Pass --temperature {family.chat_temperature}, as their authors do."
        )
    for benchmark, form in family.generative_forms.items():
        if is_chat and not generations and f"{name}_".startswith(f"{benchmark}_"):
            yield (
                f"The published {benchmark} scores of {family.name} chat models come from generated answers, and this "
                f"run ranks the choices by likelihood. To compare with them, use {form}."
            )
    trained = family.trained_length
    if trained and (longest := max((request.length for request in requests), default=0)) > trained:
        canvas = max((request.sampling.max_new_tokens for request in generations), default=0)
        what = f"a prompt and a reply of {canvas:,} tokens" if canvas else "a prompt and its answer"
        remedy = "Lower --max-new-tokens" if canvas > trained / 2 else f"Use fewer shots, or --max-length {trained}"
        yield (
            f"{name}: {what} take up to {longest:,} tokens, past the length of {trained:,} that {family.name} models "
            f"were trained on, so they may do poorly. {remedy}."
        )


def system_instruction_warnings(instruction: str | None, tasks: Iterable[SelectedTask]) -> Iterator[str]:
    """`instruction` is the whole run's. The subjects of one group count as one task."""
    tasks = list(tasks)
    named = {(*selected.reached_through, selected.task_name)[0] for selected in tasks}
    mixed = len(named) > 1 or (len(tasks) > 1 and any("ifeval" in selected.task_name for selected in tasks))
    if instruction and mixed:
        yield (
            "One system_instruction applies to all the tasks, which breaks those that test a format, such as IFEval. "
            "Set it for each task in a recipe, or run the tasks apart."
        )


def kind_by_name(model: str) -> str | None:
    """Like `kind_of`, for a model of which only the name is known."""
    name = Path(model).name
    return "chat" if _CHAT_NAME.search(name) else "base" if _BASE_NAME.search(name) else None


def kind_of(checkpoint: Checkpoint) -> str | None:
    """`chat`, `base`, or None when nothing tells. Base models ship chat templates too, so having one does not."""
    source, adaptor, template = checkpoint.source, checkpoint.adaptor, checkpoint.origins["chat_template"]
    names = [Path(place.source.name).name for place in (checkpoint, adaptor) if place]
    was_trained = source.has("training_args.bin")  # Transformer Lab's trainer leaves this, and its template.
    if template == "adaptor" or (template == "model" and was_trained) or any(map(_CHAT_NAME.search, names)):
        return "chat"
    is_plain_encoder = template == "built-in" and source.revision is not None
    return "base" if not (adaptor or was_trained) and (_BASE_NAME.search(names[0]) or is_plain_encoder) else None
