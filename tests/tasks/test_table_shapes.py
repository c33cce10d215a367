"""Tables in the shapes that other tools write, and warnings of what a table may not mean."""

import json

import numpy as np
import pandas as pd
import pytest

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.tasks.tables.shapes import TURNS
from dllm_runner.tasks.tables.task import read_documents

PAIRS = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(11)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="quiz.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        warnings = []
        return read_documents(tmp_path / name, Options(**options), warnings.append), " ".join(warnings)

    return read


def in_each_format(read, records):
    frame = pd.DataFrame(records)
    return [
        read(frame.to_json(orient="records", lines=True), "quiz.jsonl"),
        read(frame.to_json(), "quiz.json"),
        read(frame.to_parquet(), "quiz.parquet"),
        read(frame.to_csv()),
    ]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "list"])
def test_json_as_pandas_writes_it(read, orient):
    frame = pd.DataFrame(PAIRS)
    content = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    assert read(content, "quiz.json") == (PAIRS, "")


@pytest.mark.parametrize("as_list", [list, lambda items: np.array(items, dtype=object)])
def test_arcs_answers_are_its_labels(read, as_list):
    records = [
        {"question": "x", "choices": {"text": as_list(texts), "label": as_list(labels)}, "answerKey": key}
        for texts, labels, key in [(["B", "it's [A]"], ["A", "B"], "B"), (["2", "1"], ["1", "2"], "1")]
    ]
    for documents, warnings in in_each_format(read, records):
        assert [(row["choices"], row["label"]) for row in documents] == [(["B", "it's [A]"], 1), (["2", "1"], 0)]
        assert warnings == ""


def test_arc_as_its_authors_publish_it(read):
    choices = [{"text": "red", "label": "A"}, {"text": "blue", "label": "B"}]
    expected = ([{"question": "Sky?", "choices": ["red", "blue"], "answer": "blue", "label": 1}], "")
    assert read(json.dumps({"question": {"stem": "Sky?", "choices": choices}, "answerKey": "B"}), "a.jsonl") == expected
    for cell in (choices, np.array(choices)):
        assert read(pd.DataFrame([{"question": "Sky?", "choices": cell, "answerKey": "B"}]).to_csv()) == expected


def chat(**turns):
    return [{"role": role, "content": text} for role, text in turns.items()]


def test_a_chats_last_message_is_its_answer(read):
    records = [{"messages": chat(user=pair["question"], assistant=pair["answer"])} for pair in PAIRS]
    chats = [pair | {TURNS: chat(user=pair["question"])} for pair in PAIRS]
    assert in_each_format(read, records) == [(chats, "")] * 4
    sharegpt = {"conversations": [{"from": "human", "value": "x"}, {"from": "gpt", "value": "y"}]}
    assert read(json.dumps(sharegpt), "quiz.json") == ([{"question": "x", "answer": "y", TURNS: chat(user="x")}], "")


def test_no_message_is_dropped(read):
    record = {"messages": chat(system="Be brief.", user=[{"type": "text", "text": "Sky?"}]), "answer": "blue"}
    documents, warnings = read(json.dumps(record), "quiz.jsonl")
    turns = chat(system="Be brief.", user="Sky?")
    assert (documents, warnings) == ([{"question": "Be brief.\n\nSky?", "answer": "blue", TURNS: turns}], "")
    with pytest.raises(UserError, match="line 1: a message has the role 'pupil'"):
        read(json.dumps({"messages": chat(pupil="Sky?", assistant="blue")}), "quiz.jsonl")
    with pytest.raises(UserError, match="line 1: each message needs text"):
        read(json.dumps({"messages": chat(user=[{"type": "image"}], assistant="a cat")}), "quiz.jsonl")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("context,question,answer\nAnna is in Oslo.,Where?,Oslo\n", "does not see 'context'"),
        ("question,opa,opb,answer\nSky?,red,blue,B\n", "does not see 'opa', 'opb'"),
        ("question,A,B,answer,label\nSky?,red,blue,B,easy\n", "does not see 'label'"),
        ("question,,answer\nWhere?,in Oslo,Oslo\n", "column 2 has no name"),
        ('question\tanswer\nx\ty\n"Hi\tgreeting\nLength of 5"\tinches\n', "row 3: a quoted cell holds a tab"),
        ("question,choices,answer\nx,2|1|0,0\ny,1|2|0,1\n", "as its index"),
        ("question,choices,answer\nx,3|1|2,3\ny,2|3|1,1\n", "as its index"),
    ],
)
def test_what_may_be_misread_is_warned_of(read, content, warning):
    _, warnings = read(content)
    assert "quiz.csv" in warnings and warning in warnings


@pytest.mark.parametrize(
    "content",
    [
        ",question,answer,notes\n0,x,y,\n",
        'question,answer\n"def f():\n\treturn 1",1\n',
        "question,choices,answer\nx,2|1|0,0\ny,7|8|9,9\n",
    ],
)
def test_a_plain_table_is_not_warned_of(read, content):
    assert read(content)[1] == ""


def test_a_list_of_texts_in_a_cell_accepts_each_and_itself(read):
    cells = ['["Oslo", "oslo"]', "['Rome']", "[5, 6, 8]", "Bern"]
    documents, _ = read(pd.DataFrame({"question": "x", "answer": cells}).to_csv())
    assert [row["answer"] for row in documents] == [
        ["Oslo", "oslo", cells[0]],
        ["Rome", cells[1]],
        [cells[2]],
        ["Bern"],
    ]
