"""One job from start to end: read its form, run the evaluator, and leave the outcome on the job."""

import signal
import traceback
from collections.abc import Iterator
from dataclasses import replace

from dllm_runner.errors import WORDED, Stopped, TaskError, UserError, explain
from dllm_runner.plugin.attachments import Attachments
from dllm_runner.plugin.charts import Points, chips
from dllm_runner.plugin.comparing import Comparisons, compare_with
from dllm_runner.plugin.job_input import JobInput, read_input
from dllm_runner.plugin.jobs import LabJob, open_job
from dllm_runner.plugin.monitor import Monitor
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.row import scores_line, series_line, settings_line
from dllm_runner.plugin.scores import row_scores
from dllm_runner.plugin.series import Summary, series_points
from dllm_runner.plugin.training import with_training
from dllm_runner.plugin.workspace import Workspace
from dllm_runner.results import Results


def run_job(job: LabJob) -> int:
    """Returns the exit status."""
    try:
        _run(job)
    except (Stopped, KeyboardInterrupt):
        job.mark_stopped()
    except Exception as error:
        if not isinstance(error, WORDED):
            job.log(traceback.format_exc().rstrip())
        job.fail(explain(error))
        return 2 if isinstance(error, UserError) else 1
    return 0


def _run(job: LabJob) -> None:
    workspace = Workspace()
    given = read_input(job.saved_form(), workspace, job.experiment, job.log)
    job.describe(given.weights(), given.tasks, settings_line(given.settings))
    job.log("Starting the evaluator")
    if not given.varied & {"model", "adaptor"}:
        given = replace(given, options=with_training(workspace, given.options))
    if given.is_dry_run:
        _dry_run(given, job)
    else:
        _evaluate(given, job, workspace)


def _dry_run(given: JobInput, job: LabJob) -> None:
    from dllm_runner.run.dry_run import dry_run  # Imports torch.

    estimates = []

    def write(line: str) -> None:
        job.log(line)
        if line.startswith(("Time", "Peak memory")):
            estimates.append(line)

    if not dry_run(given.options, write):
        raise TaskError("The dry run could not load every task. The log says why.")
    if given.is_series or given.with_base:
        estimates.append("That is for one run, and this job would have several.")
    job.complete(" ".join([f"{given.weights()}: a dry run of {given.tasks}, with no score.", *estimates]), {}, {})


def _evaluate(given: JobInput, job: LabJob, workspace: Workspace) -> None:
    from dllm_runner.plugin.job_series import evaluate_job  # Imports torch.

    attachments, comparisons = Attachments(job, given), Comparisons()
    points: Points = {}
    try:
        with Monitor(job, while_stopping=attachments.update) as monitor:
            summary = evaluate_job(given, job, workspace, monitor)
            runs = attachments.runs()
            points = series_points(summary, runs)
            if summary["status"] == "complete" and not given.is_series:
                baselines = {"the base": runs[1].folder} if len(runs) > 1 else {}
                baselines |= {f"job {name}": folder for name, folder in given.baselines.items()}
                comparisons = compare_with(runs[0], baselines, monitor)
    finally:
        attachments.update(points)
        if paths := list(attachments.saved.values()):
            job.log(f"The run's files are this job's artifacts, in {paths[0].rpartition('/')[0]}")
            workspace.keep_run(given.folder)
    _raise_unless_complete(summary, runs)

    if not given.is_series and not workspace.is_remote:
        for line in record_evaluation(runs, job.id, given.model, workspace, adaptor_view=job.has_foundation_tab):
            job.log(line)
    workspace.discard_run(given.folder)
    settings = settings_line(given.settings, runs)
    job.describe(given.weights(runs), given.tasks, settings)
    scores = series_line(points) if points else scores_line(runs[0], comparisons.pairs)
    message = " ".join([f"{given.weights(runs)}: {scores}", *_remarks(given, runs, comparisons, settings, job)])
    job.log(message)
    job.log_pages([path for path in paths if path.endswith(".html")])
    # 0.40's row shows only the first score, which for a series should be the best.
    best = {point.name for own in list(points.values())[:1] for point in own if point.role == "best"}
    shown = {label: round(bar.score.value or 0.0, 5) for label, bar in chips(runs, points).items()}
    job.complete(message, row_scores(sorted(runs, key=lambda run: run.name not in best)), shown)


def _raise_unless_complete(summary: Summary, runs: list[Results]) -> None:
    if summary["status"] == "stopped":
        raise Stopped
    if summary["status"] == "failed":
        causes = [f"{label} is left out. {cause}" for label, cause in summary["failures"].items()]
        causes = causes or [f"{task}: {cause}" for run in runs for task, cause in run.failures.items()]
        raise TaskError(f"{'; '.join(causes[:3])}\nFinished answers are kept: fix the cause, and queue the task again.")


def _remarks(
    given: JobInput, runs: list[Results], comparisons: Comparisons, settings: str, job: LabJob
) -> Iterator[str]:
    """The sentences that follow the scores on the job's row."""
    yield from comparisons.remarks
    yield from job.warnings()
    if given.with_base and len(runs) == 1:
        yield "There is no adaptor to compare with the base."
    if settings:
        yield f"Settings: {settings}."
    if count := len({warning for run in runs for warning in run.warnings} - {*job.warnings()} | comparisons.warnings):
        yield f"The log has {count} warning{'s' * (count > 1)}."


if __name__ == "__main__":
    # Opening the job rewrites its record, which a Stop at that moment would leave empty.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    opened = open_job()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    raise SystemExit(run_job(opened))
