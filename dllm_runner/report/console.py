"""A run as it happens: plain lines for a pipe or a job's log, and also a progress bar for a terminal."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console

from dllm_runner import events
from dllm_runner.options.declaring import SetBy
from dllm_runner.report.layout import Element, Paragraph, draw, to_lines
from dllm_runner.report.plain_text import show
from dllm_runner.report.run_tables import against_published, console_table, four_decimals
from dllm_runner.report.statistics import grouped
from dllm_runner.results import Results
from dllm_runner.results.answers import describe_speed
from dllm_runner.wording import some_of

ByTask = Mapping[str, Mapping[str, Any]]

_QUIET_SECONDS = 5.0  # After this long without a line, a log says how far the next document has come.
_EXCERPT = 60  # The characters of a reply that its line shows.
_ALWAYS_SHOWN = ("num_fewshot", "max_new_tokens")
_WHOSE = {SetBy.RECIPE: "the recipe's", SetBy.TASK: "the task's own", SetBy.DEFAULT: "the default"}


@contextmanager
def console_listener() -> Iterator[events.Listener]:
    if not sys.stdout.isatty():
        yield PlainLog(show)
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
        draw(_elements(event), bar.console)


class PlainLog:
    def __init__(self, write: Callable[[str], object]) -> None:
        """`write` takes one line, without its newline."""
        self._write = write
        self._last_line = time.monotonic()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Progress) and time.monotonic() - self._last_line < _QUIET_SECONDS:
            return
        for line in to_lines(_elements(event)):
            self._write(line)
        self._last_line = time.monotonic()


def _elements(event: events.Event) -> Iterator[Element]:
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
        case events.Finished(results, output):
            yield from _closing(Results.from_json(results), output)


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
    is_readable = isinstance(value, int | float) and "perplexity" not in metric
    parts.append(
        f"{metric} {four_decimals(value)}"
        if is_readable or isinstance(reply, str)
        else f"log-likelihood {four_decimals(reply)}"
    )
    if event.running_score is not None:
        parts.append(f"running{'' if is_readable else f' {metric}'} {four_decimals(event.running_score)}")
    line = "  ".join(parts) + _time_left(state, "  ")
    if isinstance(reply, str):
        return f"{line}  {reply[:_EXCERPT]!r}{'...' if len(reply) > _EXCERPT else ''}"
    return line


def _closing(results: Results, output: str | None) -> Iterator[Element]:
    yield console_table(results.scores())
    for task in results.tasks_run:
        if task.cost.get("tokens_per_second") is not None:
            yield Paragraph(f"{task.name}: {describe_speed(task.cost, results.environment.get('replicas', 1))}")
    yield from against_published(results)
    failed = f" ({', '.join(list(results.failures)[:5])})" if results.failures else ""
    warnings = f", with {count} warning{'s' * (count > 1)}" if (count := len(results.warnings)) else ""
    where = f" Results: {output}" if output else ""
    duration = timedelta(seconds=round(results.seconds))
    yield Paragraph(f"{results.status.capitalize()}{failed} after {duration}{warnings}.{where}")


def _time_left(state: events.Progress, separator: str) -> str:
    return "" if state.seconds_left is None else f"{separator}{timedelta(seconds=round(state.seconds_left))} left"


def chosen_lines(settings: ByTask, origins: ByTask, reasons: ByTask) -> Iterator[str]:
    """Says what was chosen for the user and why: first for every task, then for some. It skips what the user set."""
    clauses = {task: _clauses(settings[task], origins[task], reasons[task]) for task in origins}
    first = next(iter(clauses.values()), [])
    if shared := [clause for clause in first if all(clause in own for own in clauses.values())]:
        yield f"Chosen for {'every task' if len(clauses) > 1 else next(iter(clauses))}: {'; '.join(shared)}."
    lines = (("; ".join(clause for clause in own if clause not in shared), task) for task, own in clauses.items())
    yield from (f"Chosen for {some_of(tasks)}: {line}." for line, tasks in grouped(lines).items() if line)


def _clauses(settings: Mapping[str, Any], origins: Mapping[str, str], reasons: Mapping[str, str]) -> list[str]:
    """Settings with the same reason share a clause."""
    shown = []
    for name, origin in origins.items():
        is_always_shown = name in _ALWAYS_SHOWN and (settings[name] or origin == SetBy.RECIPE)
        recipe_changes_replies = origin == SetBy.RECIPE and name in ("apply_chat_template", "temperature")
        if name in reasons and settings[name] is not None:
            shown.append((f", since {reasons[name]}", _in_words(name, settings[name])))
        elif (is_always_shown or recipe_changes_replies) and origin in _WHOSE:
            shown.append((f" ({_WHOSE[SetBy(origin)]})", _in_words(name, settings[name])))
    clauses = grouped(sorted(shown, key=lambda item: item[0].startswith(" (")))
    return [f"{' and '.join(parts)}{why}" for why, parts in clauses.items()]


def _in_words(name: str, value: Any) -> str:
    match name:
        case "apply_chat_template":
            return f"the chat template {'on' if value else 'off'}"
        case "num_fewshot":
            return f"{value} example{'s' * (value != 1)}"
        case "max_new_tokens":
            return f"replies of up to {value:,} tokens"
        case "block_length":
            return f"blocks of {value}"
        case "until" if not value:
            return "no stop strings"
    return f"{name.replace('_', ' ')} {value!r}"
