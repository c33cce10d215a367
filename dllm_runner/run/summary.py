"""From tallies and groups to the parts of results.json that are about tasks."""

from collections.abc import Callable
from typing import Any

from lm_eval.api.group import Group

from dllm_runner.scoring.scorer import as_json
from dllm_runner.scoring.tally import Tally, choose_primary


def summarise(
    tallies: dict[str, Tally], groups: dict[str, Group], on_failure: Callable[[str, Exception], None]
) -> dict[str, Any]:
    scores = {}
    for name, tally in list(tallies.items()):
        try:
            if tally.scored:
                scores[name] = tally.aggregate()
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
            higher_is_better[name] = {key: value for task in members for key, value in higher_is_better[task].items()}
            if key := choose_primary(totals[name], primary.get(members[0])):
                primary[name] = key

    return as_json(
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
