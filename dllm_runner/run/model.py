"""What a run needs of its model, and which kind of model the options ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from dllm_runner.backends.choosing import open_backend
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import AutoregressiveError, UserError
from dllm_runner.families.family import Family
from dllm_runner.log import RunLog
from dllm_runner.models.checkpoint import locate_both
from dllm_runner.models.live import LiveModel
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options
from dllm_runner.prompts.needs import Profile
from dllm_runner.recipes.applying import AppliedRecipe
from dllm_runner.run.diffusion_model import DiffusionModel
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.secrecy import is_address
from dllm_runner.tasks.catalog.selection import SelectedTask


class Model(Protocol):
    """A `DiffusionModel` or a `Backend`. Only `open_runner` loads weights."""

    name: str
    folders: list[Path]  # Those that it is read from.
    placements: list[Placement]
    notes: list[str]
    warnings: list[str]

    @property
    def family(self) -> Family | None: ...

    def profile(self, options: Options) -> Profile: ...

    def prepare(self, selected: SelectedTask, options: Options) -> PreparedTask:
        """The task, with requests in the form that this model's runner takes."""

    def settings_of(self, prepared: PreparedTask) -> dict[str, Any]:
        """The settings that affect a task's answers, from its resolved options."""

    def check_weights(self, log: RunLog) -> None: ...

    def describe(self) -> dict[str, Any]: ...

    def describe_adaptor(self) -> dict[str, Any] | None: ...

    def describe_work(self, requests: Sequence[Any], tasks: Sequence[PreparedTask]) -> str: ...

    def fingerprint(self) -> dict[str, Any]:
        """What every saved answer is tied to."""

    def algorithm_versions(self) -> dict[str, int]: ...

    def open_runner(self, loader: Loader, log: RunLog) -> Runner: ...


def choose_model(applied: AppliedRecipe, live: LiveModel | None) -> Model:
    options = applied.options
    if live and (options.backend or options.backend_args):
        raise UserError("A backend cannot take a live model. Save the model, and name its folder.")
    if options.backend or is_address(options.model):
        return open_backend(options, applied.given, options.backend)
    try:
        model = DiffusionModel(options, live)
    except AutoregressiveError:
        # An adaptor may have made a diffusion model of it, which would score badly here without any error.
        if live or options.model_type != "auto" or locate_both(options)[1]:
            raise
        baseline = open_backend(options, applied.given, "hf")
        baseline.notes.append(f"{baseline.name} is autoregressive, so lm-eval's hf class answers for it")
        return baseline
    if options.backend_args:
        raise UserError("backend_args is set, and there is no backend to take it. Pass --backend too.")
    return model
