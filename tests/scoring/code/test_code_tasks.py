import sys
from pathlib import Path

import pytest
import yaml

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.models.loading import Loader
from dllm_runner.scoring.code import problems
from dllm_runner.scoring.code.sandbox import Sandbox
from tests import tiny
from tests.scoring.small_sets import HEADER, RIGHT, RIGHT_ON_BASE, WRONG, read_run, scores

pytestmark = pytest.mark.usefixtures("bubblewrap")

CHATTY = f"Sure:\n```python\n{HEADER}{RIGHT}```\nDone."


def replies(*texts, task_id="HumanEval/0", key="reply"):
    return [{"task_id": task_id, key: text} for text in texts]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_users_own_task_is_sanitised_and_sandboxed(family, tmp_path):
    results = evaluate(tiny.model(family), tiny.task("toy_code"), tmp_path, allow_code_execution=True, limit=3)
    assert scores(results, "toy_code") == {"pass@1,none": 0, "pass@1,sanitized": 1}
    assert results["settings"]["toy_code"]["sandbox"] == "bubblewrap"
    assert results["warnings"] == []
    sample = read_run(tmp_path)[1][0]
    assert "```" in sample["replies"][0]
    assert sample["details"]["verdicts"] == ["passed"]
    exported = tiny.read_lines(tmp_path / "evalplus-toy_code.jsonl")
    assert exported[0] == {"task_id": "toy/add1", "solution": "def add1(x):\n    return x + 1\n"}


def own_task(tmp_path, code=None, **changes):
    config = yaml.safe_load(Path(tiny.task("toy_code")).read_text()) | changes
    config["dataset_kwargs"]["data_files"]["test"] = str(tiny.TINY / "tasks/code.jsonl")
    config["metadata"]["code"] |= code or {}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(config))
    return str(tmp_path / "own.yaml")


def test_consent_and_the_sandbox_are_checked_before_the_weights_load(tmp_path, monkeypatch):
    monkeypatch.delattr(Loader, "load")
    for task in ("humaneval", own_task(tmp_path, unsafe_code=False)):
        with pytest.raises(UserError, match="--allow-code-execution"):
            evaluate(tiny.model("llada"), task)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="bwrap is not installed"):
        evaluate(tiny.model("llada"), tiny.task("toy_code"), allow_code_execution=True, sandbox="bubblewrap")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"entrypoint": "x"}, "Did you mean 'entry_point'"),
        ({"tests": "{{tets}}"}, "'tets' is undefined"),
        ({"tests": "tets"}, "no column 'tets'"),
        ({"tests": ""}, "no tests"),
        ({"tests": "print({{entry_point}}(1) == 2)"}, "cannot fail"),
        ({"cpu_seconds": 0}, "at least 1"),
        ({"k": [0]}, "whole numbers"),
        ({"k": "two"}, "must be a list"),
    ],
)
def test_a_mistake_in_the_code_section_is_named_before_the_weights_load(tmp_path, monkeypatch, code, message):
    monkeypatch.delattr(Loader, "load")
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("llada"), own_task(tmp_path, code), allow_code_execution=True)


def test_many_samples_at_temperature_0_get_a_warning(tmp_path):
    task = own_task(tmp_path, {"k": [2]}, repeats=2)
    results = evaluate(tiny.model("llada"), task, allow_code_execution=True, limit=1, sandbox="subprocess")
    assert results["results"]["toy_code"]["pass@2,sanitized"] == 1
    assert results["settings"]["toy_code"]["sandbox"] == "subprocess"
    assert [word in " ".join(results["warnings"]) for word in ("temperature 0", "plain subprocess")] == [True, True]


@pytest.mark.parametrize(
    ("task", "reply", "key", "builtin"),
    [
        ("humaneval", f"{RIGHT}\nprint(double(", "pass@1,create_test", 1),
        ("humaneval", CHATTY, "pass@1,create_test", 0),
        ("humaneval", "    return twice(x)\n\ndef twice(x):\n    return x + x", "pass@1,create_test", 0),
        ("humaneval_instruct", f"{RIGHT}```\nDone.", "pass@1,create_test", 1),
        ("humaneval_64_instruct", f"{RIGHT}```\nDone.", "pass@1,create_test", 1),
        ("mbpp", f"{HEADER}{RIGHT}[DONE]\nYou are an expert", "pass_at_1,none", 1),
        ("mbpp", CHATTY, "pass_at_1,none", 0),
        ("mbpp_instruct", f"\n{HEADER}{RIGHT}```", "pass_at_1,extract_code", 1),
        ("mbpp_instruct", f"{HEADER}{RIGHT}```", "pass_at_1,extract_code", 0),  # lm-eval takes `def` for a language.
        ("humaneval_single_line_infilling", "    y = 2 * x", "pass@1,create_test", 0),  # It adds no line end.
        ("humaneval_fim", "    y = 2 * x\n", "pass@1,none", 1),
        ("humaneval_fim", "    y = 2 * x\n    y = 0\n", "pass@1,none", 0),
    ],
)
def test_lm_evals_score_stands_beside_the_sanitised_one(score, task, reply, key, builtin):
    results, (sample,) = score(task, [{"doc_id": 0, "reply": reply}])
    assert scores(results, task) == {key: builtin, "pass@1,sanitized": 1}
    assert results["primary_metrics"][task] == "pass@1,sanitized"
    assert sample["replies"] == [reply]
    assert not [name for name in sys.modules if name.startswith(("lm_eval.tasks.humaneval", "lm_eval.tasks.mbpp"))]


def test_a_copy_of_a_builtin_task_is_sandboxed_too(score, tmp_path):
    assert main(["tasks", "--copy", "mbpp", str(tmp_path / "copy")]) == 0
    results, (sample,) = score(str(tmp_path / "copy/mbpp.yaml"), replies(CHATTY, task_id="Mbpp/11"))
    assert results["results"]["mbpp"]["pass@1,sanitized"] == 1
    assert sample["prompt"].count("[DONE]") == 3


@pytest.mark.parametrize(("task", "task_id"), [("humaneval_plus", "HumanEval/0"), ("mbpp_plus", "Mbpp/11")])
def test_plus_tasks_report_base_and_plus(score, task, task_id):
    solutions = (HEADER + body for body in (RIGHT, RIGHT_ON_BASE, WRONG, WRONG))
    results, (sample,) = score(task, replies(*solutions, task_id=task_id, key="solution"))
    builtin = "pass_at_1{},none" if task == "mbpp_plus" else "pass@1{},create_test"
    for key in (builtin, "pass@1{},sanitized"):
        assert [results["results"][task][key.format(suite)] for suite in ("", "_base")] == [0.25, 0.5]
    assert sample["details"]["verdicts"] == ["passed", "wrong answer", "wrong answer", "wrong answer"]
    assert sample["details"]["base_verdicts"] == ["passed", "passed", "wrong answer", "wrong answer"]


def test_plus_tasks_need_the_base_tests_too(score):
    _, (sample,) = score("mbpp_plus", replies(HEADER + "    return -2\n", task_id="Mbpp/11", key="solution"))
    assert sample["details"]["verdicts"] == ["wrong answer"]


def test_pass_at_k_counts_every_sample_and_each_program_runs_once(score, monkeypatch):
    programs, run = [], Sandbox.run
    monkeypatch.setattr(
        Sandbox, "run", lambda self, program, tests: programs.append(program) or run(self, program, tests)
    )
    results, _ = score("humaneval_64", replies(RIGHT, WRONG, f"\n{WRONG}  # Done.\n\n", "No idea."))
    expected = {"pass@1": 0.25, "pass@2": 0.5}
    assert scores(results, "humaneval_64") == {
        f"{name},{how}": value for how in ("create_test", "sanitized") for name, value in expected.items()
    }
    assert [program for program in programs if "return" in program] == [HEADER + RIGHT, HEADER + WRONG]
    assert results["counts"]["humaneval_64"]["unextractable"] == 1
    assert any("left out from k = 8" in warning for warning in results["warnings"])


def test_code_tasks_decode_to_the_end_and_infilling_puts_the_masks_in_the_gap(data_dir, tmp_path, capsys):
    options = {"allow_code_execution": True, "data_dir": data_dir, "limit": 1}
    results = evaluate(tiny.model("llada"), ["humaneval", "humaneval_fim"], max_new_tokens=8, **options)
    assert [settings["until"] for settings in results["settings"].values()] == [[], []]
    assert results["counts"]["humaneval_fim"]["cut_off"] == 0
    words = ["--tasks", "humaneval_fim", "--allow-code-execution", "--data-dir", str(data_dir), "--dry-run"]
    assert main(["run", "--model", tiny.model("llada"), *words]) == 0
    assert f"\n{HEADER}[[32 masks]]    return y\n" in capsys.readouterr().out


def test_tests_that_are_only_defined_are_called(score, tmp_path):
    task = own_task(tmp_path, {"tests": "def check(candidate):\n    assert candidate(1) == 2"})
    texts = [f"def add1(x):\n    return x + {n}" for n in (1, 2)]
    _, (sample,) = score(task, [{"doc_id": 0, "reply": text} for text in texts])
    assert sample["details"]["verdicts"] == ["passed", "wrong answer"]


def published(shared, name):
    import pyarrow.parquet

    docs = pyarrow.parquet.read_table(shared / "datasets/evalplus" / name / "data/test.parquet").to_pylist()
    return {doc["task_id"]: doc for doc in docs}


def test_the_faults_in_the_published_extended_tests_are_corrected(shared):
    doc = published(shared, "humanevalplus")["HumanEval/32"]
    tests = problems.humaneval_plus(doc, doc).extended_tests
    assert Sandbox().run(doc["prompt"] + doc["canonical_solution"], tests).verdict == "passed"
    assert Sandbox().run(doc["prompt"] + "    return 0.0", tests).verdict == "wrong answer"
    docs = published(shared, "mbppplus")
    for number, name in {737: "check_str", 787: "text_match_three", 794: "text_starta_endb"}.items():
        tests = problems.mbpp(docs[number]).extended_tests
        assert Sandbox().run(docs[number]["code"], tests).verdict == "passed"
        assert Sandbox().run(f"def {name}(text): return True", tests).verdict == "wrong answer"
