"""Files of questions, as people and spreadsheets save them."""

import csv
import gzip
import io
import json
import unicodedata
from datetime import date

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.tasks.tables.task import read_documents, table_task

ROWS = [
    ("What is the agent’s number?", "007"),
    ("How much is a café crème, in €?", "1.50"),
    ("Namibia; its code?", "NA"),
    ('What does "f()" return?\nIt has no return line.', "None"),
]
DOCUMENTS = [{"question": question, "answer": answer} for question, answer in ROWS]


def delimited(rows, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


CLEAN = delimited(ROWS)
LINES = "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in DOCUMENTS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="quiz.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_documents(folder / name, Options(**options), print)

    return read


SAME_TABLE = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Excel's Unicode text": delimited(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "German Excel": ("sep=;\r\n" + delimited(ROWS, delimiter=";", lineterminator="\r\n")).encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "doubled CR": CLEAN.replace("\n", "\r\r\n"),
    "all quoted": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "header case and spaces": delimited(ROWS, header=(" Question\xa0", "ANSWER ")),
    "padded cells": delimited([(f" {question} ", f"{answer}\xa0") for question, answer in ROWS]),
    "blank rows": delimited([(), *ROWS[:2], ("", ""), ("  ",), *ROWS[2:], ("", "")]),
    "title": 'The "big quiz, one question a row\nExported;today\n\n' + CLEAN,
    "empty columns": delimited([("", *row, "") for row in ROWS], header=("", "question", "answer", "")),
    "pandas' index": delimited([(n, *row) for n, row in enumerate(ROWS)], header=("", "question", "answer")),
    "columns reversed": delimited([row[::-1] for row in ROWS], header=("answer", "question")),
    "two files joined": delimited(ROWS[:2]).encode("utf-8-sig") + delimited(ROWS[2:]).encode("utf-8-sig"),
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(read, form):
    assert read(SAME_TABLE[form]) == DOCUMENTS


@pytest.mark.parametrize("name", ["quiz.json", "quiz.JSONL"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        LINES.replace('"1.50"', "1.50").replace('"question"', '"Question "'),
        json.dumps(DOCUMENTS, indent=2).encode("utf-8-sig"),
        json.dumps({"version": 1, "tags": ["x"], "data": DOCUMENTS}),
    ],
    ids=["lines", "PowerShell", "a bare number", "array", "wrapped"],
)
def test_json_reads_like_the_table(read, content, name):
    assert read(content, name) == DOCUMENTS


@pytest.mark.parametrize(
    "text",
    ["»Spaß«, sagte Müller", "« Ça va… » dit l’élève", "¿Cuánto? ¡Sí!", "ação, 20 °C, 3 m²", "Hyvää päivää", "½ + ¼?"],
)
def test_western_text_is_not_mistaken_for_another_encoding(read, text):
    assert read(delimited([(text, "x")]).encode("cp1252"))[0]["question"] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Столица Франции?", "cp1251"),
        ("法国的首都", "gbk"),
        ("フランスの首都は", "shift_jis"),
        ("프랑스의 수도", "euc_kr"),
        ("Un café?", "mac_roman"),
        ("Le métro?", "cp850"),
        ("Gdzie leży Wrocław?", "cp1250"),
    ],
)
def test_another_encoding_is_never_garbled_in_silence(read, caplog, text, encoding):
    try:
        read(delimited([("Plain?", "x"), (text, "y")]).encode(encoding))
    except UserError as error:
        assert "quiz.csv" in str(error)
    else:
        assert "save it as UTF-8" in caplog.text


def test_utf8_that_is_full_of_symbols_is_still_utf8(read):
    assert read(delimited([("∑∫√ x²", "≤∞")] * 3))[0] == {"question": "∑∫√ x²", "answer": "≤∞"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("question,answer\n", "has no rows"),
        ("Quiz\nquestoin;reply\nx;y\n", "no column 'question'; it has 'questoin', 'reply'.*--question-column"),
        ("question,solution\nx,y\n", "no column 'answer'.*--answer-column"),
        ("question,answer,Answer\nx,y,z\n", "row 1: two columns are named 'answer'"),
        ("Quiz\n\nquestion,answer\nx,y\nHow many?,1,000\n", "row 5: 3 cells under 2 column names"),
        ("question,answer,\nHow many?,1,000\n", "row 2: 3 cells under 2 column names"),
        ('question,answer\n"two\nlines",y\nx,\n', r"row 3 \(line 4\): 'answer' is empty"),
        ('question,answer\nx,y\n"open,y\nx,y\n', "row 3: a cell opens with a quote"),
        ('question\tanswer\n"Hello" is what?\ta greeting\n', "row 2: a cell opens with a quote"),
        ("question,answer\nx,1\ny,2\nTotal,3\n", "row 4: this looks like a spreadsheet's total"),
        ("question,A,B,answer\nx,red,blue,C\n", "row 2: the answer 'C' is not among the choices 'red', 'blue'"),
        ("question,A,B,C,answer\nx,red,blue,,C\n", "row 2: the answer 'C' is not among"),
        ("question,A,B,answer\nx,red,blue,A\ny,B,A,A\nz,red,blue,red\n", "row 3: the answer 'A' is ambiguous"),
        ("question,A,B,C,answer\nx,red,blue,pink,1\ny,red,blue,pink,2\n", "row 2: .*counted from 0 or from 1"),
        ("question,A,B,answer\nx,red,blue,0\ny,red,blue,2\n", "row 3: the answer '2' is not among"),
        ("question,A,B,answer\nx,1,2,1\ny,2,1,2\nz,5,6,2\n", "row 4: the answer '2' is not among"),
        ("question,A,B,D,answer\nx,1,2,3,A\n", "'a', 'b', 'd' are not one full set"),
        ("question,B,C,answer\nx,1,2,B\n", "'b', 'c' are not one full set"),
        ("question,A,B,choices,answer\nx,1,2,3|4,A\n", "not one full set"),
        ('question,choices,answer\nx,"1,000, 2,000",A\n', "row 2: cannot find two different choices"),
        ("question,choices,answer\nx,a|b,A\ny,,A\n", "row 3: cannot find two different choices"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_the_cause(read, content, message):
    with pytest.raises(UserError, match=rf"quiz\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"question": "x", "answer": }\n', "line 5, column 29: not valid JSON"),
        (LINES + '{"question": "x", "answer": "y\n', "starts on line 5"),
        (LINES + '\n{"question": "x"}\n', "line 6: 'answer' is empty or missing"),
        ('[{"question": "x", "answer": "y"}, {"question": "x", "answer": NaN}]', "item 2: 'answer' is empty"),
        ('[["x", "y"]]', "item 1: expected an object"),
        ('{"question": "x", "answer": "y", "answer": "z"}', "the key 'answer' appears twice"),
        ('{"question": {"0": "x"}, "answer": "y"}', "'question' must be text"),
        (json.dumps({"train": DOCUMENTS, "test": DOCUMENTS}), "several tables: 'train', 'test'"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_json_is_refused_with_its_place_and_the_cause(read, content, message):
    with pytest.raises(UserError, match=rf"quiz\.json.*{message}"):
        read(content, "quiz.json")


def saved(frame, suffix, **arguments):
    buffer = io.BytesIO()
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(buffer, **arguments)
    return buffer.getvalue()


def test_workbooks_parquet_and_gzip_read_like_the_table(read):
    frame = pd.DataFrame(DOCUMENTS)
    assert read(saved(frame, "xlsx", startrow=2, startcol=1), "quiz.xlsx") == DOCUMENTS
    assert read(saved(frame.set_index("question"), "parquet"), "quiz.parquet") == DOCUMENTS
    assert read(gzip.compress(LINES.encode()), "quiz.jsonl.gz") == DOCUMENTS
    for name in ("quiz.xlsx", "quiz.parquet", "quiz.jsonl.gz"):
        with pytest.raises(UserError, match=f"Cannot read .*{name}"):
            read(CLEAN, name)


def test_typed_cells_read_as_they_show(read):
    answers = [1, True, 2.5, 0, False, date(2024, 1, 2)]
    documents = read(saved(pd.DataFrame({"question": "x", "answer": answers}), "xlsx"), "quiz.xlsx")
    assert [document["answer"] for document in documents] == ["1", "TRUE", "2.5", "0", "FALSE", "2024-01-02"]
    frame = pd.DataFrame({"question": "x", "choices": [["a", "b"]] * 2, "answer": [0, 1], "n": pd.array([7, None])})
    assert [(row["answer"], row["n"]) for row in read(saved(frame, "parquet"), "q.parquet")] == [("a", "7"), ("b", "")]


def test_a_workbook_has_one_sheet_of_questions(read):
    def workbook(**sheets):
        with pd.ExcelWriter(buffer := io.BytesIO()) as writer:
            for name, rows in sheets.items():
                pd.DataFrame(rows).to_excel(writer, sheet_name=name)
        return buffer.getvalue()

    assert read(workbook(notes=[{"by": "me"}], quiz=DOCUMENTS, blank=[]), "quiz.xlsx") == DOCUMENTS
    with pytest.raises(UserError, match="several tables: 'easy', 'hard'"):
        read(workbook(easy=DOCUMENTS, hard=DOCUMENTS), "quiz.xlsx")


def test_a_long_cell_is_read(read):
    assert read(delimited([("word " * 50_000 + "?", "x")]))[0]["question"] == "word " * 50_000 + "?"


@pytest.mark.parametrize(
    ("columns", "cells", "answer"),
    [
        ("A|B|C", ["red", "it's blue", "pink"], "B"),
        ("A|B|C|D", ["red", "it's blue", "pink", ""], "(b)"),
        ("A|B|C|D", ["red", "", "it's blue", "pink"], "C"),
        ("A|B|C|D", ["red", "it's blue", "it's blue", "pink"], "C"),
        ("C|B|A", ["pink", "it's blue", "red"], "It's Blue"),
        ("Option 1|Option 2|Option 3", ["red", "it's blue", "pink"], "B."),
        ("choice_a|choice_b|choice_c", ["red", "it's blue", "pink"], "it's blue"),
        ("choices", ['["red", "it\'s blue", "pink"]'], "B"),
        ("choices", ["['red' \"it's blue\"\n 'pink']"], "B"),
        ("choices", ["[red, it's blue, pink]"], "B"),
        ("choices", ["red | it's blue | pink"], "B"),
        ("choices", ["red;it's blue;pink"], "B"),
        ("choices", ["red, it's blue, pink"], "B"),
        ("options", ["red\nit's blue\npink"], "B"),
    ],
)
def test_choices_and_answers_in_each_spelling(read, columns, cells, answer):
    assert read(delimited([("Sky?", *cells, answer)], header=("question", *columns.split("|"), "answer"))) == [
        {"question": "Sky?", "choices": ["red", "it's blue", "pink"], "answer": "it's blue", "label": 1}
    ]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([(["B", "A"], "A"), (["red", "blue"], "B")], [0, 1]),
        ([(["B", "A"], "A"), (["red", "blue"], "blue")], [1, 1]),
        ([(["red", "blue"], "A"), (["red", "blue"], "blue")], [0, 1]),
        ([([2, 1, 3], 1), ([3, 2, 1], 3)], [1, 0]),
        ([(["red", "blue"], 0), (["red", "blue"], 1), ([1, 0], 0)], [0, 1, 0]),
        ([(["red", "blue"], 1), (["red", "blue"], 2)], [0, 1]),
        ([({"B": "blue", "A": "red"}, "B"), ([True, False], False)], [1, 1]),
        ([("[0, 1]|[1, 2]", "[1, 2]"), ("a; b|c", "c")], [1, 1]),
    ],
    ids=["letters", "texts", "mixed", "numbers as text", "from 0", "from 1", "object and booleans", "brackets"],
)
def test_the_whole_file_decides_how_answers_are_read(read, rows, labels):
    records = [{"question": "x", "choices": choices, "answer": answer} for choices, answer in rows]
    assert [document["label"] for document in read(json.dumps(records), "quiz.json")] == labels


def test_options_name_other_columns_and_the_rest_are_kept(read):
    content = "Topic,Q,A,Right,Wrong,x\nsky,Colour?,blue,blue,red,007\n"
    assert read(content, question_column="q", answer_column="A", choice_columns="Wrong,Right") == [
        {"question": "Colour?", "choices": ["red", "blue"], "answer": "blue", "label": 1, "topic": "sky", "x": "007"}
    ]
    with pytest.raises(UserError, match=r"no column 'rihgt'.*Did you mean 'right'.*--choice-columns"):
        read(content, question_column="q", answer_column="A", choice_columns="Wrong,Rihgt")


def test_an_answer_in_another_case_must_fit_one_choice(read):
    with pytest.raises(UserError, match="'co' is not among"):
        read("question,A,B,answer\nCobalt?,CO,Co,co\n")


def test_a_rare_separator_is_part_of_a_choice(read):
    documents = read("question,choices,answer\nx,a|b;c,B\ny,d;e,B\nz,f;g,B\n")
    assert documents[0]["choices"] == ["a|b", "c"]


@pytest.mark.parametrize(
    ("longest", "stop", "canvas"), [("語" * 11, "\n", 64), ("a\nb", "\n\n", 32), ("a\n\nb", "\n\nQ:", 32)]
)
def test_every_answer_fits_the_canvas_and_holds_no_stop(tmp_path, longest, stop, canvas):
    (path := tmp_path / "quiz.csv").write_text(delimited([("x", "y"), ("z", longest)]))
    assert table_task(path, Options(), print)["generation_kwargs"] == {"until": [stop], "max_gen_toks": canvas}


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
awkward = st.sampled_from([*",;|\t\n\"'\\[]{} é語😀\u2028", "007", "NA", "1.50", "null", "question", "```"])
cells = st.lists(awkward, min_size=1, max_size=6).map("".join).map(str.strip).filter(bool)


@seeded
@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_every_format(read, rows, delimiter, line_end, encoding):
    documents = [{"question": question, "answer": answer} for question, answer in rows]
    lines = line_end.join(json.dumps(document, ensure_ascii=False) for document in documents)
    assert read(delimited(rows, delimiter=delimiter, lineterminator=line_end).encode(encoding)) == documents
    assert read(lines.encode(encoding), "quiz.jsonl") == documents


@seeded
@given(choices=st.lists(cells, min_size=2, max_size=5, unique=True), spell=st.sampled_from([json.dumps, repr]))
def test_any_list_of_choices_survives_a_cell(read, choices, spell):
    [document] = read(delimited([("x", spell(choices), "B")], header=("question", "choices", "answer")))
    assert (document["choices"], document["label"]) == (choices, 1)


@seeded
@given(
    sample=st.sampled_from(
        [(CLEAN, "a.csv"), ("question,choices,answer\nx,\"['a', 'b']\",A\n", "a.csv"), (LINES, "a.json")]
    ),
    position=st.integers(0, 250),
    removed=st.integers(0, 3),
    inserted=st.binary(max_size=3) | awkward.map(str.encode),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, sample, position, removed, inserted):
    content, name = sample[0].encode(), sample[1]
    position %= len(content)
    try:
        documents = read(content[:position] + inserted + content[position + removed :], name)
    except UserError as error:
        assert name in str(error)
    else:
        assert documents and all(document["question"] and document["answer"] for document in documents)
