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
from dllm_runner.plugin.charts import CHART_LENGTH, CHIP_LENGTH, chips, fit_side_by_side, wide_chart
from dllm_runner.plugin.labels import score_label
from dllm_runner.plugin.provenance import record_evaluation
from dllm_runner.plugin.row import scores_line, series_line
from dllm_runner.plugin.scores import CELL_LENGTH, details_table, row_scores, scores_table, series_table
from dllm_runner.plugin.series import series_points
from dllm_runner.results import Results
from dllm_runner.results.files import RESULTS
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
    return Results.from_json(results, **{"file": run.file} | more)


def score_rows(run):
    return scores_table([run]).rows


def detail_rows(run):
    return [row[:-1] for row in details_table([run]).rows]


def test_the_row_has_headlines_first_and_only_a_groups_total(run):
    *headlines, last = row_scores([run])

    assert set(headlines) == {"prose/bits_per_byte (upper bound)", "toys/acc"}
    assert last == "prose/byte_perplexity (upper bound)"
    marks = {label: marks for label, *_, marks in score_rows(run)}
    assert marks == dict.fromkeys(("toys/acc", "toy_colour/acc", "toy_colour_word/acc"), "") | dict.fromkeys(
        ("prose/bits_per_byte", "prose/byte_perplexity"), "upper bound"
    )


def test_a_score_that_is_no_number_never_reaches_the_app(run):
    results = deepcopy(run.to_json())
    results["results"]["prose"]["byte_perplexity,none"] = None

    assert len(row_scores([changed(run, results)])) == 2
    assert None not in [score for _, score, *_ in score_rows(changed(run, results))]


def test_a_partial_or_approximate_score_says_so(run):
    results = deepcopy(run.to_json())
    results["n-samples"]["toy_colour"]["original"] += 1
    results["settings"]["toy_colour_word"]["exact"] = False

    assert "toys/acc (partial, approximate)" in row_scores([changed(run, results)])
    assert "toys 58.3% (partial, approximate)" in scores_line(changed(run, results))


def test_averaging_the_details_as_the_apps_compare_does_gives_the_true_scores(run):
    rows = list(detail_rows(run))
    by_metric = defaultdict(list)
    for _, metric, score, *_ in rows:
        by_metric[metric].append(score)

    expected = {score_label(run, task.headline): task.headline.value for task in run.tasks_run}
    assert {metric: fmean(scores) for metric, scores in by_metric.items()} == pytest.approx(expected)
    assert len({row[0] for row in rows}) == len(rows)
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


def with_base(run, tasks):
    return [scored(run, tasks), scored(run, tasks, name="adaptor=none", adaptor=None)]


def sweep(run, names, *, best, fastest, verdict="within noise"):
    """The runs of a sweep on piqa, and its points. Each setting takes half the time of the one before."""
    runs = [replace(scored(run, ["piqa"], name=name), file=run.folder / name / RESULTS) for name in names]
    entries = [
        {"setting": name, "score": 1 / 3, "marks": [], "seconds": 64 / 2**number, "passes_per_request": 8.0}
        | {"verdict": "best" if name == best else verdict}
        for number, name in enumerate(names)
    ]
    found = {"scale": "share", "points": entries, "best": best, "fastest_within_noise": fastest}
    summary = {"runs": [{"setting": name, "folder": name} for name in names], "tasks": {"piqa": found}}
    return runs, series_points(summary, runs)


def test_a_chip_names_only_what_the_row_does_not(run):
    assert list(chips([scored(run, ["gsm8k"], GSM8K)], {})) == ["gsm8k*~"]
    assert list(chips(with_base(run, ["piqa"]), {})) == ["adaptor*~", "base*~"]
    assert list(chips(with_base(run, ["piqa", "sciq"]), {})) == ["piqa*~", "piqa base*~", "sciq*~", "sciq base*~"]


@pytest.mark.parametrize(("count", "first"), [(1, "score*~"), (2, "task 1*~"), (30, "task 1*~")])
def test_no_label_is_cut_however_long_and_many_the_tasks_are(run, count, first):
    tasks = [f"mmlu_high_school_{number}_government_and_politics" for number in range(count)]
    assert next(iter(chips([scored(run, tasks)], {}))) == first

    labels = list(chips(with_base(run, tasks), {}))

    assert len(labels) == min(2 * count, 4)
    assert all(label.endswith("*~") and len(f"{label}: 0.33330") <= CHIP_LENGTH for label in labels)
    assert fit_side_by_side(labels, CHART_LENGTH)


def test_a_crowded_sweep_charts_its_best_and_its_fastest(run):
    few = sweep(run, ["steps=8", "steps=4"], best="steps=8", fastest="steps=4")
    names = [f"cache=prefix+threshold=0.{number}" for number in range(10, 30)]
    many = sweep(run, names, best=names[3], fastest=names[5])

    assert list(chips(*few)) == ["steps=8*~", "steps=4*~"]
    assert list(chips(*many)) == ["prefix,0.13*~", "prefix,0.15*~"]
    assert list(wide_chart(*many)) == [f"piqa/acc at {names[3]}", f"piqa/acc at {names[5]}"]
    assert series_table(*many).rows[3] == (names[3], "piqa/acc", 1 / 3, 8.0, 8.0, "best")
    assert len(series_table(*many).rows) == 20


@pytest.mark.parametrize(
    ("best", "fastest", "verdict", "words"),
    [
        ("a=1", "a=3", "within noise", "and fastest within its noise at a=3, 33.3%, 4.0x as fast as the best."),
        ("a=2", "a=2", "worse", "which is also the fastest within its noise, 2.0x as fast as a=1."),
        ("a=1", None, "too few to tell", "but the documents are too few to tell which is best."),
    ],
)
def test_a_sweeps_row_names_the_best_and_the_fastest(run, best, fastest, verdict, words):
    _, points = sweep(run, ["a=1", "a=2", "a=3"], best=best, fastest=fastest, verdict=verdict)

    assert series_line(points) == f"piqa: {'best' if fastest else 'highest'} at {best}, 33.3%, {words}"


def test_a_perplexity_shares_no_chart_with_an_accuracy(run):
    assert list(chips([run], {})) == ["toys"]
    assert list(wide_chart([run], {})) == ["toys/acc"]
    assert "prose bits_per_byte " in scores_line(run)


def test_two_jobs_bars_pair_whatever_their_speed_and_with_or_without_the_base(run):
    tasks = ["arc_challenge", "hellaswag", "winogrande", "piqa"]
    exact = scored(run, tasks)
    for task in exact.tasks.values():
        task.settings["exact"] = True

    labels = [f"{task}/acc" for task in tasks]
    assert list(wide_chart([exact], {})) == list(wide_chart(with_base(run, tasks), {})) == labels
    assert [row[0] for row in score_rows(exact)] == [row[0] for row in score_rows(scored(run, tasks))] == labels
    assert list(wide_chart(with_base(run, ["piqa"]), {})) == ["piqa/acc", "piqa/acc base"]
    assert next(iter(wide_chart([replace(exact, status="stopped")], {}))) == "arc_challenge/acc (stopped run)"


def test_long_text_is_shortened_for_the_viewers(run, tmp_path):
    sample = next(sample for sample in run.samples() if sample["task"] == "toy_colour")
    sample |= {"prompt": "x" * 200_000, "doc": {"question": "x" * 200_000}, "replies": ["y" * 200_000]}
    del sample["choices"]
    results = deepcopy(run.to_json())
    results["results"]["toy_colour"]["acc,none"] = sample["metrics"]["acc,none"]
    (tmp_path / "samples.jsonl").write_text(json.dumps(sample))

    [(*_, prompt, reply, _)] = detail_rows(changed(run, results, file=tmp_path / RESULTS))

    assert len(prompt) == len(reply) == CELL_LENGTH + 1


@pytest.mark.parametrize(("doc", "shown"), [({"question": "2+2?"}, "2+2?"), ({"terms": [2, 2]}, "Q: 2+2?")])
def test_the_details_show_the_question_without_the_chat_template(run, tmp_path, doc, shown):
    sample = next(sample for sample in run.samples() if sample["task"] == "toy_colour")
    sample |= {"prompt": "<|startoftext|>Q: 2+2?<|eot_id|>", "doc": doc}
    results = deepcopy(run.to_json())
    results["results"]["toy_colour"]["acc,none"] = sample["metrics"]["acc,none"]
    (tmp_path / "samples.jsonl").write_text(json.dumps(sample))

    assert [row[3] for row in detail_rows(changed(run, results, file=tmp_path / RESULTS))] == [shown]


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
