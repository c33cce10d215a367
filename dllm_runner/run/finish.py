"""Ending a run, however it went: results.json, the other files, and the last event."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.analysis.scores import metrics_of
from dllm_runner.errors import Stopped, TaskError, explain, redact
from dllm_runner.journal import FORMAT_VERSION
from dllm_runner.log import RunLog
from dllm_runner.options import Options
from dllm_runner.run.folder import write_results
from dllm_runner.run.session import Session
from dllm_runner.run.summary import summarise
from dllm_runner.scoring.scorer import as_json
from dllm_runner.tasks.catalog.selection import Selection


def finish_run(
    session: Session,
    selection: Selection,
    options: Options,
    about: dict[str, Any],
    log: RunLog,
    folder: Path | None,
    error: BaseException | None,
    extend: Callable[[dict[str, Any], Path | None], None] | None = None,
) -> dict[str, Any]:
    """`about` has the model, adaptor and environment. `error` is what cut the session short, if anything did."""
    unfinished = [name for name, tally in session.tallies.items() if not tally.complete]
    if error and not isinstance(error, KeyboardInterrupt | Stopped | TaskError):
        log.failures |= dict.fromkeys(unfinished, explain(error))
    summary = summarise(session.tallies, selection.groups, log.record_failure)
    _warn_of_missing_scores(summary, log)
    left_out = any(count["effective"] < count["original"] for count in summary["n-samples"].values())
    results = {
        "format_version": FORMAT_VERSION,
        "status": "failed" if log.failures else "stopped" if unfinished else "complete",
        "partial": left_out or bool(log.failures),
        **summary,
        "failures": log.failures,
        "warnings": log.warnings,
        **about,
        "options": as_json(options.given() | ({"judge_url": redact(options.judge_url)} if options.judge_url else {})),
        "started": log.began.isoformat(timespec="seconds"),
        "seconds": (datetime.now(UTC) - log.began).total_seconds(),
    }
    if extend:
        extend(results, folder)
    if folder:
        samples = [scored.sample for tally in session.tallies.values() for scored in tally.in_order()]
        write_results(folder, results, samples)
    log.emit(events.Finished(results, str(folder) if folder else None))
    if not error:
        log.raise_if_asked()
    return results


def _warn_of_missing_scores(summary: dict[str, Any], log: RunLog) -> None:
    for task, scores in summary["results"].items():
        if keys := [key for key in metrics_of(summary, task) if scores[key] is None]:
            log.warn(
                f"{task} has no score for {'; '.join(keys)}, which is not a finite number. "
                "samples.jsonl has each document's value."
            )
