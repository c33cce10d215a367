import json
from pathlib import Path

import pandas as pd
import pytest

from dllm_runner import UserError, evaluate, load_samples, load_scores
from tests import tiny

RELEASED = Path(__file__).parents[1] / "releases/69ce046"


def test_the_frames_the_csv_files_and_the_results_agree(tmp_path):
    tasks = [tiny.task("toy_colour"), tiny.task("toy_add")]
    results = evaluate(tiny.model("llada"), tasks, tmp_path / "run", limit=3, show_progress=False)
    scores, samples = load_scores(tmp_path / "run"), load_samples([tmp_path / "run"])
    assert list(scores)[:7] == ["run", "task", "metric", "value", "stderr", "low", "high"]
    assert dict(scores.groupby("task").metric.first()) == results["primary_metrics"]
    assert results["intervals"]["toy_add"]["exact_match,number"] == pytest.approx([0.4385, 1], abs=1e-4)
    for score in scores.itertuples():
        assert score.value == results["results"][score.task][score.metric]
        assert [score.low, score.high] == results["intervals"][score.task][score.metric]
        assert samples[samples.task == score.task][score.metric].mean() == pytest.approx(score.value)

    written = pd.read_csv(tmp_path / "run/scores.csv")
    assert list(written)[:6] == list(pd.read_csv(RELEASED / "finished/scores.csv"))
    shared = ["task", "metric", "value", "low", "high"]
    pd.testing.assert_frame_equal(written.rename(columns={"score": "value"})[shared], scores[shared])
    assert list(samples.value) == list(pd.read_csv(tmp_path / "run/samples.csv").score)


def test_a_released_run_opens_with_intervals_and_under_a_name_of_the_users():
    scores = load_scores({"nightly": RELEASED / "from-recipe"}).set_index("task")
    assert list(scores.loc["support", ["run", "value", "documents", "seed"]]) == ["nightly", 0.5, 2, 3]
    assert list(scores.loc["support", ["low", "high"]]) == pytest.approx([0.0945, 0.9055], abs=1e-4)


def test_a_folder_of_runs_is_read_in_the_order_of_its_numbers(make_run, tmp_path):
    for name in ("step-100", "step-20", "base"):
        make_run(name, {"t": [1, 0]})
    assert list(load_scores(tmp_path).run) == ["base", "step-20", "step-100"]
    assert len(load_samples(tmp_path)) == 6


def test_partial_credit_that_adds_up_to_a_whole_number_is_not_taken_for_a_count(make_run):
    facts = {"metrics": {"t": {"acc,none": {"scale": "share", "aggregation": "mean"}}}}
    facts["results"] = {"t": {"acc,none": 0.5, "acc_stderr,none": 0.0251}}
    (score,) = load_scores(make_run("run", {"t": [0.25, 0.75] * 50}, **facts)).itertuples()
    assert (score.low, score.high) == pytest.approx((0.4502, 0.5498), abs=1e-4)


@pytest.mark.parametrize("runs", [[], json.loads((RELEASED / "finished/results.json").read_text())])
def test_what_is_no_folder_is_refused(runs):
    with pytest.raises(UserError, match="run folders"):
        load_scores(runs)


def test_a_users_columns_are_kept_even_if_named_like_ours(tmp_path):
    (tmp_path / "quiz.csv").write_text("question,answer,topic,score\nWhat colour is the cat?,It is red.,=pets,7\n")
    evaluate(tiny.model("llada"), tmp_path / "quiz.csv", tmp_path / "run", max_new_tokens=8, show_progress=False)
    (sample,) = load_samples(tmp_path / "run").to_dict("records")
    assert [sample[name] for name in ("topic", "doc.score", "value")] == ["=pets", "7", 1]
    (written,) = pd.read_csv(tmp_path / "run/samples.csv").to_dict("records")
    assert [written[name] for name in ("topic", "doc.score", "score")] == ["'=pets", 7, 1]
