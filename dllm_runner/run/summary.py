"""Turns a run's tallies into the results of its tasks, of its groups and of its suites' summaries."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.metrics import mean
from lm_eval.api.registry import aggregation_registry
from lm_eval.api.task import Task
from lm_eval.config.group import AggMetricConfig

from dllm_runner.errors import UserError
from dllm_runner.options.recipes.suites import SUITES
from dllm_runner.report.statistics import grouped
from dllm_runner.results import Results, Scale, TaskResults
from dllm_runner.results.answers import Timing
from dllm_runner.results.headline import TOLERANT, choose_headline
from dllm_runner.results.scores import metric_name, stderr_key
from dllm_runner.results.task_results import BY_SIZE, PLAIN
from dllm_runner.scoring.documents import PreparedTask
from dllm_runner.scoring.scorer import as_json
from dllm_runner.scoring.tally import Tally
from dllm_runner.wording import run_again, some_of

_SUMMARY_METRIC = "acc,none"


def summarise(
    tallies: dict[str, Tally], groups: dict[str, Group], on_failure: Callable[[str, Exception], None]
) -> Results:
    """A task or a group whose scores cannot be aggregated gets none, and is passed to `on_failure`."""
    results = Results(tasks={name: TaskResults(name, members=group.child_names) for name, group in groups.items()})
    scores, scales, aggregations = {}, {}, {}
    for name, tally in list(tallies.items()):
        task = results.add(_before_scores(tally))
        if not tally.scored:
            continue
        try:
            loaded, own = tally.prepared.task, tally.aggregate()
            scales[name], aggregations[name] = _declared_scales(loaded, own), _aggregations(loaded, own)
        except Exception as error:
            on_failure(name, error)
            continue
        scores[name], task.values = own, as_json(own)
        task.primary_metric, task.bounds = tally.primary, tally.bounds
        task.higher_is_better = as_json(loaded.higher_is_better())

    totalled = {}
    for name, group in groups.items():
        names = [selected.task_name for selected in group.get_all_tasks()]
        # The mean of the subjects that happened to finish is not the group's score.
        if not (names and group.has_aggregation and all(own in scores and tallies[own].complete for own in names)):
            continue
        declared = _declared_totals(group, dict.fromkeys(key for own in names for key in tallies[own].keys))
        try:
            total = replace(group, aggregate_metric_list=list(declared.values())).aggregate(scores)
        except Exception as error:
            on_failure(name, error)
            continue
        task = results.tasks[name]
        task.values = as_json(total | {"sample_len": sum(scores[own]["sample_len"] for own in names)})
        task.higher_is_better = {key: way for own in task.subtasks for key, way in own.higher_is_better.items()}
        aggregations[name] = {entry.metric: _aggregation_of(entry) for entry in declared.values()}
        totalled[name] = [tallies[own] for own in names]

    results.describe_metrics(
        (scored.sample for name in scores for scored in tallies[name].scored), aggregations, scales
    )
    for name, members in totalled.items():
        task = results.tasks[name]
        task.add_shared_totals(_aggregation_of(groups[name].aggregate_metric_list[0]))
        task.primary_metric = _group_headline(task.keys, members)
    return results


def _before_scores(tally: Tally) -> TaskResults:
    """What the results say of every task that was run, even if it has no score."""
    prepared = tally.prepared
    return TaskResults(
        prepared.name,
        size={"original": prepared.total_documents, "effective": len(tally.scored)},
        version=as_json(prepared.task.VERSION),
        settings=as_json(prepared.reported_settings),
        origins=as_json(prepared.origins),
        reasons=prepared.reasons,
        cost=as_json(tally.cost),
        timings=_timings(tally),
        counts=as_json(tally.counts),
    )


def _timings(tally: Tally) -> list[Timing | None]:
    """The distinct conditions under which the task's answers were timed, oldest first."""
    answers = (answer for scored in tally.scored for answer in scored.answers if answer.cost.seconds)
    by_start = {answer.timing["started"] if answer.timing else "": answer.timing for answer in answers}
    return [by_start[started] for started in sorted(by_start)]


def add_summaries(results: Results, asked_for: Iterable[str]) -> None:
    """Adds the summaries of the suites that were asked for. A summary needs a score for each of its parts."""
    for name, parts in (item for suite in asked_for if suite in SUITES for item in SUITES[suite].summaries.items()):
        if any(results.task(task).value(metric) is None for task, metric in parts):
            continue
        scores = [results.tasks[task].score(metric) for task, metric in parts]
        # Tasks are independent, so their errors add in squares. One task's metrics move together, so theirs just add.
        errors: dict[str, float] = defaultdict(float)
        for score in scores:
            errors[score.task] += math.nan if score.stderr is None else score.stderr
        stderr = math.hypot(*errors.values()) / len(parts)
        summary = results.add(TaskResults(name, primary_metric=_SUMMARY_METRIC, averaged=list(map(list, parts))))
        summary.values = {
            "sample_len": summary.scored_documents,
            _SUMMARY_METRIC: sum(score.value or 0 for score in scores) / len(parts),
            stderr_key(_SUMMARY_METRIC): "N/A" if math.isnan(stderr) else stderr,
        }
        summary.higher_is_better = {"acc": True}
        summary.metrics = {_SUMMARY_METRIC: {"scale": "share", "aggregation": "mean of scores"}}


def group_warnings(groups: Mapping[str, Group], tasks: Sequence[PreparedTask]) -> Iterator[str]:
    """Warns before the run of each group that will get no total, or a total that leaves some of its tasks out."""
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
    """The `keys` that the group's file asks to total. An entry that names no filter means the tasks' own filters."""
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
    """Prefers a total that covers all of the group's tasks."""
    over_all = [key for key in keys if all(key in tally.keys for tally in members)]
    wanted = members[0].prepared.options.primary_metric
    return choose_headline(over_all or keys, [tally.benchmark for tally in members], wanted)


def _aggregations(task: Task, keys: Iterable[str]) -> dict[str, str]:
    """By metric: lm-eval's name for its aggregation, or the name of the task's own function."""
    names = {aggregation_registry.get(name): name for name in aggregation_registry.keys()}  # noqa: SIM118
    declared = {metric: names.get(how) or getattr(how, "__name__", "own") for metric, how in task.aggregation().items()}
    return {metric_name(key): "mean" for key in keys} | declared  # lm-eval averages what is not declared.


def _declared_scales(task: Task, scores: dict[str, Any]) -> dict[str, str]:
    scales = (task.config.metadata or {}).get("scales", {})
    values = grouped((metric_name(key), score) for key, score in scores.items() if "," in key)
    remedy = f"Mend the task file, and {run_again()}."
    if not isinstance(scales, dict) or not all(name in values and scales[name] in list(Scale) for name in scales):
        raise UserError(f"metadata.scales must map metrics of the task to `share` or `number`, not {scales}. {remedy}")
    for name, scale in scales.items():
        if scale == Scale.SHARE and any(value < 0 or value > 1 for value in values[name]):
            raise UserError(f"metadata.scales calls {name} a share, but its score is not from 0 to 1. {remedy}")
    return scales
