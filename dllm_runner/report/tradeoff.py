"""What a sweep's runs say about accuracy against speed. docs/comparing.md describes the result."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from dllm_runner.options import names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.report.ranking import AS_GOOD, Standing, has_finished, headline_metrics, is_undecided, rank
from dllm_runner.report.run_sets import saved_series
from dllm_runner.report.speed import time_caveats
from dllm_runner.report.statistics import grouped
from dllm_runner.results import Results, Scale, TaskResults

Varied = Mapping[str, str]  # One setting of a sweep: the value of each varied option, as text.
PointJson = dict[str, Any]  # One of a task's `points` or `over_seeds` in sweep.json.

PLAIN = "plain"
AUP_ALPHA = 3.0
AUP_CUT_OFF = 5.0  # AUP leaves out a setting whose accuracy is this many points below the least parallel one's.

_COSTS = ("passes_per_request", "tokens_per_forward", "seconds")
_SAMPLER_ARGUMENT = "sampler_args"


class Setting(NamedTuple):
    values: Varied
    folder: Path


class PlotPlace(NamedTuple):
    """Where a setting lies in a sweep's plots."""

    curve: str
    position: str  # The values that change along the curve.


def label(values: Varied) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or PLAIN


def short_label(setting: str) -> str:
    """Shortens `sampler=klass sampler_args.conf_threshold=0.6` to `klass conf_threshold=0.6`."""
    return re.sub(r"(?<!\S)(sampler_args\.|sampler=(?!off\b|none\b))", "", setting)


def read_sweep(folder: Path) -> dict[str, Any] | None:
    """A sweep's summary, or None if the folder holds no sweep.

    It is worked out again from the runs, since an earlier release's sweep.json holds less.
    """
    if not (saved := saved_series(folder / "sweep.json")):
        return None
    values = {point["setting"]: point["values"] for found in saved["tasks"].values() for point in found["points"]}
    settings = [
        Setting(values[run["setting"]], folder / run["folder"]) for run in saved["runs"] if run["setting"] in values
    ]
    y_maxes = {found["y_max"] for found in saved["tasks"].values()} - {None}  # There is just one if the user set it.
    return saved | summarise_sweep(settings, y_maxes.pop() if len(y_maxes) == 1 else None)


def summarise_sweep(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """The parts of sweep.json that follow from its runs."""
    weights = (" + ".join(filter(None, Results.load(setting.folder).weights)) for setting in settings)
    return {"weights": list(dict.fromkeys(weights)), "tasks": tradeoffs(settings, y_max)}


def tradeoffs(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """By task: the settings' scores, costs and ranks. A run counts only for the tasks that it finished.

    Where both the model and a method are varied, each model's settings are also ranked among themselves.
    """
    runs = [replace(Results.load(folder), varied=dict(values)) for values, folder in settings]
    by_model = grouped(
        (run.varied["model"], replace(run, varied=_without(run.varied, "model")))
        for run in runs
        if "model" in run.varied
    )
    has_methods = any(run.varied.keys() - {"model", "seed"} for run in runs)
    found = {}
    for task, metric in headline_metrics(runs).items():
        if overall := _tradeoff(runs, task, metric, y_max):
            found[task] = overall
            if by_model and has_methods:
                each = {model: _tradeoff(own, task, metric, overall["y_max"]) for model, own in by_model.items()}
                overall["by_model"] = {model: own for model, own in each.items() if own}
    return found


def _point(values: Varied, place: PlotPlace, task: TaskResults, metric: str, *, varies_decoding: bool) -> PointJson:
    score, cost = task.score(metric), task.mean_cost or {}
    return {
        "setting": label(values),
        "values": dict(values),
        **place._asdict(),
        "score": score.value,
        "interval": score.interval and list(score.interval),
        "marks": list(score.marks),
        "passes_per_request": cost.get("passes_per_request"),
        "tokens_per_forward": cost.get("tokens_per_forward"),
        "seconds": cost.get("seconds", 0.0),
        "plain": varies_decoding and _decodes_plainly(values, task),
    }


def _decodes_plainly(values: Varied, task: TaskResults) -> bool:
    """The resolved settings count too, since the task or the whole sweep may set a sampler or a threshold."""
    shortcuts = {"sampler", *set(names_with(Trait.PARALLELISM)).intersection(names_with(Trait.APPROXIMATE))}
    are_off = all(value.lower() in ("off", "none") for name, value in values.items() if _is_of_decoding(name))
    return are_off and all(subtask.settings.get(name) is None for subtask in task.subtasks for name in shortcuts)


def _tradeoff(all_runs: list[Results], task: str, metric: str, y_max: float | None) -> dict[str, Any] | None:
    """One task's part of sweep.json. Runs that differ only in seed are averaged, and only those means are ranked."""
    runs = {label(run.varied): run for run in all_runs if has_finished(run, task, metric)}
    if not runs:
        return None
    varied = {name for run in all_runs for name in run.varied}
    points = [
        _point(run.varied, place, run.task(task), metric, varies_decoding=any(map(_is_of_decoding, varied)))
        for run, place in zip(all_runs, places([run.varied for run in all_runs]), strict=True)
        if label(run.varied) in runs
    ]
    scale = Scale.common(run.task(task).score(metric).scale for run in runs.values())
    found: dict[str, Any] = {"metric": metric, "scale": scale.value, "points": points}
    found["time_caveats"] = time_caveats({name: [run.task(task)] for name, run in runs.items()}, varied)
    groups = list(grouped((label(_without(point["values"], "seed")), point) for point in points).values())
    ranked = points
    if "seed" in varied:
        ranked = found["over_seeds"] = _means_over_seeds(groups)
        for point in (*points, *ranked):
            point |= Standing("not ranked", None).as_json()
        if len(ranked) == 1:
            return found | {"best": None, "fastest_within_noise": None} | _areas([], y_max)
    candidates = [[runs[point["setting"]] for point in group] for group in groups]
    return found | _rank(ranked, candidates, task, metric) | _areas(ranked if scale is Scale.SHARE else [], y_max)


def _without(values: Varied, option: str) -> dict[str, str]:
    return {name: value for name, value in values.items() if name != option}


def _means_over_seeds(groups: list[list[PointJson]]) -> list[PointJson]:
    """A point for each group of runs that differ only in seed."""
    settings = [_without(group[0]["values"], "seed") for group in groups]
    means = []
    for group, values, place in zip(groups, settings, places(settings), strict=True):
        scores = [point["score"] for point in group]
        costs = {key: [point[key] for point in group] for key in _COSTS}
        means.append(
            {
                "setting": label(values),
                "values": values,
                **place._asdict(),
                "seeds": [point["values"].get("seed") for point in group],
                "score": fmean(scores),
                "deviation": stdev(scores) if len(scores) > 1 else None,
                "marks": list(dict.fromkeys(mark for point in group for mark in point["marks"])),
                "plain": group[0]["plain"],
                **{key: None if None in figures else fmean(figures) for key, figures in costs.items()},
            }
        )
    return means


def _rank(points: list[PointJson], candidates: list[list[Results]], task: str, metric: str) -> dict[str, Any]:
    """Adds to each point its verdict against the best. Returns the best setting, and the fastest within its noise."""
    standings = rank(candidates, task, metric, costs=[point["seconds"] for point in points])
    for point, standing in zip(points, standings, strict=True):
        point |= standing.as_json()
    best = next(point for point in points if point["verdict"] == "best")
    if is_undecided([standing.verdict for standing in standings]):
        return {"best": best["setting"], "fastest_within_noise": None}
    fastest = min((point for point in points if point["verdict"] in AS_GOOD), key=lambda point: point["seconds"])
    return {"best": best["setting"], "fastest_within_noise": fastest["setting"]}


def places(settings: Sequence[Varied]) -> list[PlotPlace]:
    """Sorts a sweep's settings into curves.

    A curve runs along a sampler's own argument, or else along the options that set the tokens per pass. The settings
    need not all vary the same options, since each sampler has its own arguments.
    """
    kinds = grouped((_kind(values), values) for values in settings)
    vary_same_options = len({names for names, _ in kinds}) == 1
    has_axis = any(_is_axis(name) for values in settings for name in values)
    found = []
    for values in settings:
        axis = _axis(kinds[_kind(values)])
        if not has_axis and vary_same_options:
            axis = [name for name in values if name not in ("model", "adaptor", "sampler")][:1]
        words = [f"{name}={value}" for name, value in values.items() if name not in axis]
        if not vary_same_options and "sampler" not in values:
            words.insert(0, " ".join(axis) or PLAIN)
        found.append(PlotPlace(" ".join(words) or "all", " ".join(values[name] for name in axis)))
    return found


def _kind(values: Varied) -> tuple[frozenset[str], str | None]:
    """Settings of one kind vary the same options, under the same sampler."""
    return frozenset(values), values.get("sampler")


def _axis(settings: list[Varied]) -> list[str]:
    """The options along which the curves of these settings run. All the settings are of one kind."""
    arguments = [name for name in settings[0] if name.startswith(_SAMPLER_ARGUMENT)]
    varied = [name for name in arguments if len({values[name] for values in settings}) > 1]
    return varied[:1] or [name for name in settings[0] if name in names_with(Trait.PARALLELISM)] or arguments[:1]


def _is_axis(name: str) -> bool:
    return name.startswith(_SAMPLER_ARGUMENT) or name in names_with(Trait.PARALLELISM)


def _is_of_decoding(name: str) -> bool:
    return name == "sampler" or _is_axis(name)


def aup(points: Iterable[tuple[float, float]], y_max: float, alpha: float = AUP_ALPHA) -> float:
    """Accuracy under parallelism, as d3LLM defines it: the weighted area under accuracy against tokens per pass.

    Each point is its tokens per pass, and its accuracy from 0 to 100. `y_max` is the best accuracy of any method.
    """
    kept = _above_cut_off(points)
    weighted = [(tpf, y * min(1.0, math.exp(-alpha * (1 - y / y_max)))) for tpf, y in kept]
    first_tpf, first_y = kept[0]
    return first_tpf * first_y + sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(weighted))


def _above_cut_off(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that AUP counts, from the least parallel to the most."""
    ordered = sorted(points, key=lambda point: point[0])
    return [point for point in ordered if point[1] >= ordered[0][1] - AUP_CUT_OFF]


def _areas(points: list[PointJson], y_max: float | None) -> dict[str, Any]:
    """Each curve's AUP, and the `y_max` that it was computed with."""

    def position(point: PointJson) -> tuple[float, float]:
        # Without rounding, an error in the last bit could put a score on the wrong side of the cut-off.
        return point["tokens_per_forward"], round(100 * point["score"], 9)

    usable = [point for point in points if point["tokens_per_forward"]]
    y_max = y_max or max((position(point)[1] for point in usable), default=0)
    if not usable or not y_max:
        return {"y_max": None, "aup": {}}
    areas = {}
    for name, curve in grouped((point["curve"], point) for point in usable).items():
        curve += _plain_start(curve, usable)
        kept = _above_cut_off(map(position, curve))
        left_out = [point["setting"] for point in curve if position(point) not in kept]
        areas[name] = {"value": aup(kept, y_max), "left_out": left_out}
    return {"y_max": y_max, "aup": areas}


def _plain_start(curve: list[PointJson], points: list[PointJson]) -> list[PointJson]:
    """The point of plain decoding under the curve's other options, if the curve lacks it.

    AUP neither weighs nor cuts off its first point. Without this start, a fast sampler whose accuracy had collapsed
    would win.
    """

    def other_options(point: PointJson) -> set[tuple[str, str]]:
        return {(name, value) for name, value in point["values"].items() if not _is_of_decoding(name)}

    if any(point["plain"] for point in curve):
        return []
    fitting = [point for point in points if point["plain"] and other_options(point) <= other_options(curve[0])]
    return sorted(fitting, key=lambda point: len(other_options(point)))[-1:]
