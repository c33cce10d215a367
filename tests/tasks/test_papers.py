"""The papers' tasks and recipes, on the authors' data and replies."""

import json

import pytest

from dllm_runner import evaluate
from dllm_runner.cli.main import main
from dllm_runner.options import Options
from dllm_runner.results import Results
from dllm_runner.run.model import open_model
from dllm_runner.run.recipe_layers import apply_recipe
from dllm_runner.tasks.catalog.copying import copy_task
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.prompts.preparation import build_documents, prepare_task
from tests import tiny
from tests.scoring.small_sets import write_lines


def score(shared, task, replies, output):
    words = ("--task", task, "--replies", replies, "--data-dir", shared / "datasets", "--output", output)
    return main(["score", *map(str, words)])


def headline(folder, task):
    results = Results.load(folder).to_json()
    return results["results"][task][results["primary_metrics"][task]]


def documents(shared, name, **options):
    (selected,) = select([name]).tasks.values()
    return build_documents(selected, Options(data_dir=shared / "datasets", **options), None).documents


@pytest.mark.parametrize(
    ("name", "percent"),
    [
        pytest.param("gsm8k", 76.4, marks=pytest.mark.slow),  # Of the 1,130 replies that the authors saved.
        pytest.param("math500", 32.4, marks=pytest.mark.slow),
        ("countdown", 19.5),
        ("sudoku", 6.7),
    ],
)
def test_every_real_reply_gets_its_authors_verdict(shared, tmp_path, name, percent):
    file, task = shared / f"real-replies/{name}.jsonl", f"d1_{name}"
    assert score(shared, task, file, tmp_path) == 0
    run = Results.load(tmp_path)
    metric = run.to_json()["primary_metrics"][task]
    lines = map(json.loads, file.read_bytes().splitlines())
    theirs = {line["doc_id"]: line["authors_correct"] / line.get("empty_cells", 1) for line in lines}
    assert {sample["doc_id"]: sample["metrics"][metric] for sample in run.samples()} == theirs
    assert round(100 * headline(tmp_path, task), 1) == percent
    assert run.to_json()["partial"] == (name == "gsm8k")
    assert not [warning for warning in run.to_json()["warnings"] if warning.startswith("lm-eval")]


def test_all_4s_fills_a_quarter_of_d1s_cells_and_solves_nothing(shared, tmp_path, capsys):
    lines = [{"doc_id": row, "reply": f"<answer>{'4' * 16}</answer>"} for row in range(500)]
    write_lines(tmp_path / "all.jsonl", lines)
    assert score(shared, "d1_sudoku", tmp_path / "all.jsonl", tmp_path / "run") == 0
    assert main(["score", str(tmp_path / "run"), "--output", str(tmp_path / "again")]) == 0
    for folder in ("run", "again"):
        values = Results.load(tmp_path / folder).to_json()["results"]["d1_sudoku"]
        assert (round(values["cell_accuracy,authors"], 3), values["solved,tolerant"]) == (0.262, 0)

    write_lines(tmp_path / "renumbered.jsonl", lines[:256])
    assert score(shared, "d1_sudoku", tmp_path / "renumbered.jsonl", tmp_path / "other") == 2
    assert "scores 256 of its 500 rows" in capsys.readouterr().err


def test_d1s_prompt_is_instruction_question_and_the_opened_reply(shared, tmp_path):
    copy = copy_task("d1_countdown", tmp_path)[0]
    prompt = documents(shared, str(copy), limit=1)[0].instances[0].args[0]
    assert prompt.startswith("Using only") and prompt.endswith("\n\nNumbers: [30, 100, 93]\nTarget: 23 <reasoning>")


@pytest.mark.parametrize(
    ("task", "rows", "ending"), [("dream_countdown", 992, "\nOutput: "), ("dream_sudoku", 100, "\nOutput:\n ")]
)
def test_dreams_tasks_show_eight_examples_and_pass_their_own_solutions(shared, tmp_path, task, rows, ending):
    instances = [document.instances[0] for document in documents(shared, task, limit=20)]
    assert all(each.args[0].endswith(ending) and each.args[0].count("\n\nInput:") == 9 for each in instances)
    lines = [{"doc_id": each.doc_id, "reply": each.doc["output"]} for each in instances]
    write_lines(tmp_path / "gold.jsonl", lines)
    assert score(shared, task, tmp_path / "gold.jsonl", tmp_path / "run") == 0
    assert headline(tmp_path / "run", task) == 1
    assert Results.load(tmp_path / "run").to_json()["n-samples"][task]["original"] == rows


@pytest.mark.parametrize(("task", "answer"), [("aime24", "33"), ("aime25", "70"), ("math500", r"(3, \pi/2)")])
def test_competition_maths_has_the_tolerant_reader(shared, tmp_path, task, answer):
    reply = f"From $x$, the answer is ${answer}$."
    write_lines(tmp_path / "two.jsonl", [{"doc_id": row, "reply": reply} for row in (0, 1)])
    assert score(shared, task, tmp_path / "two.jsonl", tmp_path / "run") == 0
    assert [sample["metrics"]["exact_match,tolerant"] for sample in Results.load(tmp_path / "run").samples()] == [1, 0]


def test_aime_gets_a_canvas_that_the_model_can_hold(shared):
    options = {"data_dir": shared / "datasets", "limit": 1, "max_length": 64, "steps": 2, "show_progress": False}
    results = evaluate(tiny.model("llada"), "aime25", **options)
    assert results["settings"]["aime25"]["max_new_tokens"] == 32
    assert "32,768" in results["reasons"]["aime25"]["max_new_tokens"]


@pytest.mark.parametrize(
    ("recipe", "task", "expected"),
    [
        ("d1", "d1_sudoku", {"max_new_tokens": 256, "steps": 128, "block_length": 32, "apply_chat_template": True}),
        ("d1-128", "d1_gsm8k", {"max_new_tokens": 128, "steps": 64}),
        ("d1-512", "d1_math500", {"max_new_tokens": 512, "steps": 256}),
        ("fast-dllm-llada", "gsm8k", {"cache": "prefix", "threshold": 0.9, "fewshot_as_multiturn": False}),
        ("fast-dllm-llada-512-parallel", "humaneval", {"cache": None, "max_new_tokens": 512, "threshold": 0.9}),
        ("fast-dllm-dream-cache", "mbpp", {"cache": "prefix", "threshold": None, "block_length": 32}),
    ],
)
def test_a_recipe_has_its_papers_settings(recipe, task, expected):
    options = apply_recipe(Options(recipe=recipe, tasks=task)).options_for(select([task]).tasks[task])
    assert {option: getattr(options, option) for option in expected} == expected


@pytest.mark.parametrize(("task", "opens"), [("dream_sudoku", False), ("math500", True)])
def test_dreams_planning_has_no_opening_token(shared, task, opens):
    options = Options(
        model=tiny.model("dream"), data_dir=shared / "datasets", limit=1, max_new_tokens=8, apply_chat_template=False
    )
    model = open_model(options)
    (request,) = prepare_task(select([task]).tasks[task], options, model).documents[0].requests.values()
    assert (request.prompt[:1] == model.checkpoint.special("bos")) == opens
