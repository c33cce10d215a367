"""Graders that accept every right answer in any form, and no wrong one. The target never affects what is read."""

import re
from collections import Counter
from fractions import Fraction

from dllm_runner.scoring.answer_finding import answer_sections, last_box
from dllm_runner.scoring.maths import final_answer, is_equivalent
from dllm_runner.scoring.protocol import Doc, WrittenReply
from dllm_runner.tasks.papers.arithmetic import exact_value

_SPELLINGS = {
    r"\\left|\\right|\\[,;! ()\[\]]|[$`]": " ",
    "\\\\times|\\\\cdot|[\N{MULTIPLICATION SIGN}·]|(?<=[\\d)]) ?x ?(?=[\\d(])": "*",
    r"\\div|÷": "/",
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"[\[{]": "(",
    r"[\]}]": ")",
}
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")
# 16 digits, in one run or laid out as a grid, a list or a table.
_GRID = re.compile(r"(?<!\d)\d(?:(?:[-\s,|&+\[\]\\]|hline)*+\d){15,}")
_ROWS = [range(start, start + 4) for start in (0, 4, 8, 12)]
_COLUMNS = [range(start, 16, 4) for start in range(4)]
_BOXES = [(corner, corner + 1, corner + 4, corner + 5) for corner in (0, 2, 8, 10)]


def maths(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """Grades the final answer to a problem of GSM8K or MATH-500."""
    answer = final_answer(reply.conclusion, doc.get("question") or doc.get("problem", ""))
    return answer, is_equivalent(answer, doc["answer"].rpartition("####")[2].strip())


def countdown_expression(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """The answer must be one expression of + - * and / that uses each number once, and equals the target exactly."""
    section = _answer_section(reply)
    lines = [line for line in section.splitlines() if re.search(r"\d", line)]
    statement = last_box(section) or re.split(r"\bis\b|:|\\boxed\{", "".join(lines[-1:]))[-1].strip("*.> ")
    sides = _plain(statement).split("=")
    expression = max(sides, key=lambda side: len(_NUMBER.findall(side))).strip()
    is_right = exact_value(expression) == int(doc["output"]) and _numbers(expression) == _numbers(doc["input"])
    return expression, is_right


def countdown_steps(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """Each equation must be true, and use only numbers that are still available. Only the target may be left over."""
    line = reply.conclusion.strip().partition("\n")[0]
    numbers, _, target = doc["input"].rpartition(",")
    at_hand, value = _numbers(numbers), None
    for equation in _plain(line).rstrip("., ").split(","):
        expression, _, result = equation.partition("=")
        value = exact_value(expression)
        if value is None or value != exact_value(result) or not _numbers(expression) <= at_hand:
            return line, False
        # A result is reused without its sign, since a minus is written as an operation. For a positive target, that
        # makes no further puzzle solvable.
        at_hand = at_hand - _numbers(expression) + Counter([abs(value)])
    return line, value == int(target) and at_hand.total() == 1


def sudoku(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """The reply's last grid must solve the puzzle. It need not be the stored solution, since there may be others."""
    grid = re.sub(r"\D", "", "".join(_GRID.findall(_answer_section(reply))[-1:]))
    return grid, solves_sudoku(grid, doc["Puzzle"])


def solves_sudoku(grid: str, puzzle: str) -> bool:
    """`grid` and `puzzle` are strings of digits, row by row. A blank cell of the puzzle is 0."""
    return (
        len(grid) == len(puzzle)
        and all(given in ("0", digit) for given, digit in zip(puzzle, grid, strict=True))
        and all({grid[cell] for cell in cells} == set("1234") for cells in (*_ROWS, *_COLUMNS, *_BOXES))
    )


def _answer_section(reply: WrittenReply) -> str:
    return next((section for section in answer_sections(reply.conclusion) if re.search(r"\d", section)), "")


def _plain(text: str) -> str:
    """Rewrites LaTeX and typeset signs as + - * / and parentheses."""
    for _ in range(3):  # Fractions nest.
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    return re.sub(r"(?<=[\d)]) *\(", "*(", " ".join(text.split()))


def _numbers(text: str) -> Counter[Fraction]:
    return Counter(map(Fraction, _NUMBER.findall(text)))
