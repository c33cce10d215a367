"""The reversal test of Nie et al. (2025): given one line of a pair, say the next line, or the one before."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets

from dllm_runner.errors import UserError
from dllm_runner.tasks.tables.rows import read_table
from dllm_runner.wording import flag

_CHINESE = re.compile("[\u4e00-\u9fff]")


def load_pairs(pairs: str | None = None, **_: Any) -> dict[str, datasets.Dataset]:
    if not pairs:
        raise UserError(
            f"It needs a file of line pairs. {flag('reversal_pairs', 'FILE', verb='Pass')}: "
            "CSV or JSON, with the columns first and second."
        )
    rows = []
    for row in read_table(Path(pairs).expanduser(), {}, logging.getLogger(__name__).warning):
        lines = {key: row.cells.get(key) for key in ("first", "second")}
        if not all(isinstance(line, str) and line.strip() for line in lines.values()):
            raise row.error("a pair needs text under both `first` and `second`. Complete it, or remove it.")
        rows.append({key: str(line) for key, line in lines.items()})
    return {"test": datasets.Dataset.from_list(rows)}


def ask_next(doc: Mapping[str, str]) -> str:
    return _question(doc["first"], "下一句", "after")


def ask_previous(doc: Mapping[str, str]) -> str:
    return _question(doc["second"], "上一句", "before")


def contains(references: list[str], predictions: list[str]) -> float:
    return float(references[0] in predictions[0])


def _question(line: str, chinese_direction: str, direction: str) -> str:
    """Asks for the next or previous line: in the paper's words for a Chinese line, and in English for any other."""
    if _CHINESE.search(line):
        return f"{line}的{chinese_direction}是什么\N{FULLWIDTH QUESTION MARK} 直接输出句子即可。"
    return f'What is the line {direction} "{line}"? Just output the line.'
