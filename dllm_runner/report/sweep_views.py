"""A sweep's summary as sentences, tables and plots."""

import re
from collections.abc import Iterator
from typing import Any

from dllm_runner.analysis.aup import ALPHA, CUT_OFF
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import grouped, metric_label
from dllm_runner.report import plots
from dllm_runner.report.layout import Block, Heading, Paragraph, Table, to_lines

_AXES = {
    "passes_per_request": "Forward passes per request",
    "tokens_per_forward": "Reply tokens per forward pass (TPF)",
    "seconds": "Seconds",
}


def sweep_lines(summary: dict[str, Any]) -> list[str]:
    """For a log: the conclusions, without tables."""
    return list(to_lines(sweep_blocks(summary)))


def sweep_blocks(summary: dict[str, Any], *, plot: bool = False) -> Iterator[Block]:
    for run in summary["runs"]:
        if run["status"] != "complete":
            yield Paragraph(f"{run['setting']}: {run['status']}.", warning=True)
    for task, found in summary["tasks"].items():
        metric, points = found["metric"], found["points"]
        yield Heading(f"{task} ({metric_label(metric)})")
        write = Scale(found["scale"])
        yield Paragraph(_advice(found, write))
        if plot:
            yield from _plots(points, metric_label(metric), write)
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
                write.scores(point["interval"]),
                "" if point["passes_per_request"] is None else f"{point['passes_per_request']:,.1f}",
                "" if point["tokens_per_forward"] is None else f"{point['tokens_per_forward']:.2f}",
                f"{point['seconds']:,.2f}",
                ", ".join([point["verdict"], *_further_marks(point)]),
            )
            for point in points
        ]
        columns = ("Setting", "Score", "95% interval", "Passes", "TPF", "Seconds", "Against the best")
        yield Table(columns, rows, "Each setting, with its forward passes per request", numeric=range(1, 6))


def _advice(found: dict[str, Any], write: Scale) -> str:
    by_setting = {point["setting"]: point for point in found["points"]}
    best, fastest = by_setting[found["best"]], by_setting[found["fastest_within_noise"]]

    def described(point: dict[str, Any]) -> str:
        return f"{point['setting']} ({write.score(point['score'])} in {point['seconds']:,.2f} s)"

    if fastest is best:
        return f"The fastest setting within noise of the best is the best itself: {described(best)}."
    gap = write.changes(fastest["gap_interval"])
    return f"The fastest setting within noise of the best is {described(fastest)}. The best is {described(best)}" + (
        f"; the 95% interval of the gap is {gap}." if gap else "."
    )


def _plots(points: list[dict[str, Any]], metric: str, scale: Scale) -> Iterator[Block]:
    for key, x_label in _AXES.items():
        if all(point[key] is not None for point in points):
            dots = (plots.Dot(p["position"], p[key], p["score"], p["interval"], p["plain"]) for p in points)
            yield plots.curves(grouped(zip(map(_legend, points), dots, strict=True)), x_label, metric, scale)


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
