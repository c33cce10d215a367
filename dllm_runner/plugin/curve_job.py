"""A job that scores the base and every checkpoint of its adaptor's training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dllm_runner.errors import TaskError
from dllm_runner.events import Note
from dllm_runner.options import Options
from dllm_runner.plugin.monitor import Monitor
from dllm_runner.plugin.training import checkpoint_folder
from dllm_runner.plugin.workspace import Workspace
from dllm_runner.report.curve_views import curve_lines
from dllm_runner.report.score_table import build_table
from dllm_runner.report.table_formats import FORMATS
from dllm_runner.run.curve import curve
from dllm_runner.run.curve_checkpoints import numbered_checkpoints
from dllm_runner.run.evaluate import Check

_TABLES = {"table.md": "markdown", "table.tex": "latex", "table.csv": "csv"}


def run_curve(options: Options, workspace: Workspace, monitor: Monitor, checks: Sequence[Check]) -> str:
    """Leaves the curve and the table in the run folder, and returns the status."""
    training, folder = checkpoint_folder(workspace, Path(str(options.adaptor))), Path(str(options.output))
    monitor(Note(f"Scoring the checkpoints in {training}"))
    monitor.runs = 1 + len(numbered_checkpoints(training))
    summary = curve(training, replace(options, adaptor=None), listeners=[monitor], cancel=monitor.cancel, checks=checks)
    monitor.written[:] = [folder / run["folder"] for run in summary["runs"]]  # With those of a job that was stopped.
    for line in curve_lines(summary):
        monitor(Note(line))
    if summary["tasks"]:
        table = build_table(monitor.written)
        for name, kind in _TABLES.items():
            (folder / name).write_text(FORMATS[kind](table), encoding="utf-8")
    if summary["failures"]:
        raise TaskError(" ".join(f"{name} is left out. {cause}" for name, cause in summary["failures"].items()))
    return summary["status"]
