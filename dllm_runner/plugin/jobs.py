"""A Transformer Lab job, in each generation of the app: where its form comes from, and how it ends."""

import argparse
import asyncio
import json
import os
import sys
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from lab import lab

from dllm_runner.errors import UserError

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

Scores = dict[str, float]


class LabJob(ABC):
    """The SDK rewrites a job's record without a lock, so only one thread at a time may call these methods."""

    def __init__(self, experiment: str | None) -> None:
        lab.init(experiment)
        self.id = str(lab.job.id)
        self.experiment = str(lab.experiment.id)
        self._prints_reach_the_log = _is_stdout(asyncio.run(lab.job.get_log_path()))

    @abstractmethod
    def saved_form(self) -> dict[str, Any]:
        """The form's values as the app saved them, with the model and the adaptor under the options' names."""

    def warnings(self) -> list[str]:
        return []

    def log(self, text: str) -> None:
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

    def show_tables(self, scores: Path, details: Path) -> None:
        """The current app opens and compares the first; the classic one shows the second as Detailed Report."""
        lab.save_artifact(str(scores), type="evals")
        self._set("additional_output_path", lab.save_artifact(str(details), type="evals"))

    @abstractmethod
    def complete(self, message: str, scores: Scores) -> None: ...

    def fail(self, message: str) -> None:
        self.log(f"Error: {message}")
        self._end("FAILED", completion_status="failed", completion_details=message)

    def mark_stopped(self) -> None:
        message = "Stopped. Queue the same task again to go on from here."
        self.log(message)
        self._end("STOPPED", completion_details=message)

    def _end(self, status: str, **fields: str) -> None:
        """In place of `lab.error`, which in the older SDK leaves a job COMPLETE."""
        for key, value in (fields | {"end_time": time.strftime(TIME_FORMAT, time.gmtime())}).items():
            self._set(key, value)
        asyncio.run(lab.job.update_status(status))

    def _set(self, key: str, value: Any) -> None:
        asyncio.run(lab.job.update_job_data_field(key, value))


class ClassicJob(LabJob):
    """Transformer Lab 0.30: the app's harness imports `main`, with the job on its command line."""

    def __init__(self, arguments: argparse.Namespace) -> None:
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
        form, now = self.saved_form(), self._input.get("experiment", {}).get("config", {})
        same_model = form["model"] in (now.get("foundation"), now.get("foundation_filename"))
        same_adaptor = (form.get("model_adapter") or "") == (now.get("adaptor") or "")
        if not now.get("foundation") or (same_model and same_adaptor):
            return []
        return [
            f"This job scores {_describe(form['model'], form['adaptor'])}, as when its task was first saved. "
            f"Foundation now has {_describe(now['foundation'], now.get('adaptor'))}: to score that, add a new task."
        ]

    def complete(self, message: str, scores: Scores) -> None:
        row = json.dumps([{"type": label, "score": value} for label, value in scores.items()])
        # The Chart link needs a file to be named, though it draws the row.
        chart = Path(asyncio.run(lab.job.get_dir()), "plot_data.json")
        chart.write_text(row, encoding="utf-8")
        lab.finish(message, score=row, plot_data_path=str(chart))


class CurrentJob(LabJob):
    """Transformer Lab 0.40: a task runs `python main.py`, with the job in its environment."""

    def __init__(self) -> None:
        super().__init__(None)

    def saved_form(self) -> dict[str, Any]:
        # A launch through the API passes a field's whole declaration where it has no value.
        return {
            name: value.get("default") if isinstance(value, dict) else value for name, value in lab.get_config().items()
        }

    def complete(self, message: str, scores: Scores) -> None:
        lab.finish(message, score=scores)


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


def _is_stdout(path: str) -> bool:
    return Path(path).is_file() and os.path.samestat(Path(path).stat(), os.fstat(sys.stdout.fileno()))


def _describe(model: str, adaptor: str | None) -> str:
    return f"{model} with the adaptor {adaptor}" if adaptor else f"{model} with no adaptor"
