"""Every release must open `version-1/`, a real run folder from the first one. Never write it again.

Its page was removed, and its paths and platform shortened. Nothing else was edited.

If a change to the sampler or the estimator alters these answers, give such requests new keys, or raise the format's
version: a resumed run would otherwise mix two algorithms.
"""

import json
import shutil
from pathlib import Path

import pytest

from dllm_runner.cli.main import main
from tests import tiny
from tests.robustness import runs

FROZEN = Path(__file__).parent / "version-1"
SETTINGS = {"adaptor": tiny.adaptor("llada"), "limit": 3, "temperature": 0.5, "steps": 8, "remasking": None}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "old")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    output = tmp_path_factory.mktemp("new")
    assert runs.run(output, **SETTINGS) == 0
    return output


def assert_holds_the_frozen_run(output):
    """Later releases may add keys."""
    for sample, frozen in zip(runs.samples(output), runs.samples(FROZEN), strict=True):
        assert {key: sample[key] for key in frozen} == frozen | {"replies": pytest.approx(frozen["replies"], abs=1e-3)}
    results, frozen_results = runs.results(output), runs.results(FROZEN)
    assert results.keys() >= frozen_results.keys()
    for task, scores in frozen_results["results"].items():
        assert {key: results["results"][task][key] for key in scores} == pytest.approx(scores)


def test_it_resumes_with_every_answer(old, no_weights):
    (old / "results.json").unlink()
    assert runs.run(old, **SETTINGS) == 0
    assert runs.journal_bytes(old) == runs.journal_bytes(FROZEN)
    assert_holds_the_frozen_run(old)


def test_it_grows(old):
    assert runs.run(old, **SETTINGS | {"limit": 4}) == 0
    assert runs.journal_bytes(old).startswith(runs.journal_bytes(FROZEN))
    assert len(runs.saved_keys(old)) == len(runs.saved_keys(FROZEN)) * 4 // 3


def test_its_answers_are_still_the_ones_that_their_keys_stand_for(new):
    assert_holds_the_frozen_run(new)


def test_it_gives_a_report(old):
    assert main(["report", str(old)]) == 0
    assert "toy_place" in (old / "report.html").read_text(encoding="utf-8")


def test_it_compares_with_a_new_run(new, capsys):
    capsys.readouterr()
    assert main(["compare", str(FROZEN), str(new), "--json"]) == 0
    [comparison] = json.loads(capsys.readouterr().out)["comparisons"]
    assert [(score["task"], score["documents"], score["verdict"]) for score in comparison["scores"]] == [
        ("toy_add", 3, "identical"),
        ("toy_place", 3, "identical"),
    ]
    assert all(difference["name"].startswith("environment") for difference in comparison["settings"])
