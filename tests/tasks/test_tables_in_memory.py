import datasets
import numpy as np
import pandas as pd
import pytest

from dllm_runner import UserError, evaluate
from dllm_runner.options import Options
from dllm_runner.run.score import score_run
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.tables.in_memory import saved_as_files
from dllm_runner.tasks.tables.task import read_documents
from tests import tiny

ROWS = [
    {"question": "What colour is the fox?", "choices": ["red", "blue"], "answer": "red"},
    {"question": "What is 007?", "choices": ["007", "7"], "answer": "007"},
]
QUIET = {"show_progress": False, "device": "cpu"}


def documents(table):
    with saved_as_files(table) as names:
        (selected,) = select(names).tasks.values()
        return read_documents(selected.path, Options(), lambda _: None)


@pytest.mark.parametrize(
    "table",
    [
        tuple(ROWS),
        pd.DataFrame(ROWS, index=[7, 3]),
        pd.DataFrame(ROWS).set_index("question"),
        datasets.Dataset.from_list(ROWS),
        datasets.Dataset.from_list(ROWS).with_format("pandas"),
        datasets.Dataset.from_list(ROWS).to_pandas(),  # Its lists are NumPy arrays.
    ],
)
def test_every_kind_of_table_gives_the_same_documents(table):
    assert documents(table) == [row | {"label": 0} for row in ROWS]


def test_typed_cells_are_read_as_they_print():
    cells = {"answer": np.array([0.1], "float32"), "level": [3], "hard": [True], "note": [pd.NA]}
    (document,) = documents(pd.DataFrame({"question": ["x"], "day": pd.to_datetime(["2024-01-02"])} | cells))
    assert document == {"question": "x", "answer": "0.1", "level": "3", "hard": "true", "note": "", "day": "2024-01-02"}


def test_tables_are_named_by_a_dict_and_mix_with_other_tasks():
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
    with saved_as_files(["quiz_choice", chats, {"easy": ROWS, "chats:loss": chats}]) as names:
        assert list(select(names).tasks) == ["quiz_choice", "rows", "easy", "chats_loss"]


def test_a_run_on_rows_resumes_repeats_and_is_scored_again(tmp_path):
    model, run = tiny.model("llada"), tmp_path / "run"
    first = evaluate(model, pd.DataFrame(ROWS), run, **QUIET)["results"]
    assert first["rows"]["sample_len"] == 2
    journal = (run / "journal.jsonl").read_bytes()
    assert evaluate(model, ROWS, run, **QUIET)["results"] == first
    assert (run / "journal.jsonl").read_bytes() == journal
    assert evaluate(recipe=run / "recipe.yaml", **QUIET)["results"] == first
    assert score_run(run, {"show_progress": False})["results"] == first


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (pd.DataFrame({"question": ["a", "b"], "answer": ["c", None]}), "The table 'rows', item 2: 'answer' is empty"),
        ([{"prompt": "a", "answer": "b"}], "The table 'rows' has no column 'question'; it has 'prompt'"),
        (pd.DataFrame(), "The table 'rows' has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["answer"] * 2), "two columns named 'answer'"),
        ([ROWS, ROWS[:1]], "Several tables need a name each"),
        ({"question": ["a"], "answer": ["b"]}, "a dict of tasks maps names"),
        ({"../up": ROWS}, "a dict of tasks maps names"),
    ],
)
def test_a_mistake_is_told_in_terms_of_the_table(tasks, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny.model("llada"), tasks, **QUIET)
