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
from dllm_runner.report.run_tables import samples_table
from dllm_runner.report.tables import Table, as_markdown
from dllm_runner.results import Results
from dllm_runner.run.history import append_history, check_history, score_name

_PREFIX = "evaluation"
_SAMPLES_PER_TASK = 50
_LONGEST_CELL = 2000
_json = partial(json.dumps, ensure_ascii=False)
_SETUP = ("model", "adaptor", "options", "settings", "environment", "status", "partial", "warnings")


class Trackers(ExitStack):
    """A listener. It refuses a missing package or an unusable file before the weights load."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self.read_samples: Callable[[], list[dict[str, Any]]] = list  # Events do not carry resumed samples.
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
            if self._options.history_csv:  # Checked again, so that a warning on its encoding is recorded.
                check_history(Path(self._options.history_csv))
            self._writer = self._options.tensorboard_dir and self._open_tensorboard(self._options.tensorboard_dir)
            self._wandb_run = self._options.wandb_project and self._open_wandb(self._options.wandb_project)
        elif isinstance(event, events.Finished):
            results, setup = Results.from_json(event.results), {key: event.results[key] for key in _SETUP}
            if self._options.history_csv:
                append_history(Path(self._options.history_csv), results)
            if self._writer:
                self._send_to_tensorboard(results, setup)
            if self._wandb_run:
                self._send_to_wandb(results, setup)

    def hold_wandb_run(self) -> None:
        """Keeps one W&B run open until these trackers close, so that a series of runs draws one line."""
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
        return wandb.run  # A trainer opened this run, so it is left open.

    def _send_to_tensorboard(self, results: Results, setup: dict[str, Any]) -> None:
        step = self._options.training_step or 0
        for name, score in _scores(results).items():
            self._writer.add_scalar(name, score, step)
        self._writer.add_text(f"{_PREFIX}/settings", f"```\n{_json(setup, indent=2)}\n```", step)
        self._writer.add_text(f"{_PREFIX}/samples", as_markdown(self._samples(results), _escaped).rstrip(), step)

    def _send_to_wandb(self, results: Results, setup: dict[str, Any]) -> None:
        import wandb

        run, step, table = self._wandb_run, self._options.training_step, self._samples(results)
        run.config.update({_PREFIX: setup}, allow_val_change=True)
        values = {**_scores(results), f"{_PREFIX}/samples": wandb.Table(list(table.columns), table.rows)}
        if (
            step is not None
        ):  # The step gets its own axis, since W&B drops values for a step earlier than the trainer's.
            run.define_metric(f"{_PREFIX}/*", step_metric="training_step")
            values["training_step"] = step
        run.log(values)

    def _samples(self, results: Results) -> Table:
        """Each task's first samples. Every cell is text, since a W&B column holds one type and tasks differ."""
        by_task = groupby(self.read_samples(), key=lambda sample: sample["task"])
        table = samples_table(results, (sample for _, own in by_task for sample in islice(own, _SAMPLES_PER_TASK)))
        return Table(table.columns, [list(map(_text, row)) for row in table.rows])


def _scores(results: Results) -> dict[str, float]:
    """Every score by its name. A headline is also given under the name of its task."""
    return {
        f"{_PREFIX}/{name}": score.value
        for score in results.scores()
        for name in [score.task] * score.is_primary + [score_name(score, "/")]
        if score.value is not None
    }


def _text(value: Any) -> str:
    """A long prompt keeps its end, where the question is."""
    text = (value if isinstance(value, str) else _json(value)).encode(errors="replace").decode()
    return text if len(text) <= _LONGEST_CELL else f"…{text[-_LONGEST_CELL:]}"


def _escaped(text: str) -> str:
    """Escapes a cell for TensorBoard's Markdown, which knows few backslash escapes."""
    escaped = html.escape(text, quote=False).translate({ord(mark): f"&#{ord(mark)};" for mark in "|*_`[]\\"})
    return "<br>".join(escaped.splitlines())
