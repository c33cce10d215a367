"""What all backends share: turning a task into calls, and saying which options apply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from lm_eval.api.instance import Instance

from dllm_runner.backends.calls import Call, Chat, decoding_of, generation_arguments
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import UserError
from dllm_runner.journal import FIRST_VERSIONS
from dllm_runner.log import RunLog
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement
from dllm_runner.models.sources import telling_names
from dllm_runner.models.training import tuning_by_name
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.prompts.encoding import Origin
from dllm_runner.prompts.needs import Profile
from dllm_runner.prompts.preparation import (
    add_requests,
    add_task_settings,
    build_documents,
    check_settings,
    prompt_settings,
)
from dllm_runner.prompts.settings import TaskSettings
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.secrecy import storable_arguments
from dllm_runner.tasks.catalog.selection import SelectedTask

# Arguments that change only how fast answers come, so a run resumes with others.
_SPEED_ARGUMENTS = (
    *("batch_size", "max_batch_size", "device", "parallelize", "gpu_memory_utilization", "tensor_parallel_size"),
    *("data_parallel_size", "num_concurrent", "max_retries", "timeout"),
)


class Backend(ABC):
    """A `run.model.Model` that is asked in text."""

    family = None
    chat_template: str | None = None  # Known only where it is applied here.
    max_length: int | None = None

    def __init__(self, name: str, backend: str, arguments: dict[str, Any]) -> None:
        self.name, self.backend, self.arguments = name, backend, arguments
        self.title = f"the backend {backend}"
        self.honoured = set(names_with(Trait.ANY_BACKEND))
        self.folders: list[Path] = []
        self.placements: list[Placement] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._chats: dict[str, Chat] = {}

    @abstractmethod
    def open_runner(self, loader: Loader, log: RunLog) -> Runner: ...

    def check_weights(self, log: RunLog) -> None:  # noqa: B027
        """They are the backend's to check."""

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "family": self.backend, "backend": self.backend, "dtype": None} | self._arguments()

    def describe_adaptor(self) -> dict[str, Any] | None:
        return None

    def describe_work(self, requests: Sequence[Any], tasks: Sequence[PreparedTask]) -> str:
        return f"{len(requests):,} requests, for {self.title}"

    def fingerprint(self) -> dict[str, Any]:
        return {"model": self.name, "backend": self.backend} | self._arguments()

    def algorithm_versions(self) -> dict[str, int]:
        return dict(FIRST_VERSIONS)

    def unhonoured(self, options: Options) -> list[str]:
        """The options that are set, and that mean nothing here."""
        names = (name for name in names_with(Trait.MODEL | Trait.WEIGHTS) if name not in self.honoured)
        return [name for name in names if not _is_off(name, getattr(options, name))]

    def profile(self, options: Options) -> Profile:
        names = telling_names(Path(self.name))
        return Profile(tuning=options.tuning or tuning_by_name(names), names=names)

    def prepare(self, selected: SelectedTask, options: Options) -> PreparedTask:
        self._chats.clear()
        prepared = build_documents(selected, options, partial(self._render_chat, options), self.profile(options))
        prepared.scorer.check_scoring()
        prepared.warnings += prepared.scorer.scoring_warnings()
        add_requests(prepared, partial(self._call, prepared.options, TaskSettings(prepared.options, None)))
        add_task_settings(prepared, None)
        prepared.settings = settings = self.settings_of(prepared)
        if unused := self.unhonoured(options):  # The user's own were refused.
            prepared.warnings.append(f"The recipe sets {', '.join(unused)}, which {self.title} does not take.")
        varies = bool(settings.get("temperature")) and settings["top_k"] != 1 and settings["top_p"] != 0
        warnings = [*check_settings(prepared, varies=varies), *self._warn(prepared)]
        prepared.warnings += [f"{prepared.name}: {warning}" for warning in warnings]
        return prepared

    def settings_of(self, prepared: PreparedTask) -> dict[str, Any]:
        options = prepared.options
        settings = prompt_settings(prepared, self.chat_template, self.max_length) | self._template_variables(options)
        if prepared.generates:
            settings |= decoding_of(options) | {"think_end_token": options.think_end_token}
        if any(instance.request_type != "generate_until" for instance in prepared.documents[0].instances):
            settings["exact_likelihood"] = True
        return settings

    def _call(
        self, options: Options, options_for: TaskSettings, instance: Instance, origin: Origin
    ) -> tuple[str, Call, bool]:
        kind, arguments = instance.request_type, instance.args
        if kind == "generate_until":
            if arguments[1].get("suffix"):
                raise UserError(f"It needs a gap filled, and {self.title} cannot see the text after one. Leave it out.")
            arguments = (arguments[0], generation_arguments(options_for(arguments[1]), arguments[1]))
        seed = xxhash.xxh32_intdigest(json.dumps([options.seed or 0, *origin]).encode()) >> 1  # Some take only int32.
        call = Call(kind, arguments, self._chats.get(arguments[0]), self._template_variables(options), origin, seed)
        call, truncated = self._fit(call)
        return call.key(instance.idx), call, truncated

    def _fit(self, call: Call) -> tuple[Call, bool]:
        """The call as this backend can answer it, and whether it is known to cut the prompt."""
        return call, False

    def _warn(self, prepared: PreparedTask) -> Iterator[str]:
        yield from ()

    def _render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        """The template is applied where the model is, so this text is only what samples and reports show."""
        text = "".join(f"<|{message['role']}|>\n{message['content']}\n" for message in messages)
        self._chats[text] = messages
        return text

    def _template_variables(self, options: Options) -> dict[str, Any]:
        is_set = options.apply_chat_template is not False and options.enable_thinking is not None
        return {"enable_thinking": options.enable_thinking} if is_set and "enable_thinking" in self.honoured else {}

    def _arguments(self) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if name not in _SPEED_ARGUMENTS}
        return {"backend_args": storable_arguments(arguments)}


def _is_off(name: str, value: Any) -> bool:
    spec = SPECS[name]
    # A threshold of 0 commits everything, where a cfg_scale of 0 does nothing.
    return (
        value is False or value == spec.default or (f"{value:g}" if isinstance(value, float) else value) == spec.unset
    )
