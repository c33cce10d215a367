"""Sends a run's scores where its options ask: a history file, TensorBoard, and Weights & Biases."""

import html
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.errors import UserError, explain
from dllm_runner.options import Options
from dllm_runner.report.csv_tables import SAMPLE_COLUMNS, sample_row
from dllm_runner.run.history import append_history, check_history, flat_scores

_PREFIX = "evaluation"
_SAMPLES_PER_TASK = 50
_LONGEST_CELL = 2000
_json = partial(json.dumps, ensure_ascii=False)
_SETTINGS = ("model", "adaptor", "options", "settings", "environment", "status", "partial", "warnings")


class Trackers(ExitStack):
    """A listener. Whatever can be refused is refused before the weights load."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self.read_samples: Callable[[], list[dict[str, Any]]] = list  # Events lack those of resumed documents.
        self._writer: Any = None
        self._wandb_run: Any = None
        for option, package in (("tensorboard_dir", "tensorboard"), ("wandb_project", "wandb")):
            # W&B leaves a folder named wandb behind, which passes for a package without a file.
            if getattr(options, option) and not getattr(find_spec(package), "origin", None):
                raise UserError(f"{option} needs {package}. Install it with: pip install {package}")
        if options.history_csv:
            check_history(Path(options.history_csv))

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Started):
            if self._options.history_csv:  # Again, now that a warning about its encoding reaches the results.
                check_history(Path(self._options.history_csv))
            self._writer = self._options.tensorboard_dir and self._open_tensorboard(self._options.tensorboard_dir)
            self._wandb_run = self._options.wandb_project and self._open_wandb(self._options.wandb_project)
        elif isinstance(event, events.Finished):
            if self._options.history_csv:
                append_history(Path(self._options.history_csv), event.results)
            if self._writer:
                self._send_to_tensorboard(event.results)
            if self._wandb_run:
                self._send_to_wandb(event.results)

    def hold_wandb_run(self) -> None:
        """Until this closes, all runs send to one run of W&B's, and so draw one line."""
        if self._options.wandb_project:
            self._open_wandb(self._options.wandb_project)

    def _open_tensorboard(self, folder: str) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        try:
            return self.enter_context(SummaryWriter(Path(folder).expanduser()))
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Name another tensorboard_dir.") from error

    def _open_wandb(self, project: str) -> Any:
        import wandb

        if wandb.run is None:
            try:
                return self.enter_context(wandb.init(project=project, job_type=_PREFIX))
            except wandb.Error as error:
                raise UserError(
                    f"W&B did not start ({explain(error)}). Check wandb_project and `wandb login`, "
                    "or set WANDB_MODE=offline."
                ) from error
        if wandb.run.project != project:
            raise UserError(f"A W&B run of {wandb.run.project} is open. Name that as wandb_project, or finish it.")
        return wandb.run  # A trainer's, which stays open.

    def _send_to_tensorboard(self, results: dict[str, Any]) -> None:
        step = self._options.training_step or 0
        for name, score in _scores(results).items():
            self._writer.add_scalar(name, score, step)
        settings = _json({key: results[key] for key in _SETTINGS}, indent=2)
        self._writer.add_text(f"{_PREFIX}/settings", f"```\n{settings}\n```", step)
        rows = [SAMPLE_COLUMNS, ["---"] * len(SAMPLE_COLUMNS), *(map(_plain, row) for row in self._table(results))]
        self._writer.add_text(f"{_PREFIX}/samples", "\n".join(f"| {' | '.join(row)} |" for row in rows), step)

    def _send_to_wandb(self, results: dict[str, Any]) -> None:
        import wandb

        run, step = self._wandb_run, self._options.training_step
        run.config.update({_PREFIX: {key: results[key] for key in _SETTINGS}}, allow_val_change=True)
        values = {**_scores(results), f"{_PREFIX}/samples": wandb.Table([*SAMPLE_COLUMNS], self._table(results))}
        if step is not None:  # As an axis of its own: W&B drops whatever is logged behind a trainer's step.
            run.define_metric(f"{_PREFIX}/*", step_metric="training_step")
            values["training_step"] = step
        run.log(values)

    def _table(self, results: dict[str, Any]) -> list[list[str]]:
        """All as text, since a column of W&B's holds one type and tasks differ."""
        return [
            [_text(value) for value in sample_row(results, sample)]
            for _, samples in groupby(self.read_samples(), key=lambda sample: sample["task"])
            for sample in islice(samples, _SAMPLES_PER_TASK)
        ]


def _scores(results: dict[str, Any]) -> dict[str, float]:
    return {f"{_PREFIX}/{name}": score for name, score in flat_scores(results, "/").items()}


def _text(value: Any) -> str:
    """A long prompt keeps its end, where the question is."""
    text = (value if isinstance(value, str) else _json(value)).encode(errors="replace").decode()
    return text if len(text) <= _LONGEST_CELL else f"…{text[-_LONGEST_CELL:]}"


def _plain(text: str) -> str:
    """A Markdown cell that shows the text as it is."""
    escaped = html.escape(text, quote=False).translate({ord(mark): f"&#{ord(mark)};" for mark in "|*_`[]\\"})
    return "<br>".join(escaped.splitlines())
