"""One headline metric for each task across several runs, so that a verdict or a column never mixes two."""

from collections.abc import Sequence
from dataclasses import replace

from dllm_runner.analysis.runs import Run
from dllm_runner.analysis.scores import Results, metrics_of, subtasks_of
from dllm_runner.scoring.headline import FIRST, TOLERANT, sound_metric

# Where a run lacks the tolerant score, as lm-eval's own logs do, these metrics of lm-eval come nearest to it.
_NEAREST_TO_TOLERANT = ("math_verify,none", "exact_match,flexible-extract")


def with_shared_headlines(runs: Sequence[Run]) -> list[Run]:
    """The runs, each led by the same metric on a task wherever they have one in common."""
    ours_first = sorted((run.results for run in runs), key=lambda results: "format_version" not in results)
    shared = {}
    for task in dict.fromkeys(task for results in ours_first for task in results["results"]):
        if key := _shared_headline([results for results in ours_first if metrics_of(results, task)], task):
            shared[task] = key
    return [
        replace(run, results=run.results | {"primary_metrics": run.results.get("primary_metrics", {}) | shared})
        for run in runs
    ]


def _shared_headline(runs: Sequence[Results], task: str) -> str | None:
    """None where the runs agree already. An earlier release led with lm-eval's metric unasked, so that gives way."""
    headlines = [metrics_of(results, task)[0] for results in runs]
    if len(set(headlines)) < 2:
        return None
    common = [key for key in metrics_of(runs[0], task) if all(key in results["results"][task] for results in runs)]
    asked_for = [key for key, results in zip(headlines, runs, strict=True) if _was_asked_for(results, task)]
    nearest = _NEAREST_TO_TOLERANT if any(key.endswith(f",{TOLERANT}") for key in headlines) else ()
    preferred = [*asked_for, sound_metric(common, subtasks_of(runs[0], task)), *nearest, *headlines, *common]
    return next((key for key in preferred if key in common), None)


def _was_asked_for(results: Results, task: str) -> bool:
    """Whether the user or a recipe named the task's headline."""
    headline = metrics_of(results, task)[0]
    published = (results.get("recipe") or {}).get("scores", {}).get(task, {})
    wanted = (results.get("options", {}).get("primary_metric"), published.get("metric"))
    return not {FIRST, headline, headline.rpartition(",")[0]}.isdisjoint(wanted)
