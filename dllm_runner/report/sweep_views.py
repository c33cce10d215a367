"""A sweep's summary as sentences, tables and plots."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.analysis.aup import ALPHA, CUT_OFF
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import grouped, metric_label
from dllm_runner.report import plots
from dllm_runner.report.layout import Block, Heading, Paragraph, Table, to_lines
from dllm_runner.report.pages import write_page
from dllm_runner.report.verdict_words import to_settle, to_settle_the_largest, verdict_cell

_AXES = {
    "passes_per_request": "Forward passes per request",
    "tokens_per_forward": "Reply tokens per forward pass (TPF)",
    "seconds": "Seconds",
}


def sweep_lines(summary: dict[str, Any]) -> list[str]:
    """For a log: the conclusions, without tables."""
    return list(to_lines(sweep_blocks(summary)))


def write_sweep_page(summary: dict[str, Any], path: Path, plot_format: str | None = None) -> None:
    """With `plot_format`, the plots are saved beside the page too."""
    points = (point for found in summary["tasks"].values() for point in found["points"])
    varied = dict.fromkeys(name.partition("_args.")[0] for point in points for name in point["values"])
    blocks = list(sweep_blocks(summary, plot=True))
    write_page(path, "page.html", title=f"Sweep of {' and '.join(varied) or 'settings'}", blocks=blocks)
    if plot_format:
        plots.save_plots(blocks, path.parent, plot_format)


def sweep_blocks(summary: dict[str, Any], *, plot: bool = False) -> Iterator[Block]:
    if weights := summary.get("weights"):
        yield Paragraph(f"Weights: {'; '.join(weights)}.")
    for run in summary["runs"]:
        if cause := summary.get("failures", {}).get(run["setting"]):
            yield Paragraph(f"{run['setting']} is left out. {cause}", warning=True)
        elif run["status"] != "complete":
            yield Paragraph(f"{run['setting']}: {run['status']}.", warning=True)
    for task, found in summary["tasks"].items():
        metric, points = found["metric"], found.get("over_seeds") or found["points"]
        yield Heading(f"{task} ({metric_label(metric)})")
        write = Scale(found["scale"])
        if found["best"] is None:
            yield Paragraph(f"The mean ± standard deviation is {_score(points[0], write)}.")
            yield _seed_table(found["points"], write)
            continue
        yield Paragraph(_advice(found, points, write))
        if plot:
            yield from _plots(points, task, metric_label(metric), write)
        for curve, area in found["aup"].items():
            sentence = (
                f"AUP of {_short(curve)}: {area['value']:.1f}, with y_max {found['y_max']:.4g} and alpha {ALPHA:g}."
            )
            if area["left_out"]:
                left_out = "; ".join(map(_short, area["left_out"]))
                sentence += f" Left out, as over {CUT_OFF:g} points below the least parallel: {left_out}."
            yield Paragraph(sentence)
        rows = [
            (
                _short(point["setting"]),
                write.score(point["score"]),
                _spread(point, write),
                "" if point["passes_per_request"] is None else f"{point['passes_per_request']:,.1f}",
                "" if point["tokens_per_forward"] is None else f"{point['tokens_per_forward']:.2f}",
                f"{point['seconds']:,.2f}",
                ", ".join([verdict_cell(point), *_further_marks(point)]),
            )
            for point in points
        ]
        spread = "Deviation" if "over_seeds" in found else "95% interval"
        columns = ("Setting", "Score", spread, "Passes", "TPF", "Seconds", "Against the best")
        lines = [f"{_short(point['setting'])}: {_score(point, write)}" for point in found.get("over_seeds", ())]
        title = f"Each setting{' as a mean over seeds' * bool(lines)}, with its forward passes per request"
        yield Table(columns, rows, title, numeric=range(1, 6), log_lines=lines)
        if "over_seeds" in found:
            yield _seed_table(found["points"], write, folded=True)


def _score(point: dict[str, Any], write: Scale) -> str:
    return write.score(point["score"]) + (f" {_spread(point, write)}" if "seeds" in point else "")


def _spread(point: dict[str, Any], write: Scale) -> str:
    if "seeds" not in point:
        return write.scores(point["interval"])
    if point["deviation"] is None:
        return "from one seed"
    return f"± {write.figure(point['deviation'])} over {len(point['seeds'])} seeds"


def _seed_table(points: list[dict[str, Any]], write: Scale, *, folded: bool = False) -> Table:
    rows = [
        (_short(p["setting"]), write.score(p["score"]), write.scores(p["interval"]), ", ".join(_further_marks(p)))
        for p in points
    ]
    return Table(("Run", "Score", "95% interval", "Notes"), rows, "Each seed", numeric=(1, 2), folded=folded)


def _advice(found: dict[str, Any], points: list[dict[str, Any]], write: Scale) -> str:
    if found["fastest_within_noise"] is None:
        verdict = "The documents are too few to tell the settings apart, so none is recommended."
        return verdict + to_settle_the_largest(points)
    by_setting = {point["setting"]: point for point in points}
    best, fastest = by_setting[found["best"]], by_setting[found["fastest_within_noise"]]

    def described(point: dict[str, Any]) -> str:
        return f"{point['setting']} ({_score(point, write)} in {point['seconds']:,.2f} s)"

    if fastest is best:
        return f"The fastest setting within noise of the best is the best itself: {described(best)}."
    gap = write.changes(fastest["gap_interval"])
    advice = f"The fastest setting within noise of the best is {described(fastest)}. The best is {described(best)}"
    return advice + (f"; the 95% interval of the gap is {gap}." if gap else ".") + to_settle(fastest)


def _plots(points: list[dict[str, Any]], task: str, metric: str, scale: Scale) -> Iterator[Block]:
    bars = "deviation over seeds" if "seeds" in points[0] else "95% interval"
    for key, x_label in _AXES.items():
        if all(point[key] is not None for point in points):
            dots = (plots.Dot(p["position"], p[key], p["score"], _bar(p), p["plain"]) for p in points)
            lines = grouped(zip(map(_legend, points), dots, strict=True))
            yield plots.curves(lines, plots.Measure(key, x_label), task, metric, scale, bars)


def _bar(point: dict[str, Any]) -> list[float] | None:
    if deviation := point.get("deviation"):
        return [point["score"] - deviation, point["score"] + deviation]
    return point.get("interval")


def _legend(point: dict[str, Any]) -> str:
    """The curve, and the options whose values label its points."""
    words = [] if point["curve"] == "all" else [point["curve"]]
    named = {word.partition("=")[0] for word in point["curve"].split()}
    if axis := [name for name in point["values"] if name not in named]:
        words.append(f"by {', '.join(axis)}")
    return _short(" ".join(words))


def _short(setting: str) -> str:
    """As in `klass conf_threshold=0.6`."""
    return re.sub(r"(?<!\S)(sampler_args\.|sampler=(?!off\b|none\b))", "", setting)


def _further_marks(point: dict[str, Any]) -> list[str]:
    """Without the sampler, where the setting names it."""
    return [mark for mark in point["marks"] if not (mark.startswith("sampler ") and "sampler" in point["values"])]
