"""What all backends share. A backend is a model that is asked in text, where our engine is asked in tokens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner.engine.backends.calls import Call, decoding_of, further_arguments, generation_arguments
from dllm_runner.engine.model import Chat, Encoded, Model, PromptEncoder, RequestOrigin
from dllm_runner.engine.task_settings import TaskSettings
from dllm_runner.errors import UserError
from dllm_runner.models.sources import telling_names
from dllm_runner.models.training import tuning_by_name
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import SetBy, Trait
from dllm_runner.results.journal import FIRST_VERSIONS
from dllm_runner.results.secrecy import storable_arguments
from dllm_runner.samplers.loading import Sampler

# Arguments that change only how fast the answers come. A run may resume with other values of them.
_SPEED_ARGUMENTS = (
    *("batch_size", "max_batch_size", "device", "parallelize", "gpu_memory_utilization", "tensor_parallel_size"),
    *("data_parallel_size", "num_concurrent", "max_retries", "timeout"),
)


class Backend(Model):
    may_draw_at_random = False  # Even at temperature 0, or for a likelihood.

    def __init__(self, name: str, backend: str, arguments: dict[str, Any], options: Options) -> None:
        names = telling_names(Path(name))
        super().__init__(name, options.tuning or tuning_by_name(names), names)
        self.backend, self.arguments, self.title = backend, arguments, f"the backend {backend}"
        self.honoured = set(names_with(Trait.ANY_BACKEND))  # The options of a model that apply to this one.
        self.chats: dict[str, Chat] = {}  # The messages behind each text that `render_chat` has returned.

    def render_chat(self, options: Options, messages: Chat, add_generation_prompt: bool = True) -> str:
        """The real template is applied where the model is, so this text is only what samples and reports show."""
        text = "".join(f"<|{message['role']}|>\n{message['content']}\n" for message in messages)
        self.chats[text] = messages
        return text

    def encoder(self, options: Options) -> PromptEncoder:
        return _CallEncoder(self, options)

    def settings(
        self, options: Options, sampler: Sampler | None, *, generates: bool, scores_likelihoods: bool
    ) -> dict[str, Any]:
        settings = self.template_variables(options)
        if generates:
            settings |= decoding_of(options) | {"think_end_token": options.think_end_token}
        if scores_likelihoods:
            settings["exact_likelihood"] = True
        return settings

    def describe(self) -> dict[str, Any]:
        about = {"name": self.name, "family": self.backend, "backend": self.backend, "dtype": None}
        return about | self._stored_arguments()

    def describe_work(self, requests: Sequence[Call]) -> str:
        return f"{len(requests):,} requests, for {self.title}"

    def fingerprint(self) -> dict[str, Any]:
        return {"model": self.name, "backend": self.backend} | self._stored_arguments()

    def algorithm_versions(self) -> dict[str, int]:
        return dict(FIRST_VERSIONS)

    def unhonoured(self, options: Options, set_by: SetBy) -> list[str]:
        """The options that the user or the recipe has set, and that mean nothing to this backend."""
        names = (name for name in names_with(Trait.MODEL | Trait.WEIGHTS) if name not in self.honoured)
        return [name for name in names if options.set_by(name) == set_by and not _is_off(name, getattr(options, name))]

    def template_variables(self, options: Options) -> dict[str, Any]:
        is_set = options.apply_chat_template is not False and options.enable_thinking is not None
        return {"enable_thinking": options.enable_thinking} if is_set and "enable_thinking" in self.honoured else {}

    def fit(self, call: Call) -> Encoded:
        """The call in a form that this backend can answer. Raises UserError if there is none."""
        return Encoded(call, truncated=False)

    def task_warnings(self, further: Mapping[str, Any], *, is_sampled: bool) -> Iterator[str]:
        """`further` has the task's generation arguments that are no option of ours."""
        yield from ()

    def _stored_arguments(self) -> dict[str, Any]:
        arguments = {name: value for name, value in self.arguments.items() if name not in _SPEED_ARGUMENTS}
        return {"backend_args": storable_arguments(arguments)}


class _CallEncoder(PromptEncoder):
    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend, self._options, self._options_for = backend, options, TaskSettings(options, None)

    def encode(
        self,
        kind: str,
        arguments: tuple[Any, ...],
        origin: RequestOrigin,
        *,
        chat: bool,
        greedy: bool,
        repeats: int = 1,
    ) -> Encoded:
        backend, options, prompt = self._backend, self._options, arguments[0]
        if kind == "generate_until":
            if arguments[1].get("suffix"):
                raise UserError(
                    f"The prompt has a gap to fill, and {backend.title} cannot see the text after it. Leave it out."
                )
            arguments = (prompt, generation_arguments(self._options_for(arguments[1]), arguments[1]))
        # Some servers take only a signed 32-bit seed.
        seed = xxhash.xxh32_intdigest(json.dumps([options.seed or 0, *origin]).encode()) >> 1
        variables = backend.template_variables(options)
        return backend.fit(Call(kind, arguments, backend.chats.get(prompt), variables, origin, seed))

    def key(self, request: Call, origin: RequestOrigin, index: int) -> str:
        content = [origin, index, request.seed, request.kind, request.arguments, request.template_variables]
        return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())

    def varies(self, request: Call) -> bool:
        if self._backend.may_draw_at_random:
            return True
        return request.is_sampled and request.arguments[1].get("top_k") != 1 and request.arguments[1].get("top_p") != 0

    def warnings(self, task: str, documents: Sequence[Sequence[Call]], arguments: Mapping[str, Any]) -> Iterator[str]:
        backend = self._backend
        if unused := backend.unhonoured(self._options, SetBy.RECIPE):  # The user's own have been refused.
            yield f"The recipe sets {', '.join(unused)}, which {backend.title} does not take."
        is_sampled = any(call.is_sampled for call in documents[0])
        for warning in backend.task_warnings(further_arguments(arguments), is_sampled=is_sampled):
            yield f"{task}: {warning}"


def _is_off(name: str, value: Any) -> bool:
    """Whether a value turns its option off. A cfg_scale of 0 does, but a threshold of 0 does not."""
    spec = SPECS[name]
    return (
        value is False or value == spec.default or (f"{value:g}" if isinstance(value, float) else value) == spec.unset
    )
