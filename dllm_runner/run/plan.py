"""Everything that is settled and checked before the weights load."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dllm_runner.engine.model import Model
from dllm_runner.errors import WORDED, Stopped, TaskError, UserError, did_you_mean, hub_trouble
from dllm_runner.models.live import LiveModel
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.results import upgrade
from dllm_runner.results.journal import defaults_begun_with
from dllm_runner.run.log import RunLog
from dllm_runner.run.model import open_model
from dllm_runner.run.recipe_layers import AppliedRecipe, apply_recipe
from dllm_runner.run.summary import group_warnings
from dllm_runner.run.unused_options import unused_option_warnings
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import Selection
from dllm_runner.tasks.loading import check_task
from dllm_runner.tasks.prompts.needs import with_needs
from dllm_runner.tasks.prompts.preparation import (
    add_task_settings,
    prepare_task,
    settings_of,
    system_instruction_warnings,
)
from dllm_runner.wording import flag


@dataclass(frozen=True)
class Work:
    """The tasks to score, and the options that they were prepared with."""

    applied: AppliedRecipe
    selection: Selection
    tasks: list[PreparedTask]  # Without those that failed to load.

    @property
    def options(self) -> Options:
        return self.applied.options

    @property
    def choices(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Three dicts by task: the settings, who set each one, and the reasons for those that we chose."""
        settings = {task.name: task.reported_settings for task in self.tasks}
        return settings, {task.name: task.origins for task in self.tasks}, {t.name: t.reasons for t in self.tasks}


@dataclass(frozen=True)
class Plan(Work):
    """The work, with the model that is to answer it."""

    model: Model

    def settings_under(self, task: PreparedTask, options: Options) -> dict[str, Any]:
        """The settings that a task would have with other options."""
        other = replace(task, options=with_needs(options, task.task, self.model))
        add_task_settings(other, self.model.family)
        return settings_of(other, self.model)


def resuming(options: Options, *folders: Path) -> Options:
    """Keeps the version of the defaults that earlier runs began with: those in `folders`, or else in `output`."""
    if options.overwrite:
        return options
    folders = folders or ((Path(options.output).expanduser(),) if options.output else ())
    return replace(options, defaults_version=min([options.defaults_version, *map(defaults_begun_with, folders)]))


def make_plan(
    options: Options, log: RunLog, cancel: threading.Event, live: LiveModel | None = None, loader: Loader | None = None
) -> Plan:
    """Checks the options, opens the model and prepares the tasks. The quickest checks come first."""
    applied = apply_recipe(resuming(options))
    options = applied.options
    if options.data_dir and not Path(options.data_dir).expanduser().is_dir():
        raise UserError(f"data_dir names {options.data_dir}, which is not a folder. Check the path.")
    selection = applied.select()
    task_options = {name: applied.options_for(selected) for name, selected in selection.tasks.items()}
    for name, selected in selection.tasks.items():
        with failing_alone(name, log):
            check_task(selected, task_options[name])
    model = open_model(options, live, loader=loader, note=log.note)
    _check_output(options, model)
    if upgrade.has_first_defaults(options):
        log.note("This run keeps the defaults of release 1.0.0, which its folder or its recipe was made with.")
    for note in model.notes:
        log.note(note)
    usable = {name: selected for name, selected in selection.tasks.items() if name not in log.failures}
    instruction = applied.general_options.system_instruction
    for warning in (*model.warnings, *system_instruction_warnings(instruction, usable.values())):
        log.warn(warning)

    names = ", ".join(options.tasks)
    log.note(f"Loading {names}" + (f" ({len(selection.tasks)} tasks)" if len(selection.tasks) > 1 else ""))
    tasks = []
    for name, selected in usable.items():
        if cancel.is_set():
            raise Stopped
        with failing_alone(name, log):
            tasks.append(prepare_task(selected, task_options[name], model))
    review_tasks(tasks, options.primary_metric, log)
    for warning in group_warnings(selection.groups, tasks):
        log.warn(warning)
    applied.check(tasks, model.name, log)
    for warning in unused_option_warnings(applied, tasks, model.family):
        log.warn(warning)
    return Plan(applied, selection, tasks, model)


@contextmanager
def failing_alone(task_name: str, log: RunLog) -> Iterator[None]:
    """Records a task's failure to load, so that the other tasks go on. A UserError still ends the run."""
    try:
        yield
    except UserError as error:  # The user will want to correct the input before anything runs.
        raise UserError(str(error) if str(error).startswith(f"{task_name} ") else f"{task_name}: {error}") from error
    except Exception as error:
        if trouble := hub_trouble(error):
            log.fail(task_name, TaskError(f"Its data could not be downloaded. {trouble}"))
        else:
            log.fail(task_name, error)


def _check_output(options: Options, model: Model) -> None:
    inputs = [*model.folders, options.data_dir]
    if options.output and Path(options.output).expanduser().resolve() in [
        Path(folder).expanduser().resolve() for folder in inputs if folder
    ]:
        raise UserError(f"{options.output} holds the model or the data, which are never written to. Choose another.")


def review_tasks(tasks: list[PreparedTask], metric: str | None, log: RunLog) -> None:
    """Checks that some task loaded and has the primary metric that was asked for, and passes on their warnings."""
    if not tasks:
        name, cause = next(iter(log.failures.items()))
        advice = (
            "" if isinstance(log.first_error, WORDED) else f"\nCheck the task, and the network or {flag('data_dir')}."
        )
        raise UserError(f"No task could be loaded. {name}: {cause}{advice}")
    lacking = [task.name for task in tasks if metric not in task.metric_names]
    if metric and len(lacking) == len(tasks):
        known = sorted({name for task in tasks for name in task.metric_names})
        raise UserError(
            f"No task has the metric {metric!r}.{did_you_mean(metric, known)} They have: {'; '.join(known)}."
        )
    if metric and lacking:
        log.warn(f"The primary metric {metric} is not among those of {', '.join(lacking)}, which keep their own.")
    for warning in (warning for task in tasks for warning in task.warnings):
        log.warn(warning)
