"""Everything that is settled and checked before the weights load."""

import threading
from dataclasses import dataclass
from pathlib import Path

from dllm_runner.distributed.worker import own_placements
from dllm_runner.errors import Stopped, UserError, did_you_mean
from dllm_runner.log import RunLog
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.live import LiveModel
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options
from dllm_runner.prompts.preparation import prepare_task
from dllm_runner.prompts.prompt_guard import system_instruction_warnings
from dllm_runner.prompts.settings import resolve_sampling
from dllm_runner.recipes.applying import AppliedRecipe, apply_recipe
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.tasks.catalog.selection import Selection, select
from dllm_runner.tasks.loading import check_task


@dataclass(frozen=True)
class Work:
    """What is to be scored."""

    applied: AppliedRecipe
    selection: Selection
    tasks: list[PreparedTask]  # Without those that failed to load.

    @property
    def options(self) -> Options:
        return self.applied.options


@dataclass(frozen=True)
class Plan(Work):
    """The work, with the model that is to answer it."""

    checkpoint: Checkpoint
    placements: list[Placement]  # One for each replica that this process starts. All have one dtype.


def make_plan(options: Options, log: RunLog, cancel: threading.Event, live: LiveModel | None = None) -> Plan:
    """The quickest checks come first. Reads no weights."""
    applied = apply_recipe(options)
    options = applied.options
    placements = [live.placement] if live else own_placements(options)
    if options.data_dir and not Path(options.data_dir).expanduser().is_dir():
        raise UserError(f"data_dir names {options.data_dir}, which is not a folder. Check the path.")
    selection = select(options.tasks, options.include_path)
    task_options = {name: applied.options_for(selected) for name, selected in selection.tasks.items()}
    for name, selected in selection.tasks.items():
        check_task(selected, task_options[name])
    checkpoint = live.open_checkpoint(options) if live else open_checkpoint(options)
    resolve_sampling(options, {}, checkpoint.family)
    _check_output(options, checkpoint)
    instruction = options.system_instruction or applied.recipe.options.get("system_instruction")
    for warning in (*checkpoint.warnings, *system_instruction_warnings(instruction, selection.tasks.values())):
        log.warn(warning)

    names = ", ".join(options.tasks)
    log.note(f"Loading {names}" + (f" ({len(selection.tasks)} tasks)" if len(selection.tasks) > 1 else ""))
    tasks = []
    for name, selected in selection.tasks.items():
        if cancel.is_set():
            raise Stopped
        try:
            tasks.append(prepare_task(selected, task_options[name], checkpoint))
        except UserError as error:  # A setting is wrong, which the user will want to mend before anything runs.
            raise UserError(f"{name}: {error}") from error
        except Exception as error:
            log.fail(name, error)
    if not tasks:
        name, cause = next(iter(log.failures.items()))
        raise UserError(f"No task could be loaded. {name}: {cause}\nCheck the task, and the network or --data-dir.")
    applied.check(tasks, checkpoint.source.name, log)
    review_tasks(tasks, options.primary_metric, log)
    return Plan(applied, selection, tasks, checkpoint, placements)


def _check_output(options: Options, checkpoint: Checkpoint) -> None:
    inputs = [checkpoint.source.folder, checkpoint.adaptor and checkpoint.adaptor.source.folder, options.data_dir]
    if options.output and Path(options.output).expanduser().resolve() in [
        Path(folder).expanduser().resolve() for folder in inputs if folder
    ]:
        raise UserError(f"{options.output} holds the model or the data, which are never written to. Choose another.")


def review_tasks(tasks: list[PreparedTask], metric: str | None, log: RunLog) -> None:
    """Passes on the loaded tasks' warnings, and checks that they have the primary metric that was asked for."""
    lacking = [task.name for task in tasks if metric not in task.metric_names]
    if metric and len(lacking) == len(tasks):
        known = sorted({name for task in tasks for name in task.metric_names})
        raise UserError(
            f"No task has the metric {metric!r}.{did_you_mean(metric, known)} They have: {'; '.join(known)}."
        )
    if metric and lacking:
        log.warn(f"The primary metric {metric} is not among those of {', '.join(lacking)}, which keep their first.")
    for warning in (warning for task in tasks for warning in task.warnings):
        log.warn(warning)
