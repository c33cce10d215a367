"""Which backend the options ask for."""

from lm_eval.models.api_models import TemplateAPI

from dllm_runner.backends.backend import Backend
from dllm_runner.backends.model_class import ModelClass, find_class, parameters_of
from dllm_runner.backends.server import Server
from dllm_runner.distributed.store import current_launch
from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.secrecy import is_address, storable_options


def open_backend(options: Options, given: Options, backend: str | None) -> Backend:
    """`given` is `options` without its recipe. `backend` is None for a server."""
    storable_options(options.given())  # From here on, messages hide whatever may be a key.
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
