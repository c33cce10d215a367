"""Comparing with folders that lm-eval itself wrote."""

import json
import shutil

import lm_eval
import pytest
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

from dllm_runner import UserError, evaluate
from dllm_runner.cli.main import main
from dllm_runner.report.comparison import compare
from dllm_runner.results import Results
from tests import tiny

TASKS = ["toy_colour", "toy_add"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    theirs, ours = tmp_path_factory.mktemp("lm_eval"), tmp_path_factory.mktemp("ours")
    tracker = EvaluationTracker(output_path=str(theirs))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tiny.TINY / "tasks")
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
        manager = TaskManager(include_path=".", include_defaults=False)
        results = lm_eval.simple_evaluate(
            "dummy", "pretrained=chance", TASKS, limit=8, task_manager=manager, evaluation_tracker=tracker
        )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for task, logged in samples.items():
        tracker.save_results_samples(task, logged)
    evaluate(tiny.model("llada"), list(map(tiny.task, TASKS)), ours, limit=8, steps=8, show_progress=False)
    return theirs, ours, results["results"]


def test_a_run_of_lm_eval_is_paired_with_ours(folders, capsys, tmp_path):
    theirs, ours, scores = folders
    assert main(["compare", str(theirs), str(ours), "--json", "--html", str(tmp_path / "page.html")]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["comparisons"]
    assert pair["warnings"] == []
    assert Results.load(theirs).to_json()["metrics"] == Results.load(ours).to_json()["metrics"]
    assert [side is None for side in pair["scores"][0]["cost"].values()] == [True, False]
    assert {score["task"]: (score["baseline"], score["method"]) for score in pair["scores"]} == {
        "toy_colour": (scores["toy_colour"]["acc,none"], "McNemar"),
        "toy_add": (0, "McNemar"),
    }
    flipped = [flip for flip in pair["flips"] if flip["task"] == "toy_colour"]
    assert len(flipped) == round(8 * (1 - scores["toy_colour"]["acc,none"])) > 0
    assert all(flip["baseline"] != flip["other"] for flip in flipped)
    assert [change for change in pair["settings"] if change["tasks"]] == []
    assert "What colour" in (tmp_path / "page.html").read_text()


def test_without_logged_samples_the_comparison_is_unpaired_and_says_so(folders, tmp_path):
    theirs, ours, _ = folders
    shutil.copy(next(theirs.glob("*/results_*.json")), tmp_path)
    (pair,) = compare([tmp_path, ours])["comparisons"]
    assert {score["method"] for score in pair["scores"]} == {"unpaired"}
    assert "--log_samples" in pair["warnings"][0]


def test_a_folder_with_several_runs_of_lm_eval_asks_for_one(folders, tmp_path):
    theirs, ours, _ = folders
    for year in (2025, 2026):
        shutil.copy(next(theirs.glob("*/results_*.json")), tmp_path / f"results_{year}-01-01T00-00-00.json")
    with pytest.raises(UserError, match=r"several lm-eval runs.*results_2025"):
        compare([tmp_path, ours])
