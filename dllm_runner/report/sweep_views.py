"""A sweep's summary as sentences, tables and plots."""

from collections.abc import Iterator
from typing import Any

from dllm_runner.analysis.aup import ALPHA, CUT_OFF
from dllm_runner.analysis.scores import Notation, metric_label
from dllm_runner.analysis.tradeoff import axis_options, curves
from dllm_runner.report import plots
from dllm_runner.report.layout import Block, Heading, Paragraph, Table, to_lines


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
        write = Notation(metric, *(point["score"] for point in points))
        yield Paragraph(_advice(found, write))
        for curve, area in found["aup"].items():
            sentence = f"AUP of {curve}: {area['value']:.1f}, with y_max {found['y_max']:.4g} and alpha {ALPHA:g}."
            if area["left_out"]:
                sentence += (
                    f" Left out, as over {CUT_OFF:g} points below the least parallel: {'; '.join(area['left_out'])}."
                )
            yield Paragraph(sentence)
        if plot and write.percent:
            yield from _plots(points, "Score in percent")
        rows = [
            (
                point["setting"],
                write.score(point["score"]),
                write.scores(point["interval"]),
                "" if point["tokens_per_forward"] is None else f"{point['tokens_per_forward']:.2f}",
                f"{point['seconds']:,.2f}",
                ", ".join([point["verdict"], *point["marks"]]),
            )
            for point in points
        ]
        yield Table(
            ("Setting", "Score", "95% interval", "TPF", "Seconds", "Against the best"), rows, numeric=(1, 2, 3, 4)
        )


def _advice(found: dict[str, Any], write: Notation) -> str:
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


def _plots(points: list[dict[str, Any]], y_label: str) -> Iterator[Block]:
    for key, x_label in (("tokens_per_forward", "Reply tokens per forward pass (TPF)"), ("seconds", "Seconds")):
        if all(point[key] is not None for point in points):
            lines = {
                name: [
                    plots.Dot(
                        " ".join(p["values"][option] for option in axis_options(p)), p[key], p["score"], p["interval"]
                    )
                    for p in curve
                ]
                for name, curve in curves(points).items()
            }
            yield plots.curves(lines, x_label, y_label)
