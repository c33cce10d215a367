"""What evaluating and scoring share: the log, and the way from prepared tasks to results.json."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dllm_runner import events, user_files
from dllm_runner.analysis.scores import metrics_of
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import Stopped, TaskError, explain
from dllm_runner.journal import FORMAT_VERSION
from dllm_runner.lm_eval_internals import compiling_templates_once, quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.options import Options
from dllm_runner.recipes.reproduction import against_recipe
from dllm_runner.recipes.suites import add_summaries
from dllm_runner.recipes.writing import write_recipe
from dllm_runner.report.console import console_listener
from dllm_runner.run.closed_pipes import ignoring_closed_pipes
from dllm_runner.run.folder import write_results
from dllm_runner.run.plan import Plan
from dllm_runner.run.session import Session
from dllm_runner.run.summary import summarise
from dllm_runner.scoring.scorer import as_json
from dllm_runner.secrecy import storable_options


@contextmanager
def open_log(options: Options, listeners: Iterable[events.Listener]) -> Iterator[RunLog]:
    """A log that reaches the console too, and takes in lm-eval's warnings."""
    with ExitStack() as stack:
        stack.enter_context(ignoring_closed_pipes())
        console = [stack.enter_context(console_listener())] if options.show_progress else []
        log = RunLog([*console, *listeners], fail_on_error=options.fail_on_error)
        stack.enter_context(log.taking_warnings_of(user_files.logger))
        with quiet_lm_eval(log.warn), compiling_templates_once():  # Scoring replies again renders templates too.
            yield log


def run_and_finish(
    session: Session,
    about: dict[str, Any],
    folder: Path | None,
    open_runner: Callable[[], Runner] | None = None,
    cancel: threading.Event | None = None,
) -> dict[str, Any]:
    """Returns results.json, which is written however the session ends. `about` has the model and environment."""
    try:
        session.run(open_runner, cancel or threading.Event())
    except (Exception, KeyboardInterrupt) as error:
        _finish(session, about, folder, error)
        raise
    results = _finish(session, about, folder, None)
    session.log.raise_if_asked()
    return results


def _finish(
    session: Session, about: dict[str, Any], folder: Path | None, error: BaseException | None
) -> dict[str, Any]:
    work, log, options = session.work, session.log, session.work.applied.given
    unfinished = [name for name, tally in session.tallies.items() if not tally.complete]
    if error and not isinstance(error, KeyboardInterrupt | Stopped | TaskError):
        log.failures |= dict.fromkeys(unfinished, explain(error))
    summary = summarise(session.tallies, work.selection.groups, log.record_failure)
    _warn_of_missing_scores(summary, log)
    left_out = any(count["effective"] < count["original"] for count in summary["n-samples"].values())
    tasks = [tally.prepared for tally in session.tallies.values()]
    results = {
        "format_version": FORMAT_VERSION,
        "status": "failed" if log.failures else "stopped" if unfinished else "complete",
        "partial": left_out or bool(log.failures),
        **summary,
        "origins": {task.name: task.origins for task in tasks},
        "reasons": {task.name: task.reasons for task in tasks},
        "defaults_version": work.options.defaults_version,
        "failures": log.failures,
        "warnings": log.warnings,
        **about,
        "options": as_json(storable_options(options.explicit())),
        "started": log.began.isoformat(timespec="seconds"),
        "seconds": (datetime.now(UTC) - log.began).total_seconds(),
    }
    add_summaries(results, work.applied.names)
    results["recipe"] = None
    if isinstance(work, Plan):
        results["recipe"] = against_recipe(work.applied, work.tasks, work.settings_under, results)
    if folder:
        write_recipe(folder, work.applied, work.selection, results)
        write_results(folder, results, session.samples())
    log.emit(events.Finished(results, str(folder) if folder else None))
    return results


def _warn_of_missing_scores(summary: dict[str, Any], log: RunLog) -> None:
    for task, scores in summary["results"].items():
        if keys := [key for key in metrics_of(summary, task) if scores[key] is None]:
            log.warn(
                f"{task} has no score for {'; '.join(keys)}, which is not a finite number. "
                "samples.jsonl has each document's value."
            )
