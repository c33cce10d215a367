"""From a job's saved form to the options of its run. Reads no weights."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, redact
from dllm_runner.events import Listener, Note
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import OFF, Trait, split_pairs
from dllm_runner.plugin.builtin_template import is_builtin_template, keep_builtin_meaning
from dllm_runner.plugin.datasets import dataset_tasks
from dllm_runner.plugin.fields import field_name
from dllm_runner.plugin.saved_form import as_pairs, hidden_values, read_form, read_more_options
from dllm_runner.plugin.workspace import AppModel, Workspace
from dllm_runner.results.secrecy import storable_options

NO_ADAPTOR = ("", "none", OFF)


@dataclass(frozen=True)
class JobInput:
    options: Options
    folder: Path  # The run folder.
    model: AppModel | None  # None where an adaptor finds its own base.
    with_base: bool  # Whether to score the base too.
    baselines: dict[str, Path]  # By job id, the run folders to compare with.
    vary: list[str]  # For a sweep, each like "threshold=0.5,0.9".
    y_max: float | None
    is_curve: bool  # Whether to score each of the adaptor's checkpoints.

    @property
    def is_series(self) -> bool:
        """Whether the job is a sweep or a curve, whose runs each have a subfolder."""
        return bool(self.vary) or self.is_curve

    @property
    def run_count(self) -> int:
        return math.prod(text.count(",") + 1 for text in self.vary) + self.with_base

    @property
    def settings(self) -> dict[str, Any]:
        """What the form sets that can change a score, besides the weights and the tasks."""
        left_out = {*names_with(Trait.NEUTRAL), "model", "adaptor", "tasks"}
        return {
            name: value for name, value in storable_options(self.options.explicit()).items() if name not in left_out
        }


def read_input(saved: dict[str, Any], workspace: Workspace, experiment: str, emit: Listener) -> JobInput:
    model, weights = _find_weights(saved | read_more_options(saved.get("more_options") or ""), workspace)
    if is_builtin_template(saved):
        from dllm_runner.models.checkpoint import open_checkpoint  # Imports torch.

        saved, notes = keep_builtin_meaning(saved, open_checkpoint(Options.parse(weights)).family.name)
        for note in notes:
            emit(Note(note))
    if hidden := hidden_values(saved):
        emit(
            Note(
                "This task also holds values that have no field in the form: "
                f"{redact(as_pairs(storable_options(hidden)))}. "
                f"They apply. More options overrides one, and {next(iter(hidden))}= there drops it."
            )
        )

    form = read_form(saved) | weights
    folder = workspace.run_folder(experiment, form)
    if dataset := form.pop("dataset_name", None):
        files = dataset_tasks(workspace, dataset, folder / "data")
        emit(Note(f"Data set {dataset}: scoring {', '.join(file.name for file in files)}"))
        form["tasks"] = (*form.get("tasks", ()), *map(str, files))
    if not form.get("tasks") and not form.get("recipe"):
        raise UserError("This job has nothing to score. Give it tasks, a recipe or a data set.")
    job_ids = [job_id.removeprefix("#") for job_id in form.pop("compare_with", ())]
    vary, y_max = _read_vary(form.pop("vary", ""), workspace, model), form.pop("y_max", None)
    with_base = form.pop("compare_with_base", False)
    if is_curve := form.pop("checkpoints", False):
        if vary or job_ids:
            raise UserError("With checkpoints=on, the steps are compared with each other. Empty vary and compare_with.")
        if weights["adaptor"] in (None, OFF):
            raise UserError("checkpoints=on scores an adaptor's checkpoints. Pick the adaptor.")
        with_base = False  # The base is the curve's first point anyway.
    if vary and job_ids:
        raise UserError("A sweep compares its own runs with each other. Empty either vary or compare_with.")
    if vary and with_base:
        raise UserError(
            f"A sweep compares its own runs with each other. Turn off {field_name('compare_with_base')}, "
            "and add vary=adaptor=none,NAME to More options."
        )
    return JobInput(
        options=Options.parse(form | {"output": folder, "show_progress": False}),
        folder=folder,
        model=model,
        with_base=with_base,
        baselines={job_id: workspace.job_results(job_id, experiment) for job_id in job_ids},
        vary=vary,
        y_max=y_max,
        is_curve=is_curve,
    )


def _read_vary(text: str, workspace: Workspace, model: AppModel | None) -> list[str]:
    """Splits the text at semicolons or spaces into one part for each option. Adaptors may have their app names."""

    def locate(adaptor: str) -> str:
        return adaptor if adaptor.lower() in NO_ADAPTOR else workspace.find_adaptor(adaptor, model)

    return [
        f"{name}={','.join(locate(value.strip()) for value in values.split(',')) if name == 'adaptor' else values}"
        for name, values in split_pairs(text, ";", dotted_names=True)
    ]


def _find_weights(saved: dict[str, Any], workspace: Workspace) -> tuple[AppModel | None, dict[str, Any]]:
    model_name, adaptor_name = (str(saved.get(name) or "").strip() for name in ("model", "adaptor"))
    has_adaptor = adaptor_name.lower() not in NO_ADAPTOR
    if not model_name and not has_adaptor:
        raise UserError("This job has no model. Select one; in Transformer Lab 0.30, then add the task anew.")
    model = workspace.find_model(model_name) if model_name else None
    adaptor = workspace.find_adaptor(adaptor_name, model) if has_adaptor else OFF if adaptor_name else None
    return model, {"model": model.source if model else None, "adaptor": adaptor}
