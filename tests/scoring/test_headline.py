"""The sound metric leads, in a run and wherever runs meet."""

import json

import pytest
import yaml

from dllm_runner import load_scores
from dllm_runner.report.comparison import compare
from dllm_runner.report.paper_table import PublishedScore, build_table
from dllm_runner.report.ranking import headline_metrics
from dllm_runner.results import Results
from dllm_runner.results.headline import FIRST, choose_headline
from tests.scoring.small_sets import scores, write_lines
from tests.tiny import read_lines

STRICT, FLEXIBLE, TOLERANT = (f"exact_match,{name}" for name in ("strict-match", "flexible-extract", "tolerant"))
CHOICE = ["acc,none", "acc_norm,none"]


@pytest.mark.parametrize(
    ("file", "task", "headline", "lm_eval"),
    [
        ("gsm8k-dream-7b-instruct", "gsm8k", (TOLERANT, 83.3), (STRICT, 19.3)),
        ("gsm8k-llada-1.5", "gsm8k", (TOLERANT, 84.0), (STRICT, 69.0)),
        pytest.param(
            *("mbpp-coda", "mbpp_instruct", ("pass@1,sanitized", 47.0), ("pass_at_1,extract_code", 0.0)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_real_replies_get_the_sound_headline(score, shared, file, task, headline, lm_eval):
    replies = read_lines(shared / f"real-replies/lm-eval/{file}.jsonl")
    results, _ = score(task, replies, "--data-dir", shared / "datasets")
    percent = {key: round(100 * value, 1) for key, value in scores(results, task).items()}
    assert results["primary_metrics"][task] == headline[0]
    assert {headline, lm_eval} <= percent.items()
    assert not any("form" in warning for warning in results["warnings"])


@pytest.mark.parametrize(
    ("task", "keys", "wanted", "headline"),
    [
        ("gsm8k", [STRICT, FLEXIBLE, TOLERANT], None, TOLERANT),
        ("gsm8k", [STRICT, FLEXIBLE, TOLERANT], "acc", TOLERANT),
        ("gsm8k", [STRICT, FLEXIBLE, TOLERANT], "exact_match", STRICT),
        ("gsm8k", [STRICT, FLEXIBLE, TOLERANT], FLEXIBLE, FLEXIBLE),
        ("gsm8k", [STRICT, FLEXIBLE, TOLERANT], FIRST, STRICT),
        ("d1_gsm8k", ["exact_match,authors", TOLERANT], None, "exact_match,authors"),
        ("mbpp", ["pass_at_1,none", "pass@1,sanitized", "pass@10,sanitized"], None, "pass@1,sanitized"),
        *((task, CHOICE, None, "acc_norm,none") for task in ("piqa", "hellaswag_de", "arc_easy", "openbookqa")),
        *((task, CHOICE, None, "acc,none") for task in ("gpqa_main_n_shot", "ceval-valid_computer_architecture")),
        ("lambada_openai", ["perplexity,none", "acc,none"], None, "acc,none"),
        ("wikitext", ["word_perplexity,none", "bits_per_byte,none"], None, "word_perplexity,none"),
    ],
)
def test_which_metric_leads(task, keys, wanted, headline):
    assert choose_headline(keys, [task], wanted) == headline


@pytest.mark.parametrize("target", ["{{letter}}", "({{letter}})", "{{letter}}."])
def test_a_written_choice_is_read_by_its_letter(score, tmp_path, target):
    write_lines(tmp_path / "rows.jsonl", [{"question": f"{n}?", "letter": letter} for n, letter in enumerate("BCAD")])
    config = {"task": "pick", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    config |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": target}
    config |= {"generation_kwargs": {"until": []}}
    (tmp_path / "pick.yaml").write_text(yaml.safe_dump(config))
    replies = ["B. Paris", "The correct option is **C**.", "I think it is (A), not D.", "The answer is A."]
    results, samples = score(tmp_path / "pick.yaml", [{"doc_id": n, "reply": text} for n, text in enumerate(replies)])
    assert results["primary_metrics"]["pick"] == TOLERANT
    assert [sample["metrics"] for sample in samples] == [{"exact_match,none": 0, TOLERANT: n} for n in (1, 1, 1, 0)]
    assert results["warnings"] == []


@pytest.fixture
def gsm8k_run(make_run):
    """A run whose replies all lack GSM8K's `####`, and are all right or all wrong."""

    def make(name, *, right, headline, keys=(STRICT, FLEXIBLE, TOLERANT), **more):
        values = {key: float(right and key != STRICT) for key in keys}
        more |= {"results": {"gsm8k": values}, "primary_metrics": {"gsm8k": headline}}
        return make_run(name, {"gsm8k": [0] * 20}, sample=lambda _: {"metrics": values}, **more)

    return make


def leading(runs):
    (pair,) = compare(runs)["comparisons"]
    return next((score["metric"], score["verdict"]) for score in pair["scores"] if score["primary"])


def test_a_run_of_an_earlier_release_follows_the_new_headline(gsm8k_run):
    runs = [gsm8k_run("old", right=True, headline=STRICT), gsm8k_run("new", right=False, headline=TOLERANT)]
    assert [leading(runs), leading(runs[::-1])] == [(TOLERANT, "worse"), (TOLERANT, "better")]
    assert [column.metric for column in build_table(runs).columns] == [TOLERANT]
    assert list(load_scores(runs).query("primary")["metric"]) == [TOLERANT, TOLERANT]
    assert headline_metrics(list(map(Results.load, runs))) == {"gsm8k": TOLERANT}
    assert list(load_scores(runs[0]).query("primary")["metric"]) == [STRICT]  # By itself, it keeps its meaning.


def test_a_metric_that_was_asked_for_leads_a_comparison(gsm8k_run):
    asked = gsm8k_run("asked", right=True, headline=STRICT, options={"primary_metric": "exact_match"})
    assert leading([gsm8k_run("bare", right=False, headline=TOLERANT), asked])[0] == STRICT


def test_without_the_tolerant_score_the_nearest_leads_and_that_is_said(gsm8k_run):
    old = gsm8k_run("old", right=True, headline=STRICT, keys=(STRICT, FLEXIBLE))
    runs = [old, gsm8k_run("new", right=False, headline=TOLERANT)]
    assert leading(runs) == (FLEXIBLE, "worse")
    assert compare(runs)["comparisons"][0]["warnings"][0].startswith(f"old has no {TOLERANT} for gsm8k")


def test_a_recipe_that_is_named_gives_a_table_its_metric(gsm8k_run):
    published = {"paper": [PublishedScore("gsm8k", "exact_match", 70.3, True, None)]}
    run = gsm8k_run("new", right=True, headline=TOLERANT)
    table = build_table(run, published=published)
    assert [(column.metric, cell.value) for column, cell in table.rows[1].cells.items()] == [
        (STRICT, pytest.approx(0.703))
    ]


def test_a_stored_group_gains_the_total_of_its_tasks_tolerant_scores(make_run):
    def run(name, *, right, headline, group):
        values = {"exact_match,none": 0.0, TOLERANT: float(right)}
        tasks = {"algebra": [0] * 10, "geometry": [0] * 10}
        described = {task: {key: {"scale": "share", "aggregation": "mean"} for key in values} for task in tasks}
        described["math"] = {key: {"scale": "share", "aggregation": "weighted mean of tasks"} for key in group}
        folder = make_run(name, tasks, sample=lambda _: {"metrics": values}, metrics=described)
        results = json.loads((folder / "results.json").read_text())
        results["results"] = {"math": {key: values[key] for key in group}}
        results["results"] |= {task: values | {"sample_len": 10} for task in tasks}
        results |= {"group_subtasks": {"math": list(tasks)}, "primary_metrics": dict.fromkeys(described, headline)}
        (folder / "results.json").write_text(json.dumps(results))
        return folder

    old = run("old", right=True, headline="exact_match,none", group=["exact_match,none"])
    new = run("new", right=False, headline=TOLERANT, group=["exact_match,none", TOLERANT])
    assert leading([old, new]) == (TOLERANT, "worse")
