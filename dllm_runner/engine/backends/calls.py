"""A backend's requests, and the generation arguments in them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.model import Chat, RequestOrigin
from dllm_runner.engine.task_settings import LENGTH_NAMES
from dllm_runner.options import Options

_OURS = {*(field.name for field in fields(Sampling)), *LENGTH_NAMES, "until", "do_sample", "suffix", "add_bos_token"}


@dataclass(frozen=True, slots=True)
class Call:
    """One of lm-eval's requests, with all that decides its answer apart from the model."""

    kind: str
    arguments: tuple[Any, ...]  # The prompt, and then either a continuation or the generation arguments.
    chat: Chat | None  # The prompt's messages, if the backend applies the chat template itself.
    template_variables: dict[str, Any]
    origin: RequestOrigin
    seed: int
    most_passes = 1  # The true number is unknown. The progress bar weighs a call by this times `length`.

    def __str__(self) -> str:
        """The call as a dry run shows it."""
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
        """The call without stop strings, which could cut a model's thinking. We then apply them to the reply."""
        return replace(self, arguments=(self.arguments[0], self.arguments[1] | {"until": []})) if self.stops else self


def decoding_of(options: Options) -> dict[str, Any]:
    """A backend's decoding settings, from resolved options. If top_p or top_k is None, its own default applies."""
    return {
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature or 0.0,
        "top_p": options.top_p,
        "top_k": 0 if options.is_off("top_k") else options.top_k,
        "until": list(options.until or ()),
    }


def generation_arguments(options: Options, task_arguments: dict[str, Any]) -> dict[str, Any]:
    """The generation arguments in the form that lm-eval's model classes take, from resolved options."""
    decoding = decoding_of(options)
    is_sampled = decoding["temperature"] > 0
    filters = {name: decoding[name] for name in ("top_p", "top_k") if is_sampled and decoding[name] is not None}
    return {
        **further_arguments(task_arguments),
        "max_gen_toks": decoding["max_new_tokens"],
        "do_sample": is_sampled,
        "temperature": decoding["temperature"],
        **filters,
        # Stop strings would cut the thinking short. `without_thinking` applies them to the text after it.
        "until": [] if options.think_end_token else [stop for stop in decoding["until"] if stop],
    }


def further_arguments(task_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A task's generation arguments that are no option of ours, such as repetition_penalty."""
    return {name: value for name, value in task_arguments.items() if name not in _OURS}
