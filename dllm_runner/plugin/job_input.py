"""Turns a job's saved form into the options of its run. No weights are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, redact
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import OFF, Trait, split_pairs
from dllm_runner.plugin.builtin_template import is_builtin_template, keep_builtin_meaning
from dllm_runner.plugin.datasets import dataset_tasks
from dllm_runner.plugin.fields import field_name
from dllm_runner.plugin.labels import weights_label
from dllm_runner.plugin.saved_form import as_pairs, hidden_values, read_form, read_more_options, resumed_form
from dllm_runner.plugin.workspace import AppModel, Workspace
from dllm_runner.results import Results
from dllm_runner.results.secrecy import storable_options
from dllm_runner.wording import short_name, some_of

NO_ADAPTOR = ("", "none", OFF)


@dataclass(frozen=True)
class JobInput:
    options: Options
    folder: Path  # The run folder.
    model: AppModel | None  # None if only an adaptor is given, whose config names its base.
    with_base: bool  # Whether to score the base too.
    baselines: dict[str, Path]  # By job id, the run folders to compare with.
    vary: list[str]  # For a sweep, each like "threshold=0.5,0.9".
    y_max: float | None
    is_curve: bool  # Whether to score each checkpoint of the training that made the weights.
    is_dry_run: bool
    tasks: str  # What the row calls the job's tasks and its data set.
    settings: dict[str, Any]  # What the form sets that can change a score, besides the weights and the tasks.

    @property
    def varied(self) -> set[str]:
        """The names of the options that a sweep varies."""
        return {text.partition("=")[0] for text in self.vary}

    @property
    def is_series(self) -> bool:
        """Whether the job is a sweep or a curve, whose runs each have a subfolder."""
        return bool(self.vary) or self.is_curve

    @property
    def run_count(self) -> int:
        return math.prod(text.count(",") + 1 for text in self.vary) + self.with_base

    def weights(self, runs: Sequence[Results] = ()) -> str:
        """What the row calls the job's weights. Only `runs` know the base of an adaptor that was given alone."""
        named = storable_options(self.options.given()).get("model"), self.options.adaptor
        model, adaptor = runs[0].weights if runs else named
        if "model" in self.varied:
            return "several models"
        if "adaptor" in self.varied:
            return short_name(model or "")
        if self.is_curve:  # Its runs have the base and the checkpoints, and not the weights that the form names.
            return weights_label(model, self.options.adaptor) if self.options.adaptor else short_name(named[0] or "")
        return weights_label(model, adaptor)


def read_input(saved: dict[str, Any], workspace: Workspace, experiment: str, log: Callable[[str], object]) -> JobInput:
    if (resumed := resumed_form(saved, lambda job_id: workspace.job_form(job_id, experiment))) is not saved:
        log("This job takes the form of the job that it resumes. Of its own form, only More options counts.")
        saved = resumed
    model, weights = _find_weights(saved | read_more_options(saved.get("more_options") or ""), workspace)
    if is_builtin_template(saved):
        from dllm_runner.models.checkpoint import open_checkpoint  # Imports torch.

        saved, notes = keep_builtin_meaning(saved, open_checkpoint(Options.parse(weights)).family.name)
        for note in notes:
            log(note)
    if hidden := hidden_values(saved):
        log(
            "This task also holds values that have no field in the form: "
            f"{redact(as_pairs(storable_options(hidden)))}. "
            f"They still apply. To drop one, leave it empty in More options, as in {next(iter(hidden))}="
        )

    form = read_form(saved) | weights
    folder = workspace.run_folder(experiment, form)
    tasks = [Path(task).stem if "/" in task else task for task in form.get("tasks", ())]
    if dataset := form.pop("dataset_name", None):
        dataset, files = dataset_tasks(workspace, dataset, folder)
        log(f"Data set {dataset}: scoring {', '.join(file.name for file in files)}")
        tasks.append(dataset)
        form["tasks"] = (*form.get("tasks", ()), *map(str, files))
    if not form.get("tasks") and not form.get("recipe"):
        raise UserError("This job has nothing to score. Give it tasks, a recipe or a data set.")
    series = {name: form[name] for name in ("vary", "checkpoints") if form.get(name)}
    is_dry_run = form.pop("dry_run", False)
    job_ids = [job_id.removeprefix("#") for job_id in form.pop("compare_with", ())]
    vary, y_max = _read_vary(form.pop("vary", ""), workspace, model), form.pop("y_max", None)
    with_base = form.pop("compare_with_base", False)
    if is_curve := form.pop("checkpoints", False):
        if vary or job_ids:
            raise UserError("With checkpoints=on, the steps are compared with each other. Empty vary and compare_with.")
        with_base = False  # The base is the curve's first point anyway.
    if vary and job_ids:
        raise UserError("A sweep compares its own runs with each other. Empty either vary or compare_with.")
    if vary and with_base:
        raise UserError(
            f"A sweep compares its own runs with each other. Turn off {field_name('compare_with_base')}, "
            "and add vary=adaptor=none,NAME to More options."
        )
    options = Options.parse(form | {"output": folder, "show_progress": False})
    left_out = {*names_with(Trait.NEUTRAL), "model", "adaptor", "tasks"}
    settings = {name: value for name, value in storable_options(options.explicit()).items() if name not in left_out}
    return JobInput(
        options=options,
        folder=folder,
        model=model,
        with_base=with_base,
        baselines={job_id: workspace.job_results(job_id, experiment) for job_id in job_ids},
        vary=vary,
        y_max=y_max,
        is_curve=is_curve,
        is_dry_run=is_dry_run,
        tasks=some_of(tasks) or "the recipe's tasks",
        settings=series | settings,
    )


def _read_vary(text: str, workspace: Workspace, model: AppModel | None) -> list[str]:
    """Splits the text at semicolons or spaces into one part for each option. Adaptors are found by their names."""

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
        raise UserError("This job has no model. Name one. In Transformer Lab 0.30, select one and add a new task.")
    model = workspace.find_model(model_name) if model_name else None
    adaptor = workspace.find_adaptor(adaptor_name, model) if has_adaptor else OFF if adaptor_name else None
    return model, {"model": model.source if model else None, "adaptor": adaptor}
