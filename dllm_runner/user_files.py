"""Decodes the files that users saved, and limits the size and depth to which YAML may expand."""

import codecs
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from bs4 import UnicodeDammit

from dllm_runner.errors import UserError

MIB = 2**20
MOST_DEPTH = 100  # How deeply lists and objects may be nested, in JSON and YAML.
TOO_DEEP = f"values are nested more than {MOST_DEPTH} deep. Flatten or delete them."
MOST_YAML_BYTES = 4 * MIB
_YAML_TOO_LARGE = f"it is larger than {MOST_YAML_BYTES // MIB} MiB, with any aliases written out. Make it smaller."
_BYTES_PER_YAML_VALUE = 16  # Added for each value, so that a file of many short values reaches the limit too.

_ENCODINGS = ["utf-8", "windows-1252"]  # Tried in order, for a file without a byte-order mark.
# UnicodeDammit would report these as damaged.
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE)
_SAVE_AS_UTF8 = "save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."

logger = logging.getLogger(__name__)  # During a run, its warnings go into the results.


class SavedText(NamedTuple):
    """A file's text, with what is needed to write the same bytes again."""

    text: str
    encoding: str
    has_byte_order_mark: bool


def decode_as_saved(data: bytes, source: str) -> SavedText:
    """Decodes the bytes, and keeps the line ends as they are. `source` names the file in messages."""
    if data in _EMPTY_FILES:
        return SavedText("", "utf-8", False)
    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding)
    if "\0" in text:
        raise UserError(f"{source} holds NUL characters, as UTF-16 without a byte-order mark does, so {_SAVE_AS_UTF8}")
    marked = decoded.detector.sniffed_encoding
    if encoding not in ([marked] if marked else _ENCODINGS) or decoded.contains_replacement_characters:
        raise UserError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252, so {_SAVE_AS_UTF8}")
    if encoding == "windows-1252" and (found := re.search(r"[^\0-\x7f]", text)):
        sample = text[max(found.start() - 20, 0) : found.end() + 20]
        logger.warning("%s was read as Windows-1252. If %r is not what it says, %s", source, sample, _SAVE_AS_UTF8)
    return SavedText(text, encoding, marked is not None)


def decode(data: bytes, source: str) -> str:
    """The text, with every line end as `\\n`. `source` names the bytes in messages."""
    text = decode_as_saved(data, source).text
    # Python's csv module on Windows can double the carriage return.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # Left by joining files, with `cat` or DOS's `copy`.


@dataclass
class _Extent:
    """The size and depth that a YAML value has once its aliases are expanded."""

    size: int = _BYTES_PER_YAML_VALUE
    depth: int = 0


def check_yaml_size(document: str | bytes, loader: type[Any] = yaml.SafeLoader) -> None:
    """Refuses YAML that would be too deep or too large with its aliases expanded. The aliases are never expanded.

    The caller adds the file's name to a refusal. Invalid YAML passes this check, and is reported when it is loaded.
    """
    anchored: dict[str | None, _Extent] = {}
    unclosed = [_Extent()]  # The document, and then each list or mapping that the parser is within.
    size = 0
    with suppress(yaml.YAMLError):
        for event in yaml.parse(document, loader):
            value = _Extent()
            if isinstance(event, yaml.AliasEvent):
                value = anchored.get(event.anchor, value)
                if any(value is outer for outer in unclosed):
                    raise UserError(f"the alias *{event.anchor} stands within its own anchor. Remove the alias.")
            elif isinstance(event, yaml.NodeEvent):
                value.size += len(getattr(event, "value", ""))
                anchored[event.anchor] = value
            size += value.size
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append(value)
            else:
                value = unclosed.pop() if isinstance(event, yaml.CollectionEndEvent) else value
                unclosed[-1].size += value.size
                unclosed[-1].depth = max(unclosed[-1].depth, value.depth + 1)
            if len(unclosed) - 1 + value.depth > MOST_DEPTH:
                raise UserError(TOO_DEEP)
            if size > MOST_YAML_BYTES:
                raise UserError(_YAML_TOO_LARGE)


def read_yaml_bytes(path: Path) -> bytes:
    """The file's bytes. A file that is too large is refused unread, and the caller adds its name to the message."""
    if path.stat().st_size > MOST_YAML_BYTES:
        raise UserError(_YAML_TOO_LARGE)
    return path.read_bytes()
