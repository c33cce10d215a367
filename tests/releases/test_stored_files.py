"""Run folders, recipes and task files that a release made still open, resume and run."""

import json
import shutil
from pathlib import Path

import pytest

from dllm_runner.cli.main import main
from tests.releases.checks import assert_only_added_to, assert_same_run, read_json
from tests.tiny import read_lines

pytestmark = pytest.mark.usefixtures("stored")

FINISHED, NEW = Path("finished"), Path("new")


def repeat(name, output, *more):
    """The command that made the stored folder `name`. For a new folder, `more` has the changelog's upgrade steps."""
    assert main([*read_json("commands.json")[name].split(), "--output", str(output), *more]) == 0


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("dllm_runner.models.loading.Loader.load", lambda *_, **__: pytest.fail("Weights were loaded."))


def test_a_finished_run_resumes_with_every_reply():
    """Its likelihoods come from the first version of their algorithm, and are computed again."""
    shutil.copytree(FINISHED, NEW, ignore=shutil.ignore_patterns("results.json", "samples.jsonl"))
    repeat("finished", NEW)
    before, after = (read_lines(folder / "journal.jsonl") for folder in (FINISHED, NEW))
    assert after[: len(before)] == before
    assert {line.get("task") for line in after[len(before) :]} == {None, "toy_place"}
    assert_same_run(NEW, FINISHED)
    assert read_json(NEW / "results.json")["primary_metrics"] == read_json(FINISHED / "results.json")["primary_metrics"]


def test_a_stopped_run_computes_only_what_it_lacks():
    journal = Path("stopped/journal.jsonl")
    before = journal.read_bytes()
    assert read_json("stopped/results.json")["status"] == "stopped"
    repeat("stopped", "stopped")
    assert_only_added_to(journal, before)
    assert_same_run(Path("stopped"), FINISHED)


def test_a_finished_run_grows():
    before = (FINISHED / "journal.jsonl").read_bytes()
    repeat("finished", FINISHED, "--limit", "4")
    assert_only_added_to(FINISHED / "journal.jsonl", before)
    assert len(read_lines(FINISHED / "samples.jsonl")) == 8


@pytest.mark.slow
def test_a_sweep_resumes_with_every_answer(no_weights):
    shutil.copytree("sweep", NEW)
    repeat("sweep", NEW)
    runs = read_json("sweep/sweep.json")["runs"]
    assert [run["folder"] for run in read_json(NEW / "sweep.json")["runs"]] == [run["folder"] for run in runs]
    for run in runs:
        assert_same_run(NEW / run["folder"], Path("sweep", run["folder"]))


def test_a_run_is_scored_again(no_weights):
    assert main(["score", "finished", "--output", "new"]) == 0
    assert_same_run(NEW, FINISHED)


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_a_run_gives_a_report(name):
    assert main(["report", name]) == 0
    assert "toy_place" in Path(name, "report.html").read_text(encoding="utf-8")


def test_its_answers_are_still_the_ones_that_their_keys_stand_for(capsys):
    """If a correction alters them, raise that algorithm's version, or a resumed run would mix old and new."""
    repeat("finished", NEW, "--no-apply-chat-template")
    assert_same_run(NEW, FINISHED)

    capsys.readouterr()
    assert main(["compare", "finished", "new", "--json"]) == 0
    [comparison] = json.loads(capsys.readouterr().out)["comparisons"]
    assert [(score["task"], score["documents"], score["verdict"]) for score in comparison["scores"]] == [
        ("toy_add", 3, "identical"),
        ("toy_place", 3, "identical"),
    ]
    assert [change for change in comparison["settings"] if not change["name"].startswith("environment")] == []


def test_the_recipe_of_a_run_repeats_it():
    assert main(["run", "--recipe", "finished/recipe.yaml", "--output", "new"]) == 0
    assert_same_run(NEW, FINISHED)
    assert [score["gap"] for score in read_json(NEW / "results.json")["recipe"]["scores"].values()] == pytest.approx(
        [0, 0], abs=1e-9
    )


def test_a_recipe_with_an_include_and_paths_runs():
    repeat("from-recipe", NEW, "--until", "off")
    assert_same_run(NEW, Path("from-recipe"))
    scores = read_json(NEW / "results.json")["recipe"]["scores"]
    assert {task: score["published"] for task, score in scores.items()} == {"toy_place": 1, "support": 0.715}


def test_a_copied_task_runs():
    repeat("from-copied-task", NEW, "--no-apply-chat-template")
    assert_same_run(NEW, Path("from-copied-task"))
