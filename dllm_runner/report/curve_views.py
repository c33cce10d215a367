"""Score against training step, as sentences, tables and plots."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.report.comparison_views import to_settle_the_largest, verdict_cell
from dllm_runner.report.layout import Element, Heading, Paragraph, to_lines, write_page
from dllm_runner.report.pairing import TOO_FEW
from dllm_runner.report.plots import StepScore, save_plots, training_curve
from dllm_runner.report.ranking import is_undecided
from dllm_runner.report.tables import Table
from dllm_runner.results.scores import Scale, metric_label

_FLATTERED = (
    "Choosing a checkpoint on the test set flatters its score, since the highest of several is partly luck. "
    "Choose on a validation set, and report that checkpoint's test score."
)


def curve_lines(curve: dict[str, Any]) -> list[str]:
    """For a log: the conclusions, and a line for each score."""
    return list(to_lines(curve_elements(curve)))


def write_curve_page(curve: dict[str, Any], path: Path, plots: str | None = None) -> None:
    """`plots` is a format, such as pdf, in which the plots are also saved beside the page."""
    elements = list(curve_elements(curve, plot=True))
    write_page(path, "Score against training step", elements)
    if plots:
        save_plots(elements, path.parent, plots)


def curve_elements(curve: dict[str, Any], *, plot: bool = False) -> Iterator[Element]:
    if training := curve.get("training"):
        on_base = f", from the base {curve['base']}" if curve["base"] else ""
        yield Paragraph(f"Weights: the checkpoints in {training}{on_base}.")
    for name, cause in (curve.get("failures", {}) | curve.get("dropped", {})).items():
        yield Paragraph(f"{name} is left out. {cause}", warning=True)
    for run in curve["runs"]:
        if run["status"] != "complete":
            yield Paragraph(f"The run of {_named(run['step'])}: {run['status']}.", warning=True)
    if any(len(found["points"]) > 1 for found in curve["tasks"].values()):
        yield Paragraph(_FLATTERED)
    for task, found in curve["tasks"].items():
        metric, scale, points = metric_label(found["metric"]), Scale(found["scale"]), found["points"]
        yield Heading(f"{task} ({metric})")
        yield Paragraph(_conclusion(found, scale))
        if plot:
            scores = [StepScore(p["step"], p["score"], p["interval"], _standing(p["step"], found)) for p in points]
            yield training_curve(scores, task, metric, scale)
        rows = [
            (
                f"{point['step']:,}" if point["step"] else "base",
                scale.score(point["score"]),
                scale.scores(point["interval"]),
                ", ".join([verdict_cell(point), *point["marks"]]),
            )
            for point in points
        ]
        lines = [f"{step}: {score} ({verdict})" for step, score, _, verdict in rows]
        yield Table(("Step", "Score", "95% interval", "Against the best"), rows, numeric=(1, 2), log_lines=lines)


def _conclusion(found: dict[str, Any], scale: Scale) -> str:
    score = scale.score(next(point["score"] for point in found["points"] if point["step"] == found["best"]))
    if len(found["points"]) == 1:
        return f"Only {_named(found['best'])} has a score: {score}."
    if is_undecided([point["verdict"] for point in found["points"]]):
        highest = f"On these, {_named(found['best'])} leads with {score}."
        return f"The documents are too few to tell which is best. {highest}{to_settle_the_largest(found['points'])}"
    sentence = f"The best is {_named(found['best'])}, with {score}."
    if found["within_noise"]:
        sentence += f" Within its noise: {', '.join(map(_named, found['within_noise']))}."
        if open_steps := [point["step"] for point in found["points"] if point["verdict"] == TOO_FEW]:
            sentence += f" Too few documents to tell: {', '.join(map(_named, open_steps))}."
        return sentence
    if any(point["verdict"] == "not tested" for point in found["points"]):
        return f"{sentence} Its lead cannot be tested."
    return f"{sentence} No other is within its noise."


def _standing(step: int, found: dict[str, Any]) -> str:
    return "best" if step == found["best"] else "within noise" if step in found["within_noise"] else ""


def _named(step: int) -> str:
    return f"step {step}" if step else "the base"
