"""A task's Python runs only once the user has named its file or its folder."""

import shlex
from pathlib import Path

import pytest

from dllm_runner.cli.main import main
from tests import tiny

TASK = """task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
doc_to_target: answer
generation_kwargs: {until: ["."], max_gen_toks: 2}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
RUN = ["run", "--model", tiny.model("bert"), "--recipe", "theirs/recipe.yaml", "--output", "out"]


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Someone else's folder. Importing its module leaves the file `ran`."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("theirs")).mkdir()
    (folder / "sums.jsonl").write_text('{"question": "What is 2 + 3?", "answer": "5"}\n')
    (folder / "own.py").write_text("open('ran', 'w').close()\ntext = lambda doc: doc['question']\n")
    (folder / "sums.yaml").write_text(TASK + "doc_to_text: !function own.text\n")
    return folder


def pass_the_flag(words, capsys):
    assert main(words) == 2
    assert not Path("ran").exists()
    assert main([*words, *shlex.split(capsys.readouterr().err.rpartition(" pass ")[2])]) == 0
    assert Path("ran").exists()


@pytest.mark.parametrize("has_recipe", [True, False])
def test_scoring_a_folder_runs_none_of_its_python(theirs, capsys, has_recipe):
    Path("replies.jsonl").write_text('{"doc_id": 0, "reply": "5"}\n')
    assert main(["score", "--task", "theirs/sums.yaml", "--replies", "replies.jsonl", "--output", "theirs"]) == 0
    Path("ran").unlink()
    (theirs / "own.py").rename(theirs / "other.py")  # lm-eval imports a file only once.
    (theirs / "sums.yaml").write_text(TASK + "doc_to_text: !function other.text\n")
    if not has_recipe:
        (theirs / "recipe.yaml").unlink()
    pass_the_flag(["score", "theirs", "--output", "out"], capsys)


@pytest.mark.parametrize(
    ("recipe", "files"),
    [
        ("tasks: {sums.yaml: {}}", {}),
        ("options: {include_path: ., tasks: sums}", {}),
        ("options: {tasks: outer.yaml}", {"outer.yaml": "include: sums.yaml\ntask: outer"}),
        ("options: {tasks: all.yaml}", {"all.yaml": "group: all\ntask: [sums]"}),
        ("options: {include_path: ., tasks: some}", {"sums.yaml": f"{TASK}tag: some\ndoc_to_text: !function own.text"}),
        (
            "options: {tasks: all.yaml}",
            {
                "sums.yaml": f"{TASK}doc_to_text: question",
                "all.yaml": "group: all\ntask: [{task: sums, doc_to_text: !function own.text }]",
            },
        ),
    ],
)
def test_nor_does_a_recipe(theirs, capsys, recipe, files):
    for name, text in (files | {"recipe.yaml": recipe}).items():
        (theirs / name).write_text(text)
    pass_the_flag(RUN, capsys)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("metric: exact_match", "metric: theirs/own.py"),
        ("dataset_path: json", "dataset_path: pandas"),
        ("{data_files", "{trust_remote_code: true, data_files"),
    ],
)
def test_scripts_and_pickles_count_as_python(theirs, capsys, old, new):
    (theirs / "sums.yaml").write_text(TASK.replace(old, new) + "doc_to_text: question")
    (theirs / "recipe.yaml").write_text("options: {tasks: sums.yaml}")
    assert main(RUN) == 2
    assert "--include-path" in capsys.readouterr().err


def test_a_template_cannot_reach_python(theirs):
    (theirs / "sums.yaml").write_text(
        TASK + "doc_to_text: \"{{ cycler.__init__.__globals__.__builtins__.open('ran', 'w') }}\""
    )
    (theirs / "recipe.yaml").write_text("options: {tasks: sums.yaml}")
    assert main(RUN) == 2
    assert not Path("ran").exists()


def test_naming_the_file_is_consent(theirs):
    (theirs / "recipe.yaml").write_text("tasks: {sums.yaml: {max_new_tokens: 1}}")
    assert main([*RUN, "--tasks", "theirs/sums.yaml"]) == 0
