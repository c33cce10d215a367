"""Each private name and patch, against the lm-eval that is installed. After an upgrade, these say which one moved."""

import logging
import math
import os
import random
import string
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import lm_eval
import numpy as np
import pytest
import torch
from jinja2 import Environment
from lm_eval import utils
from lm_eval.api import metrics
from lm_eval.tasks import TaskManager

from dllm_runner import lm_eval_internals as internals
from dllm_runner.lm_eval_internals import Entry, Kind, TaskFactory, TaskIndex, load_yaml
from dllm_runner.patching import patched
from dllm_runner.tasks.reversal import ask_next
from tests import tiny


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    config = load_yaml(tiny.changed_task(tmp_path_factory.mktemp("task"), "toy_add"))
    return TaskFactory().build(Entry("toy_add", Kind.TASK, None, cfg=config), registry={})


def test_a_tasks_filters_apply_to_one_document(task):
    (ensemble,) = internals.filters_of(task)
    assert internals.apply_filter(ensemble, [["The answer is 5."], ["The answer is 7."]], {}) == ["5", "7"]


def test_a_declared_share_is_averaged_without_a_warning(caplog):
    task = SimpleNamespace(task_name="own", aggregation=dict, higher_is_better=dict)
    internals.declare_shares(task, ["pass@2"])
    assert internals.aggregate(task, {("pass@2", "none"): [1, 0]}, 10)[0]["pass@2,none"] == 0.5
    assert (task.higher_is_better(), caplog.records) == ({"pass@2": True}, [])


def test_ifeval_counts_a_sign_only_under_our_patch(monkeypatch):
    monkeypatch.setattr("nltk.data.find", lambda _: None)  # Importing IFEval would download a sentence splitter.
    grade = load_yaml(internals.BUILTIN_TASKS / "ifeval" / "ifeval.yaml")["process_results"]
    asked = {"letter": "#", "let_relation": "at least", "let_frequency": 3}
    doc = {"key": 0, "prompt": "Write.", "instruction_id_list": ["keywords:letter_frequency"], "kwargs": [asked]}

    def verdicts():
        return [grade(doc, [reply])["prompt_level_strict_acc"] for reply in ("###", string.ascii_lowercase * 3)]

    with internals.counting_any_sign_in_ifeval(SimpleNamespace(config=SimpleNamespace(process_results=grade))):
        assert verdicts() == [True, False]
    assert verdicts() == [False, True]  # Once lm-eval counts the sign itself, the patch can go.


def test_aggregate_gives_the_score_its_error_and_the_count(task):
    scores, count = internals.aggregate(task, {("exact_match", "number"): [1, 1, 1, 0]}, 100)
    assert (scores["exact_match,number"], scores["exact_match_stderr,number"], count) == (0.75, 0.25, 4)


def test_resampling_neither_prints_nor_forks(monkeypatch, capsys):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("It forked."))
    median = SimpleNamespace(task_name="median", aggregation=lambda: {"value": lm_eval.api.metrics.median})
    scores, _ = internals.aggregate(median, {("value", "none"): [1, 2, 3, 4, 9]}, 20)
    assert scores["value,none"] == 3
    assert 0 < scores["value_stderr,none"] < math.inf
    assert capsys.readouterr() == ("", "")


def test_task_files_include_the_broken_one_that_the_index_passes_over(tmp_path):
    (tmp_path / "deeper").mkdir()
    (tmp_path / "deeper" / "good.yaml").write_text("task: good")
    (tmp_path / "broken.yaml").write_text("task: [")
    (tmp_path / "notes.txt").write_text("task: notes")
    assert sorted(path.name for path in internals.task_files(tmp_path)) == ["broken.yaml", "good.yaml"]
    assert list(TaskIndex().build([tmp_path])) == ["good"]


def test_the_built_in_tasks_are_where_we_look():
    assert load_yaml(internals.BUILTIN_TASKS / "gsm8k" / "gsm8k.yaml")["task"] == "gsm8k"


def test_groups_and_tags_expand_without_building_a_task(tmp_path):
    """None of these tasks has data, so building one would fail."""
    (tmp_path / "a.yaml").write_text("task: a\ntag: letters")
    (tmp_path / "b.yaml").write_text("task: b")
    (tmp_path / "all.yaml").write_text("group: all\ntask: [letters, {task: b, num_fewshot: 2}, {task: inline}]")
    index, seen = TaskIndex().build([tmp_path]), []

    def indexed(name, path, overrides):
        seen.append((name, path.name, overrides.get("num_fewshot")))
        return SimpleNamespace(task_name=name)

    def unindexed(member, group, overrides, registry):
        seen.append((member, group.name, group.yaml_path.name))
        return SimpleNamespace(task_name="inline")

    internals.GroupExpander(indexed, unindexed).build(index["all"], registry=index)
    assert seen == [("a", "a.yaml", None), ("b", "b.yaml", 2), ({"task": "inline"}, "all", "all.yaml")]


def test_we_get_the_first_say_on_a_tasks_modules(tmp_path):
    (tmp_path / "risky.py").write_text("raise RuntimeError('imported')")
    (tmp_path / "plain.py").write_text("def name(): return 'plain'")
    (tmp_path / "task.yaml").write_text("first: !function risky.name\nsecond: !function plain.name")
    ours = SimpleNamespace(name=lambda: "ours")
    with internals.loading_modules_with(lambda path: ours if path.stem == "risky" else None):
        config = load_yaml(tmp_path / "task.yaml")
    assert (config["first"](), config["second"]()) == ("ours", "plain")
    with pytest.raises(RuntimeError, match="imported"):
        load_yaml(tmp_path / "task.yaml")


def test_a_function_that_a_task_names_by_its_earlier_module_is_found(tmp_path):
    path = Path(tiny.changed_task(tmp_path, "toy_add", doc_to_text=None))
    path.write_text(path.read_text() + "doc_to_text: !function dllm_runner.harness.reversal.ask_next\n")
    with internals.upgrading_function_names():
        assert load_yaml(path)["doc_to_text"] is ask_next

    seen = []  # Under lm-eval's command line, too.
    with internals.configuring_tasks_with(lambda config: seen.append(config) or config | {"doc_to_text": "question"}):
        TaskManager(include_path=str(tmp_path), include_defaults=False).load(["toy_add"])
    assert seen[0]["doc_to_text"] is ask_next


def test_lm_evals_command_line_uses_our_index_and_our_evaluation(monkeypatch):
    def index(folder):
        return {"only": Entry("only", Kind.TASK, folder / "only.yaml")}

    calls = []
    monkeypatch.setattr(sys, "argv", ["lm_eval", "run", "--model", "dummy", "--tasks", "only"])
    with internals.indexing_tasks_with(index), internals.evaluating_with(lambda **given: calls.append(given)):
        cli = internals.HarnessCLI()
        cli.execute(cli.parse_args())
    [call] = calls
    assert call["tasks"] == call["task_manager"].all_tasks == ["only"]
    assert lm_eval.simple_evaluate is lm_eval.evaluator.simple_evaluate
    assert "toy_add" in TaskManager(include_path=str(tiny.TINY / "tasks"), include_defaults=False).all_tasks


def test_a_template_is_compiled_once(monkeypatch):
    compiled, usual = [], Environment.compile
    monkeypatch.setattr(Environment, "compile", lambda env, source: compiled.append(source) or usual(env, source))
    with internals.compiling_templates_once():
        assert [utils.apply_template("Q: {{n}}", {"n": n}) for n in (1, 2)] == ["Q: 1", "Q: 2"]
    assert compiled == ["Q: {{n}}"]


def test_we_change_a_tasks_config_before_lm_eval_builds_it(tmp_path):
    tiny.changed_task(tmp_path, "toy_add")
    with internals.configuring_tasks_with(lambda config: config | {"description": "Changed."}):
        loaded = TaskManager(include_path=str(tmp_path), include_defaults=False).load(["toy_add"])
    assert loaded["tasks"]["toy_add"].config.description == "Changed."


def test_the_global_generators_get_lm_evals_seeds_and_are_put_back():
    def draws(python=None, others=None):
        if python is not None:
            random.seed(python)
            np.random.seed(others)
            torch.manual_seed(others)
        return random.random(), np.random.rand(), torch.rand(1).item()

    lm_evals, _, callers = draws(0, 1234), draws(5, 5), draws()
    draws(5, 5)
    with internals.lm_eval_seeds():
        assert draws() == lm_evals
    assert draws() == callers


def test_quiet_lm_eval_forwards_warnings_and_shows_no_bars(task, capsys):
    warnings, logger = [], logging.getLogger("lm_eval.api.task")
    before = datasets.is_progress_bar_enabled(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    with internals.quiet_lm_eval(warnings.append):
        logger.warning("The split is missing.\nMore.")
        logger.warning("metric acc is defined, but aggregation is not.")
        task.build_all_requests(limit=1)
        assert (datasets.is_progress_bar_enabled(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS) == (False, False)
    logger.warning("Afterwards.")
    assert warnings == ["lm-eval: The split is missing."]
    assert "it/s" not in capsys.readouterr().err
    assert (datasets.is_progress_bar_enabled(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS) == before


@pytest.mark.parametrize("make", [dict, SimpleNamespace])
def test_patched_puts_back_what_was_there_after_an_error(make):
    target = make(kept=1, changed=2)
    with pytest.raises(ZeroDivisionError), patched(target, changed=3, added=4):
        assert target == make(kept=1, changed=3, added=4)
        raise ZeroDivisionError
    assert target == make(kept=1, changed=2)


def test_our_resampling_is_lm_evals_without_its_output(capsys):
    values = [1.0, 4.0, 2.0, 9.0]
    ours = internals._resample(metrics.median, values, 2000)
    assert capsys.readouterr() == ("", "")
    assert ours == metrics._bootstrap_internal_no_mp(metrics.median, values, 2000)
