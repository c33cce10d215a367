"""A run as it happens: plain lines for a pipe or a job log, and a progress bar too for a terminal."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dllm_runner import events
from dllm_runner.answers import describe_speed
from dllm_runner.report.plain_text import printable
from dllm_runner.report.published import published_lines
from dllm_runner.report.score_rows import ScoreRow, score_rows

_QUIET_SECONDS = 5.0  # After this long with no line, a log says how far the slow sample has come.
_EXCERPT = 60


@contextmanager
def console_listener() -> Iterator[events.Listener]:
    if not sys.stdout.isatty():
        yield PlainLog(partial(print, flush=True))
        return
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(highlight=False), transient=True) as bar:
        yield _TerminalLog(bar)


class PlainLog:
    def __init__(self, write: Callable[[str], object]) -> None:
        """`write` takes one line, without its newline."""
        self._write = write
        self._last_line = time.monotonic()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Progress) and time.monotonic() - self._last_line < _QUIET_SECONDS:
            return
        for line in describe(event):
            self._write(line)
        self._last_line = time.monotonic()


class _TerminalLog:
    def __init__(self, bar: progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("starting", total=None)

    def __call__(self, event: events.Event) -> None:
        state = event.progress if isinstance(event, events.Scored) else event
        if isinstance(state, events.Progress):
            self._bar.update(self._task, total=1, completed=state.fraction, description=_progress_line(state))
        if isinstance(event, events.Finished):
            self._bar.stop()
            self._bar.console.print(_table(event.results))
            self._print(_closing_lines(event), "")
        elif not isinstance(event, events.Progress):
            self._print(describe(event), {events.Warned: "yellow", events.TaskFailed: "red"}.get(type(event), ""))

    def _print(self, lines: Iterable[str], style: str) -> None:
        for line in lines:
            self._bar.console.print(Text(printable(line), style), soft_wrap=True)


def describe(event: events.Event) -> list[str]:
    """An event as lines that are safe to print."""
    match event:
        case events.Note(text):
            lines = [text]
        case events.Warned(text):
            lines = [f"Warning: {text}"]
        case events.TaskFailed(task, message):
            lines = f"Failed: {task}: {message}".splitlines()
        case events.Started():
            lines = list(_opening_lines(event))
        case events.Progress():
            lines = [_progress_line(event)]
        case events.Scored():
            lines = [_sample_line(event)]
        case events.Finished():
            lines = [*map(_score_line, score_rows(event.results)), *_closing_lines(event)]
    return [printable(line) for line in lines]


def _opening_lines(event: events.Started) -> Iterator[str]:
    model = event.model
    quantised = ", 4-bit" if model.get("load_in_4bit") else ""
    yield f"Model: {model['name']} ({model['family']}, {model['dtype']}{quantised})"
    if event.adaptor:
        yield f"Adaptor: {event.adaptor['name']}"
    tasks_by_settings = defaultdict(list)
    for task, settings in event.settings.items():
        shown = {name: value for name, value in settings.items() if value is not None and not name.endswith("digest")}
        tasks_by_settings[" ".join(f"{name}={json.dumps(value)}" for name, value in shown.items())].append(task)
    for line, tasks in tasks_by_settings.items():
        yield f"Settings for {', '.join(tasks[:3])}{f' and {len(tasks) - 3} more' if len(tasks) > 3 else ''}: {line}"


def _progress_line(state: events.Progress) -> str:
    within = "" if state.furthest is None else f", the next is {state.furthest:.0%} done"
    return f"{state.documents_done}/{state.documents} documents{within}{_time_left(state, ', ')}"


def _sample_line(event: events.Scored) -> str:
    sample, state = event.sample, event.progress
    metric, value, reply = event.metric.removesuffix(",none"), sample["metrics"].get(event.metric), sample["replies"][0]
    parts = [f"[{state.documents_done}/{state.documents}] {sample['task']} #{sample['doc_id']}"]
    is_plain = isinstance(value, int | float) and "perplexity" not in metric
    parts.append(
        f"{metric} {_number(value)}" if is_plain or isinstance(reply, str) else f"log-likelihood {_number(reply)}"
    )
    if event.running_score is not None:
        parts.append(f"running{'' if is_plain else f' {metric}'} {_number(event.running_score)}")
    line = "  ".join(parts) + _time_left(state, "  ")
    if isinstance(reply, str):
        return f"{line}  {reply[:_EXCERPT]!r}{'...' if len(reply) > _EXCERPT else ''}"
    return line


def _score_line(row: ScoreRow) -> str:
    stderr = "" if row.stderr is None else f" +/- {_number(row.stderr)}"
    notes = f" ({', '.join(row.notes)})" if row.notes else ""
    return f"{'  ' * row.depth}{row.task}  {row.metric.removesuffix(',none')}  {_number(row.score)}{stderr}{notes}"


def _table(results: dict[str, Any]) -> Table:
    table = Table(
        "Task", "Metric", *(Column(title, justify="right") for title in ("Score", "Std. error", "Documents")), "Notes"
    )
    for row in score_rows(results):
        stderr = "" if row.stderr is None else _number(row.stderr)
        cells = ["  " * row.depth + row.task, row.metric.removesuffix(",none"), _number(row.score), stderr]
        cells += [str(row.documents or ""), ", ".join(row.notes)]
        is_headline = row.metric == results["primary_metrics"].get(row.task)
        table.add_row(*(Text(printable(cell)) for cell in cells), style="bold" if is_headline else "")
    return table


def _closing_lines(event: events.Finished) -> Iterator[str]:
    results = event.results
    for task, cost in results["cost"].items():
        if cost.get("tokens_per_second") is not None:
            yield f"{task}: {describe_speed(cost, results['environment'].get('replicas', 1))}"
    yield from published_lines(results)
    outcome = {
        "complete": "Complete",
        "stopped": "Stopped" + (" (the same command resumes)" if event.output else ""),
        "failed": f"Failed ({', '.join(list(results['failures'])[:5])})",
    }[results["status"]]
    warnings = f", with {count} warning{'s' * (count > 1)}" if (count := len(results["warnings"])) else ""
    where = f" Results: {event.output}" if event.output else ""
    yield f"{outcome} after {_duration(results['seconds'])}{warnings}.{where}"


def _time_left(state: events.Progress, separator: str) -> str:
    return "" if state.seconds_left is None else f"{separator}{_duration(state.seconds_left)} left"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02}m"
        if minutes >= 60
        else f"{minutes}m {seconds:02}s"
        if minutes
        else f"{seconds}s"
    )


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "n/a" if value is None else str(value)[:_EXCERPT]
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"
