"""From tallies and groups to the parts of results.json that are about tasks."""

from collections.abc import Callable, Iterable
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.registry import aggregation_registry
from lm_eval.api.task import Task

from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import add_intervals, add_metrics, grouped
from dllm_runner.errors import UserError
from dllm_runner.scoring.scorer import as_json
from dllm_runner.scoring.tally import Tally, choose_primary


def summarise(
    tallies: dict[str, Tally], groups: dict[str, Group], on_failure: Callable[[str, Exception], None]
) -> dict[str, Any]:
    scores, scales, aggregations = {}, {}, {}
    for name, tally in list(tallies.items()):
        try:
            if tally.scored:
                task, own = tally.prepared.task, tally.aggregate()
                scales[name], aggregations[name] = _declared_scales(task, own), _aggregations(task, own)
                scores[name] = own
        except Exception as error:
            on_failure(name, error)
    primary = {name: tallies[name].primary for name in scores if tallies[name].primary}
    higher_is_better = {name: tallies[name].prepared.task.higher_is_better() for name in scores}

    totals = {}
    for name, group in groups.items():
        members = [selected.task_name for selected in group.get_all_tasks()]
        # The mean of the subjects that happened to finish is no group's score.
        if members and group.has_aggregation and all(task in scores and tallies[task].complete for task in members):
            try:
                totals[name] = group.aggregate(scores)
            except Exception as error:
                on_failure(name, error)
                continue
            aggregations[name] = {
                entry.metric: "weighted mean of tasks" if entry.weight_by_size else "mean of tasks"
                for entry in group.aggregate_metric_list
            }
            higher_is_better[name] = {key: value for task in members for key, value in higher_is_better[task].items()}
            if key := choose_primary(totals[name], primary.get(members[0])):
                primary[name] = key

    summary = as_json(
        {
            "results": totals | scores,
            "primary_metrics": primary,
            "group_subtasks": {name: group.child_names for name, group in groups.items()},
            "n-samples": {
                name: {"original": tally.prepared.total_documents, "effective": len(tally.scored)}
                for name, tally in tallies.items()
            },
            "higher_is_better": higher_is_better,
            "versions": {name: tally.prepared.task.VERSION for name, tally in tallies.items()},
            "bounds": {name: tallies[name].bounds for name in scores if tallies[name].bounds},
            "settings": {name: tally.prepared.reported_settings for name, tally in tallies.items()},
            "cost": {name: tally.cost for name, tally in tallies.items()},
            "counts": {name: tally.counts for name, tally in tallies.items()},
        }
    )
    add_metrics(summary, (scored.sample for name in scores for scored in tallies[name].scored), aggregations, scales)
    add_intervals(summary)
    return summary


def _aggregations(task: Task, keys: Iterable[str]) -> dict[str, str]:
    """By metric: lm-eval's name for its aggregation, or the name of the task's own function."""
    names = {aggregation_registry.get(name): name for name in aggregation_registry.keys()}  # noqa: SIM118
    declared = {metric: names.get(how) or getattr(how, "__name__", "own") for metric, how in task.aggregation().items()}
    return {key.partition(",")[0]: "mean" for key in keys} | declared  # lm-eval averages what is not declared.


def _declared_scales(task: Task, scores: dict[str, Any]) -> dict[str, str]:
    scales = (task.config.metadata or {}).get("scales", {})
    values = grouped((key.partition(",")[0], score) for key, score in scores.items() if "," in key)
    remedy = "Mend the task file, and run the same command."
    if not isinstance(scales, dict) or not all(name in values and scales[name] in list(Scale) for name in scales):
        raise UserError(f"metadata.scales must map metrics of the task to `share` or `number`, not {scales}. {remedy}")
    for name, scale in scales.items():
        if scale == Scale.SHARE and any(value < 0 or value > 1 for value in values[name]):
            raise UserError(f"metadata.scales calls {name} a share, but its score is not from 0 to 1. {remedy}")
    return scales
