"""A file's text, in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import re
from pathlib import Path

from dllm_runner.errors import UserError

MAX_FILE_BYTES = 256 * 2**20  # About forty times all of MMLU's questions.

_SAVE_AS_UTF8 = "Save the file as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet file",
}
# Nearly any bytes decode as Windows-1252. These are the marks that other encodings leave when read that way.
_NOT_WESTERN = re.compile(
    r"""
    \ufffd                                                   # A byte that it does not define.
    | [^\x00-\x7f\xa0«»\u2018\u2019“”„\u2013—…]{4}           # A word of another script.
    | [a-z][À-ÖØ-ÞŠŒŽŸ]                                      # A capital after a small letter: Mac Roman.
    | [A-Za-z][ƒ\u201a„†‡\u02c6‰\u02dc¡£¤¥¦§¨¯¶\xb8¹³¼¾¿][a-z]  # A sign inside a word: DOS, Central European.
    | [ÂÃ][\x80-\xbf] | â€                                   # UTF-8, in a file that also holds something else.
    """,
    re.VERBOSE,
)
_CODE_FENCE = re.compile(r"\s*```\w*[ \t]*(\n.*\n)```\s*", re.DOTALL)


def read_text(path: Path) -> str:
    """The text, with every line end as `\\n`. A code fence around it, as copied from a chat, is dropped."""
    text = _decode(_read_bytes(path), path)
    text = re.sub(r"\r\r\n|\r\n?", "\n", text)  # Python's csv module on Windows can double the carriage return.
    text = text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # Left by joining files, with `cat` or DOS's `copy`.
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1]
    if not text.strip():
        raise UserError(f"{path} is empty. Save or export it again.")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(
                f"{path} is {size / 2**20:,.0f} MiB, and the limit is {MAX_FILE_BYTES // 2**20} MiB. "
                "Split it, or name it under data_files in a YAML task."
            )
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _decode(data: bytes, path: Path) -> str:
    for signature, kind in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise UserError(f"{path} is {kind}, not text. Save or unpack it as CSV, TSV, JSON or JSON Lines.")
    encoding = _declared_encoding(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
    if encoding:
        raise UserError(f"{path}, line {line}: the file starts as {encoding}, but this line is not. {_SAVE_AS_UTF8}")
    text = data.decode("cp1252", "replace")
    if foreign := _NOT_WESTERN.search(text):
        line = text.count("\n", 0, foreign.start()) + 1
        raise UserError(
            f"{path}, line {line}: the file's encoding is not UTF-8, UTF-16 or Windows-1252, or it mixes them. "
            + _SAVE_AS_UTF8
        )
    return text


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte beside each ASCII character.
    even, odd = data[0:200:2].count(0), data[1:200:2].count(0)
    if abs(even - odd) > len(data[:200]) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
