"""The table of a methods paper: groups by model, speed-ups, and scores that are split by a column."""

import csv
import math
import statistics

import pytest

from dllm_runner import UserError
from dllm_runner.report.comparison import compare
from dllm_runner.report.paper_table import build_table
from dllm_runner.results.scores import share_interval

TIMING = {"started": "1", "hardware": "H200", "replicas": 1, "batch_size": 1, "backend": None, "experimental": []}
FAST = {"threshold": 0.9, "exact": False}


def rows_of(table):
    return list(csv.DictReader(table.render("csv").splitlines()))


@pytest.fixture
def timed(make_run):
    """A run of 100 replies of 10 tokens."""

    def make(name, seconds, right=50, model="llada", timings=(TIMING,), backend=None, tasks="t", **settings):
        cost = {"forward_passes": 1000, "shared_passes": 0, "reply_tokens": 1000, "tokens_per_forward": 1}
        cost |= {"seconds": seconds, "latency": seconds / 100, "in_flight": 1, "peak_bytes": 2**31}
        return make_run(
            name,
            {task: [1] * right + [0] * (100 - right) for task in tasks},
            model={"name": f"org/{model}", "family": "llada", "backend": backend},
            settings=dict.fromkeys(tasks, {"steps": 32} | settings),
            cost=dict.fromkeys(tasks, cost),
            timings={task: list(timings) for task in tasks},
        )

    return make


@pytest.fixture
def study(timed):
    return [
        timed("a-plain", 40, 80),
        timed("b-plain", 30, 20, "dream"),
        timed("a-fast", 10, 60, **FAST),
        timed("b-fast", 20, 40, "dream", **FAST),
    ]


def test_each_model_has_its_own_best_and_its_own_plain_decoding(study):
    table = build_table(study, names=["Plain", "Ours"], cost=True, mean=True)
    keys = ("model", "run", "t standing", "Mean standing", "t Tokens/s", "t Speed-up", "t Latency", "t Peak GiB")
    assert [[row[key] for key in keys] for row in rows_of(table)] == [
        ["llada", "Plain", "best", "best", "25.0", "1.00", "0.4", "2.00"],
        ["llada", "Ours", "", "", "100.0", "4.00", "0.1", "2.00"],
        ["dream", "Plain", "", "", "33.3", "1.00", "0.3", "2.00"],
        ["dream", "Ours", "best", "best", "50.0", "1.50", "0.2", "2.00"],
    ]
    text = table.render("markdown")
    assert "Timed on H200, at batch size 1, after a warm-up." in text and "like-for-like" not in text
    latex = table.render("latex")
    assert latex.count(r"\midrule") == 2 and r"\multicolumn{6}{c}{t}" in latex and r"4.00$\times$" in latex


def test_a_table_of_models_with_one_row_each_has_no_groups(study):
    assert [row["t standing"] for row in rows_of(build_table(study[:3]))] == ["best", "", ""]


@pytest.mark.parametrize(
    ("other", "caveat"),
    [
        ({"timings": [TIMING | {"hardware": "A100"}]}, "had hardware A100, not H200"),
        ({"timings": [TIMING | {"batch_size": None}]}, "had batch_size automatic, not 1"),
        ({"timings": [TIMING | {"replicas": 2}]}, "had replicas 2, not 1"),
        ({"timings": [TIMING, TIMING | {"started": "2"}]}, "resumed from saved answers"),
        ({"timings": []}, "ran in an earlier release"),
        ({"timings": [TIMING | {"backend": "vllm"}], "backend": "vllm"}, "ran through the backend vllm"),
    ],
)
def test_no_speed_up_is_silent_about_how_it_was_timed(timed, other, caveat):
    runs = timed("plain", 40), timed("fast", 10, **other, **FAST)
    plain, fast = rows_of(build_table(runs, cost=True))
    assert (fast["t Speed-up"], plain["t Speed-up notes"]) == ("4.00", "")
    assert f"this run {caveat}" in fast["t Speed-up notes"]
    assert f"fast {caveat}" in " ".join(compare(runs)["comparisons"][0]["warnings"])


def test_a_speed_up_is_over_the_plain_run_that_did_the_same_work(timed):
    runs = [
        timed("short-few-steps", 5, max_new_tokens=32, steps=8),
        timed("long", 80, max_new_tokens=64, steps=64),
        timed("short", 20, max_new_tokens=32),
        timed("long-fast", 10, max_new_tokens=64, **FAST),
        timed("shots-fast", 10, max_new_tokens=32, num_fewshot=5, **FAST),
    ]
    rows = rows_of(build_table(runs, cost=True))
    assert [row["t Speed-up"] for row in rows] == ["4.00", "1.00", "1.00", "8.00", "2.00"]
    assert [row["run"] for row in rows if "num_fewshot 5" in row["t Speed-up notes"]] == ["shots-fast"]


def test_without_plain_decoding_there_is_no_speed_up(timed):
    text = build_table([timed("a", 10, **FAST), timed("b", 5, cache="dual", **FAST)], cost=True).render("text")
    assert "Speed-up" not in text and "no run of plain decoding" in text


@pytest.mark.parametrize(("form", "mark"), [("latex", r"\begin{tabular}"), ("text", "Run ")])
def test_a_table_too_wide_for_the_page_is_split_between_tasks(timed, form, mark):
    table = build_table([timed("plain", 40, tasks="uv"), timed("fast", 10, tasks="uv", **FAST)], cost=True)
    text = table.render(form, width=100)
    assert (text.count(mark), text.count("4.00")) == (2, 2)


LEVELS = ["10"] * 40 + [2] * 30 + [" 2 "] * 10 + [None] * 20


def by_level(doc_id):
    return {"doc": {"question": str(doc_id), "Hard Level": LEVELS[doc_id]}}


def test_a_score_is_split_by_a_column_with_intervals_and_a_best_for_each_value(make_run):
    base = make_run("base", {"t": [1] * 10 + [0] * 30 + [1] * 60}, sample=by_level)
    tuned = make_run("tuned", {"t": [1] * 40 + [1] * 39 + [0] * 21}, sample=by_level)
    table = build_table([base, tuned], by="hard_level")
    titles = [column.title for column in table.columns]
    assert titles == ["t", "hard_level=2", "hard_level=10", "hard_level=(none)"]
    assert [[row[title] for title in titles] for row in rows_of(table)] == [
        ["70.0", "100.0", "25.0", "100.0"],
        ["79.0", "97.5", "100.0", "0.0"],
    ]
    assert table.rows[0].cells[table.columns[2]].interval == share_interval(10, 40)
    assert [cell.standing for cell in table.rows[1].cells.values()][1:] == ["within noise", "best", ""]
    assert "2: 40; 10: 40; (none): 20." in table.render("text")


def test_a_group_pools_its_tasks_documents(make_run):
    group = {"group_subtasks": {"g": ["a", "b"]}, "results": {"g": {"acc,none": 0.7}}}
    run = make_run("run", {"a": [1] * 100, "b": [1] * 40 + [0] * 60}, sample=by_level, **group)
    (row,) = rows_of(build_table(run, by="Hard Level"))
    assert (row["g"], row["Hard Level=10"], row["Hard Level=2"]) == ("70.0", "100.0", "50.0")


def test_a_perplexity_is_split_on_the_log_scale(make_run):
    def perplexity(values):
        return math.exp(-statistics.fmean(values))

    run = make_run("run", {"t": [-1, -3] * 20 + [-1] * 60}, metric="perplexity,none", total=perplexity, sample=by_level)
    (row,) = rows_of(build_table(run, by="Hard Level"))
    value, low, high = (float(row[f"Hard Level=10{end}"]) for end in ("", " low", " high"))
    assert (value, low * high) == pytest.approx((math.exp(2), math.exp(4)), rel=1e-3)


@pytest.mark.parametrize(
    ("by", "total", "message"),
    [
        ("hard levl", statistics.fmean, "Did you mean"),
        ("Hard Level", statistics.median, "Cannot split t: .* no mean over documents"),
    ],
)
def test_what_cannot_be_split_is_refused(make_run, by, total, message):
    with pytest.raises(UserError, match=message):
        build_table(make_run("run", {"t": [1] * 70 + [0] * 30}, total=total, sample=by_level), by=by)
