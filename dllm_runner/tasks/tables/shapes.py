"""Converts other common layouts, such as ARC's and chats, into rows of question, choices and answer."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dllm_runner.tasks.tables.cells import CellValue, TableRow, as_cell, as_cells
from dllm_runner.tasks.tables.choices import parse_list

_CHAT_COLUMNS = ("messages", "conversations")
_ARC_ANSWER = "answerkey"
STAND_INS = {*_CHAT_COLUMNS, _ARC_ANSWER}  # Columns that can take the place of a required one.
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_SYSTEM_COLUMNS = ("system", "system_prompt", "system prompt")
TURNS = "chat turns"  # The column that a chat's messages go to, with their roles.
# pandas writes ARC's choices to a CSV as {'text': array([...], dtype=object), 'label': array([...], dtype=object)}.
_ARC_KEY = r"""['"](text|label)['"]: """
_ARC_FIELD = re.compile(rf"{_ARC_KEY}(?:array\()?(\[.*?\])(?=,\s*dtype=|\)?}}$|\)?, {_ARC_KEY})", re.DOTALL)


def frame_records(whole: dict[str, CellValue], required: Collection[str]) -> list[CellValue] | None:
    """The records of a JSON object that is a whole table, as pandas' `to_json` and `to_dict` write one."""
    columns, data = whole.get("columns"), whole.get("data")
    if isinstance(columns, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [as_cells(zip(columns, row, strict=False)) for row in data]
    by_column = any(name in whole for name in (*required, *STAND_INS))
    if len(objects := {name: cell for name, cell in whole.items() if isinstance(cell, dict)}) == len(whole):
        if not by_column:
            return list(whole.values())
        keys = dict.fromkeys(key for column in objects.values() for key in column)
        return [{name: column.get(key, "") for name, column in objects.items()} for key in keys]
    lists = [cell for cell in whole.values() if isinstance(cell, list)]
    is_one_column = len(whole) == len(lists) == 1 and STAND_INS.isdisjoint(whole)  # As against one chat's messages.
    if by_column and (len(lists) == len(whole) > 1 or is_one_column) and len(set(map(len, lists))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


def plain_row(row: TableRow, question: str, answer: str, *, keep_roles: bool = True) -> TableRow:
    """Converts one row. For a chat, the question is the messages joined, as they are shown without a chat template."""
    cells = dict(row.cells)
    if answer not in cells and _ARC_ANSWER in cells:
        cells[answer] = cells.pop(_ARC_ANSWER)
    if isinstance(nested := cells.get(question), dict) and "stem" in nested:  # As ARC's authors publish it.
        cells |= {name: cell for name, cell in nested.items() if name != "stem"} | {question: nested["stem"]}
    if labelled := _labelled_choices(_objects(cells.get("choices"))):
        cells["choices"] = [text for _, text in labelled]
        cells[answer] = next((text for label, text in labelled if label == cells.get(answer)), cells.get(answer, ""))

    source = question if question in cells else next((name for name in _CHAT_COLUMNS if name in cells), question)
    if turns := _turns(row, cells.get(source) if source == question else _objects(cells[source])):
        del cells[source]
        if turns[-1][0] == "assistant":
            reply = turns.pop()[1]
            cells["last message" if answer in cells else answer] = reply
        cells[question] = "\n\n".join(text for _, text in turns)
    if not keep_roles:
        return TableRow(row.place, cells)
    _check_roles(row, turns)

    column = next((name for name in _SYSTEM_COLUMNS if name in cells and name not in (question, answer)), None)
    if column and isinstance(text := cells.get(question), str) and text and isinstance(system := cells[column], str):
        turns = turns or [("user", text)]
        del cells[column]
        if system and turns[0][0] != "system":
            turns, cells[question] = [("system", system), *turns], f"{system}\n\n{text}"
    if turns:
        cells[TURNS] = [{"role": role, "content": text} for role, text in turns]
    return TableRow(row.place, cells)


def chat_turns(messages: Any, place: str) -> list[tuple[str, str]]:
    """The (role, text) pairs of a chat that a program passes. Empty if it is no list of messages."""
    row = TableRow(place, {})
    _check_roles(row, turns := _turns(row, messages))
    return turns


def _check_roles(row: TableRow, turns: list[tuple[str, str]]) -> None:
    if unknown := [role for role, _ in turns if role not in _ROLE_NAMES]:
        raise row.error(f"a message has the role {unknown[0]!r}. Make it one of {', '.join(_ROLE_NAMES)}.")


def _objects(cell: CellValue | None) -> CellValue | None:
    """Parses a list of objects that a CSV holds as text, in the notation of JSON, Python or NumPy (with no commas)."""
    if isinstance(cell, str) and re.match(r"\[\s*{", cell):
        for parse in (json.loads, ast.literal_eval, lambda text: ast.literal_eval(re.sub(r"}\s+{", "}, {", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                objects = parse(cell)
                return as_cell(objects) if all(isinstance(item, dict) for item in objects) else cell
    return cell


def _labelled_choices(cell: CellValue | None) -> list[tuple[CellValue, CellValue]]:
    if isinstance(cell, str) and cell.startswith("{"):
        cell = {name: as_cell(parse_list(items)) for name, items, _ in _ARC_FIELD.findall(cell)}
    if isinstance(cell, dict) and isinstance(labels := cell.get("label"), list):
        texts = cell.get("text")
        return list(zip(labels, texts, strict=True)) if isinstance(texts, list) and len(texts) == len(labels) else []
    objects = [item for item in cell if isinstance(item, dict)] if isinstance(cell, list) else []
    return [(item.get("label", ""), item.get("text", "")) for item in objects if len(objects) == len(cell or ())]


def _turns(row: TableRow, cell: CellValue | None) -> list[tuple[str, str]]:
    """The (role, text) pairs of a chat in OpenAI's or ShareGPT's format. Empty for any other cell."""
    turns = []
    for message in cell if isinstance(cell, list) else ():
        if not isinstance(message, dict):
            return []
        content = message.get("content", message.get("value", []))
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise row.error("each message needs text under `content`, and these models read nothing else.")
        role = str(message.get("role", message.get("from"))).lower()
        turns.append((_ROLES.get(role, role), "\n".join(map(str, texts))))
    return turns
