"""A user's file as text, or as the JSON values in it."""

import gzip
import json
import logging
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from dllm_runner.errors import UserError, explain

# Unlimited, the library reads a Western file as Central European.
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# It ranks by how much a reading looks like prose, which UTF-8 that is full of formulas does not.
_RANK = {"utf_8": 0, "cp1252": 1}
_SAVE_AS_UTF8 = "save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
_CODE_FENCE = re.compile(r"\s*```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    """The file's text. A code fence around it, as copied from a chat, is dropped."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({explain(error)}). Check the path, and that it is whole.") from error
    text = decode(data, str(path))
    return fenced[1] if (fenced := _CODE_FENCE.fullmatch(text)) else text


def decode(data: bytes, source: str) -> str:
    """The text, with every line end as `\\n`. `source` names it in messages."""
    # The library drops a reading that is mostly symbols. Valid UTF-8 is right all the same, unless a NUL shows UTF-16.
    as_utf8 = b"\0" not in data and from_bytes(data, cp_isolation=["utf_8"], threshold=math.inf)
    readings = as_utf8 or from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False)
    if not readings:
        raise UserError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252, so {_SAVE_AS_UTF8}")
    reading = min(readings, key=lambda reading: _RANK.get(reading.encoding, len(_RANK)))
    text = re.sub(r"\r\r\n|\r\n?", "\n", str(reading))  # Python's csv module on Windows can double the carriage return.
    if reading.encoding == "cp1252" and (sample := re.search(r".{0,20}[^\0-\x7f].{0,20}", text)):
        logging.getLogger(__name__).warning(
            "%s was read as Windows-1252. If %r is not what it says, %s", source, sample[0], _SAVE_AS_UTF8
        )
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # Left by joining files, with `cat` or DOS's `copy`.


def read_json(path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    """Each value with its place, for messages. JSON Lines and the items of one list read alike."""
    text = read_text(path)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}), in the value that "
                f"starts on line {line}. Look for a missing quote or bracket, a comment, or a comma too many."
            ) from None
        except UserError as error:  # From the decoder's hooks.
            raise UserError(f"{path}, line {line}: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value
