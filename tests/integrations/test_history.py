import csv
from concurrent.futures import ThreadPoolExecutor

import pytest

from dllm_runner import UserError, evaluate
from dllm_runner.results import Results
from dllm_runner.run.history import append_history, history_warnings
from tests import tiny

QUIET = {"limit": 2, "device": "cpu", "show_progress": False}


def rows(path, **dialect):
    with path.open(newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        return list(csv.DictReader(file, **dialect))


@pytest.fixture(scope="module")
def results():
    return Results.from_json(evaluate(tiny.model("llada"), tiny.task("toy_colour"), **QUIET))


def test_new_scores_get_new_columns_and_older_rows_stay(tmp_path):
    path = tmp_path / "new folder" / "history.csv"
    evaluate(tiny.model("llada"), tiny.task("toy_colour"), history_csv=path, training_step=0, **QUIET)
    (before,) = rows(path)
    evaluate(tiny.model("llada"), tiny.task("toy_add"), history_csv=path, training_step=5, **QUIET)
    first, second = rows(path)

    assert first == before | {"evaluation_toy_add": "", "evaluation_toy_add_exact_match_number": ""}
    assert (first["training_step"], first["evaluation_toy_colour"], first["evaluation_toy_colour_acc"]) == (
        "0", "1.0", "1.0"
    )  # fmt: skip
    assert (second["training_step"], second["evaluation_toy_colour"], second["evaluation_toy_add"]) == ("5", "", "1.0")


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t"), ("cp1252", ";")]
)
def test_someone_elses_rows_are_kept_whole(results, tmp_path, encoding, delimiter):
    path = tmp_path / "rounds.csv"
    path.write_text('round|note\n-1|"=café,\n""b"""\n2'.replace("|", delimiter), encoding=encoding)
    (tmp_path / "link.csv").symlink_to(path)
    start = path.read_bytes()[:8]
    append_history(tmp_path / "link.csv", results)
    assert path.read_bytes().startswith(start)  # With its byte-order mark, if it had one.
    found = rows(path, encoding=encoding, delimiter=delimiter)
    assert [(row["round"], row["note"], row["evaluation_toy_colour"]) for row in found] == [
        ("-1", '=café,\n"b"', ""),
        ("2", "", ""),
        ("", "", "1.0"),
    ]


def test_a_retitled_column_is_still_filled(results, tmp_path):
    (tmp_path / "history.csv").write_text("Status, Evaluation Toy Colour\n")
    append_history(tmp_path / "history.csv", results)
    (row,) = rows(tmp_path / "history.csv")
    assert (row["Status"], row[" Evaluation Toy Colour"], row.get("status")) == ("complete", "1.0", None)


def test_runs_that_share_a_file_lose_no_row(results, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: append_history(tmp_path / "history.csv", results), range(8)))
    assert len(rows(tmp_path / "history.csv")) == 8


@pytest.mark.parametrize("content", [b"a,b\n1,2,3\n", b'a,b\n1,"2\n', b'{"a": 1}', b"Title,\nstarted,training_step\n"])
def test_a_file_that_would_be_damaged_is_refused_before_the_run(tmp_path, content):
    (tmp_path / "history.csv").write_bytes(content)
    with pytest.raises(UserError, match="not a CSV table"):
        evaluate(tmp_path / "no model is looked for", "piqa", history_csv=tmp_path / "history.csv")
    assert (tmp_path / "history.csv").read_bytes() == content


STRICT, TOLERANT = "exact_match,strict-match", "exact_match,tolerant"
HEADER = "evaluation_gsm8k,evaluation_gsm8k_exact_match_strict-match,evaluation_gsm8k_exact_match_tolerant\n"


@pytest.mark.parametrize(
    ("earlier", "cell", "warning"),
    [
        (HEADER + "0.2,0.2,0.8\n", "0.25", f"keeps {STRICT}"),  # As release 1.0.0 wrote it.
        (HEADER + "0.2,0.2,\n,,0.5\n0,0,0\n", "0.25", f"keeps {STRICT}"),
        (HEADER + "2E-01,0.20,0.8\n0,0,0.5\n", "0.25", f"keeps {STRICT}"),
        (HEADER + "0,0,0.5\n", "0.25", f"keeps {STRICT}"),
        (HEADER + "0.8,0.2,0.8\n", "0.75", ""),
        (HEADER + "0,0,0\n", "0.75", ""),  # Either meaning fits these rows.
        (HEADER + "0.2,0.2,0.8\n0.8,0.2,0.8\n", "", "stays empty"),
        ("evaluation_gsm8k\n0.2\n", "", "stays empty"),
    ],
)
def test_a_tasks_column_keeps_its_meaning(tmp_path, earlier, cell, warning):
    results = Results.from_json({"results": {"gsm8k": {STRICT: 0.25, TOLERANT: 0.75}}}).led_by({"gsm8k": TOLERANT})
    (path := tmp_path / "history.csv").write_text(earlier)
    for _ in range(2):
        assert [warning in text for text in history_warnings(path, results)] == [True] * bool(warning)
        append_history(path, results)
        row = rows(path)[-1]
        assert (row["evaluation_gsm8k"], row["evaluation_gsm8k_exact_match_tolerant"]) == (cell, "0.75")


def test_a_run_says_that_the_column_does_not_hold_its_headline(tmp_path):
    (path := tmp_path / "history.csv").write_text("evaluation_toy_colour\n0.5\n")
    results = evaluate(tiny.model("llada"), tiny.task("toy_colour"), history_csv=path, **QUIET)
    assert "headline is in evaluation_toy_colour_acc." in results["warnings"][-1]
