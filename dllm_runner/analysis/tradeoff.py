"""What a sweep's runs say about accuracy against speed. docs/comparing.md describes the result."""

from pathlib import Path
from typing import Any, NamedTuple

from dllm_runner.analysis import scores
from dllm_runner.analysis.aup import above_cut_off, aup
from dllm_runner.analysis.costs import cost_of
from dllm_runner.analysis.curves import Place, Values, conditions, decodes_plainly, label, places, varies_decoding
from dllm_runner.analysis.pairing import difference, load_side, shared_documents
from dllm_runner.analysis.runs import Run, read_run
from dllm_runner.analysis.scales import Scale
from dllm_runner.option_types import Trait
from dllm_runner.options import names_with


class Setting(NamedTuple):
    values: Values
    folder: Path


def tradeoffs(settings: list[Setting], y_max: float | None) -> dict[str, Any]:
    """By task. A run counts only for the tasks that it finished."""
    runs = {label(setting.values): read_run(setting.folder) for setting in settings}
    metrics: dict[str, str] = {}
    for run in runs.values():
        for task in scores.headline_tasks(run.results):
            metrics.setdefault(task, scores.metrics_of(run.results, task)[0])
    all_values = [setting.values for setting in settings]
    entries = list(zip(all_values, places(all_values), runs.values(), strict=True))
    found = {}
    for task, metric in metrics.items():
        if finished := [(values, place, run) for values, place, run in entries if _has(run, task, metric)]:
            points = [_point(*entry, task, metric) for entry in finished]
            for point, (values, _, run) in zip(points, finished, strict=True):
                point["plain"] = varies_decoding(all_values) and _is_plain(values, run, task)
            scale = Scale.common(scores.read_score(run.results, task, metric).scale for *_, run in finished)
            found[task] = {"metric": metric, "scale": scale.value, "points": points}
            found[task] |= _rank(points, runs, task, metric) | _areas(points if scale is Scale.SHARE else [], y_max)
    return found


def _has(run: Run, task: str, metric: str) -> bool:
    return run.results["results"].get(task, {}).get(metric) is not None and scores.is_finished(run.results, task)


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
