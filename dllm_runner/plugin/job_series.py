"""The runs of one job: a single run and perhaps its base's, a sweep, or a curve over a training's checkpoints."""

from dataclasses import replace
from functools import partial
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.events import Note
from dllm_runner.models.trainer_folder import numbered_folders
from dllm_runner.options import Options
from dllm_runner.options.declaring import OFF
from dllm_runner.plugin.base_run import BASE_FOLDER, reuse_answers
from dllm_runner.plugin.job_input import JobInput
from dllm_runner.plugin.jobs import LabJob
from dllm_runner.plugin.monitor import Monitor
from dllm_runner.plugin.training import check_training, find_checkpoints, with_training
from dllm_runner.plugin.workspace import Workspace
from dllm_runner.report.curve_views import curve_lines
from dllm_runner.report.paper_table import build_table
from dllm_runner.report.sweep_views import sweep_lines
from dllm_runner.results import Results
from dllm_runner.run.curve import curve
from dllm_runner.run.series import TRACKING_OPTIONS, Caller, Point, Series, with_prompts_of
from dllm_runner.run.sweep import sweep
from dllm_runner.wording import flag

_TABLES = {"table.md": "markdown", "table.tex": "latex", "table.csv": "csv"}


def evaluate_job(given: JobInput, job: LabJob, workspace: Workspace, monitor: Monitor) -> dict[str, Any]:
    """Returns the summary of the job's series, with its `status` and its `failures`."""
    options, monitor.runs = given.options, given.run_count
    caller = Caller(
        listeners=[monitor],
        cancel=monitor.cancel,
        checks=[lambda _: job.warnings(), partial(check_training, workspace, options)],
        restarts_changed_runs=True,  # The app's users train again under the same name, and cannot choose a folder.
        add_training=partial(with_training, workspace),
    )
    if given.is_curve:
        return _curve(given, workspace, monitor, caller)
    if given.vary:
        summary = sweep(options, given.vary, y_max=given.y_max, caller=caller)
        _log(sweep_lines(summary), monitor)
        return summary

    series = Series(options, caller)
    summary = series.run([Point("the job's own run", options)])
    if not (given.with_base and summary["status"] == "complete"):
        return summary
    if not (adapted := Results.load(given.folder)).adaptor:
        return summary
    monitor(Note("Scoring the base, without the adaptor"))
    if not options.overwrite:
        reuse_answers(adapted, workspace.journals(), monitor)
    try:
        return series.run([_base_of(adapted, options)])
    except UserError as error:
        raise UserError(
            f"The base cannot be scored. {error} The adaptor's answers are kept: fix that or turn off "
            f"{flag('compare_with_base')}, and queue the task again."
        ) from error


def _base_of(adapted: Results, options: Options) -> Point:
    """The same run without the adaptor. It is kept out of the trackers, where it would look like a checkpoint."""
    options = replace(options, defaults_version=adapted.defaults_version)
    untracked: dict[str, Any] = dict.fromkeys(TRACKING_OPTIONS)
    model, folder = adapted.model["name"], adapted.folder / BASE_FOLDER
    base = Point("the base", replace(options, model=model, adaptor=OFF, output=str(folder), **untracked))
    return with_prompts_of(options, [base])[0]


def _curve(given: JobInput, workspace: Workspace, monitor: Monitor, caller: Caller) -> dict[str, Any]:
    """Scores the base and each checkpoint, and writes the table of scores as Markdown, LaTeX and CSV."""
    training, base = find_checkpoints(workspace, given.options)
    monitor(Note(f"Scoring the checkpoints in {training}"))
    monitor.runs = 1 + len(numbered_folders(training) | numbered_folders(given.folder))
    summary = curve(training, replace(given.options, model=base, adaptor=None), caller=caller)
    _log(curve_lines(summary), monitor)
    if summary["tasks"]:
        table = build_table([given.folder / run["folder"] for run in summary["runs"]])
        for name, kind in _TABLES.items():
            (given.folder / name).write_text(table.render(kind), encoding="utf-8")
    return summary


def _log(lines: list[str], monitor: Monitor) -> None:
    for line in lines:
        monitor(Note(line))
