import json
from itertools import combinations
from statistics import fmean

import math_verify
import pytest

from dllm_runner import UserError, evaluate
from dllm_runner.options import Options
from dllm_runner.run.score import score_replies, score_run
from dllm_runner.scoring.voting import majority, stated_answer
from tests import tiny
from tests.scoring.small_sets import write_lines

ANSWERS = [row["answer"] for row in tiny.read_lines(tiny.TINY / "tasks/add.jsonl")]


def scored(folder, replies, task=None, **options):
    """`replies` has a list for each document, in which R stands for its right answer."""
    lines = [
        {"doc_id": row, "reply": text.replace("R", str(ANSWERS[row]))}
        for row, texts in enumerate(replies)
        for text in texts
    ]
    (folder / "replies.jsonl").write_text("\n".join(map(json.dumps, lines)))
    given = Options(tasks=task or tiny.task("toy_add"), show_progress=False, **options)
    return score_replies(folder / "replies.jsonl", given)


def test_pass_at_k_is_the_mean_over_every_subset_and_blanks_do_not_vote(tmp_path):
    votes = [["901", "R", "R", "902", "903"], ["R", "901", "901", "R", "901"], ["", "", "", "R", ""], ["901"] * 5]
    results = scored(tmp_path, [[f"the answer is {vote}." for vote in row] for row in votes], repeats=5)
    found = results["results"]["toy_add"]
    for k in (1, 2, 4, 5):
        subsets = fmean("R" in subset for row in votes for subset in combinations(row, k))
        assert found[f"pass@{k},number"] == pytest.approx(subsets)
    assert (found["maj@5,number"], found["exact_match,number"]) == (0.5, 0.25)
    assert results["primary_metrics"]["toy_add"] == "exact_match,number"
    assert results["metrics"]["toy_add"]["maj@5,number"]["scale"] == "share"


def test_a_task_that_finds_the_answer_in_its_metric_votes_on_answers_and_not_on_wording(tmp_path):
    (tmp_path / "own.py").write_text(
        "def results(doc, replies):\n    return {'exact_match': float('{%s}' % doc['answer'] in replies[0])}\n"
    )
    task = tiny.changed_task(tmp_path, "toy_add", filter_list=None, metadata={"tolerant": "answer"})
    with open(task, "a") as file:  # noqa: PTH123
        file.write("process_results: !function own.results\n")
    replies = [[r"\boxed{901}", r"Adding gives \boxed{R}.", r"So \boxed{R}, in all."]]
    found = scored(tmp_path, replies, task, repeats=3)["results"]["toy_add"]
    assert [found[f"{name},{kind}"] for kind in ("none", "tolerant") for name in ("exact_match", "maj@3")] == [0, 1] * 2


@pytest.mark.parametrize(
    ("answers", "voters"),
    [
        (["7", "1,000", "1000.", "7.5", "$1000.00"], [1, 2, 4]),
        (["3", r"\frac{1}{2}", "0.5", "1/2"], [1, 2, 3]),
        (["0.33", r"\frac13", "0.333333"], [1, 2]),
        (["3.46", r"\sqrt{12}", r"2\sqrt{3}"], [1, 2]),
        (["x+2", "x+1", "1 + x", "y+1"], [1, 2]),
        (["(2, 1)", "(1,2)", "(1, 2.0)", "[1, 2]"], [1, 2]),
        (["3", "3, 11", "11, 3"], [1, 2]),
        (["12345.67", "12345.68", "12345.680"], [1, 2]),
        ([r"2^{-69}", r"2^{-70}", r"\frac{1}{2^{70}}"], [1, 2]),
        ([r"\frac{1}{0}", r"\infty", r"\infty.", r"\frac{"], [1, 2]),
        (["7", "007", "007"], [1, 2]),
        (["(44+19)-35", "30-2", "30-2"], [1, 2]),  # Countdown asks for the expression, and not for its value.
        (["Rome", "paris", "**Paris**"], [1, 2]),
        (["Rome", "It is Paris", "Paris"], [0]),  # To the task's own filter, a sentence is another answer.
        (["[invalid]", "[invalid]", None, ["4"]], [3]),
        (["B", "A", "A", "B"], [0, 3]),
        (["", ""], [0]),
    ],
)
def test_equal_answers_vote_together(answers, voters):
    assert majority(answers) == voters


@pytest.mark.parametrize(
    ("question", "alike", "others"),
    [
        (
            "Which gas do we need to breathe?",
            ["It is oxygen.", "The gas is oxygen.", "Oxygen is the gas that we breathe", "So, oxygen, which burns."],
            ["The gas is helium.", "The gas is argon.", "It is not oxygen.", "Oxygen or helium"],
        ),
        (
            "Which is the longest river?",
            ["The Nile is the longest river.", "The longest river is the Nile.", "Nile", "Nile is correct"],
            ["The longest river is the Po."],
        ),
        ("Who wrote Emma?", ["It was written by Jane Austen.", "Jane Austen (1815)"], ["Emma is by Dickens."]),
        ("Is it wet?", ["Yes, it is.", "yes"], ["No, it is dry."]),
    ],
)
def test_one_answer_in_several_sentences_is_one_vote(question, alike, others):
    assert majority([*others, *alike], question) == list(range(len(others), len(others) + len(alike)))


def table(folder, rows):
    return str(
        write_lines(folder / "quiz.jsonl", [{"question": question, "answer": right} for question, right in rows])
    )


@pytest.mark.parametrize("place", [0, 3, 7])
def test_one_odd_spelling_does_not_decide_the_vote_wherever_it_stands(tmp_path, place):
    spellings = [("Paris", "paris"), ("Oslo", "Oslo."), ("18", "18.00")]
    replies = [[odd if number == place else right for number in range(8)] for right, odd in spellings]
    found = scored(tmp_path, replies, table(tmp_path, [("Which?", right) for right, _ in spellings]), repeats=8)
    assert [found["results"]["quiz"][f"maj@8,{kind}"] for kind in ("none", "tolerant")] == [1, 1]
    replies = [[right if number == place else odd for number in range(8)] for right, odd in spellings]
    found = scored(tmp_path, replies, str(tmp_path / "quiz.jsonl"), repeats=8)
    assert [found["results"]["quiz"][f"maj@8,{kind}"] for kind in ("none", "tolerant")] == [0, 1]


@pytest.mark.parametrize(("right", "verdict"), [("oxygen", 1), ("helium", 0)])
def test_the_tolerant_vote_is_on_the_words_that_answer(tmp_path, right, verdict):
    replies = [["Helium", "It is oxygen.", "The gas is oxygen.", "Oxygen"]]
    found = scored(tmp_path, replies, table(tmp_path, [("Which gas is it?", right)]), repeats=4)
    assert found["results"]["quiz"]["maj@4,tolerant"] == verdict


def test_a_vote_parses_each_answer_once_and_compares_no_pairs(monkeypatch):
    parses, parse = [], math_verify.parse
    monkeypatch.setattr(math_verify, "parse", lambda text, **more: parses.append(text) or parse(text, **more))
    monkeypatch.delattr(math_verify, "verify")
    assert majority([rf"{n}\sqrt{{3}}" for n in range(2, 18)] * 2 + [r"\sqrt{27}"]) == [1, 17, 32]
    assert len(parses) == 17


def test_a_grid_is_one_answer():
    assert stated_answer("Hm.\n<answer>\n12\n21\n</answer>") == stated_answer("<answer>1221</answer>") == "1221"


def test_a_run_with_more_repeats_resumes_and_is_scored_again_alike(tmp_path):
    given = {"limit": 3, "temperature": 2, "max_new_tokens": 12, "show_progress": False}
    once = evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, **given)["results"]["toy_add"]
    results = evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, repeats=4, **given)
    assert sum("answer" in line for line in tiny.read_lines(tmp_path / "journal.jsonl")) == 12
    assert any(len(set(sample["replies"])) > 1 for sample in tiny.read_lines(tmp_path / "samples.jsonl"))
    assert once.items() < results["results"]["toy_add"].items()
    assert score_run(tmp_path, {"show_progress": False})["results"] == results["results"]


def test_what_cannot_be_repeated_is_said(tmp_path):
    assert "has only 2 replies" in scored(tmp_path, [["1", "2"]], repeats=3)["failures"]["toy_add"]
    with pytest.raises(UserError, match="read 4 replies"):
        scored(tmp_path, [["1"] * 4], tiny.changed_task(tmp_path, "toy_add", repeats=4), repeats=2)
    free_text = tiny.changed_task(tmp_path, "toy_add", filter_list=None, metric_list=[{"metric": "chrf"}])
    assert "repeats has no effect" in " ".join(scored(tmp_path, [["1"]], free_text, repeats=2)["warnings"])
    choices = evaluate(tiny.model("llada"), tiny.task("toy_colour"), limit=1, repeats=2, show_progress=False)
    assert "repeats has no effect" in " ".join(choices["warnings"])
