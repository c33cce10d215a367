"""One job from start to end: read its form, run the evaluator, and leave the outcome on the job."""

import signal
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dllm_runner.errors import WORDED, Stopped, TaskError, UserError, explain
from dllm_runner.events import Note, Warned
from dllm_runner.plugin.base_run import BASE_FOLDER, BASE_NAME
from dllm_runner.plugin.job_input import JobInput, read_input
from dllm_runner.plugin.jobs import LabJob, open_job
from dllm_runner.plugin.labels import whose
from dllm_runner.plugin.monitor import Monitor
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.row import Pair, chips, settings_line, summary_line, whose_runs
from dllm_runner.plugin.scores import chart_table, details_table, row_scores, scores_table
from dllm_runner.plugin.training import with_training
from dllm_runner.plugin.workspace import Workspace
from dllm_runner.report.tables import write_csv
from dllm_runner.results import Results
from dllm_runner.results.secrecy import storable_options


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
    workspace, monitor = Workspace(), Monitor(job)
    try:
        with monitor:
            given = read_input(job.saved_form(), workspace, job.experiment, monitor)
            job.name_weights(whose(storable_options(given.options.given()).get("model"), given.options.adaptor))
            if not any(text.startswith("adaptor=") for text in given.vary):
                given = replace(given, options=with_training(workspace, given.options))
            monitor(Note("Starting the evaluator"))
            # This takes seconds to import, and a mistake in the form should not wait for it.
            from dllm_runner.plugin.job_series import evaluate_job

            summary = evaluate_job(given, job, workspace, monitor)
            status, base = summary["status"], given.folder / BASE_FOLDER
            baselines = {"the base": base} if given.with_base and base in monitor.written else {}
            baselines |= {f"job {name}": folder for name, folder in given.baselines.items()}
            pairs = list(_compare(given.folder, baselines, monitor)) if status == "complete" else []
    finally:
        # Only the runs that this job wrote. The folder may also hold results that an earlier job left.
        folders = dict.fromkeys(monitor.written)
        if runs := [replace(Results.load(folder), name=_run_name(folder, given)) for folder in folders]:
            own_runs = runs if given.is_series else runs[:1]
            pages = _attach(runs, whose_runs(own_runs), given.folder, job)
            workspace.keep_run(given.folder)

    if status == "stopped":
        raise Stopped
    if status == "failed":
        causes = [f"{label} is left out. {cause}" for label, cause in summary["failures"].items()]
        causes = causes or [f"{task}: {cause}" for run in runs for task, cause in run.failures.items()]
        raise TaskError(
            f"{'; '.join(causes[:3])}\nFinished answers are kept: mend the cause, and queue the task again."
        )
    if not given.is_series and not workspace.is_remote:
        for line in record_evaluation(runs, job.id, given.model, workspace, adaptor_view=job.has_foundation_tab):
            job.log(line)
    workspace.discard_run(given.folder)
    job.name_weights(whose_runs(own_runs))
    message = " ".join([summary_line(own_runs, pairs), *_remarks(given, runs, job)])
    job.log(message)
    job.log_pages(pages)
    job.complete(message, row_scores(runs), chips(runs))


def _compare(folder: Path, baselines: dict[str, Path], monitor: Monitor) -> Iterator[Pair]:
    from dllm_runner.report.comparison import compare  # Imports SciPy.
    from dllm_runner.report.comparison_views import verdict_lines, write_comparison_page

    for name, baseline in baselines.items():
        try:
            comparison = compare([baseline, folder], names=(name, whose_runs([Results.load(folder)])))
        except UserError as error:  # The job's own scores are still good.
            monitor(Warned(f"Cannot compare with {name}. {error}"))
            continue
        write_comparison_page(comparison, folder / f"comparison-with-{name.replace(' ', '-')}.html")
        for line in verdict_lines(comparison):
            monitor(Note(line))
        yield from comparison["comparisons"]


def _remarks(given: JobInput, runs: list[Results], job: LabJob) -> Iterator[str]:
    """The sentences that follow the scores in the job's row."""
    yield from job.warnings()
    if given.with_base and len(runs) == 1:
        yield "There is no adaptor to compare with the base."
    if given.settings:
        yield f"Settings: {settings_line(given.settings, runs)}."
    if count := len({warning for run in runs for warning in run.warnings} - {*job.warnings()}):
        yield f"The log has {count} warning{'s' * (count > 1)}."


def _run_name(folder: Path, given: JobInput) -> str:
    """What tells a run from the job's other runs: its step, its setting, or that it is the base."""
    if given.is_curve:
        return f"step={0 if folder.name == BASE_FOLDER else int(folder.name.removeprefix('checkpoint-'))}"
    return folder.name if given.vary else BASE_NAME if folder.name == BASE_FOLDER else ""


def _attach(runs: list[Results], weights: str, folder: Path, job: LabJob) -> list[str]:
    """Gives the job its tables, and the run's files as artifacts. Returns the paths of the pages among those."""
    with tempfile.TemporaryDirectory() as scratch:
        # The app shows the file's name above the chart. Its Compare refuses files whose columns differ, so the
        # weights get no column.
        chart, details, scores = (
            Path(scratch, f"{name}.csv") for name in (f"scores of {weights}", "details", "metrics")
        )
        write_csv(chart, chart_table(runs))
        write_csv(scores, scores_table(runs))
        write_csv(details, details_table(runs))
        job.show_tables(chart, details, scores)
    saved = [job.attach(path) for path in sorted(folder.glob("[!.]*"))]
    job.log(f"The run's files are this job's artifacts, in {saved[0].rpartition('/')[0]}")
    return [path for path in saved if path.endswith(".html")]


if __name__ == "__main__":
    # Opening the job rewrites its record, which a Stop at that moment would leave empty.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    opened = open_job()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    raise SystemExit(run_job(opened))
