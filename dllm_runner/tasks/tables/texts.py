"""Reads held-out text, from a text file or from one column of a table. Each document has its text under `text`."""

import re
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.tasks.tables.cells import TableRow, as_text, check_size, column_name, tidy
from dllm_runner.tasks.tables.text_files import read_text

TEXT = "text"
_BLANK_LINE = re.compile(r"\n\s*\n")


def read_text_file(path: Path, question_and_answer: set[str]) -> list[dict[str, Any]]:
    """A document for each paragraph if the file has blank lines between its texts, and else one for each line."""
    if not (text := tidy(read_text(path))):
        raise UserError(f"{path} is empty. Add the text to score.")
    if question_and_answer <= set(map(column_name, re.split(r"[\t,;|]", text.partition("\n")[0].replace('"', "")))):
        raise UserError(
            f"{path} begins like a table of questions, and a .txt is read as plain text. Rename it to .csv."
        )
    parts = _BLANK_LINE.split(text) if _BLANK_LINE.search(text) else text.split("\n")
    check_size(path, rows=len(parts))
    return [{TEXT: part.strip()} for part in parts]


def text_documents(rows: list[TableRow], column: str) -> list[dict[str, Any]]:
    """The other columns are kept as text, so that results can be split by them."""
    others = dict.fromkeys(name for row in rows for name in row.cells if name not in (column, TEXT))
    return [{TEXT: row.text(column)} | {name: as_text(row.cells.get(name, "")) for name in others} for row in rows]
