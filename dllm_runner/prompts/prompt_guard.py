"""Checks that prompts fit a model: that none is wrapped twice, and that none departs from how it was measured."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from dllm_runner.engine.requests import Generation, Request
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import Options
from dllm_runner.prompts.settings import thinking_switch
from dllm_runner.tasks.catalog.selection import SelectedTask

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")
_THINKING_TAGS = {"<think>", "</think>"}  # A question may well speak of these, and an earlier turn may hold them.


def guarded_renderer(checkpoint: Checkpoint, options: Options) -> Callable[..., str]:
    """The chat template, refusing text that has been through it already."""
    variables: dict[str, Any] = thinking_switch(options, checkpoint.family)
    render: Callable[..., str] = partial(checkpoint.tokenizer.render_chat, **variables)

    def render_once(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        for message in messages:
            if found := markers_in(message["content"], render):
                raise UserError(
                    f"The prompt already holds the chat template's {', '.join(found)}, and would be wrapped twice. "
                    "Take the markers out of the task, or pass --no-apply-chat-template."
                )
        return render(messages, add_generation_prompt=add_generation_prompt)

    return render_once


def markers_in(text: str, render: Callable[..., str]) -> list[str]:
    """The chat template's markers in a text, if they show that the text has been through it."""
    if not (tags := set(_MARKER.findall(text)) - _THINKING_TAGS):
        return []
    found = sorted(tags.intersection(_MARKER.findall(render([{"role": "user", "content": "x"}]))))
    # One `[Answer]` or `<s>` may well be the text's own.
    return found if len(found) > 1 or any(marker.startswith("<|") for marker in found) else []


def request_warnings(name: str, requests: Sequence[Request], family: Family, *, is_chat: bool) -> Iterator[str]:
    """Warnings of where a task's requests depart from how the model was trained and measured."""
    generations = [request for request in requests if isinstance(request, Generation)]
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
