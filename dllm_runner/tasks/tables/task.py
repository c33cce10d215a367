"""Turns a table of questions, or a file of text, into an lm-eval task. docs/own-tasks.md describes the rules."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import Task

from dllm_runner.errors import UserError
from dllm_runner.options import Options
from dllm_runner.options.declaring import AS_LOSS
from dllm_runner.results import upgrade
from dllm_runner.scoring.reading import without_thinking
from dllm_runner.tasks.tables.cells import TableRow, as_text, column_name
from dllm_runner.tasks.tables.choices import (
    also_fit_as_numbers,
    find_choice_columns,
    quoted_items,
    read_choices,
    read_labels,
)
from dllm_runner.tasks.tables.in_memory import in_users_terms
from dllm_runner.tasks.tables.rows import SUFFIXES, MissingColumnError, Warn, read_table, require_columns, table_format
from dllm_runner.tasks.tables.shapes import TURNS, plain_row
from dllm_runner.tasks.tables.texts import TEXT, read_text_file, text_documents
from dllm_runner.wording import flag, option

_TEXT_FILE = ".txt"
_OTHER_WORKBOOKS = (".xls", ".ods", ".numbers")
_FLAT_FORMATS = (".csv", ".tsv", ".xlsx")  # Their cells can hold a list only as text.
_CANVAS_STEP, _LONGEST_CANVAS = 32, 1024

TableDoc = dict[str, Any]


def is_table(name: str) -> bool:
    """Whether an entry of `tasks` names a table or a text file. Any workbook counts, to get a clear refusal."""
    return table_format(Path(name)) in (*SUFFIXES, _TEXT_FILE, *_OTHER_WORKBOOKS)


def table_kind(task: Task) -> str | None:
    """`chats` or `questions` for a task that was made from a table of those, and None for any other."""
    return (task.config.metadata or {}).get("table")


def table_task(path: Path, options: Options, warn: Warn, *, as_loss: bool = False) -> dict[str, Any]:
    """The task's config. The whole file is read and checked here, before any model loads.

    With `as_loss`, the task reports the loss on the answers. A file of plain text always reports its loss.
    """
    try:
        return _table_config(path, options, lambda warning: warn(in_users_terms(warning, path)), as_loss=as_loss)
    except UserError as error:
        raise UserError(in_users_terms(str(error), path)) from error


def _table_config(path: Path, options: Options, warn: Warn, *, as_loss: bool) -> dict[str, Any]:
    if table_format(path) == _TEXT_FILE:
        columns = {column_name(options.question_column), column_name(options.answer_column)}
        return _text_config(read_text_file(path, columns))
    if table_format(path) not in SUFFIXES:
        raise UserError(f"Cannot read {path} as a task. Save it as .xlsx or CSV.")
    try:
        documents = read_documents(path, options, warn)
    except MissingColumnError as missing:
        return _text_config(_read_text_column(path, options, warn, missing, as_loss=as_loss))
    if (options.num_fewshot or 0) >= len(documents):
        raise UserError(
            f"{option('num_fewshot')} is {options.num_fewshot}, but examples come from the other rows of {path}, "
            f"and there are {len(documents) - 1}. Lower it, or add rows."
        )
    config: dict[str, Any]
    if as_loss:  # A trainer scores an answer's thinking too. Of several accepted answers, the first is scored.
        config = {"output_type": "loglikelihood", "doc_to_target": "answer", "metadata": {"table_loss": True}}
        documents = [document | {"answer": _first(document["answer"])} for document in documents]
    else:
        config = _choice_config() if "choices" in documents[0] else _generation_config(documents)
        documents = [document | {"answer": _without_thinking(document["answer"])} for document in documents]
    metadata = {"version": 1, "table": "chats" if TURNS in documents[0] else "questions", **config.get("metadata", {})}
    return config | {
        **_test_split(documents),
        "fewshot_split": "test",  # Naming it makes lm-eval keep a row out of its own examples.
        "doc_to_text": "Q: {{question}}\nA:",  # Under the chat template, `table_prompt` takes its place.
        "metadata": metadata,
    }


def _test_split(documents: list[TableDoc]) -> dict[str, Any]:
    return {
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(documents)),
        "test_split": "test",
    }


def _text_config(documents: list[TableDoc]) -> dict[str, Any]:
    return _test_split(documents) | {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": TEXT,
        "num_fewshot": 0,
        "metadata": {"version": 1, "table_loss": True},
    }


def _read_text_column(
    path: Path, options: Options, warn: Warn, missing: MissingColumnError, *, as_loss: bool
) -> list[TableDoc]:
    """Reads a table that lacks questions or answers as texts. If it is no table of texts either, raises `missing`."""
    column = column_name(options.answer_column) if as_loss and "answer_column" in options.given() else TEXT
    try:
        rows = read_table(path, {column: flag("answer_column")}, warn)
    except MissingColumnError:
        raise missing from None
    columns = {name for row in rows for name, cell in row.cells.items() if cell}
    if column not in columns or column_name(options.question_column) in columns or "question_column" in options.given():
        raise missing
    if columns != {column} and not as_loss:  # With `text` and `label`, the user may well mean questions and answers.
        raise UserError(f"{missing} For the loss on its column {TEXT!r}, add {AS_LOSS} to the task's name.")
    return text_documents(rows, column)


def _first(answer: str | list[str]) -> str:
    return answer if isinstance(answer, str) else answer[0]


def read_documents(path: Path, options: Options, warn: Warn) -> list[TableDoc]:
    """One document per row, with `question`, `answer`, and the file's other columns as text.

    The documents of a choice task also have `choices` and `label`.
    """
    question, answer = column_name(options.question_column), column_name(options.answer_column)
    named = [column_name(name) for name in options.choice_columns]
    if len({question, answer, *named}) < 2 + len(named):
        raise UserError("question_column, answer_column and choice_columns must name different columns.")
    required = {question: flag("question_column"), answer: flag("answer_column")}
    required |= dict.fromkeys(named, flag("choice_columns"))
    keep_roles = not upgrade.has_first_defaults(options)
    rows = [plain_row(row, question, answer, keep_roles=keep_roles) for row in read_table(path, required, warn)]
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    require_columns(columns, required, path)
    others = [name for name in columns if name not in (question, answer, TURNS)]
    choice_columns = named or find_choice_columns(others, str(path))

    questions = [row.text(question) for row in rows]
    if questions[-1].casefold().rstrip(":") in ("total", "grand total"):
        raise rows[-1].error("this looks like a spreadsheet's total, not a question. Delete the row.")
    if choice_columns:
        answers = _choice_answers(rows, answer, choice_columns, warn)
    else:
        answers = _written_answers(rows, answer, flat=table_format(path) in _FLAT_FORMATS)
    if unused := [name for name in others if name not in choice_columns and any(row.cells.get(name) for row in rows)]:
        warn(
            f"{path}: the model does not see {', '.join(map(repr, unused))}. If these columns are choices, name them "
            f"with {flag('choice_columns')}. A passage belongs in the question."
        )
    kept = [name for name in others if name not in (*choice_columns, "question", "choices", *answers[0])]
    if TURNS in columns:
        answers = [fields | {TURNS: row.cells.get(TURNS, [])} for row, fields in zip(rows, answers, strict=True)]
    return [
        {"question": text} | fields | {name: as_text(row.cells.get(name, "")) for name in kept}
        for row, text, fields in zip(rows, questions, answers, strict=True)
    ]


def _choice_answers(rows: Sequence[TableRow], column: str, choice_columns: Sequence[str], warn: Warn) -> list[TableDoc]:
    choices = read_choices(rows, choice_columns)
    answers = [row.text(column) for row in rows]
    labels = read_labels(rows, answers, choices)
    if also_fit_as_numbers(answers, choices):
        warn(
            f"{rows[0].place} and on: every answer fits both as a choice's text and as its index. They are read as "
            "text. If they are indexes, give letters instead."
        )
    fields = []
    for offered, label in zip(choices, labels, strict=True):
        distinct = list(dict.fromkeys(filter(None, offered)))  # Of two equal choices, only the first could ever win.
        fields.append({"choices": distinct, "answer": offered[label], "label": distinct.index(offered[label])})
    return fields


def _written_answers(rows: Sequence[TableRow], column: str, *, flat: bool) -> list[TableDoc]:
    cells = [row.cells.get(column) or "" for row in rows]
    if flat:
        cells = [[*items, cell] if (items := quoted_items(str(cell))) else cell for cell in cells]
    if not any(isinstance(cell, list) for cell in cells):
        return [{"answer": row.text(column)} for row in rows]
    # Several accepted answers. A column has one type, so every row gets a list.
    fields = []
    for row, cell in zip(rows, cells, strict=True):
        accepted = cell if isinstance(cell, list) else [cell]
        fields.append({"answer": [TableRow(row.place, {column: item}).text(column) for item in accepted]})
    return fields


def _without_thinking(answer: Any) -> Any:
    """Drops thinking from an answer, as from a reply. A reasoning model's training data often holds some."""
    if isinstance(answer, list):
        return list(map(_without_thinking, answer))
    return without_thinking(answer) or answer


def _choice_config() -> dict[str, Any]:
    return {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": _mean_metrics("acc", "acc_norm"),
    }


def _generation_config(documents: Sequence[TableDoc]) -> dict[str, Any]:
    cells = [document["answer"] for document in documents]
    answers = [answer for cell in cells for answer in (cell if isinstance(cell, list) else [cell])]
    stop = next((stop for stop in ("\n", "\n\n") if not any(stop in answer for answer in answers)), "\n\nQ:")
    # No tokenizer needs more than one token per byte. The space before the answer and the stop string need room too.
    needed = max(len(f" {answer}{stop}".encode()) for answer in answers)
    canvas = min(math.ceil(needed / _CANVAS_STEP) * _CANVAS_STEP, _LONGEST_CANVAS)
    return {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "metadata": {"tolerant": "answer"},
        "generation_kwargs": {"until": [stop], "max_gen_toks": canvas},
        "filter_list": [{"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": _mean_metrics("exact_match"),
    }


def _mean_metrics(*names: str) -> list[dict[str, Any]]:
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]
