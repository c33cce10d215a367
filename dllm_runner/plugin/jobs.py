"""A Transformer Lab job, in each generation of the app: where its form comes from, and how it ends."""

import argparse
import asyncio
import json
import os
import shlex
import sys
import textwrap
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lab import Experiment, lab, storage

from dllm_runner.errors import UserError
from dllm_runner.plugin.builtin_template import lost_builtin_meaning
from dllm_runner.plugin.labels import MARK_SYMBOLS, weights_label, with_short_paths
from dllm_runner.plugin.saved_form import read_more_options, without_declarations
from dllm_runner.report.plain_text import printable

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
APP_ADDRESS = "http://localhost:8338"  # 0.30's pages expect its server on this port.
_LONGEST_CAUSE = 400  # The characters of an error that the row shows. The log has the whole message.

Scores = dict[str, float]


class LabJob(ABC):
    """The SDK rewrites a job's record without a lock, so only one thread at a time may call these methods."""

    has_foundation_tab = False
    how_to_resume = "queue the task again"

    def __init__(self, experiment: str | None) -> None:
        lab.init(experiment)
        self.id = str(lab.job.id)
        self.experiment = str(lab.experiment.id)
        self._prints_reach_the_log = _is_stdout(asyncio.run(lab.job.get_log_path()))

    @abstractmethod
    def saved_form(self) -> dict[str, Any]:
        """The form's values as the app saved them, with the model and the adaptor under the options' names."""

    @abstractmethod
    def describe(self, weights: str, tasks: str, settings: str) -> None:
        """Says on the job's row what runs. This stays there if the job is stopped or fails."""

    @abstractmethod
    def log_pages(self, pages: list[str]) -> None:
        """Says in the log how to open these artifacts."""

    @abstractmethod
    def complete(self, message: str, scores: Scores, chips: Scores) -> None:
        """0.40 records `scores`. 0.30 shows `chips`, which are fewer and have short labels."""

    @abstractmethod
    def _show_cause(self, message: str) -> None:
        """Puts the cause on a failed job's row, where neither app shows `completion_details`."""

    def warnings(self) -> list[str]:
        """Warnings about the saved form. They go into the results and onto the job's row."""
        return list(filter(None, [lost_builtin_meaning(self.saved_form())]))

    def log(self, text: str) -> None:
        """The apps show the log in a terminal, so control characters are spelled out."""
        self._write("\n".join(map(printable, text.split("\n"))))

    def _write(self, text: str) -> None:
        print(text, flush=True)
        if not self._prints_reach_the_log:
            lab.log(text)

    def set_progress(self, percent: int) -> None:
        lab.update_progress(percent)

    def stop_requested(self) -> bool:
        return bool(lab.get_job_data().get("stop"))

    def has_ended(self) -> bool:
        return asyncio.run(lab.job.get_status()) in ("COMPLETE", "FAILED", "STOPPED")

    def attach(self, path: Path) -> str:
        """Copies a file or a folder to the job's artifacts, and returns its new place."""
        return lab.save_artifact(str(path))

    def show_tables(self, tables: list[Path], report: Path) -> None:
        """Replaces the job's tables. 0.40 opens and compares the first, and 0.30 shows `report` as Detailed Report."""
        saved = [lab.save_artifact(str(table), type="evals") for table in tables]
        self._set("eval_results", saved)
        self._set("additional_output_path", saved[tables.index(report)])

    def fail(self, message: str) -> None:
        self.log(f"Error: {message}")
        self._show_cause(textwrap.shorten(with_short_paths(message), _LONGEST_CAUSE, placeholder=" …"))
        self._end("FAILED", completion_status="failed", completion_details=message)

    def mark_stopped(self) -> None:
        message = f"Stopped. To go on from here, {self.how_to_resume}."
        self.log(message)
        self._end("STOPPED", completion_details=message)

    def _end(self, status: str, **fields: str) -> None:
        """Ends the job without `lab.error`, which in the older SDK leaves a job COMPLETE."""
        for key, value in (fields | {"end_time": time.strftime(TIME_FORMAT, time.gmtime())}).items():
            self._set(key, value)
        asyncio.run(lab.job.update_status(status))

    def _set(self, key: str, value: Any) -> None:
        asyncio.run(lab.job.update_job_data_field(key, value))


class ClassicJob(LabJob):
    """Transformer Lab 0.30: the app's harness imports `main`, with the job on its command line."""

    has_foundation_tab = True

    def __init__(self, arguments: argparse.Namespace) -> None:
        # The SDK would rebuild the app's index of jobs in a daemon thread, which fails with tracebacks when the
        # process ends under it. The app's server rebuilds that index itself.
        Experiment._trigger_cache_rebuild = lambda *_, **__: None
        os.environ["_TFL_JOB_ID"] = arguments.job_id  # Without it, the SDK creates a second job.
        super().__init__(arguments.experiment_name)
        # Unlike the command line, the input file keeps the values' types.
        self._input = json.loads(Path(arguments.input_file).read_bytes())
        self._named = {"model_name": arguments.model_name, "model_adapter": arguments.model_adapter}

    def saved_form(self) -> dict[str, Any]:
        # Not --model_path: it follows the Foundation tab, while the name and the adaptor are those of the template.
        config = self._named | self._input["config"]
        return config | {"model": config["model_name"], "adaptor": config.get("adaptor") or config["model_adapter"]}

    def warnings(self) -> list[str]:
        return super().warnings() + self._foundation_warnings()

    def _foundation_warnings(self) -> list[str]:
        """A task keeps the model and the adaptor that Foundation had when it was first saved."""
        form, now = self.saved_form(), self._input.get("experiment", {}).get("config", {})
        if not now.get("foundation"):
            return []
        typed = read_more_options(form.get("more_options") or "")
        selected = (
            f"Foundation now has {weights_label(now['foundation'], now.get('adaptor'))}, which this task does NOT score"
        )
        if "model" not in typed and form["model"] not in (now["foundation"], now.get("foundation_filename")):
            return [f"{selected}: a task keeps its first model, so add a new one."]
        is_typed = "adaptor" in typed or self._input["config"].get("adaptor")
        if not is_typed and (form["adaptor"] or "") != (now.get("adaptor") or ""):
            return [f'{selected}: for that, type {now.get("adaptor") or "none"} in "Adaptor".']
        return []

    def describe(self, weights: str, tasks: str, settings: str) -> None:
        self._set("evaluator", f"{self._input['config'].get('template_name', 'Task')}: {weights}")
        self._set("plugin", _what_ran(tasks, settings))  # The row's second line. The app has no further use for it.

    def log_pages(self, pages: list[str]) -> None:
        for page in map(Path, pages):
            address = f"{APP_ADDRESS}/experiment/{quote(self.experiment)}/jobs/{self.id}/artifact/{quote(page.name)}"
            link = f"\x1b]8;;{address}\x1b\\{address}\x1b]8;;\x1b\\"  # A terminal's escape sequence for a link.
            self._write(f"Click to download {printable(page.name)}: {link}")
            if page.is_absolute():
                opener = "open" if sys.platform == "darwin" else "xdg-open"
                self.log(f"  or, on the app's machine: {opener} {shlex.quote(page.as_uri())}")

    def complete(self, message: str, scores: Scores, chips: Scores) -> None:
        if not chips:
            lab.finish(message)
            return
        row = json.dumps([{"type": label, "score": value} for label, value in chips.items()])
        # The Chart link appears only if the job names a file, though the chart is drawn from `score`.
        chart = Path(asyncio.run(lab.job.get_dir()), "plot_data.json")
        chart.write_text(row, encoding="utf-8")
        if legend := [f"{symbol} {mark}" for mark, symbol in MARK_SYMBOLS.items() if symbol in "".join(chips)]:
            message += f" Marks: {', '.join(legend)}."
        lab.finish(message, score=row, plot_data_path=str(chart))

    def _show_cause(self, message: str) -> None:
        self._set("plugin", f"Failed: {message}")


class CurrentJob(LabJob):
    """Transformer Lab 0.40: a task runs `python main.py`, with the job in its environment."""

    def __init__(self) -> None:
        super().__init__(None)
        self._queued = lab.get_job_data()
        self._config = lab.get_config()  # Read now, since another thread may be writing the record later.
        self._title = ""
        is_remote = storage.is_remote_path(asyncio.run(lab.job.get_dir()))
        shown_id = self.id if is_remote else self.id[:8]  # Object storage is not searched for the start of an id.
        self.how_to_resume = f"queue the task with resume={shown_id} in More options"

    def saved_form(self) -> dict[str, Any]:
        return without_declarations(self._config)

    def describe(self, weights: str, tasks: str, settings: str) -> None:
        self._title = f"{weights} on {_what_ran(tasks, settings)}"
        # The Evals page shows only `task_name`. The Tasks page shows `live_status` while the job runs, and on a
        # stopped row only the note. The note is written now, since Stop may kill the job before it can write.
        self._set("task_name", f"{self._queued.get('task_name', 'Task')}: {self._title}")
        self._set("live_status", self._title)
        note = f"To resume or repeat this job, {self.how_to_resume}."
        self._set("description", "\n\n".join(filter(None, (self._queued.get("description"), note, self._title))))

    def log_pages(self, pages: list[str]) -> None:
        names = " or ".join(Path(page).name for page in pages)
        self.log(f"To open {names}, download it under Artifacts on the job's row.")

    def complete(self, message: str, scores: Scores, chips: Scores) -> None:
        lab.finish(message, score=scores)

    def _show_cause(self, message: str) -> None:
        self._set("error_msg", f"{message}\n{self._title}".strip())


def open_job() -> LabJob:
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in ("job_id", "experiment_name", "input_file", "model_name", "model_adapter"):
        parser.add_argument(f"--{name}")
    arguments, _ = parser.parse_known_args()
    if arguments.job_id:
        return ClassicJob(arguments)
    if os.environ.get("_TFL_JOB_ID"):
        return CurrentJob()
    raise UserError("main.py runs as a Transformer Lab job, and none was named. Outside the app, use `dllm-eval run`.")


def _what_ran(tasks: str, settings: str) -> str:
    return f"{tasks}, with {settings}" if settings else tasks


def _is_stdout(path: str) -> bool:
    return Path(path).is_file() and os.path.samestat(Path(path).stat(), os.fstat(sys.stdout.fileno()))
