"""One job from start to end: read its form, run the evaluator, and leave the outcome on the job."""

import signal
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

from dllm_runner.analysis.runs import Run, read_run
from dllm_runner.errors import WORDED, OtherRunError, Stopped, TaskError, UserError, explain
from dllm_runner.events import Note, Warned
from dllm_runner.options import Options
from dllm_runner.plugin.fields import name_fields
from dllm_runner.plugin.job_input import JobInput, read_input
from dllm_runner.plugin.jobs import LabJob, open_job
from dllm_runner.plugin.monitor import Monitor
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.scores import DETAIL_COLUMNS, SCORE_COLUMNS, detail_rows, row_scores, score_rows, summary_line
from dllm_runner.plugin.training import check_training
from dllm_runner.plugin.workspace import Workspace
from dllm_runner.report.csv_tables import write_csv


def run_job(job: LabJob) -> int:
    """Returns the exit status."""
    try:
        _run(job)
    except (Stopped, KeyboardInterrupt):
        job.mark_stopped()
    except Exception as error:
        if not isinstance(error, WORDED):
            job.log(traceback.format_exc().rstrip())
        job.fail(name_fields(explain(error)))
        return 2 if isinstance(error, UserError) else 1
    return 0


def _run(job: LabJob) -> None:
    workspace, monitor = Workspace(), Monitor(job)
    try:
        with monitor:
            given = read_input(job.saved_form(), workspace, job.experiment, monitor)
            status = _evaluate(given, job, workspace, monitor)
            if status == "complete":
                _compare(given, job, monitor)
    finally:
        # Only what this job wrote: until then, the folder's files are an earlier job's.
        if runs := [replace(read_run(folder), name=folder.name if given.vary else "") for folder in monitor.written]:
            _attach(runs, given.folder, job)
            workspace.keep_run(given.folder)

    if status == "stopped":
        raise Stopped
    if status == "failed":
        causes = [f"{task}: {cause}" for run in runs for task, cause in run.results["failures"].items()]
        raise TaskError(
            f"{'; '.join(causes[:3])}\nFinished answers are kept: mend the cause, and queue the task again."
        )
    if not given.vary and not workspace.is_remote:
        job.log(record_evaluation(runs[0], job.id, given.model_home, workspace.root / ".provenance.lock"))
    workspace.discard_run(given.folder)
    job.complete(summary_line(runs), row_scores(runs))


def _evaluate(given: JobInput, job: LabJob, workspace: Workspace, monitor: Monitor) -> str:
    """Returns the status of the run or the sweep."""
    monitor.expect(given.run_count)
    monitor(Note("Starting the evaluator"))
    # These take seconds to import, and a mistake in the form should not wait for them.
    from dllm_runner.report.sweep_views import sweep_lines
    from dllm_runner.run.evaluate import Check, run_evaluation
    from dllm_runner.run.sweep import sweep

    checks: list[Check] = [lambda _: job.warnings(), partial(check_training, workspace, given.options)]

    def start(options: Options) -> str:
        if not given.vary:
            return run_evaluation(options, listeners=[monitor], cancel=monitor.cancel, checks=checks)["status"]
        summary = sweep(
            options, given.vary, y_max=given.y_max, listeners=[monitor], cancel=monitor.cancel, checks=checks
        )
        for line in sweep_lines(summary):
            monitor(Note(line))
        return summary["status"]

    try:
        return start(given.options)
    except OtherRunError:
        monitor.expect(given.run_count)
        monitor(Note("The weights or the tasks changed since this job was left unfinished, so it starts afresh."))
        return start(replace(given.options, overwrite=True))


def _compare(given: JobInput, job: LabJob, monitor: Monitor) -> None:
    from dllm_runner.analysis.comparison import compare  # Imports SciPy.
    from dllm_runner.report.comparison_views import verdict_lines, write_comparison_page

    for name, folder in given.baselines.items():
        try:
            comparison = compare([folder, given.folder], names=(f"job {name}", f"job {job.id[:8]}"))
        except UserError as error:  # The job's own scores are still good.
            monitor(Warned(f"Cannot compare with job {name}. {error}"))
            continue
        write_comparison_page(comparison, given.folder / f"comparison-with-job-{name}.html")
        for line in verdict_lines(comparison):
            monitor(Note(line))


def _attach(runs: list[Run], folder: Path, job: LabJob) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        scores, details = Path(scratch, "metrics.csv"), Path(scratch, "details.csv")
        write_csv(scores, SCORE_COLUMNS, (row for run in runs for row in score_rows(run)))
        write_csv(details, DETAIL_COLUMNS, (row for run in runs for row in detail_rows(run)))
        job.show_tables(scores, details)
    saved = [job.attach(path) for path in sorted(folder.glob("[!.]*"))]
    job.log(f"The report and the run's other files are this job's artifacts, in {saved[0].rpartition('/')[0]}")


if __name__ == "__main__":
    # Opening the job rewrites its record, which a Stop at that moment would leave empty.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    opened = open_job()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    raise SystemExit(run_job(opened))
