"""A run as it happens: plain lines for a pipe or a job log, and a progress bar too for a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console

from dllm_runner import events
from dllm_runner.answers import describe_speed
from dllm_runner.report.chosen import chosen_lines
from dllm_runner.report.layout import Block, Paragraph, Table, print_blocks, to_lines
from dllm_runner.report.published import published_blocks
from dllm_runner.report.score_rows import score_rows

_QUIET_SECONDS = 5.0  # After this long with no line, a log says how far the slow sample has come.
_EXCERPT = 60


@contextmanager
def console_listener() -> Iterator[events.Listener]:
    if not sys.stdout.isatty():
        yield PlainLog(partial(print, flush=True))
        return
    description = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), description
    # rich would replace the process's streams, which is unsafe while another thread prints.
    with progress.Progress(
        *columns, console=Console(), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        yield partial(_show_on_terminal, bar, bar.add_task("starting", total=None))


def _show_on_terminal(bar: progress.Progress, row: progress.TaskID, event: events.Event) -> None:
    state = event.progress if isinstance(event, events.Scored) else event
    if isinstance(state, events.Progress):
        bar.update(row, total=1, completed=state.fraction, description=_progress_line(state))
    if isinstance(event, events.Finished):
        bar.stop()
    if not isinstance(event, events.Progress):
        print_blocks(_blocks(event), bar.console)


class PlainLog:
    def __init__(self, write: Callable[[str], object]) -> None:
        """`write` takes one line, without its newline."""
        self._write = write
        self._last_line = time.monotonic()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Progress) and time.monotonic() - self._last_line < _QUIET_SECONDS:
            return
        for line in to_lines(_blocks(event)):
            self._write(line)
        self._last_line = time.monotonic()


def _blocks(event: events.Event) -> Iterator[Block]:
    match event:
        case events.Note(text) | events.Warned(text):
            yield Paragraph(text, warning=isinstance(event, events.Warned))
        case events.TaskFailed(task, message):
            yield from (Paragraph(line, colour="red") for line in f"Failed: {task}: {message}".splitlines())
        case events.Started():
            yield from map(Paragraph, _opening_lines(event))
        case events.Progress():
            yield Paragraph(_progress_line(event))
        case events.Scored():
            yield Paragraph(_sample_line(event))
        case events.Finished(results):
            yield _score_table(results)
            for task, cost in results["cost"].items():
                if cost.get("tokens_per_second") is not None:
                    yield Paragraph(f"{task}: {describe_speed(cost, results['environment'].get('replicas', 1))}")
            yield from published_blocks(results)
            yield Paragraph(_closing_line(event))


def _opening_lines(event: events.Started) -> Iterator[str]:
    model = event.model
    facts = model["family"], model["dtype"], model.get("load_in_4bit") and "4-bit"
    yield f"Model: {model['name']} ({', '.join(filter(None, facts))})"
    if event.adaptor:
        yield f"Adaptor: {event.adaptor['name']}"
    yield from chosen_lines(event.settings, event.origins, event.reasons)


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


def _score_table(results: dict[str, Any]) -> Table:
    rows, lines = [], []
    for row in score_rows(results):
        cells = "  " * row.depth + row.task, row.metric.removesuffix(",none"), _number(row.score)
        stderr, notes = "" if row.stderr is None else _number(row.stderr), ", ".join(row.notes)
        rows.append((*cells, stderr, str(row.documents or ""), notes))
        lines.append("  ".join(cells) + (stderr and f" +/- {stderr}") + (notes and f" ({notes})"))
    columns = ("Task", "Metric", "Score", "Std. error", "Documents", "Notes")
    return Table(columns, rows, numeric=(2, 3, 4), log_lines=lines)


def _closing_line(event: events.Finished) -> str:
    results = event.results
    outcome = {
        "complete": "Complete",
        "stopped": "Stopped",
        "failed": f"Failed ({', '.join(list(results['failures'])[:5])})",
    }[results["status"]]
    warnings = f", with {count} warning{'s' * (count > 1)}" if (count := len(results["warnings"])) else ""
    where = f" Results: {event.output}" if event.output else ""
    return f"{outcome} after {timedelta(seconds=round(results['seconds']))}{warnings}.{where}"


def _time_left(state: events.Progress, separator: str) -> str:
    return "" if state.seconds_left is None else f"{separator}{timedelta(seconds=round(state.seconds_left))} left"


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "n/a" if value is None else str(value)[:_EXCERPT]
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"
