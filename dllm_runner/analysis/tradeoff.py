"""What a sweep's runs say about accuracy against speed. docs/comparing.md describes the result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.analysis import scores
from dllm_runner.analysis.aup import above_cut_off, aup
from dllm_runner.analysis.pairing import difference, load_side, shared_documents
from dllm_runner.analysis.runs import Run, read_run
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with


class Setting(NamedTuple):
    values: Mapping[str, str]  # The varied options, as text for labels.
    folder: Path


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def tradeoffs(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """By task. A run counts only for the tasks that it finished."""
    runs = {label(setting.values): read_run(setting.folder) for setting in settings}
    metrics: dict[str, str] = {}
    for run in runs.values():
        for task in scores.headline_tasks(run.results):
            metrics.setdefault(task, scores.metrics_of(run.results, task)[0])
    found = {}
    for task, metric in metrics.items():
        pairs = zip(settings, runs.values(), strict=True)
        if points := [_point(setting, run, task, metric) for setting, run in pairs if _has(run, task, metric)]:
            found[task] = {"metric": metric, "points": points, **_rank(points, runs, task, metric)}
            found[task] |= _areas(points, metric, y_max)
    return found


def _has(run: Run, task: str, metric: str) -> bool:
    return run.results["results"].get(task, {}).get(metric) is not None and scores.is_finished(run.results, task)


def _point(setting: Setting, run: Run, task: str, metric: str) -> dict[str, Any]:
    score = scores.read_score(run.results, task, metric)
    costs = [run.results["cost"][subtask] for subtask in scores.subtasks_of(run.results, task)]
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


def _rank(points: list[dict[str, Any]], runs: dict[str, Run], task: str, metric: str) -> dict[str, str]:
    """Gives each point its verdict against the best."""
    higher_wins = scores.higher_is_better(runs[points[0]["setting"]].results, task, metric) is not False
    best = max(points, key=lambda point: (point["score"] * (1 if higher_wins else -1), -point["seconds"]))
    baseline = load_side(runs[best["setting"]])
    for point in points:
        pair = baseline, load_side(runs[point["setting"]])
        change = difference(*pair, shared_documents(*pair), task, metric)
        assert change is not None  # Both have a score.
        point["verdict"] = "best" if point is best else change.verdict(higher_wins)
        point["gap_interval"] = change.interval and list(change.interval)
    as_good = [point for point in points if point["verdict"] in ("best", "identical", "within noise")]
    return {"best": best["setting"], "fastest_within_noise": min(as_good, key=lambda p: p["seconds"])["setting"]}


def curves(points: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    def name(point: dict[str, Any]) -> str:
        return label({name: value for name, value in point["values"].items() if name not in axis_options(point)})

    return scores.grouped((name(point) or "all", point) for point in points)


def axis_options(point: dict[str, Any]) -> list[str]:
    """A curve joins runs that differ only in these, as d3LLM's curves do. The other options tell curves apart."""
    names = [name for name in point["values"] if name != "adaptor"]
    return [name for name in names if name in names_with(Trait.PARALLELISM)] or names[:1]


def _areas(points: list[dict[str, Any]], metric: str, y_max: float | None) -> dict[str, Any]:
    def position(point: dict[str, Any]) -> tuple[float, float]:
        return point["tokens_per_forward"], round(100 * point["score"], 9)  # Rounding must not cross the cut-off.

    usable = [point for point in points if point["tokens_per_forward"] and scores.is_share(metric, point["score"])]
    y_max = y_max or max((position(point)[1] for point in usable), default=0)
    if not usable or not y_max:
        return {"y_max": None, "aup": {}}
    areas = {}
    for name, curve in curves(usable).items():
        kept = above_cut_off(map(position, curve))
        left_out = [point["setting"] for point in curve if position(point) not in kept]
        areas[name] = {"value": aup(kept, y_max), "left_out": left_out}
    return {"y_max": y_max, "aup": areas}
