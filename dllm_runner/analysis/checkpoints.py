"""What the runs of a training's checkpoints say about score against step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dllm_runner.analysis.pairing import load_metrics
from dllm_runner.analysis.ranking import AS_GOOD, has_finished, headline_metrics, rank
from dllm_runner.analysis.runs import read_run
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import read_score


def checkpoint_curve(runs: Mapping[int, Path]) -> dict[str, Any]:
    """`runs` is by training step, with the base at 0. A run counts only for the tasks that it finished."""
    opened = {step: read_run(runs[step]) for step in sorted(runs)}
    sides = {step: load_metrics(run) for step, run in opened.items()}
    tasks = {}
    for task, metric in headline_metrics(list(opened.values())).items():
        steps = [step for step, run in opened.items() if has_finished(run, task, metric)]
        if not steps:
            continue
        scores = [read_score(opened[step].results, task, metric) for step in steps]
        standings = rank([[sides[step]] for step in steps], task, metric)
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
    described = [{"step": step, "folder": run.name, "status": run.results["status"]} for step, run in opened.items()]
    bases = (run.results["model"]["name"] for step, run in opened.items() if step == 0 or run.results.get("adaptor"))
    return {"base": next(bases, None), "runs": described, "tasks": tasks}
