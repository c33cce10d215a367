"""Small files that are huge once they are read."""

import gzip
import json
import zipfile

import pandas as pd
import pytest

from dllm_runner import UserError
from dllm_runner.options import Options
from dllm_runner.tasks.tables import cells
from dllm_runner.tasks.tables.task import read_documents
from dllm_runner.tasks.tables.text_files import read_json
from dllm_runner.user_files import MIB


def read(path):
    return read_documents(path, Options(), print)


def test_the_limit_holds_for_a_gzipped_table(tmp_path):
    part = gzip.compress(b"What is two and two?,four\n" * 40_000)
    (path := tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"question,answer\n") + part * 300)
    with pytest.raises(UserError, match=r"big\.csv\.gz is over the limit of 256 MiB"):
        read(path)


SAVERS = {
    "quiz.csv": lambda frame, path: frame.to_csv(path, index=False),
    "quiz.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "columns.json": lambda frame, path: frame.to_json(path),
    "quiz.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "quiz.parquet": lambda frame, path: frame.to_parquet(path),
    "categories.parquet": lambda frame, path: frame.astype("category").to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MOST_BYTES", MIB, "1 MiB"), ("MOST_ROWS", 30, "30 rows"), ("MOST_CELLS", 60, "60 cells")],
)
def test_every_format_meets_every_limit(tmp_path, monkeypatch, name, limit, value, message):
    SAVERS[name](pd.DataFrame({"question": ["x" * 30_000] * 40, "answer": "y"}), tmp_path / name)
    assert len(read(tmp_path / name)) == 40
    monkeypatch.setattr(cells, limit, value)
    with pytest.raises(UserError, match=f"over the limit of {message}"):
        read(tmp_path / name)


def test_a_workbook_is_measured_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MOST_BYTES", MIB)
    with zipfile.ZipFile(tmp_path / "quiz.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/styles.xml", " " * 2 * MIB)
    with pytest.raises(UserError, match="over the limit of 1 MiB"):
        read(tmp_path / "quiz.xlsx")


def test_rows_that_each_bring_a_column_count_as_the_square(tmp_path):
    rows = [{"question": "x", "answer": "y", f"note {number}": "z"} for number in range(5000)]
    (tmp_path / "quiz.json").write_text(json.dumps(rows))
    with pytest.raises(UserError, match="over the limit of 16,777,216 cells"):
        read(tmp_path / "quiz.json")


@pytest.mark.parametrize("depth", [101, 600, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_deep_json_is_refused_with_its_line(tmp_path, depth, opening, closing):
    row = '{"question": "x", "answer": "y", "notes": %s}\n'
    (path := tmp_path / "quiz.jsonl").write_text(row % 1 + row % f"{opening * depth}1{closing * depth}")
    for reader in (read, lambda path: list(read_json(path, json.JSONDecoder()))):
        with pytest.raises(UserError, match="line 2: values are nested more than 100 deep"):
            reader(path)


def test_a_number_of_thousands_of_digits_is_text_in_a_table(tmp_path):
    (path := tmp_path / "quiz.csv").write_text(f"question,A,B,answer\nx,1,{'9' * 5000},{'9' * 5000}\n")
    assert read(path)[0]["label"] == 1
