"""A sweep: a run for each combination of some options' values, on a model that is loaded once."""

import itertools
import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dllm_runner import events
from dllm_runner.analysis.tradeoff import Setting, label, tradeoffs
from dllm_runner.atomic import replacing
from dllm_runner.distributed.coordinator import coordinated
from dllm_runner.errors import Stopped, UserError
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.report.sweep_views import write_sweep_page
from dllm_runner.run.evaluate import Check, run_evaluation
from dllm_runner.run.finish import open_log
from dllm_runner.run.plan import make_plan, resuming
from dllm_runner.run.series import with_prompts_of
from dllm_runner.run.sweep_settings import options_of, settings_of, shortened

FORMAT_VERSION = 1


@coordinated
def sweep(
    options: Options,
    vary: Sequence[str],
    *,
    curves: Sequence[Sequence[str]] = (),
    y_max: float | None = None,
    listeners: Iterable[events.Listener] = (),
    cancel: threading.Event | None = None,
    checks: Sequence[Check] = (),
) -> dict[str, Any]:
    """Returns sweep.json as a dict. Each of `vary` is like "threshold=0.5,0.9". Listeners hear every run in turn."""
    if not options.output:
        raise UserError("A sweep needs a folder for its runs. Pass --output.")
    if y_max is not None and not 1 < y_max <= 100:
        raise UserError(f"y_max is an accuracy in percent, above 1 and up to 100, not {y_max}.")
    folder, listeners = Path(options.output).expanduser(), list(listeners)
    if curves and (options.sampler or options.sampler_args):
        raise UserError("--curve names its own sampler and arguments. Leave --sampler and --sampler-args out.")
    combinations = settings_of(vary, curves)
    labels = shortened(shortened(combinations, "adaptor"), "sampler")
    options = resuming(options, *folder.glob("*/"))
    runs = _with_bases_alike([options_of(values, options, folder) for values in combinations])
    settings = [Setting(values, Path(str(run.output))) for values, run in zip(labels, runs, strict=True)]

    def note(text: str) -> None:
        with open_log(options, listeners) as log:
            log.note(text)

    note(f"Checking all {len(runs)} settings")
    _check_all(settings, runs, cancel or threading.Event())

    loader = Loader(keep_base=True)
    statuses: list[str] = []
    try:
        for number, (setting, run) in enumerate(zip(settings, runs, strict=True), start=1):
            note(f"Setting {number} of {len(settings)}: {label(setting.values)}")
            results = run_evaluation(run, listeners=listeners, cancel=cancel, checks=checks, loader=loader)
            statuses.append(results["status"])
            if statuses[-1] == "stopped":
                break
    except Stopped:  # Between two runs.
        if not statuses:
            raise
    finally:
        if statuses:  # Whatever went wrong, what was finished is written.
            summary = _finish(folder, settings, statuses, y_max)
    return summary


def _with_bases_alike(runs: list[Options]) -> list[Options]:
    """Where adaptors are varied, the runs without one get the prompts of the first."""
    tuned, bases = next((run for run in runs if run.adaptor), None), [run for run in runs if not run.adaptor]
    if not (tuned and bases):
        return runs
    alike = iter(with_prompts_of(tuned, bases))
    return [run if run.adaptor else next(alike) for run in runs]


def _check_all(settings: list[Setting], runs: list[Options], cancel: threading.Event) -> None:
    """Plans each run on its first documents, so that a mistake in the last does not wait for the others to finish."""
    failures, checked = [], set()
    for setting, run in zip(settings, runs, strict=True):
        log = RunLog([], fail_on_error=run.fail_on_error)
        try:
            with quiet_lm_eval(log.warn):
                plan = make_plan(replace(run, limit=1, max_samples=None), log, cancel)
            if plan.options.adaptor not in checked:
                checked.add(plan.options.adaptor)
                plan.model.check_weights(log)
        except UserError as error:
            raise UserError(f"With {label(setting.values)}: {error}") from error
        failures.append(log.failures)
    # A task that fails whatever the setting fails alone, as in any run.
    for setting, failed in zip(settings, failures, strict=True):
        for task, cause in failed.items():
            if not all(task in other for other in failures):
                raise UserError(f"With {label(setting.values)}: {task} cannot load. {cause}")


def _finish(folder: Path, settings: list[Setting], statuses: list[str], y_max: float | None) -> dict[str, Any]:
    runs = [
        {"setting": label(setting.values), "folder": setting.folder.name, "status": status}
        for setting, status in zip(settings, itertools.chain(statuses, itertools.repeat("unfinished")), strict=False)
    ]
    stopped = "stopped" in statuses or len(statuses) < len(settings)
    summary = {
        "format_version": FORMAT_VERSION,
        "status": "failed" if "failed" in statuses else "stopped" if stopped else "complete",
        "runs": runs,
        "tasks": tradeoffs(settings[: len(statuses)], y_max),
    }
    with replacing(folder / "sweep.json") as file:
        file.write(json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    write_sweep_page(summary, folder / "sweep.html")
    return summary
