"""A sweep: a run for each combination of some options' values, on a model that is loaded once."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from dllm_runner import events
from dllm_runner.engine.replicas.coordinator import coordinated
from dllm_runner.errors import UserError, did_you_mean
from dllm_runner.options import SPECS, Options, names_with
from dllm_runner.options.declaring import OFF, Trait
from dllm_runner.report.sweep_views import write_sweep_page
from dllm_runner.report.tradeoff import Setting, Values, label, summarise_sweep
from dllm_runner.run.plan import resuming
from dllm_runner.run.series import Caller, Point, Series, with_prompts_of, write_json
from dllm_runner.samplers.loading import load_sampler

SUMMARY, PAGE = "sweep.json", "sweep.html"
MOST_SETTINGS = 1000
VARIABLE = names_with(Trait.SWEEP)
_ARGUMENT = "sampler_args."
_THRESHOLDS = "threshold=0.9,0.7,0.5"


@coordinated
def sweep(
    options: Options,
    vary: Sequence[str],
    *,
    curves: Sequence[Sequence[str]] = (),
    y_max: float | None = None,
    plots: str | None = None,
    caller: Caller | None = None,
) -> dict[str, Any]:
    """Returns sweep.json as a dict.

    Each of `vary` is like "threshold=0.5,0.9". Each of `curves` is a sampler, followed by arguments like "count=2,4".
    `plots` is a format in which the plots are saved beside the page.
    """
    if not options.output:
        raise UserError("A sweep needs a folder for its runs. Pass --output.")
    if y_max is not None and not 1 < y_max <= 100:
        raise UserError(f"y_max is an accuracy in percent, above 1 and up to 100, not {y_max}.")
    if curves and (options.sampler or options.sampler_args):
        raise UserError("--curve names its own sampler and arguments. Leave --sampler and --sampler-args out.")
    if not (vary or curves):
        raise UserError("Nothing is varied. Pass --vary, as in --vary threshold=0.5,0.9, or --curve SAMPLER.")
    settings = _with_sampler_curves(vary, curves) if curves else _combinations(vary)
    series = _Sweep(options, caller or Caller(), settings, y_max, plots)
    series.check_all()
    return series.run(series.points)


class _Sweep(Series):
    def __init__(
        self, options: Options, caller: Caller, settings: list[Values], y_max: float | None, plots: str | None
    ) -> None:
        self._folder, self._y_max, self._plots = Path(str(options.output)).expanduser(), y_max, plots
        super().__init__(resuming(options, *self._folder.glob("*/")), caller)
        self._shown = _with_short_paths(_with_short_paths(settings, "adaptor"), "sampler")
        points = [
            Point(label(shown), _options_of(values, self.options, self._folder))
            for shown, values in zip(self._shown, settings, strict=True)
        ]
        self.points = _with_bases_prompted_alike(points)

    def check_all(self) -> None:
        """Refuses a mistake in any setting now, so that it does not show only after the other settings have run."""
        self.emit(events.Note(f"Checking all {len(self.points)} settings"))
        unloadable = {}
        for point in self.points:
            try:
                unloadable[point.label] = self.check(point)
            except UserError as error:
                raise UserError(f"With {point.label}: {error}") from error
        for setting, tasks in unloadable.items():
            for task, cause in tasks.items():
                # A task that fails under every setting is no setting's fault. It fails alone, as in any run.
                if not all(task in others for others in unloadable.values()):
                    raise UserError(f"With {setting}: {task} cannot load. {cause}")

    def write_summary(self, *, is_final: bool) -> dict[str, Any]:
        runs = [
            {
                "setting": point.label,
                "folder": point.folder.name,
                "status": self.statuses.get(point.label, "unfinished"),
            }
            for point in self.points
        ]
        scored = [
            Setting(values, point.folder)
            for values, point in zip(self._shown, self.points, strict=True)
            if point.label in self.statuses
        ]
        summary = super().write_summary(is_final=is_final) | {"runs": runs} | summarise_sweep(scored, self._y_max)
        write_json(self._folder / SUMMARY, summary)
        write_sweep_page(summary, self._folder / PAGE, self._plots if is_final else None)
        return summary


def _with_bases_prompted_alike(points: list[Point]) -> list[Point]:
    """Where adaptors are varied, the points without an adaptor get the prompts of the first adaptor."""
    tuned = next((point for point in points if point.options.adaptor), None)
    bases = [point for point in points if not point.options.adaptor]
    if not (tuned and bases):
        return points
    prompted = {point.label: point for point in with_prompts_of(tuned.options, bases)}
    return [prompted.get(point.label, point) for point in points]


def _with_sampler_curves(vary: Sequence[str], curves: Sequence[Sequence[str]]) -> list[Values]:
    """The settings of each sampler's curve, after those of plain decoding and of a few thresholds to compare with."""
    if any(text.startswith("sampler") for text in vary):
        raise UserError("--curve names the samplers and their arguments. Take them out of --vary.")
    thresholds = [text for text in vary if text.startswith("threshold")]
    vary = [text for text in vary if text not in thresholds]
    settings = _combinations(vary) + _combinations([*(thresholds or [_THRESHOLDS]), *vary])
    for sampler, *arguments in curves:
        default = load_sampler(sampler).declared.curve
        if default and not any("," in text or text.startswith(default.partition("=")[0]) for text in arguments):
            arguments.append(default)
        of_sampler = _combinations([*(_ARGUMENT + text for text in arguments), *vary])
        settings += [{"sampler": sampler, **values} for values in of_sampler]
    return list({_folder_name(values): values for values in settings}.values())


def _combinations(vary: Sequence[str]) -> list[Values]:
    """Every combination of the values that `vary` lists, still as text."""
    choices: dict[str, list[str]] = {}
    for text in vary:
        name, _, listed = text.partition("=")
        name, values = name.strip().replace("-", "_"), [value.strip() for value in listed.split(",")]
        if name == _ARGUMENT.rstrip("."):
            raise UserError("Vary one of the sampler's arguments at a time, as in sampler_args.count=1,2,4.")
        if name not in VARIABLE and not name.startswith(_ARGUMENT):
            advice = did_you_mean(name, VARIABLE) or f" Choose from {', '.join(VARIABLE)}."
            raise UserError(f"Cannot vary {name!r}.{advice}")
        if not all(values):
            raise UserError(f"{text!r} lacks a value. Write it as threshold=0.5,0.9, with `off` for no value.")
        parsed = values if name not in SPECS else [SPECS[name].parse(name, _as_option(name, value)) for value in values]
        if name in choices or len(set(map(repr, parsed))) < len(values):
            raise UserError(f"{text!r} repeats an option or a value. Name each once.")
        choices[name] = values
    if (count := math.prod(map(len, choices.values()))) > MOST_SETTINGS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_SETTINGS:,}. Vary less.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _options_of(setting: Values, options: Options, folder: Path) -> Options:
    values: dict[str, Any] = {name: _as_option(name, text) for name, text in setting.items() if name in SPECS}
    arguments = [f"{name.removeprefix(_ARGUMENT)}={text}" for name, text in setting.items() if name not in SPECS]
    is_plain = "sampler" in values and SPECS["sampler"].is_off(values["sampler"])
    values["sampler_args"] = None if is_plain else [options.sampler_args or {}, *arguments]
    return replace(options, **values, output=str(folder / _folder_name(setting)))


def _as_option(name: str, value: str) -> str | None:
    """A varied value in the form that its option takes. In a sweep, any option can be `off`, or equally `none`."""
    if SPECS[name].kind in ("switch", "choice") or value.lower() not in (OFF, "none"):
        return value
    return OFF if SPECS[name].is_off(OFF) else None


def _folder_name(setting: Values) -> str:
    """The name depends on this setting alone, so that a sweep over more values finds the runs of an earlier one."""

    def safe(value: str) -> str:
        if re.fullmatch(r"[\w.-]{1,32}", value):
            return value
        ending = re.sub(r"[^\w.-]", "_", Path(value).name)[-24:]
        return f"{ending}-{xxhash.xxh32_hexdigest(value.encode())}"

    return "+".join(f"{name}={safe(value)}" for name, value in sorted(setting.items())) or "plain"


def _with_short_paths(settings: list[Values], name: str) -> list[Values]:
    """For labels: cuts the paths that are one option's values to the fewest last parts that tell them apart."""
    paths = {values[name] for values in settings if name in values}
    for depth in range(1, max((len(Path(path).parts) for path in paths), default=0) + 1):
        ends = {path: "/".join(Path(path).parts[-depth:]) or path for path in paths}
        if len(set(ends.values())) == len(paths):
            return [{**values, name: ends[values[name]]} if name in values else values for values in settings]
    return settings
