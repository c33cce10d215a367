"""What the app is given to show: the scores on a job's row, the tables, and the provenance record."""

import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from statistics import fmean

import pytest
import yaml

from dllm_runner import evaluate
from dllm_runner.analysis.runs import read_run
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.scores import CELL_LENGTH, detail_rows, row_scores, score_rows, summary_line
from tests import tiny


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A group of two tasks, and a perplexity task with a headline that is not its first metric."""
    folder = tmp_path_factory.mktemp("results")
    group = {"group": "toys", "task": ["toy_colour", "toy_colour_word"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "toys.yaml").write_text(yaml.safe_dump(group))
    (folder / "prose.jsonl").write_text(json.dumps({"text": "The cat is red.\n" * 40}) + "\n")
    prose = {
        "task": "prose", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "prose.jsonl"}},
        "test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text",
        "metric_list": [{"metric": "byte_perplexity"}, {"metric": "bits_per_byte"}],
    }  # fmt: skip
    (folder / "prose.yaml").write_text(yaml.safe_dump(prose))
    evaluate(
        model=tiny.model("bert"),
        tasks=["prose", "toys"],
        include_path=[folder, tiny.TINY / "tasks"],
        primary_metric="bits_per_byte",
        mc_num=4,
        output=folder / "run",
    )
    return replace(read_run(folder / "run"), name="")


def test_the_row_has_headlines_first_and_only_a_groups_total(run):
    *headlines, last = row_scores([run])

    assert set(headlines) == {"prose/bits_per_byte (upper bound)", "toys/acc"}
    assert last == "prose/byte_perplexity (upper bound)"
    assert {label for label, *_ in score_rows(run)} == {*headlines, last, "toy_colour/acc", "toy_colour_word/acc"}


def test_a_score_that_is_no_number_never_reaches_the_app(run):
    results = deepcopy(run.results)
    results["results"]["prose"]["byte_perplexity,none"] = None

    assert len(row_scores([replace(run, results=results)])) == 2
    assert None not in [score for _, score, _ in score_rows(replace(run, results=results))]


def test_a_partial_or_approximate_score_says_so(run):
    results = deepcopy(run.results)
    results["n-samples"]["toy_colour"]["original"] += 1
    results["settings"]["toy_colour_word"]["exact"] = False

    assert "toys/acc (partial, approximate)" in row_scores([replace(run, results=results)])
    assert "toys at steps=4 58.3% (partial, approximate)" in summary_line(
        [replace(run, name="steps=4", results=results)]
    )


def test_averaging_the_details_as_the_apps_compare_does_gives_the_true_scores(run):
    rows = list(detail_rows(run))
    by_metric = defaultdict(list)
    for _, metric, score, *_ in rows:
        by_metric[metric].append(score)

    expected = {label: score for label, score, _ in score_rows(run) if label != "toys/acc"}
    assert {metric: fmean(scores) for metric, scores in by_metric.items()} == pytest.approx(expected)
    assert len({row[:2] for row in rows}) == len(rows)
    assert ("Q: What colour is the cat? ↵ A:", "It is red.", "It is red.") in [row[3:] for row in rows]


def test_long_text_is_shortened_for_the_viewers(run):
    sample = next(sample for sample in run.samples() if sample["task"] == "toy_colour")
    sample |= {"prompt": "x" * 200_000 + "the question", "choices": None, "replies": ["y" * 200_000]}
    results = deepcopy(run.results)
    results["results"]["toy_colour"]["acc,none"] = sample["metrics"]["acc,none"]

    [(*_, prompt, reply, _)] = detail_rows(replace(run, results=results, samples=lambda: iter([sample])))

    assert prompt.endswith("the question")
    assert len(prompt) == len(reply) == CELL_LENGTH + 1


def test_jobs_that_end_together_all_reach_the_provenance(run, tmp_path):
    (folder := tmp_path / "model").mkdir()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: record_evaluation(run, str(number), folder, tmp_path / "lock"), range(8)))

    [file] = folder.iterdir()
    assert sorted(entry["job_id"] for entry in json.loads(file.read_text())["evaluations"]) == list("01234567")


@pytest.mark.parametrize("text", ['{"model_name": "half writ', "[]", '{"evaluations": "none"}'])
def test_a_damaged_provenance_file_is_left_as_it_is(run, tmp_path, text):
    (tmp_path / "_tlab_provenance.json").write_text(text)

    assert record_evaluation(run, "1", tmp_path, tmp_path / "lock").startswith("Warning: ")
    assert (tmp_path / "_tlab_provenance.json").read_text() == text


def with_adaptor(run, name):
    return replace(run, results=run.results | {"adaptor": {"name": name}})


def test_on_a_hub_base_the_record_goes_beside_the_adaptor(run, tmp_path):
    adaptor = shutil.copytree(tiny.adaptor("bert"), tmp_path / "mine")

    line = record_evaluation(with_adaptor(run, str(adaptor)), "1", None, tmp_path / "lock")

    assert "beside the adaptor" in line
    [evaluation] = json.loads((adaptor / "_tlab_provenance.json").read_text())["evaluations"]
    assert evaluation["parameters"]["settings"]["prose"]["mc_num"] == 4
    assert "No provenance" in record_evaluation(with_adaptor(run, "org/on-the-hub"), "1", None, tmp_path / "lock")
