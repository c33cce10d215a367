"""A file of replies that were made elsewhere: JSON lines, ours or EvalPlus's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.results.answers import Answer
from dllm_runner.tasks.tables.text_files import read_json

_TEXT_KEYS = ("reply", "solution", "completion")
_FORM = 'Write a line such as {"task_id": "HumanEval/0", "reply": "..."} for each reply.'


def read_replies(path: Path, docs: Sequence[dict[str, Any]]) -> tuple[dict[int, list[Answer]], dict[int, str]]:
    """Returns two mappings by a document's row: its replies, and its prompt where the file gives one."""
    rows_by_id = defaultdict(list)
    for row, doc in enumerate(docs):
        if "task_id" in doc:
            rows_by_id[_plain_id(doc["task_id"])].append(row)
    replies, prompts = defaultdict(list), {}
    for place, record in read_json(path, json.JSONDecoder()):
        if not isinstance(record, dict):
            raise UserError(f"{place}: this is not a JSON object. {_FORM}")
        row = _row_of(record, place, rows_by_id, len(docs))
        replies[row].append(_answer_of(record, place))
        if isinstance(record.get("prompt"), str):
            prompts[row] = record["prompt"]
    if not replies:
        raise UserError(f"{path} holds no replies. {_FORM}")
    return dict(sorted(replies.items())), prompts


def _plain_id(task_id: Any) -> str:
    """EvalPlus writes MBPP's problem 2 as Mbpp/2, and pandas may write it as 2.0."""
    return str(task_id).strip().casefold().removeprefix("mbpp/").removesuffix(".0")


def _row_of(record: dict[str, Any], place: str, rows_by_id: dict[str, list[int]], total: int) -> int:
    task_id, doc_id = record.get("task_id"), record.get("doc_id")
    if task_id is not None and rows_by_id:
        rows = rows_by_id.get(_plain_id(task_id))
        if not rows:
            raise UserError(f"{place}: the task has no task_id {task_id!r}. Check --task, or remove the line.")
        if len(rows) == 1:
            return rows[0]
    if doc_id is None:
        raise UserError(
            f"{place}: nothing says which one document this answers. Add "
            + ("its task_id, or " if rows_by_id and task_id is None else "")
            + "doc_id: its row in the task's data, from 0."
        )
    if not (row := _plain_id(doc_id)).isdecimal() or int(row) >= total:
        raise UserError(f"{place}: doc_id must be a row from 0 to {total - 1}, not {doc_id!r}. Check --task.")
    return int(row)


def _answer_of(record: dict[str, Any], place: str) -> Answer:
    key = next((key for key in _TEXT_KEYS if record.get(key) is not None), None)
    if key is None or not isinstance(record[key], str):
        raise UserError(f'{place}: it needs text under reply, solution or completion. For no reply, write "".')
    return Answer("given", text=record[key], is_whole_program=key == "solution")
