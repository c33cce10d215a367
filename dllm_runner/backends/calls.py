"""What a backend is asked: text, where the engine is asked for tokens."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any

import xxhash

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.options import Options
from dllm_runner.prompts.encoding import Origin
from dllm_runner.prompts.settings import LENGTH_NAMES

Chat = list[dict[str, str]]
_OURS = {*(field.name for field in fields(Sampling)), *LENGTH_NAMES, "until", "do_sample", "suffix", "add_bos_token"}


@dataclass(frozen=True, slots=True)
class Call:
    """One of lm-eval's requests, with all that decides its answer apart from the model."""

    kind: str
    arguments: tuple[Any, ...]  # The prompt, then a continuation or the generation arguments.
    chat: Chat | None  # The prompt's messages, where the backend applies the chat template.
    template_variables: dict[str, Any]
    origin: Origin
    seed: int
    most_passes = 1  # The true figure is unknown. With `length`, this weighs the call in the progress bar.

    def __str__(self) -> str:
        """As a dry run shows it."""
        if self.kind == "generate_until":
            return f"{self.arguments[0]}[[up to {self.arguments[1]['max_gen_toks']} tokens]]"
        return f"{''.join(self.arguments[:-1])}[[scored: {self.arguments[-1]!r}]]"

    @property
    def length(self) -> int:
        return len(self.arguments[0]) + 1

    @property
    def is_sampled(self) -> bool:
        return self.kind == "generate_until" and self.arguments[1]["do_sample"]

    @property
    def stops(self) -> list[str]:
        return self.arguments[1]["until"] if self.kind == "generate_until" else []

    def without_stops(self) -> "Call":
        """For a model that may think. Its reply is then cut here, after the thinking."""
        return replace(self, arguments=(self.arguments[0], self.arguments[1] | {"until": []})) if self.stops else self

    def key(self, index: int) -> str:
        """Saved journals depend on its exact form."""
        content = [self.origin, index, self.seed, self.kind, self.arguments, self.template_variables]
        return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def decoding_of(options: Options) -> dict[str, Any]:
    """From resolved options. Where a filter is None, the backend has its own."""
    return {
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature or 0.0,
        "top_p": options.top_p,
        "top_k": 0 if options.is_off("top_k") else options.top_k,
        "until": list(options.until or ()),
    }


def generation_arguments(options: Options, task_arguments: dict[str, Any]) -> dict[str, Any]:
    """From resolved options, as lm-eval's model classes take them."""
    decoding = decoding_of(options)
    is_sampled = decoding["temperature"] > 0
    filters = {name: decoding[name] for name in ("top_p", "top_k") if is_sampled and decoding[name] is not None}
    return {
        **further_arguments(task_arguments),
        "max_gen_toks": decoding["max_new_tokens"],
        "do_sample": is_sampled,
        "temperature": decoding["temperature"],
        **filters,
        # Thinking is full of stop strings. They are then applied to what follows it, by `without_thinking`.
        "until": [] if options.think_end_token else [stop for stop in decoding["until"] if stop],
    }


def further_arguments(task_arguments: dict[str, Any]) -> dict[str, Any]:
    """A task's generation arguments that are no option of ours, such as repetition_penalty."""
    return {name: value for name, value in task_arguments.items() if name not in _OURS}
