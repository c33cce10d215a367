"""Reads a user's file as text, or as a series of JSON values."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError, explain
from dllm_runner.tasks.tables.cells import MOST_BYTES, check_size
from dllm_runner.user_files import MOST_DEPTH, TOO_DEEP, decode

_CODE_FENCE = re.compile(r"\s*```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    """The file's text. A code fence around it, as copied from a chat, is dropped."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({explain(error)}). Check the path, and that it is whole.") from error
    check_size(path, size=len(data))
    text = decode(data, str(path))
    return fenced[1] if (fenced := _CODE_FENCE.fullmatch(text)) else text


def read_json(path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    """Each value, with its place in the file for messages. The file may be JSON Lines or one JSON list."""
    text = read_text(path)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
            _check_depth(value)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}), in the value that "
                f"starts on line {line}. Look for a missing quote or bracket, a comment, or a comma too many."
            ) from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:  # From the checks and the decoder's hooks, or a number with thousands of digits.
            raise UserError(f"{path}, line {line}: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MOST_DEPTH:
        raise UserError(TOO_DEEP)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(item, depth + 1)
