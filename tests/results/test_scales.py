import csv
from pathlib import Path

import pytest

from dllm_runner import evaluate
from dllm_runner.report.comparison import compare
from dllm_runner.report.layout import to_lines
from dllm_runner.report.run_tables import against_published
from dllm_runner.results import Results, Score
from dllm_runner.results.scores import Scale, scale_of
from tests import tiny

OWN_METRICS = """
calls = iter(range(100))

def process(doc, results):
    first = next(calls) % 4 == 0
    return {"solved": first, "match_length": 2 * first, "accuracy": 80.0, "distance": 0.25}
"""


@pytest.mark.parametrize(
    ("metric", "score", "aggregation", "values", "scale"),
    [
        ("solved", 0.5, "mean", [True, False], "share"),
        ("overlap", 0.25, "nanmean", [0.5, 0.0, float("nan"), None], "share"),
        ("checks", 0.75, "own", [[True], [True, False, True]], "share"),
        ("f1", 0.4, "f1", [[0, 1], [1, 1]], "share"),
        ("grade", 1.0, "median", [0, 1, 1], "share"),
        ("accuracy", 0.5, "mean", [100] + [0] * 199, "number"),
        ("accuracy", 0.5, "in_percent", [1] + [0] * 199, "number"),
        ("matches", 1, "total", [1, 0], "number"),
        ("match_margin", 0.0, "mean", [-0.5, 0.5], "number"),
        ("match", 0.7, "bleu", [["a", "b"]], "number"),
        ("mcc", 0.5, "matthews_corrcoef", [[0, 1], [1, 0]], "number"),
        ("acc", 0.5, None, [], "share"),
        ("acc", 50, None, [], "number"),
    ],
)
def test_the_scale_comes_from_the_values_and_the_aggregation(metric, score, aggregation, values, scale):
    assert scale_of(metric, score, aggregation, values) == scale


def run_own_metrics(folder, scales):
    (folder / "own.py").write_text(OWN_METRICS)
    listed = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("solved", "distance")]
    task = Path(tiny.changed_task(folder, "toy_colour", metric_list=listed, metadata={"scales": scales}))
    task.write_text(task.read_text() + "process_results: !function own.process\n")
    return evaluate(tiny.model("llada"), str(task), folder / "run", limit=4, show_progress=False)


def test_a_users_own_metrics_are_recorded_and_shown_on_their_true_scale(tmp_path):
    results = run_own_metrics(tmp_path, {"distance": "number"})
    scales = {"solved": "share", "match_length": "number", "accuracy": "number", "distance": "number"}
    recorded = {f"{name},none": {"scale": scale, "aggregation": "mean"} for name, scale in scales.items()}
    assert results["metrics"] == {"toy_colour": recorded}
    page = (tmp_path / "run/report.html").read_text()
    assert all(f'"Score" class="number">{text}<' in page for text in ("25.0%", "0.5", "80", "0.25"))
    rows = csv.DictReader((tmp_path / "run/scores.csv").read_text().splitlines())
    assert {row["metric"].removesuffix(",none"): row["scale"] for row in rows} == scales


@pytest.mark.parametrize("scales", [{"solved": "percent"}, {"solvd": "share"}, {"accuracy": "share"}])
def test_a_wrongly_declared_scale_is_refused(tmp_path, scales):
    assert "metadata.scales" in run_own_metrics(tmp_path, scales)["failures"]["toy_colour"]


def test_a_run_without_a_record_gets_its_scales_from_its_samples(make_run):
    group = {"results": {"all": {"solved,none": 0.5}}, "group_subtasks": {"all": ["t"]}}
    own = Results.load(make_run("own", {"t": [1, 0]}, metric="solved,none", **group))
    assert [own.tasks[name].score("solved,none").scale for name in ("all", "t")] == ["share", "share"]
    runs = make_run("zero", {"t": [0, 0, 0, 0]}), make_run("points", {"t": [1, 2, 0, 0]})
    (pair,) = compare(runs)["comparisons"]
    assert (pair["scores"][0]["scale"], pair["flips"]) == ("number", [])


def test_a_median_that_equals_the_mean_is_not_paired_as_one(make_run):
    metrics = {"t": {"acc,none": {"scale": "share", "aggregation": "median"}}}
    runs = [make_run(f"run{value}", {"t": [value] * 8}, metrics=metrics) for value in (0, 1)]
    assert compare(runs)["comparisons"][0]["scores"][0]["method"] == "unpaired"


@pytest.mark.parametrize(
    ("metric", "scale", "value", "published"),
    [("acc", "share", 0.005, 0.5), ("f1", "share", 0.6, 60), ("f1", "share", 0.01, 0.01), ("acc", "number", 0.5, 0.5)],
)
def test_a_published_figure_means_the_score_that_it_was_written_from(metric, scale, value, published):
    score = Score("t", metric, value, None, 1, (), Scale(scale), None)
    assert (score.to_published(), score.from_published(published)) == (published, value)


def test_a_gap_to_another_version_is_never_called_noise(make_run):
    entry = {"metric": "acc,none", "score": 0.5, "published": 0.51, "gap": -0.01, "within_noise": True}
    entry |= {"source": None, "deviations": [], "other_version": "measured with version 3 of the task"}
    run = Results.load(make_run("run", {"bbh": [0, 1]}, recipe={"name": "paper", "scores": {"bbh": entry}}))
    text = "\n".join(to_lines(against_published(run)))
    assert ("noise" in text, "another version" in text, "version 3" in text) == (False, True, True)
