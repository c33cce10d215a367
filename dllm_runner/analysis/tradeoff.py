"""What a sweep's runs say about accuracy against speed. docs/comparing.md describes the result."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.analysis.aup import above_cut_off, aup
from dllm_runner.analysis.comparison import load_side, shared_documents, verdict
from dllm_runner.analysis.pairing import Side, difference
from dllm_runner.analysis.runs import Run, read_run
from dllm_runner.analysis.scores import (
    headline_tasks,
    higher_is_better,
    is_finished,
    is_share,
    metrics_of,
    read_score,
    subtasks_of,
)
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with


class Setting(NamedTuple):
    values: Mapping[str, str]  # The varied options, as text for labels.
    folder: Path


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def tradeoffs(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """By task. A run counts only for the tasks that it finished."""
    runs = {label(setting.values): (setting, read_run(setting.folder)) for setting in settings}
    side = lru_cache(maxsize=2)(lambda name: load_side(runs[name][1]))
    metrics: dict[str, str] = {}
    for _, run in runs.values():
        for task in headline_tasks(run.results):
            metrics.setdefault(task, metrics_of(run.results, task)[0])
    found = {}
    for task, metric in metrics.items():
        if points := [_point(setting, run, task, metric) for setting, run in runs.values() if _has(run, task, metric)]:
            found[task] = {"metric": metric, "points": points, **_rank(points, side, task, metric)}
            found[task] |= _areas(points, metric, y_max)
    return found


def _has(run: Run, task: str, metric: str) -> bool:
    return run.results["results"].get(task, {}).get(metric) is not None and is_finished(run.results, task)


def _point(setting: Setting, run: Run, task: str, metric: str) -> dict[str, Any]:
    score = read_score(run.results, task, metric)
    costs = [run.results["cost"][leaf] for leaf in subtasks_of(run.results, task)]
    passes = sum(cost["forward_passes"] + cost["shared_passes"] for cost in costs)
    generated = all("tokens_per_forward" in cost for cost in costs)
    return {
        "setting": label(setting.values),
        "values": dict(setting.values),
        "score": score.value,
        "interval": score.interval and list(score.interval),
        "marks": list(score.marks),
        "tokens_per_forward": sum(cost["reply_tokens"] for cost in costs) / passes if generated and passes else None,
        "seconds": sum(cost["seconds"] for cost in costs),
    }


def _rank(points: list[dict[str, Any]], side: Callable[[str], Side], task: str, metric: str) -> dict[str, str]:
    """Gives each point its verdict against the best."""
    higher_wins = higher_is_better(side(points[0]["setting"]).results, task, metric) is not False
    best = max(points, key=lambda point: (point["score"] * (1 if higher_wins else -1), -point["seconds"]))
    for point in points:
        pair = side(best["setting"]), side(point["setting"])
        change = difference(*pair, shared_documents(*pair), task, metric)
        assert change is not None  # Both have a score.
        point["verdict"] = "best" if point is best else verdict(change, higher_wins)
        point["gap_interval"] = change.interval and list(change.interval)
    as_good = [point for point in points if point["verdict"] in ("best", "identical", "within noise")]
    return {"best": best["setting"], "fastest_within_noise": min(as_good, key=lambda p: p["seconds"])["setting"]}


def curves(points: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    curves: dict[str, list[dict[str, Any]]] = {}
    for point in points:
        fixed = {name: value for name, value in point["values"].items() if name not in axis_options(point)}
        curves.setdefault(label(fixed) or "all", []).append(point)
    return curves


def axis_options(point: dict[str, Any]) -> list[str]:
    """A curve joins runs that differ only in these, as d3LLM's curves do. The other options tell curves apart."""
    names = [name for name in point["values"] if name != "adaptor"]
    return [name for name in names if name in names_with(Trait.PARALLELISM)] or names[:1]


def _areas(points: list[dict[str, Any]], metric: str, y_max: float | None) -> dict[str, Any]:
    def position(point: dict[str, Any]) -> tuple[float, float]:
        return point["tokens_per_forward"], round(100 * point["score"], 9)  # Rounding must not cross the cut-off.

    usable = [point for point in points if point["tokens_per_forward"] and is_share(metric, point["score"])]
    y_max = y_max or max((position(point)[1] for point in usable), default=0)
    if not usable or not y_max:
        return {"y_max": None, "aup": {}}
    areas = {}
    for name, curve in curves(usable).items():
        kept = above_cut_off(map(position, curve))
        left_out = [point["setting"] for point in curve if position(point) not in kept]
        areas[name] = {"value": aup(kept, y_max), "left_out": left_out}
    return {"y_max": y_max, "aup": areas}
