"""Tasks whose own graders run replies. Each reply here tries only to make a file in the test's folder."""

import json
import re
import subprocess
import sys

import pytest

from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, load_yaml
from dllm_runner.scoring.code.graders import confined
from dllm_runner.scoring.code.sandbox import Sandbox, SandboxError
from tests.scoring.small_sets import RIGHT, WRONG, scores

pytestmark = pytest.mark.usefixtures("bubblewrap")


@pytest.fixture
def make_file(tmp_path):
    yield f"open({str(tmp_path / 'made')!r},'w')"
    assert not (tmp_path / "made").exists()


def confined_builtin(file):
    config = load_yaml(BUILTIN_TASKS / file, resolve_func=True)
    with pytest.raises(UserError, match="pass --allow-code-execution"):
        confined(config, "auto", consent=False)
    return confined(config, "auto", consent=True)[0]


def test_lm_eval_has_no_other_way_of_running_a_reply():
    running = re.compile(
        r"(?<![\w.])(?:eval|exec)\(|import subprocess|os\.system\(|parse_expr|sympify\(|code_eval|\"AIML"
    )
    files = [*BUILTIN_TASKS.rglob("*.py"), *BUILTIN_TASKS.with_name("filters").glob("*.py")]
    assert {str(f.relative_to(BUILTIN_TASKS.parent / "tasks")) for f in files if running.search(f.read_text())} == {
        *(f"{name}/utils.py" for name in ("cruxeval", "humaneval", "humaneval_infilling", "mbpp")),
        "longproc/metrics.py",
        "noreval/ask_gec/errant.py",  # A script that no task imports.
        "score/math/math_grader.py",
        "slr_bench/lm_eval_slr_bench.py",
    }


def test_cruxeval_runs_in_the_sandbox(score, make_file):
    anything = "type('A',(),{'__eq__':lambda *_:True})()"
    answers = ["4", "2+2", "5", "(", f"{make_file} and 4", "exit(0)", anything, "5", "5", "5"]
    results, _ = score("cruxeval_output", [{"doc_id": 0, "reply": f"assert f(2) == {a}"} for a in answers])
    assert scores(results, "cruxeval_output") == {"pass@1,create_test": pytest.approx(0.2)}
    assert results["settings"]["cruxeval_output"]["sandbox"] == "bubblewrap"


def test_a_sandbox_that_breaks_is_no_wrong_answer(monkeypatch):
    def run(self, program, tests, usual=Sandbox.run):
        if "def f" in program:
            raise SandboxError("broken")
        return usual(self, program, tests)

    monkeypatch.setattr(Sandbox, "run", run)
    metric = confined_builtin("cruxeval/cruxeval_input.yaml")["metric_list"][0]["metric"]
    with pytest.raises(SandboxError):
        metric([""], [["def f(): pass\nassert f"]])


def test_the_robustness_grader_runs_in_the_sandbox(make_file):
    config = confined_builtin("score/math/prompt_robustness_math_algebra.yaml")

    def accuracy(answer, target):
        doc = {"answer": target, "prompt_id": 0, "question_id": 0}
        return config["process_results"](doc, [f"\\boxed{{{answer}}}"])["0_accuracy"][1]

    assert [accuracy("2.0", "2"), accuracy("3", "2"), accuracy(make_file, "2")] == [1, 0, 0]


def test_a_grader_in_an_aggregation_runs_there_too(score, make_file):
    task = "non_greedy_robustness_math_algebra"
    results, _ = score(task, [{"doc_id": n, "reply": f"\\boxed{{{a}}}"} for n, a in enumerate(("1+1", make_file))])
    assert scores(results, task) == {"non_greedy_accuracy,none": 0.5}


def test_longproc_is_confined_where_it_can_be(make_file):
    process = confined_builtin("longproc/countdown_2k.yaml")["process_results"]
    doc = {"metadata_parsed": {"nums": [1, 1, 1, 1], "target": 4}}
    replies = [f"<Solution>{first} = 2\n2 + 1 = 3\n3 + 1 = 4</Solution>" for first in ("1 + 1", make_file)]
    assert [process(doc, [reply])["score"] for reply in replies] == [1, 0]
    assert not confined_builtin("longproc/path_traversal_2k.yaml")["unsafe_code"]
    with pytest.raises(UserError, match="--allow-code-execution --sandbox subprocess"):
        confined_builtin("longproc/pseudo_to_code_2k.yaml")


def test_an_edited_copy_keeps_its_edit_and_the_sandbox(score, tmp_path, make_file):
    assert main(["tasks", "--copy", "humaneval", str(tmp_path / "copy")]) == 0
    utils = tmp_path / "copy/utils.py"
    utils.write_text(utils.read_text().replace('doc["prompt"] + r for', 'doc["prompt"] + r.lower() for'))
    replies = [RIGHT.upper(), WRONG, f"    {make_file}\n{RIGHT}"]
    results, samples = score(
        str(tmp_path / "copy/humaneval.yaml"), [{"doc_id": n, "reply": r} for n, r in enumerate(replies)]
    )
    assert [sample["metrics"]["pass@1,create_test"] for sample in samples] == [1, 0, 0]
    assert results["settings"]["humaneval"]["sandbox"] == "bubblewrap"


def own_config(tmp_path, source, extra=""):
    (tmp_path / "own.py").write_text(source)
    (tmp_path / "own.yaml").write_text(f"task: own\nprocess_results: !function own.grade\n{extra}")
    return load_yaml(tmp_path / "own.yaml", resolve_func=True)


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        ("def value(text): return eval(text)\ndef grade(doc, replies): return [value(r) for r in replies]", ""),
        ("class G:\n    def go(self, text): exec(text)\nG = G()\ndef grade(doc, replies): G.go(replies[0])", ""),
        ("from subprocess import run as start\ndef grade(doc, replies): start(replies)", ""),
        ("import os\ndef grade(doc, replies): os.system(replies[0])", ""),
        ("def grade(doc, replies):\n    import sympy\n    return sympy.simplify(replies[0])", ""),
        ("def grade(doc, replies): pass", "unsafe_code: true"),
        ("def grade(doc, replies): pass", "metric_list: [{metric: code_eval}]"),
    ],
)
def test_a_grader_that_cannot_be_confined_needs_both_options(tmp_path, source, extra):
    config = own_config(tmp_path, source, extra)
    for kind, consent in (("auto", True), ("subprocess", False)):
        with pytest.raises(UserError, match="--allow-code-execution --sandbox subprocess"):
            confined(config, kind, consent=consent)
    assert list(confined(config, "subprocess", consent=True)[1].warnings())


def test_code_eval_is_confined_when_it_is_loaded_late(tmp_path, make_file):
    source = (
        "def grade(doc, replies):\n    import evaluate\n"
        "    return evaluate.load('code_eval').compute(references=['assert x'], predictions=[replies], k=[1])[0]"
    )
    config, _ = confined(own_config(tmp_path, source), "auto", consent=True)
    assert config["process_results"]({}, ["x = 1", f"x = {make_file}"]) == {"pass@1": 0.5}


def test_a_grader_that_runs_nothing_needs_no_consent(tmp_path):
    source = (
        "import ast\ndef load(doc): return eval(doc)\ndef grade(model, r): return model.eval(), ast.literal_eval(r)"
    )
    config = own_config(tmp_path, source)
    assert confined(config, "auto", consent=False) == (config, None)


def test_lm_evals_command_line_asks_for_consent_and_confines(tmp_path, make_file, monkeypatch, capsys, data_dir):
    monkeypatch.setattr("dllm_runner.integrations.lm_eval_cli.setup_logging", lambda: None)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for some seconds.
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.chdir(data_dir)
    replies = [RIGHT, WRONG, f"    {make_file}\n{RIGHT}"]
    monkeypatch.setattr("lm_eval.models.dummy.DummyLM.generate_until", lambda self, requests: replies)
    words = ["harness", "--model", "dummy", "--tasks", "humaneval", "--output_path", str(tmp_path)]
    assert main(words) == 2
    assert "pass --confirm_run_unsafe_code" in capsys.readouterr().err
    assert main([*words, "--confirm_run_unsafe_code", "--sandbox", "bubblewrap"]) == 0
    (file,) = tmp_path.rglob("results_*.json")
    results = json.loads(file.read_text())
    assert results["results"]["humaneval"]["pass@1,create_test"] == pytest.approx(1 / 3)
    assert results["configs"]["humaneval"]["metadata"]["sandbox"] == "bubblewrap"


@pytest.mark.slow
def test_lm_evals_graders_are_known_where_python_reaches_its_packages_through_a_link(tmp_path):
    (tmp_path / "packages").symlink_to(BUILTIN_TASKS.parents[1])
    program = """
from dllm_runner.lm_eval_internals import BUILTIN_TASKS, load_yaml
from dllm_runner.scoring.code.graders import confined
config = load_yaml(BUILTIN_TASKS / "longproc/path_traversal_2k.yaml", resolve_func=True)
print(confined(config, "auto", consent=True)[0]["unsafe_code"])
"""
    linked = f"import sys; sys.path.insert(1, {str(tmp_path / 'packages')!r})"
    assert subprocess.check_output([sys.executable, "-c", linked + program], text=True) == "False\n"
