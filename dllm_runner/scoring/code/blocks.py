"""Finds the blocks of Python in a reply.

Opening and closing fences are never matched up, since models drop them and double them. A fence is treated as one more
line that is not Python. A block may start at any line, and runs for as long as the text stays valid.
"""

import dataclasses
import re

from dllm_runner.scoring.code.statements import Statement, error_line, split_statements, valid_length

CodeBlock = list[Statement]

_FENCE = re.compile(r"`{3,}(?:python3?|py\b)?[ \t]?|</?code>|\[/?PYTHON\]", re.IGNORECASE)
_CODE_AFTER_PROSE = re.compile(r"(?<=[:.!] )(?:def \w+\(|import \w|from [\w.]+ import )")
_OPENS_CODE = re.compile(r"\s*(?:(?:async )?def |class |import |from |@|\w+ = )")
_WORD_OR_LABEL = re.compile(r"\s*(?!return\b|else:|try:)\w+(?::.*)?\s*$")
_RETURN = re.compile(r"\s+return\b")


def find_blocks(reply: str, header: str = "") -> list[CodeBlock]:
    """The reply's blocks, in order. `header` is the code that the prompt gave.

    If a block continues the function that the header leaves open, the block includes the start of that function.
    """
    lines = _lines(reply)
    opening = _open_function(header)
    blocks, start = [], 0
    while start < len(lines):
        if _is_blank(lines[start]):
            start += 1
            continue
        block, length = _as_body(opening, lines, start) or _as_module(lines[start:])
        # A fence on a line of code is only split off once the line has failed, as strings may hold fences too.
        failed = _first_failure(lines, start + length)
        if failed is not None:
            lines[failed : failed + 1] = _split_line(lines[failed])
            continue
        if block:
            is_fenced = _is_fenced(lines, start, start + length)
            blocks.append([dataclasses.replace(statement, is_fenced=is_fenced) for statement in block])
        if block and opening and block[0].returns and block[0].text.startswith(opening[0]):
            opening = []
        start += max(length, 1)
    return blocks


def _lines(text: str) -> list[str]:
    text = text.encode(errors="replace").decode().replace("\0", "").removeprefix("\ufeff")
    # MBPP's markers are valid Python, even at the end of a line. After its end, a model goes on to another problem.
    text = re.split(r"(?<=\S)\s*\[DONE\]", text, maxsplit=1)[0]
    return re.split(r"\r\n|\r|\n", re.sub(r"\[(?:BEGIN|DONE)\]", "\n```\n", text))


def _is_fenced(lines: list[str], start: int, end: int) -> bool:
    """Whether the lines are followed by a closing fence, or have an opening fence and more text after them."""
    before = next((line for line in reversed(lines[:start]) if not _is_blank(line)), "")
    after = next((line for line in lines[end:] if not _is_blank(line)), "")
    # A last line that is no fence may be the one in which the reply was cut off.
    goes_on = sum(not _is_blank(line) for line in lines[end:]) > 1
    return bool(_FENCE.search(after) or (_FENCE.search(before) and goes_on))


def _is_blank(line: str) -> bool:
    return not line.strip() or (line.lstrip().startswith("#") and not _FENCE.search(line))


def _indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _split_line(line: str) -> list[str]:
    """Splits a line that mixes code with a fence or with prose into several lines. Any other line stays whole."""
    parts = [part for part in _FENCE.split(line, maxsplit=1) if part.strip()]
    if parts and _FENCE.search(line):
        before, after = _FENCE.split(line, maxsplit=1)
        return [before, "```", after]
    if code := _CODE_AFTER_PROSE.search(line):
        return [line[: code.start()], line[code.start() :]]
    return [line]


def _first_failure(lines: list[str], end: int) -> int | None:
    """The index of the line that may have ended a block early, because it mixes code with a fence or with prose."""
    for row in range(end, len(lines)):
        if len(_split_line(lines[row])) > 1:
            return row
        if _FENCE.search(lines[row]) or (row > end and lines[row][:1].isalpha()):
            break
    return None


def _open_function(header: str) -> list[str]:
    """The lines of the header's last function or class, which the reply may continue."""
    lines = _lines(header.rstrip())
    starts = [row for row, line in enumerate(lines) if re.match(r"(?:async )?def |class ", line)]
    if not starts:
        return []
    start = starts[-1]
    while start and lines[start - 1].startswith("@"):
        start -= 1
    return lines[start:]


def _as_body(opening: list[str], lines: list[str], start: int) -> tuple[CodeBlock, int] | None:
    """Reads the lines from `start` as the body of the header's function. None if they are not its body."""
    if not opening or _WORD_OR_LABEL.match(lines[start]):
        return None
    earlier = [line for line in lines[:start] if not _is_blank(line)]
    if earlier and earlier[-1].lstrip().startswith("def "):
        return None  # The body of a function whose own header is broken.

    first, *rest = lines[start:]
    indent = (_indent_of(opening[-1]) if len(opening) > 1 else "") or "    "
    layouts = [
        [first, *rest],
        [indent + first.lstrip(), *rest],  # Templates and tokenizers strip a reply's first spaces.
        [indent + line.removeprefix(_indent_of(first)) for line in (first, *rest)],
    ]
    readings = [_read_block([*opening, *body]) for body in layouts]
    for block, length in readings:
        # Only a `return` of its own shows that a stretch of code is this function's body.
        if block and length > len(opening) and block[0].returns and error_line(block[0].text) is None:
            return block, length - len(opening)
    # A body that returns nothing, or has a syntax error, is recognised only by being indented at the start of the
    # reply.
    block, length = readings[0]
    is_in_place = not earlier and first[:1].isspace() and not re.match(r"\s*(?:def|import|from) ", first)
    return (block, length - len(opening)) if block and length > len(opening) and is_in_place else None


def _as_module(lines: list[str]) -> tuple[CodeBlock, int]:
    indent = _indent_of(lines[0])
    if not indent:
        return _read_block(lines)
    if not _OPENS_CODE.match(lines[0]):
        return [], 0
    # Either the whole block is indented, as in a list, or only a space slipped in before its first word.
    layouts = [[line.removeprefix(indent) for line in lines], [lines[0].lstrip(), *lines[1:]]]
    return max(map(_read_block, layouts), key=lambda reading: reading[1])


def _read_block(lines: list[str]) -> tuple[CodeBlock, int]:
    """The valid statements at the start of the lines, and the number of lines that the block takes up."""
    length = valid_length(lines)
    block = split_statements(lines[:length])
    end = length
    while end < len(lines) and not lines[end][:1].strip() and not _FENCE.search(lines[end]):
        end += 1
    lost = lines[length:end]
    if not block or block[-1].kind not in ("function", "class") or not "".join(lost).strip():
        return block, length

    # The last definition goes on past the valid text. A cut-off last statement is dropped, but an error with
    # more of the function after it stays, since removing it would change what the function does.
    whole = [*block[-1].text.split("\n"), *lost]
    error = error_line("\n".join(whole)) or 0
    goes_on = any(_RETURN.match(line) for line in whole[error + 1 :])
    text = "\n".join(whole).rstrip() if goes_on else block[-1].text
    block[-1] = dataclasses.replace(block[-1], text=text, damaged=True, returns=block[-1].returns or goes_on)
    return block, end
