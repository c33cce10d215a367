"""What a sweep's runs say about accuracy against speed. docs/comparing.md describes the result."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from dllm_runner.analysis import scores
from dllm_runner.analysis.aup import above_cut_off, aup
from dllm_runner.analysis.costs import cost_of
from dllm_runner.analysis.curves import Place, Values, conditions, decodes_plainly, label, places, varies_decoding
from dllm_runner.analysis.pairing import Side, load_metrics
from dllm_runner.analysis.ranking import AS_GOOD, Standing, has_finished, headline_metrics, is_undecided, rank
from dllm_runner.analysis.runs import Run, read_run, saved_sweep
from dllm_runner.analysis.scales import Scale
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with


class Setting(NamedTuple):
    values: Values
    folder: Path


_COSTS = ("passes_per_request", "tokens_per_forward", "seconds")


def read_sweep(folder: Path) -> dict[str, Any] | None:
    """The summary, worked out again from its runs, since an earlier release wrote less. None if it is no sweep."""
    if not (saved := saved_sweep(folder)):
        return None
    values = {point["setting"]: point["values"] for found in saved["tasks"].values() for point in found["points"]}
    settings = [
        Setting(values[run["setting"]], folder / run["folder"]) for run in saved["runs"] if run["setting"] in values
    ]
    y_maxes = {found["y_max"] for found in saved["tasks"].values()} - {None}  # All alike if the user set it.
    return {"failures": {}} | saved | summarise_sweep(settings, y_maxes.pop() if len(y_maxes) == 1 else None)


def summarise_sweep(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """The parts of sweep.json that follow from its runs."""
    results = [read_run(setting.folder).results for setting in settings]
    weights = (" + ".join(own[part]["name"] for part in ("model", "adaptor") if own.get(part)) for own in results)
    return {"weights": list(dict.fromkeys(weights)), "tasks": tradeoffs(settings, y_max)}


def tradeoffs(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """By task. A run counts only for the tasks that it finished. Seeds are averaged, and never ranked."""
    runs = {label(setting.values): read_run(setting.folder) for setting in settings}
    sides = {name: load_metrics(run) for name, run in runs.items()}
    all_values = [setting.values for setting in settings]
    entries = list(zip(all_values, places(all_values), runs.values(), strict=True))
    found: dict[str, Any] = {}
    for task, metric in headline_metrics(list(runs.values())).items():
        if not (
            finished := [(values, place, run) for values, place, run in entries if has_finished(run, task, metric)]
        ):
            continue
        points = [_point(*entry, task, metric) for entry in finished]
        for point, (values, _, run) in zip(points, finished, strict=True):
            point["plain"] = varies_decoding(all_values) and _is_plain(values, run, task)
        scale = Scale.common(scores.read_score(run.results, task, metric).scale for *_, run in finished)
        found[task] = {"metric": metric, "scale": scale.value, "points": points}
        groups = list(scores.grouped((label(_unseeded(point["values"])), point) for point in points).values())
        candidates = [[sides[point["setting"]] for point in group] for group in groups]
        if seeded := any("seed" in values for values in all_values):
            for point in points:
                point |= Standing("not ranked", None).as_json()
            points = found[task]["over_seeds"] = _over_seeds(groups)
        if seeded and len(points) == 1:
            points[0] |= Standing("not ranked", None).as_json()
            found[task] |= {"best": None, "fastest_within_noise": None} | _areas([], y_max)
        else:
            found[task] |= _rank(points, candidates, task, metric)
            found[task] |= _areas(points if scale is Scale.SHARE else [], y_max)
    return found


def _unseeded(values: Values) -> Values:
    return {name: value for name, value in values.items() if name != "seed"}


def _over_seeds(groups: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """A point for each group of runs that differ only in seed."""
    settings = [_unseeded(group[0]["values"]) for group in groups]
    means = []
    for group, values, place in zip(groups, settings, places(settings), strict=True):
        own = [point["score"] for point in group]
        costs = {key: [point[key] for point in group] for key in _COSTS}
        means.append(
            {
                "setting": label(values),
                "values": values,
                **place._asdict(),
                "seeds": [point["values"].get("seed") for point in group],
                "score": fmean(own),
                "deviation": stdev(own) if len(own) > 1 else None,
                "marks": list(dict.fromkeys(mark for point in group for mark in point["marks"])),
                "plain": group[0]["plain"],
                **{key: None if None in figures else fmean(figures) for key, figures in costs.items()},
            }
        )
    return means


def _point(values: Values, place: Place, run: Run, task: str, metric: str) -> dict[str, Any]:
    score, cost = scores.read_score(run.results, task, metric), cost_of(run.results, task) or {}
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
    }


def _is_plain(values: Values, run: Run, task: str) -> bool:
    """A sampler or a threshold may also be set for the whole sweep, or by the task."""
    shortcuts = {"sampler", *set(names_with(Trait.PARALLELISM)).intersection(names_with(Trait.APPROXIMATE))}
    resolved = (run.results["settings"][subtask] for subtask in scores.subtasks_of(run.results, task))
    return decodes_plainly(values) and all(own.get(name) is None for own in resolved for name in shortcuts)


def _rank(points: list[dict[str, Any]], candidates: list[list[Side]], task: str, metric: str) -> dict[str, Any]:
    """Gives each point its verdict against the best."""
    standings = rank(candidates, task, metric, costs=[point["seconds"] for point in points])
    for point, standing in zip(points, standings, strict=True):
        point |= standing.as_json()
    best = next(point for point in points if point["verdict"] == "best")
    if is_undecided([standing.verdict for standing in standings]):
        return {"best": best["setting"], "fastest_within_noise": None}
    fastest = min((point for point in points if point["verdict"] in AS_GOOD), key=lambda point: point["seconds"])
    return {"best": best["setting"], "fastest_within_noise": fastest["setting"]}


def _areas(points: list[dict[str, Any]], y_max: float | None) -> dict[str, Any]:
    def position(point: dict[str, Any]) -> tuple[float, float]:
        return point["tokens_per_forward"], round(100 * point["score"], 9)  # Rounding must not cross the cut-off.

    usable = [point for point in points if point["tokens_per_forward"]]
    y_max = y_max or max((position(point)[1] for point in usable), default=0)
    if not usable or not y_max:
        return {"y_max": None, "aup": {}}
    areas = {}
    for name, curve in scores.grouped((point["curve"], point) for point in usable).items():
        curve += _plain_start(curve, usable)
        kept = above_cut_off(map(position, curve))
        left_out = [point["setting"] for point in curve if position(point) not in kept]
        areas[name] = {"value": aup(kept, y_max), "left_out": left_out}
    return {"y_max": y_max, "aup": areas}


def _plain_start(curve: list[dict[str, Any]], points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Plain decoding under the curve's conditions, if the curve lacks it.

    AUP neither weighs nor cuts off its first point, so a fast sampler that had collapsed would otherwise win.
    """
    if any(point["plain"] for point in curve):
        return []
    fitting = [p for p in points if p["plain"] and conditions(p["values"]) <= conditions(curve[0]["values"])]
    return sorted(fitting, key=lambda point: len(conditions(point["values"])))[-1:]
