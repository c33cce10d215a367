"""What the app is given to show: the scores on a job's row, the tables, and the provenance record."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from statistics import fmean

import pytest
import yaml

from dllm_runner import evaluate
from dllm_runner.plugin.labels import CHIP_LENGTH, fit_under_chart
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.row import chips, summary_line
from dllm_runner.plugin.scores import CELL_LENGTH, chart_table, details_table, row_scores, scores_table
from dllm_runner.results import Results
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
    return replace(Results.load(folder / "run"), name="")


def changed(run, results, **more):
    """The run with other contents of results.json."""
    return Results.from_json(results, **{"folder": run.folder} | more)


def score_rows(run):
    return scores_table([run]).rows


def chart_rows(runs):
    return chart_table(runs).rows


def detail_rows(run):
    return [row[:-1] for row in details_table([run]).rows]


def test_the_row_has_headlines_first_and_only_a_groups_total(run):
    *headlines, last = row_scores([run])

    assert set(headlines) == {"prose/bits_per_byte (upper bound)", "toys/acc"}
    assert last == "prose/byte_perplexity (upper bound)"
    assert {label for label, *_ in score_rows(run)} == {*headlines, last, "toy_colour/acc", "toy_colour_word/acc"}


def test_a_score_that_is_no_number_never_reaches_the_app(run):
    results = deepcopy(run.to_json())
    results["results"]["prose"]["byte_perplexity,none"] = None

    assert len(row_scores([changed(run, results)])) == 2
    assert None not in [score for _, score, _ in score_rows(changed(run, results))]


def test_a_partial_or_approximate_score_says_so(run):
    results = deepcopy(run.to_json())
    results["n-samples"]["toy_colour"]["original"] += 1
    results["settings"]["toy_colour_word"]["exact"] = False

    assert "toys/acc (partial, approximate)" in row_scores([changed(run, results)])
    assert "toys at steps=4 58.3% (partial, approximate)" in summary_line([changed(run, results, name="steps=4")])


def test_averaging_the_details_as_the_apps_compare_does_gives_the_true_scores(run):
    rows = list(detail_rows(run))
    by_metric = defaultdict(list)
    for _, metric, score, *_ in rows:
        by_metric[metric].append(score)

    expected = {label: score for label, score, _ in score_rows(run) if label != "toys/acc"}
    assert {metric: fmean(scores) for metric, scores in by_metric.items()} == pytest.approx(expected)
    assert len({row[:2] for row in rows}) == len(rows)
    assert ("Q: What colour is the cat? ↵ A:", "It is red.", "It is red.") in [row[3:] for row in rows]


def test_a_metric_that_is_not_the_mean_of_its_documents_gets_one_row(run):
    results = deepcopy(run.to_json())
    results["results"]["toy_colour"]["acc,none"] = 0.123

    rows = [row[:3] for row in detail_rows(changed(run, results)) if row[1] == "toy_colour/acc"]

    assert rows == [("toy_colour", "toy_colour/acc", 0.123)]


GSM8K = ["exact_match,strict-match", "exact_match,flexible-extract", "exact_match,tolerant"]


def scored(run, tasks, metrics=("acc,none",), name="", adaptor="/adaptors/my-maths-tutor-v2"):
    """A partial and approximate run of LLaDA."""
    results = run.to_json() | {
        "group_subtasks": {},
        "model": {"name": "GSAI-ML/LLaDA-8B-Instruct"},
        "adaptor": adaptor and {"name": adaptor},
        "results": {task: dict.fromkeys(metrics, 1 / 3) for task in tasks},
        "n-samples": {task: {"effective": 3, "original": 9} for task in tasks},
        "settings": {task: {"exact": False} for task in tasks},
    }
    return changed(run, results, name=name)


def test_chips_say_whose_they_are_and_what_differs(run):
    sweep = [scored(run, ["piqa"], name=f"steps={steps}", adaptor=None) for steps in (4, 8)]
    compared = [scored(run, ["piqa"], adaptor="mine"), scored(run, ["piqa"], name="adaptor=none", adaptor=None)]

    assert chips([scored(run, ["gsm8k"], GSM8K, adaptor="mine")]) == {
        "mine gsm8k*~": 0.3333, "gsm8k flexible*~": 0.3333, "gsm8k tolerant*~": 0.3333,
    }  # fmt: skip
    assert [(label[:3], label[-4:]) for label in chips(sweep)] == [("LLa", " 4*~"), ("ste", "=8*~")]
    assert list(chips(compared)) == ["mine*~", "base*~"]


@pytest.mark.parametrize("count", [1, 2, 4, 10])
@pytest.mark.parametrize("with_base", [False, True])
def test_every_chip_fits_and_keeps_its_marks(run, count, with_base):
    tasks = [f"mmlu_high_school_{number}_government_and_politics" for number in range(count)]
    runs = [scored(run, tasks), *[scored(run, tasks, name="adaptor=none", adaptor=None)] * with_base]

    labels = list(chips(runs))

    assert len(labels) == count * len(runs)
    assert all(label.endswith("*~") and len(f"{label}: 0.33330") <= CHIP_LENGTH for label in labels)
    assert fit_under_chart(labels) == (len(labels) <= 4)


def chart_labels(*runs):
    return [label for label, *_ in chart_rows(runs)]


def test_the_wide_chart_keeps_its_labels_apart(run):
    sweep = [scored(run, ["gsm8k"], GSM8K[:1], name=f"threshold={value}") for value in (0.5, 0.7, 0.9)]
    tasks, metrics = ["piqa", "sciq", "race", "swag"], ("acc,none", "acc_norm,none")
    compared = scored(run, tasks, metrics), scored(run, tasks, metrics, name="adaptor=none", adaptor=None)

    assert chart_labels(*sweep) == [f"gsm8k threshold={value}*~" for value in (0.5, 0.7, 0.9)]
    assert chart_labels(*compared) == [f"{task} acc{base}*~" for task in tasks for base in ("", " base")]
    assert chart_labels(scored(run, ["gsm8k", "mgsm"], GSM8K))[:2] == ["gsm8k strict*~", "gsm8k flexible*~"]
    assert {score for _, score, _ in chart_rows(compared)} == {1 / 3}


def test_the_wide_chart_has_the_whole_labels_where_they_fit_or_nothing_helps(run):
    fitting = scored(run, ["gsm8k"], GSM8K[:2])
    stopped = replace(scored(run, list("abcdef")), status="stopped")
    crowded = scored(run, [f"mmlu_subject_{number}" for number in range(57)])

    assert all(chart_rows([one]) == list(score_rows(one)) for one in (fitting, stopped, crowded))


def test_long_text_is_shortened_for_the_viewers(run, tmp_path):
    sample = next(sample for sample in run.samples() if sample["task"] == "toy_colour")
    sample |= {"prompt": "x" * 200_000 + "the question", "choices": None, "replies": ["y" * 200_000]}
    results = deepcopy(run.to_json())
    results["results"]["toy_colour"]["acc,none"] = sample["metrics"]["acc,none"]
    (tmp_path / "samples.jsonl").write_text(json.dumps(sample))

    [(*_, prompt, reply, _)] = detail_rows(changed(run, results, folder=tmp_path))

    assert prompt.endswith("the question")
    assert len(prompt) == len(reply) == CELL_LENGTH + 1


def record(run, workspace, model, job_id="1", adaptor=None):
    run = replace(run, adaptor=adaptor and {"name": str(adaptor)})
    return list(record_evaluation([run], job_id, workspace.find_model(model), workspace, adaptor_view=True))


def provenance(folder):
    return json.loads((folder / "_tlab_provenance.json").read_text())


@pytest.fixture
def hub_record(workspace):
    """All that the app keeps of a model that it downloaded."""
    (folder := workspace.root / "models" / "org_base").mkdir(parents=True)
    (folder / "index.json").write_text(json.dumps({"model_id": "org/base", "json_data": {"source": "huggingface"}}))
    return folder


def test_a_hub_model_and_its_adaptor_each_show_the_newest_headlines(run, current, workspace, hub_record):
    record(run, workspace, "org/base", "1")
    record(run, workspace, "org/base", "2", current.add_adaptor("bert", "org_base", "mine"))

    base, adapted = provenance(hub_record), provenance(workspace.root / "models" / "base_mine")
    assert (base["model_name"], adapted["model_name"]) == ("org/base", "org/base_mine")
    assert [entry["job_id"] for entry in base["evaluations"]] == ["2", "1"]
    assert adapted["evaluations"] == base["evaluations"][:1]
    headlines = {"toys/acc with mine", "prose/bits_per_byte (upper bound) with mine"}
    assert set(adapted["evaluations"][0]["metrics_summary"]) == headlines
    assert workspace.find_model("org/base").source == "org/base"


def test_jobs_that_end_together_all_reach_the_provenance(run, workspace, hub_record):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: record(run, workspace, "org/base", str(number)), range(8)))

    assert sorted(entry["job_id"] for entry in provenance(hub_record)["evaluations"]) == list("01234567")
    # Any other file would make the app take the record for a local model.
    assert {path.name for path in hub_record.iterdir()} == {"index.json", "_tlab_provenance.json"}


@pytest.mark.parametrize("text", ['{"model_name": "half writ', "[]", '{"evaluations": "none"}'])
def test_a_damaged_provenance_file_is_left_as_it_is(run, workspace, hub_record, text):
    (hub_record / "_tlab_provenance.json").write_text(text)

    assert record(run, workspace, "org/base")[0].startswith("Warning: ")
    assert (hub_record / "_tlab_provenance.json").read_text() == text


def test_for_a_base_that_the_app_lacks_the_record_goes_beside_the_adaptor(run, workspace, tmp_path):
    record(run, workspace, "org/elsewhere", adaptor=tmp_path)

    assert provenance(tmp_path)["evaluations"][0]["parameters"]["settings"]["prose"]["mc_num"] == 4
    assert "No provenance" in record(run, workspace, "org/elsewhere", adaptor="org/on-the-hub")[0]
