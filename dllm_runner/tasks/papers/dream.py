"""Grades replies as Dream's planning scripts do (Ye et al. 2025), faults included, so that scores are comparable."""

import re
from collections import Counter

from dllm_runner.scoring.protocol import Doc, WrittenReply
from dllm_runner.tasks.papers.arithmetic import python_value
from dllm_runner.tasks.papers.sound import solves_sudoku


def countdown(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """The equations must use each number and each result once. Numbers are compared as text, so a stray space fails."""
    line = reply.text.partition("\n")[0]
    *numbers, target = doc["input"].split(",")
    equations = line.split(",")
    results = [equation.rpartition("=")[2] for equation in equations]
    used = re.findall(r"(?<!\d)\d+(?=[-+*/.=])", line)
    is_balanced = Counter([*numbers, *results]) == Counter([*used, target])
    return line, is_balanced and results[-1] == target and all(map(_holds, equations))


def sudoku(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """The reply must begin with a whole solution, in four lines."""
    grid = reply.text.replace(" ", "")[: len(doc["input"])]
    has_four_lines = re.fullmatch(r"(?:\d{4}\n){3}\d{4}", grid)
    return grid, bool(has_four_lines) and solves_sudoku(grid.replace("\n", ""), doc["input"].replace("\n", ""))


def _holds(equation: str) -> bool:
    sides = re.fullmatch(r"(\d+[-+*/]\d[^=]*)=(\d+)", equation)
    return sides is not None and python_value(sides[1]) == float(sides[2])
