"""What evaluating and scoring share: opening the log, and ending a session with its results and its files."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.atomic import replacing
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import Stopped, TaskError, UserError, explain
from dllm_runner.lm_eval_internals import compiling_templates_once, quiet_lm_eval
from dllm_runner.options import Options
from dllm_runner.report.console import console_listener
from dllm_runner.report.plain_text import open_missing_streams
from dllm_runner.report.run_page import write_report
from dllm_runner.report.run_tables import CSV_COLUMNS, samples_table
from dllm_runner.report.tables import Table, write_csv
from dllm_runner.results import Results, Sample
from dllm_runner.results.folder import EVALPLUS_FILES, SAMPLES_CSV, SCORES_CSV
from dllm_runner.results.secrecy import storable_options
from dllm_runner.run.history import history_warnings
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import Plan
from dllm_runner.run.run_recipe import against_recipe, write_recipe
from dllm_runner.run.session import Session
from dllm_runner.run.summary import add_summaries, summarise
from dllm_runner.scoring.scorer import as_json


@contextmanager
def open_log(options: Options, listeners: Iterable[events.Listener]) -> Iterator[RunLog]:
    """A log that also reaches the console, and that takes in the warnings which we or lm-eval log."""
    open_missing_streams()
    with ExitStack() as stack:
        console = [stack.enter_context(console_listener())] if options.show_progress else []
        log = RunLog([*console, *listeners], fail_on_error=options.fail_on_error)
        # Templates are compiled once here too, since scoring replies again also renders them.
        with log.capturing_warnings(), quiet_lm_eval(log.warn), compiling_templates_once():
            yield log


def run_and_finish(
    session: Session,
    about: dict[str, Any],
    folder: Path | None,
    open_runner: Callable[[], Runner] | None = None,
    cancel: threading.Event | None = None,
    *,
    source: Results | None = None,
) -> dict[str, Any]:
    """Runs the session and returns results.json, which is written however the session ends.

    `about` has the fields of `Results` that describe the model and the machine. `source` is the run, if any, whose
    answers are being scored again.
    """
    try:
        session.run(open_runner, cancel or threading.Event())
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(error, KeyboardInterrupt | Stopped | TaskError):
            session.log.failures |= dict.fromkeys(_unfinished(session), explain(error))
        _finish(session, about, folder, source)
        raise
    results = _finish(session, about, folder, source)
    session.log.raise_if_asked()
    return results


def _unfinished(session: Session) -> list[str]:
    return [name for name, tally in session.tallies.items() if not tally.complete]


def _finish(session: Session, about: dict[str, Any], folder: Path | None, source: Results | None) -> dict[str, Any]:
    work, log = session.work, session.log
    results = summarise(session.tallies, work.selection.groups, log.record_failure)
    add_summaries(results, work.applied.names)
    for task in results.tasks_run:
        if source and (refused := source.task(task.name).counts.get("refused_documents")):
            task.counts["refused_documents"] = refused  # They left no answer to count them by.
    _warn_of_missing_scores(results, log)
    if isinstance(work, Plan) and work.options.history_csv:
        with suppress(UserError):  # Adding the row raises the same error, once the results are safe.
            for warning in history_warnings(Path(work.options.history_csv), results):
                log.warn(warning)
    results = replace(
        results,
        status="failed" if log.failures else "stopped" if _unfinished(session) else "complete",
        defaults_version=work.options.defaults_version,
        failures=log.failures,
        warnings=log.warnings,
        options=as_json(storable_options(work.applied.given.explicit())),
        started=log.began.isoformat(timespec="seconds"),
        seconds=(datetime.now(UTC) - log.began).total_seconds(),
        **about,
    )
    if isinstance(work, Plan):
        results.recipe = against_recipe(work, results)
    if folder:
        write_recipe(folder, work.applied, work.selection, results)
        _write_files(folder, results, session.samples())
    saved = results.to_json()
    log.emit(events.Finished(saved, str(folder) if folder else None))
    return saved


def _warn_of_missing_scores(results: Results, log: RunLog) -> None:
    for task in results.scored_tasks:
        if keys := [key for key in task.keys if task.values[key] is None]:
            log.warn(
                f"{task.name} has no score for {'; '.join(keys)}, which is not a finite number. "
                "samples.jsonl has each document's value."
            )


def _write_files(folder: Path, results: Results, samples: list[Sample]) -> None:
    _write_evalplus(folder, samples)
    write_csv(folder / SCORES_CSV, Table.of(results.scores(), CSV_COLUMNS))
    write_csv(folder / SAMPLES_CSV, samples_table(results, samples, with_documents=True))
    results.save(folder, samples)
    write_report(folder)


def _write_evalplus(folder: Path, samples: list[Sample]) -> None:
    """Writes each code task's sanitised programs, in the form that `evalplus.evaluate --samples` reads."""
    lines: dict[str, list[str]] = defaultdict(list)
    for sample in samples:
        task_id, programs = sample.get("details", {}).get("task_id"), sample["extracted"].get("sanitized")
        if task_id is not None and programs:
            lines[sample["task"]] += [json.dumps({"task_id": task_id, "solution": program}) for program in programs]
    for task, task_lines in lines.items():
        with replacing(folder / EVALPLUS_FILES.replace("*", re.sub(r"[^\w.-]", "_", task))) as file:
            file.writelines(line + "\n" for line in task_lines)
