"""A sweep's summary as sentences, tables and plots."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.report import plots
from dllm_runner.report.comparison_views import to_settle, to_settle_the_largest, verdict_cell
from dllm_runner.report.layout import Element, Heading, Paragraph, to_lines, write_page
from dllm_runner.report.run_list import run_list
from dllm_runner.report.run_sets import open_runs
from dllm_runner.report.statistics import grouped
from dllm_runner.report.tables import Columns, Table
from dllm_runner.report.tradeoff import AUP_ALPHA, AUP_CUT_OFF, short_label
from dllm_runner.results.scores import Scale, metric_label

_AXES = {
    "passes_per_request": "Forward passes per request",
    "tokens_per_forward": "Reply tokens per forward pass (TPF)",
    "seconds": "Seconds",
}


def sweep_lines(summary: dict[str, Any]) -> list[str]:
    """For a log: the conclusions, without tables."""
    return list(to_lines(sweep_elements(summary)))


def write_sweep_page(
    summary: dict[str, Any], path: Path, plot_format: str | None = None, folder: Path | None = None
) -> None:
    """With `plot_format`, the plots are saved beside the page too. A page outside the sweep needs its `folder`."""
    points = (point for found in summary["tasks"].values() for point in found["points"])
    varied = dict.fromkeys(name.partition("_args.")[0] for point in points for name in point["values"])
    elements = [*sweep_elements(summary, plot=True), Heading("Runs"), *run_list(open_runs(folder or path.parent), path)]
    write_page(path, f"Sweep of {', '.join(varied) or 'settings'}", elements, scripts=("sorting.js",))
    if plot_format:
        plots.save_plots(elements, path.parent, plot_format)


def sweep_elements(summary: dict[str, Any], *, plot: bool = False) -> Iterator[Element]:
    if weights := summary.get("weights"):
        yield Paragraph(f"Weights: {'; '.join(weights)}.")
    for run in summary["runs"]:
        if cause := summary.get("failures", {}).get(run["setting"]):
            yield Paragraph(f"{run['setting']} is left out. {cause}", warning=True)
        elif run["status"] != "complete":
            yield Paragraph(f"{run['setting']}: {run['status']}.", warning=True)
    for task, found in summary["tasks"].items():
        yield Heading(f"{task} ({metric_label(found['metric'])})")
        models = found.get("by_model") or {"": found}
        if caveats := found.get("time_caveats"):
            yield Paragraph(f"The times are not like for like: {'; '.join(caveats)}.", warning=True)
        yield from (Paragraph(f"{model}: " * bool(model) + _advice(own)) for model, own in models.items())
        if plot and found["best"] is not None:
            yield from _plots(models, task, metric_label(found["metric"]), Scale(found["scale"]))
        for model, own in models.items():
            yield from _details(own, model)


def _details(found: dict[str, Any], model: str) -> Iterator[Element]:
    """The AUPs and the tables of one model's settings. `model` is empty where the sweep has no groups."""
    scale, of_model = Scale(found["scale"]), f" of {model}" * bool(model)
    if found["best"] is not None:
        for curve, area in found["aup"].items():
            name = f"{model} {curve}".removesuffix(" all") if model else curve
            yield _aup_sentence(name, area, found["y_max"])
        yield _settings_table(_ranked_points(found), scale, of_model)
    if "over_seeds" in found:
        yield _seed_table(found["points"], scale, of_model, folded=found["best"] is not None)


def _ranked_points(found: dict[str, Any]) -> list[dict[str, Any]]:
    return list(found.get("over_seeds") or found["points"])


def _aup_sentence(curve: str, area: dict[str, Any], y_max: float) -> Paragraph:
    sentence = f"AUP of {short_label(curve)}: {area['value']:.1f}, with y_max {y_max:.4g} and alpha {AUP_ALPHA:g}."
    if left_out := "; ".join(map(short_label, area["left_out"])):
        sentence += f" Left out, as over {AUP_CUT_OFF:g} points below the least parallel setting: {left_out}."
    return Paragraph(sentence)


def _settings_table(points: list[dict[str, Any]], scale: Scale, of_model: str) -> Table:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    are_means = "seeds" in points[0]
    columns: Columns = {
        "Setting": lambda point: short_label(point["setting"]),
        "Score": lambda point: scale.score(point["score"]),
        "Deviation" if are_means else "95% interval": lambda point: _spread(point, scale),
        "Passes": lambda point: figure(point["passes_per_request"], ",.1f"),
        "TPF": lambda point: figure(point["tokens_per_forward"], ".2f"),
        "Seconds": lambda point: figure(point["seconds"], ",.2f"),
        "Against the best": lambda point: ", ".join([verdict_cell(point), *_further_marks(point)]),
    }
    lines = [f"{short_label(point['setting'])}: {_score(point, scale)}" for point in points if are_means]
    title = f"Each setting{of_model}{' as a mean over seeds' if are_means else ''}, with its forward passes per request"
    return Table.of(points, columns, title=title, numeric=range(1, 6), log_lines=lines)


def _score(point: dict[str, Any], scale: Scale) -> str:
    return scale.score(point["score"]) + (f" {_spread(point, scale)}" if "seeds" in point else "")


def _spread(point: dict[str, Any], scale: Scale) -> str:
    if "seeds" not in point:
        return scale.scores(point["interval"])
    if point["deviation"] is None:
        return "from one seed"
    return f"± {scale.figure(point['deviation'])} over {len(point['seeds'])} seeds"


def _seed_table(points: list[dict[str, Any]], scale: Scale, of_model: str, *, folded: bool) -> Table:
    columns: Columns = {
        "Run": lambda point: short_label(point["setting"]),
        "Score": lambda point: scale.score(point["score"]),
        "95% interval": lambda point: scale.scores(point["interval"]),
        "Notes": lambda point: ", ".join(_further_marks(point)),
    }
    return Table.of(points, columns, title=f"Each seed{of_model}", numeric=(1, 2), folded=folded)


def _advice(found: dict[str, Any]) -> str:
    points, scale = _ranked_points(found), Scale(found["scale"])
    if found["best"] is None:
        return f"The mean ± standard deviation is {_score(points[0], scale)}."
    if found["fastest_within_noise"] is None:
        verdict = "The documents are too few to tell the settings apart, so none is recommended."
        return verdict + to_settle_the_largest(points)
    by_setting = {point["setting"]: point for point in points}
    best, fastest = by_setting[found["best"]], by_setting[found["fastest_within_noise"]]

    def described(point: dict[str, Any]) -> str:
        return f"{point['setting']} ({_score(point, scale)} in {point['seconds']:,.2f} s)"

    if fastest is best:
        return f"The fastest setting within noise of the best is the best itself: {described(best)}."
    gap = scale.changes(fastest["gap_interval"])
    advice = f"The fastest setting within noise of the best is {described(fastest)}. The best is {described(best)}"
    return advice + (f"; the 95% interval of the gap is {gap}." if gap else ".") + to_settle(fastest)


def _plots(models: dict[str, dict[str, Any]], task: str, metric: str, scale: Scale) -> Iterator[Element]:
    """A plot for each cost that every point has. A backend does not count its passes."""
    panels = {model: _ranked_points(found) for model, found in models.items()}
    every_point = [point for points in panels.values() for point in points]
    bars = "deviation over seeds" if "seeds" in every_point[0] else "95% interval"

    def lines(points: list[dict[str, Any]], key: str) -> plots.Lines:
        return grouped((_legend(p), plots.Dot(p["position"], p[key], p["score"], _bar(p), p["plain"])) for p in points)

    for key, x_label in _AXES.items():
        if all(point[key] is not None for point in every_point):
            drawn = {model: lines(points, key) for model, points in panels.items()}
            yield plots.curves(drawn, plots.Measure(key, x_label), task, metric, scale, bars)


def _bar(point: dict[str, Any]) -> list[float] | None:
    if deviation := point.get("deviation"):
        return [point["score"] - deviation, point["score"] + deviation]
    return point.get("interval")


def _legend(point: dict[str, Any]) -> str:
    """A curve's entry in the legend: its name, and the options whose values label its points."""
    words = [] if point["curve"] == "all" else [point["curve"]]
    named = {word.partition("=")[0] for word in point["curve"].split()}
    if axis := [name for name in point["values"] if name not in named]:
        words.append(f"by {', '.join(axis)}")
    return short_label(" ".join(words))


def _further_marks(point: dict[str, Any]) -> list[str]:
    """The score's marks, without the sampler's where the setting already names the sampler."""
    return [mark for mark in point["marks"] if not (mark.startswith("sampler ") and "sampler" in point["values"])]
