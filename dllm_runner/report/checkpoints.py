"""Ranks the runs of a training's checkpoints, for the curve of score against step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dllm_runner.report.ranking import AS_GOOD, has_finished, headline_metrics, rank
from dllm_runner.results import Results, Scale


def checkpoint_curve(runs: Mapping[int, Path]) -> dict[str, Any]:
    """The parts of curve.json that follow from its runs. A run counts only for the tasks that it finished.

    `runs` has each run's folder by training step, with the base at step 0.
    """
    opened = {step: Results.load(runs[step]) for step in sorted(runs)}
    tasks = {}
    for task, metric in headline_metrics(list(opened.values())).items():
        steps = [step for step, run in opened.items() if has_finished(run, task, metric)]
        if not steps:
            continue
        scores = [opened[step].task(task).score(metric) for step in steps]
        standings = rank([[opened[step]] for step in steps], task, metric)
        points = [
            {"step": step, "score": score.value, "interval": score.interval and list(score.interval)}
            | {"marks": list(score.marks), **standing.as_json()}
            for step, score, standing in zip(steps, scores, standings, strict=True)
        ]
        best = next(point["step"] for point in points if point["verdict"] == "best")
        tasks[task] = {
            "metric": metric,
            "scale": Scale.common(score.scale for score in scores).value,
            "points": points,
            "best": best,
            "within_noise": [p["step"] for p in points if p["verdict"] in AS_GOOD and p["step"] != best],
        }
    described = [{"step": step, "folder": run.name, "status": run.status} for step, run in opened.items()]
    bases = (run.model["name"] for step, run in opened.items() if step == 0 or run.adaptor)
    return {"base": next(bases, None), "runs": described, "tasks": tasks}
