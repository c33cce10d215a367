import json
import logging
from dataclasses import replace

import pytest

from dllm_runner import evaluate
from dllm_runner.results import Results
from dllm_runner.results.differences import changed_settings
from tests import tiny


@pytest.mark.parametrize("status", ["complete", "stopped", "failed"])
@pytest.mark.parametrize(
    ("settings", "scored", "finished"),
    [
        ({}, 100, True),
        ({}, 1, False),
        ({"limit": 1}, 1, True),
        ({"limit": 1.0}, 1, False),
        ({"limit": 0.105}, 11, True),
        ({"limit": 0.105}, 10, False),
        ({"limit": 500}, 100, True),
        ({"limit": 50, "max_samples": 20}, 20, True),
        ({"max_samples": 20}, 19, False),
    ],
)
def test_a_task_is_finished_by_its_own_counts(status, settings, scored, finished):
    results = {
        "status": status,
        "failures": {"broken": "No data."} if status == "failed" else {},
        "n-samples": {"quiz": {"original": 100, "effective": scored}, "whole": {"original": 5, "effective": 5}},
        "settings": {"quiz": settings},
        "group_subtasks": {"both": ["quiz", "whole"], "with_broken": ["whole", "broken"]},
    }
    found = [Results.from_json(results).tasks[name].finished for name in ("quiz", "both", "whole", "with_broken")]
    assert found == [finished, finished, True, False]


@pytest.mark.parametrize(("refused", "finished"), [(1, False), (2, True)])
def test_a_document_that_a_server_refused_counts_as_done(refused, finished):
    saved = {"n-samples": {"t": {"original": 5, "effective": 3}}, "counts": {"t": {"refused_documents": refused}}}
    results = Results.from_json(saved)
    assert (results.tasks["t"].finished, results.partial) == (finished, True)


def test_loading_and_saving_a_run_changes_nothing(tmp_path):
    group = {"group": "toys", "task": ["toy_colour", "toy_place"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "toys.yaml").write_text(json.dumps(group))
    options = {"include_path": [tmp_path, tiny.TINY / "tasks"], "limit": 2, "mc_num": 2, "show_progress": False}
    returned = evaluate(tiny.model("llada"), "toy_add,toys", tmp_path / "run", **options)
    results = Results.load(tmp_path / "run")
    results.save(tmp_path, results.samples())
    for name in ("results.json", "samples.jsonl"):
        assert (tmp_path / name).read_text() == (tmp_path / "run" / name).read_text()
    assert results.to_json() == returned
    outline = [(score.task, score.depth) for score in results.scores() if score.is_primary]
    assert outline == [("toys", 0), ("toy_colour", 1), ("toy_place", 1), ("toy_add", 0)]


def test_a_copy_has_tasks_of_its_own():
    results = Results.from_json({"results": {"t": {"acc,none": 1, "f1,none": 0}}, "key of a later release": 1})
    assert [run.tasks["t"].headline.metric for run in (results.led_by({"t": "f1,none"}), results)] == [
        "f1,none",
        "acc,none",
    ]
    assert replace(results, name="copy").tasks["t"].run.name == "copy"


def test_every_way_of_being_off_is_one_value_but_zero_is_not():
    before = {"threshold": None, "cache": "none", "until": [], "num_fewshot": 0, "steps": 8}
    after = {"threshold": 0.9, "new_switch": False, "steps": 8}
    assert list(map(str, changed_settings(before, after))) == ["threshold 0.9, not off", "num_fewshot off, not 0"]
    assert changed_settings(before, after, only_shared=True) == [("threshold", None, 0.9)]


def test_a_warning_that_any_module_logs_reaches_the_results_without_secrets(caplog):
    caplog.set_level(logging.ERROR)  # As a program that wants no warnings on its console would.

    def warn(_):
        logging.getLogger("dllm_runner.models.kernels").warning("Slow at %s.", "https://me:made-up@host.invalid")

    results = evaluate(tiny.model("llada"), tiny.task("toy_colour"), limit=1, listeners=[warn], show_progress=False)
    assert results["warnings"].count("Slow at https://***@host.invalid.") == 1
    assert logging.getLogger("dllm_runner").level == logging.NOTSET
