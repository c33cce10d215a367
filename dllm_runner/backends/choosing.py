"""Which backend the options ask for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lm_eval.models.api_models import TemplateAPI

from dllm_runner.backends.backend import Backend
from dllm_runner.backends.model_class import ModelClass, find_class, parameters_of
from dllm_runner.backends.server import KEY_VARIABLE, Server
from dllm_runner.distributed.store import current_launch
from dllm_runner.errors import UserError, redact
from dllm_runner.options import Options

_SECRET_NAME = re.compile(
    r"(.*[_-])?(api_?key|key|secret|password|headers?|authorization)|((use_)?auth_|access_|api_|hf_)?token",
    re.IGNORECASE,
)


def is_address(model: str | None) -> bool:
    return bool(model and re.match(r"https?://", model, re.IGNORECASE))


def open_backend(options: Options, given: Options, backend: str | None) -> Backend:
    """`given` is `options` without its recipe. `backend` is None for a server."""
    for name in _secrets({"model": options.model, **(options.backend_args or {})}):
        raise UserError(
            f"{name} is saved with the results, so it must hold no key. Keep the key in the environment: "
            f"{KEY_VARIABLE} for a server, HF_TOKEN for the Hub, or the variable that the backend reads."
        )
    if current_launch():
        raise UserError("A backend or a server needs only one process. Run the command without the launcher.")
    opened = _open(options, given, backend)
    if names := opened.unhonoured(given):
        served = "" if backend else " A server's decoding and hardware are set when it starts."
        raise UserError(f"{', '.join(names)} cannot apply to {opened.title}.{served} Leave that out.")
    return opened


def _open(options: Options, given: Options, backend: str | None) -> Backend:
    if backend is None:
        if not given.model:
            raise UserError(f"A recipe cannot choose a server. To send it the prompts, pass --model {options.model}.")
        return Server(given.model, options)
    if is_address(options.model):
        raise UserError(
            f"Leave --backend out for a server, or give {backend} its address as base_url in --backend-args."
        )
    model_class = find_class(backend)
    if "pretrained" not in parameters_of(model_class) or issubclass(model_class, TemplateAPI):
        return ModelClass(backend, options)
    from dllm_runner.backends.baseline import Baseline  # Slow to import.

    return Baseline(backend, options)


def _secrets(values: Mapping[str, Any]) -> Iterator[str]:
    """The names of those that hold one."""
    for name, value in values.items():
        if _SECRET_NAME.fullmatch(name) and not isinstance(value, bool | None):
            yield name
        elif isinstance(value, Mapping):
            yield from _secrets(value)
        elif redact(str(value)) != str(value):
            yield name
