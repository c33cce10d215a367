"""A group gets its total, or says before the run why it cannot."""

import pytest
import yaml
from lm_eval.api.group import Group
from lm_eval.config.group import AggMetricConfig

from dllm_runner import evaluate
from dllm_runner.options import Options
from dllm_runner.results.task_results import BY_SIZE, PLAIN, total_of
from dllm_runner.run.summary import group_warnings
from dllm_runner.tasks.catalog.selection import SelectedTask, select
from dllm_runner.tasks.prompts.preparation import build_documents
from tests import tiny
from tests.scoring.small_sets import scores

TOLERANT = {"metadata": {"tolerant": "answer"}}


def group_file(folder, members, totals):
    """`members` has, by name, a toy task and the changes to it."""
    for name, (toy, changes) in members.items():
        tiny.changed_task(folder, toy, task=name, **changes)
    config = {"group": "both", "task": list(members)} | ({"aggregate_metric_list": totals} if totals else {})
    (folder / "both.yaml").write_text(yaml.safe_dump(config))
    return str(folder / "both.yaml")


def run(file, **options):
    return evaluate(tiny.model("llada"), file, limit=2, max_new_tokens=16, show_progress=False, **options)


@pytest.mark.parametrize(
    "totals",
    [[{"metric": "acc"}], [{"metric": "exact_match", "filter_list": "none"}], [{"metric": "exact_match"}]],
    ids=["another metric", "another filter", "their metric"],
)
def test_a_group_totals_what_its_tasks_share_and_is_led_as_they_are(tmp_path, totals):
    results = run(group_file(tmp_path, dict.fromkeys("ab", ("toy_add", TOLERANT)), totals))
    assert scores(results, "both") == {"exact_match,number": 1, "exact_match,tolerant": 1}
    assert results["primary_metrics"] == dict.fromkeys(("both", "a", "b"), "exact_match,tolerant")
    assert results["intervals"]["both"]["exact_match,tolerant"][1] == 1
    assert not any("both" in warning for warning in results["warnings"])


def test_a_tolerant_score_that_only_some_tasks_have_is_not_totalled(tmp_path):
    results = run(group_file(tmp_path, {"a": ("toy_add", TOLERANT), "b": ("toy_add", {})}, [{"metric": "exact_match"}]))
    assert (scores(results, "both"), results["primary_metrics"]["both"]) == (
        {"exact_match,number": 1},
        "exact_match,number",
    )


@pytest.mark.parametrize(
    ("second", "totals", "said"),
    [
        ("toy_add", None, ["no aggregate_metric_list"]),
        ("toy_colour", [{"metric": "f1"}], ["none of its tasks reports f1"]),
        ("toy_colour", [{"metric": "acc"}], ["acc,none of the group both leaves out a"]),
        ("toy_add", [{"metric": "acc"}], []),
    ],
)
def test_what_stands_in_the_way_of_a_total_is_known_before_the_run(tmp_path, second, totals, said):
    selection = select([group_file(tmp_path, {"a": ("toy_add", {}), "b": (second, {})}, totals)])
    tasks = [build_documents(selected, Options(limit=1), None) for selected in selection.tasks.values()]
    warnings = group_warnings(selection.groups, tasks)
    assert all(text in warning for text, warning in zip(said, warnings, strict=True))
    assert "could be loaded" in next(group_warnings(selection.groups, tasks[:1]))


@pytest.mark.parametrize("aggregation", [BY_SIZE, PLAIN])
@pytest.mark.parametrize("stderr", [0.05, "N/A"])
def test_a_total_is_lm_evals(aggregation, stderr):
    tasks = {
        "a": {"acc,none": 0.2, "acc_stderr,none": 0.13, "sample_len": 10},
        "b": {"acc,none": 0.7, "acc_stderr,none": stderr, "sample_len": 90},
    }
    group = Group("both", aggregate_metric_list=[AggMetricConfig("acc", weight_by_size=aggregation == BY_SIZE)])
    for name in tasks:
        group.add(SelectedTask(name, None, {}))
    theirs = {key: value for key, value in group.aggregate(tasks).items() if "," in key}
    assert total_of(list(tasks.values()), "acc,none", aggregation) == pytest.approx(theirs)
