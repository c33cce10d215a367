"""A sweep: a run for each combination of some options' values, on a model that is loaded once."""

import itertools
import json
import math
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner import events
from dllm_runner.analysis.tradeoff import Setting, label, tradeoffs
from dllm_runner.atomic import replacing
from dllm_runner.distributed.coordinator import coordinated
from dllm_runner.errors import Stopped, UserError, did_you_mean
from dllm_runner.lm_eval_internals import quiet_lm_eval
from dllm_runner.log import RunLog
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.option_types import OFF, Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.report.pages import write_page
from dllm_runner.report.sweep_views import sweep_blocks
from dllm_runner.run.evaluate import Check, run_evaluation
from dllm_runner.run.finish import open_log
from dllm_runner.run.plan import make_plan

FORMAT_VERSION = 1
MOST_SETTINGS = 1000
VARIABLE = names_with(Trait.SWEEP)


@coordinated
def sweep(
    options: Options,
    vary: Sequence[str],
    *,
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
    combinations = _combinations(vary)
    runs = [_options_of(values, options, folder) for values in combinations]
    settings = [
        Setting(values, Path(str(run.output))) for values, run in zip(_shortened(combinations), runs, strict=True)
    ]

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


def _combinations(vary: Sequence[str]) -> list[dict[str, str]]:
    choices: dict[str, list[str]] = {}
    for text in vary:
        name, _, listed = text.partition("=")
        name, values = name.strip().replace("-", "_"), [value.strip() for value in listed.split(",")]
        if name not in VARIABLE:
            advice = did_you_mean(name, VARIABLE) or f" Choose from {', '.join(VARIABLE)}."
            raise UserError(f"Cannot vary {name!r}.{advice}")
        if not all(values):
            raise UserError(f"{text!r} lacks a value. Write it as threshold=0.5,0.9, with `off` for no value.")
        if name in choices or len({repr(SPECS[name].parse(name, _spelled(name, value))) for value in values}) < len(
            values
        ):
            raise UserError(f"{text!r} repeats an option or a value. Name each once.")
        choices[name] = values
    if not choices:
        raise UserError("Nothing is varied. Pass --vary, as in --vary threshold=0.5,0.9.")
    if (count := math.prod(map(len, choices.values()))) > MOST_SETTINGS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_SETTINGS:,}. Vary less.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _spelled(name: str, value: str) -> str | None:
    """A value as its option takes it. In a sweep, `none` also means `off`, and any option may be off."""
    if SPECS[name].kind in ("switch", "choice") or value.lower() not in (OFF, "none"):
        return value
    return OFF if SPECS[name].is_off(OFF) else None


def _folder_name(values: dict[str, str]) -> str:
    """The same whatever else is swept, so that a wider sweep reuses a narrower one's runs."""

    def safe(value: str) -> str:
        if re.fullmatch(r"[\w.-]{1,32}", value):
            return value
        ending = re.sub(r"[^\w.-]", "_", Path(value).name)[-24:]
        return f"{ending}-{xxhash.xxh32_hexdigest(value.encode())}"

    return "+".join(f"{name}={safe(value)}" for name, value in sorted(values.items()))


def _shortened(combinations: list[dict[str, str]]) -> list[dict[str, str]]:
    """For labels: each adaptor by as little of the end of its path as tells them all apart."""
    paths = {values["adaptor"] for values in combinations if "adaptor" in values}
    for depth in range(1, max((len(Path(path).parts) for path in paths), default=0) + 1):
        names = {path: "/".join(Path(path).parts[-depth:]) or path for path in paths}
        if len(set(names.values())) == len(paths):
            return [values | {"adaptor": names[values["adaptor"]]} for values in combinations]
    return combinations


def _options_of(texts: dict[str, str], options: Options, folder: Path) -> Options:
    values: dict[str, Any] = {name: _spelled(name, text) for name, text in texts.items()}
    return replace(options, **values, output=str(folder / _folder_name(texts)))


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
                check_weights(plan.checkpoint)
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
    title = f"Sweep of {' and '.join(settings[0].values)}"
    write_page(folder / "sweep.html", "page.html", title=title, blocks=sweep_blocks(summary, plot=True))
    return summary
