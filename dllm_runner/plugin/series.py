"""Reads the summary of a sweep or of a checkpoint curve, and matches its points with the job's runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dllm_runner.results import Results, Scale

Summary = dict[str, Any]  # The contents of sweep.json or curve.json.


@dataclass(frozen=True)
class SeriesPoint:
    """One setting's or one checkpoint's score on one task."""

    name: str  # Such as "threshold=0.9" or "step=100".
    role: str  # "best", "fastest" (within the best's noise), "base" (of a curve), or "".
    figures: dict[str, Any]  # The point's entry in the summary.
    scale: Scale

    def __str__(self) -> str:
        marks = self.figures["marks"]
        return f"{self.name}, {self.scale.score(self.figures['score'])}" + (f" ({', '.join(marks)})" if marks else "")


def series_points(summary: Summary, runs: Sequence[Results]) -> dict[str, list[SeriesPoint]]:
    """By task, the points that the summary ranks. It is empty for a job that is neither a sweep nor a curve."""
    by_folder = {run.folder.name: run.name for run in runs}
    names = {_key(entry): by_folder.get(entry["folder"]) for entry in summary.get("runs", ())}
    points = {}
    for task, found in summary.get("tasks", {}).items():
        roles = {0: "base", found.get("fastest_within_noise"): "fastest", found["best"]: "best"}
        points[task] = [
            # A mean over seeds has no run of its own, and keeps the summary's name.
            SeriesPoint(names.get(_key(entry)) or _key(entry), roles.get(_key(entry), ""), entry, Scale(found["scale"]))
            for entry in found.get("over_seeds") or found["points"]
        ]
    return points


def _key(entry: dict[str, Any]) -> Any:
    return entry["step"] if "step" in entry else entry["setting"]
