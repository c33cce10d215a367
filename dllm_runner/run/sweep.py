"""A sweep: a run for each combination of some options' values, on a model that is loaded once."""

import itertools
import json
import math
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner import events
from dllm_runner.analysis.tradeoff import Setting, label, tradeoffs
from dllm_runner.atomic import replacing
from dllm_runner.diffusion.sampler import Sampling
from dllm_runner.distributed.coordinator import coordinated
from dllm_runner.errors import Stopped, UserError, did_you_mean
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.loading import Loader, check_weights
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.prompts.settings import resolve_sampling
from dllm_runner.recipes.applying import apply_recipe
from dllm_runner.report.pages import write_page
from dllm_runner.report.plain_text import printable
from dllm_runner.report.sweep_views import sweep_blocks
from dllm_runner.run.evaluate import Check, run_evaluation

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
    runs = [_options_of(values, options, folder / _folder_name(values)) for values in combinations]
    settings = [
        Setting(values, Path(str(run.output))) for values, run in zip(_shortened(combinations), runs, strict=True)
    ]
    _check_all(runs)

    loader = Loader(keep_base=True)
    statuses: list[str] = []
    try:
        for number, (setting, run) in enumerate(zip(settings, runs, strict=True), start=1):
            note = events.Note(f"Setting {number} of {len(settings)}: {label(setting.values)}")
            if options.show_progress:
                print(printable(note.text), flush=True)
            for listener in listeners:
                listener(note)
            own_checks: list[Check] = [partial(_check_off_is_off, setting.values), *checks]
            results = run_evaluation(run, listeners=listeners, cancel=cancel, checks=own_checks, loader=loader)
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
        if name in choices or len({_parse(name, value) for value in values}) < len(values):
            raise UserError(f"{text!r} repeats an option or a value. Name each once.")
        choices[name] = values
    if not choices:
        raise UserError("Nothing is varied. Pass --vary, as in --vary threshold=0.5,0.9.")
    if (count := math.prod(map(len, choices.values()))) > MOST_SETTINGS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_SETTINGS:,}. Vary less.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _parse(name: str, value: str) -> Any:
    if SPECS[name].kind not in ("switch", "choice") and value.lower() in ("off", "none"):
        return None
    return SPECS[name].parse(name, value)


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
    values = {name: _parse(name, text) for name, text in texts.items()}
    run = replace(options, **values, output=str(folder))
    applied = apply_recipe(run)
    from_recipe = applied.recipe.options.keys() | {name for e in applied.entries.values() for name in e.options}
    for name in from_recipe & {name for name, value in values.items() if value is None}:
        if name != "adaptor" or applied.options.adaptor:
            raise UserError(f"{name} cannot be off, as the recipe sets it. Give it a value, or edit the recipe.")
    return run


def _check_all(runs: list[Options]) -> None:
    """A mistake in the last setting should not wait for the others to finish."""
    checkpoints: dict[str | None, Checkpoint] = {}
    for run in runs:
        if run.adaptor not in checkpoints:
            checkpoints[run.adaptor] = open_checkpoint(apply_recipe(run).options)
            check_weights(checkpoints[run.adaptor])
        resolve_sampling(run, {}, checkpoints[run.adaptor].family)


def _check_off_is_off(texts: Mapping[str, str], started: events.Started) -> list[str]:
    """A task's own settings are known only once it is loaded."""
    for name in (
        name for name in names_with(Trait.SWITCHES_OFF) if name in texts and _parse(name, texts[name]) is None
    ):
        for task, settings in started.settings.items():
            if settings.get(name) not in (None, getattr(Sampling, name)):
                raise UserError(
                    f"{name} cannot be off, as {task} sets it to {settings[name]}. Give it a value, or edit the task."
                )
    return []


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
