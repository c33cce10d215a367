"""Checks that no prompt gets the chat template twice, and warns of prompts unlike those the model was tested on."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dllm_runner.engine.requests import Generation, Request
from dllm_runner.engine.task_settings import thinking_switch
from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.options import Options
from dllm_runner.options.declaring import Tuning
from dllm_runner.wording import flag

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")
_THINKING_TAGS = {"<think>", "</think>"}  # A question or an earlier turn may well hold these.


def guarded_renderer(checkpoint: Checkpoint, options: Options) -> Callable[..., str]:
    """A function that applies the chat template, and refuses text that has been through the template already."""
    variables: dict[str, Any] = thinking_switch(options, checkpoint.family)
    render: Callable[..., str] = partial(checkpoint.tokenizer.render_chat, **variables)

    def render_once(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        for message in messages:
            if found := markers_in(message["content"], render):
                raise UserError(
                    f"The prompt already holds the chat template's {', '.join(found)}, and would be wrapped twice. "
                    f"Take the markers out of the task, or {flag('apply_chat_template', False, verb='pass')}."
                )
        return render(messages, add_generation_prompt=add_generation_prompt)

    return render_once


def markers_in(text: str, render: Callable[..., str]) -> list[str]:
    """The chat template's markers in a text, if they show that it was rendered already. Otherwise empty."""
    if not (tags := set(MARKER.findall(text)) - _THINKING_TAGS):
        return []
    found = sorted(tags.intersection(MARKER.findall(render([{"role": "user", "content": "x"}]))))
    # One `[Answer]` or `<s>` may well be the text's own.
    return found if len(found) > 1 or any(marker.startswith("<|") for marker in found) else []


def request_warnings(name: str, requests: Sequence[Request], family: Family, *, is_chat: bool) -> Iterator[str]:
    """Warns where a task's requests differ from those that the model was trained and measured with."""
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
        remedy = (
            f"Lower {flag('max_new_tokens')}"
            if canvas > trained / 2
            else f"Use fewer shots, or {flag('max_length', trained)}"
        )
        yield (
            f"{name}: {what} take up to {longest:,} tokens, past the length of {trained:,} that {family.name} models "
            f"were trained on, so they may do poorly. {remedy}."
        )


def is_chatting(tuning: Tuning, *, chat: bool) -> bool:
    """Whether a model is a chat model. If its files do not tell, whether it is asked in the `chat` template."""
    return chat if tuning.is_chat is None else tuning.is_chat
