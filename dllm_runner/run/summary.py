"""From tallies and groups to the parts of results.json that are about tasks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.metrics import mean
from lm_eval.api.registry import aggregation_registry
from lm_eval.api.task import Task
from lm_eval.config.group import AggMetricConfig

from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import add_intervals, add_metrics, grouped, metrics_of, some_of
from dllm_runner.analysis.totals import BY_SIZE, PLAIN, add_shared_totals
from dllm_runner.errors import UserError
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.scoring.headline import TOLERANT, choose_headline
from dllm_runner.scoring.scorer import as_json
from dllm_runner.scoring.tally import Tally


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

    totals, finished_groups = {}, {}
    for name, group in groups.items():
        tasks = [selected.task_name for selected in group.get_all_tasks()]
        # The mean of the subjects that happened to finish is no group's score.
        if not (tasks and group.has_aggregation and all(task in scores and tallies[task].complete for task in tasks)):
            continue
        declared = _declared_totals(group, dict.fromkeys(key for task in tasks for key in tallies[task].keys))
        try:
            totals[name] = replace(group, aggregate_metric_list=list(declared.values())).aggregate(scores)
        except Exception as error:
            on_failure(name, error)
            continue
        totals[name]["sample_len"] = sum(scores[task]["sample_len"] for task in tasks)
        aggregations[name] = {entry.metric: _aggregation_of(entry) for entry in declared.values()}
        higher_is_better[name] = {key: value for task in tasks for key, value in higher_is_better[task].items()}
        finished_groups[name] = [tallies[task] for task in tasks]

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
    for name, members in finished_groups.items():
        add_shared_totals(summary, name, _aggregation_of(groups[name].aggregate_metric_list[0]))
        if headline := _group_headline(metrics_of(summary, name), members):
            summary["primary_metrics"][name] = headline
    add_intervals(summary)
    return summary


def group_warnings(groups: Mapping[str, Group], tasks: Sequence[PreparedTask]) -> Iterator[str]:
    """Before the run: the groups that will get no total, or one that leaves some of their tasks out."""
    by_name = {task.name: task for task in tasks}
    for name, group in groups.items():
        members = [by_name.get(selected.task_name) for selected in group.get_all_tasks()]
        loaded = [task for task in members if task]
        if len(loaded) < len(members):
            yield f"The group {name} gets no total, since not all of its tasks could be loaded."
        elif not group.has_aggregation:
            yield f"The group {name} gets no total, since its file has no aggregate_metric_list. Each task is scored."
        elif loaded:
            yield from _unshared_metrics(group, loaded)


def _unshared_metrics(group: Group, tasks: Sequence[PreparedTask]) -> Iterator[str]:
    keys = {task.name: {key for key in task.metric_names if "," in key} for task in tasks}
    declared = _declared_totals(group, sorted(set().union(*keys.values())))
    for key in declared:
        if lacking := [name for name in keys if key not in keys[name]]:
            yield f"The total {key} of the group {group.name} leaves out {some_of(lacking)}, which has no such metric."
    shared = set.intersection(*keys.values())
    if not declared and not any(
        all(task.task.aggregation()[key.rpartition(",")[0]] is mean for task in tasks) for key in shared
    ):
        wanted = ", ".join(entry.metric for entry in group.aggregate_metric_list)
        yield (
            f"The group {group.name} gets no total: none of its tasks reports {wanted} as its file names it, and "
            "they have no other mean in common. Mend aggregate_metric_list, or give the tasks one metric and filter."
        )


def _declared_totals(group: Group, keys: Iterable[str]) -> dict[str, AggMetricConfig]:
    """Those of its tasks' `keys` that the group's file asks for. Naming no filter, it means the tasks' own."""
    declared = {}
    for key, entry in product(keys, group.aggregate_metric_list):
        metric, _, filter_name = key.rpartition(",")
        is_named = filter_name != TOLERANT if entry.filter_list is None else filter_name in entry.filter_list
        if metric == entry.metric and is_named:
            declared[key] = replace(entry, filter_list=[filter_name])
    return declared


def _aggregation_of(entry: AggMetricConfig) -> str:
    return BY_SIZE if entry.weight_by_size else PLAIN


def _group_headline(keys: Sequence[str], members: Sequence[Tally]) -> str | None:
    """A total over all of the group's tasks, if it has one."""
    over_all = [key for key in keys if all(key in tally.keys for tally in members)]
    wanted = members[0].prepared.options.primary_metric
    return choose_headline(over_all or keys, [tally.benchmark for tally in members], wanted)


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
