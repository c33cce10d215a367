"""Grades replies as d1's `parse_and_get_acc.py` does (Zhao et al. 2025).

Its faults are kept, so that scores compare.
"""

import re

from lm_eval.tasks.hendrycks_math.utils import is_equiv, last_boxed_only_string

from dllm_runner.scoring.protocol import Doc, WrittenReply
from dllm_runner.tasks.papers.arithmetic import python_value

_END = "<|endoftext|>"
_ENDS = r"<\|(?:eot_id|endoftext)\|>"
# Where a grid is looked for, in order.
_GRID_PLACES = (
    r"<answer>.*?```([\d\s]+)```",
    rf"<answer>(.*?)(?:</answer>|{_ENDS})",
    rf"</answer>(.*?)(?:{_ENDS}|$)",
    r"(\d{16})\s*</answer>",
    r"\b(\d{16})\b",
)


def gsm8k(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """Takes the first box with a number, else the <answer> block.

    It reads 8,000 as 8, and fails any negative target.
    """
    in_boxes = (number for box in re.findall(r"\\boxed\{(.*?)\}", reply.text) for number in _numbers(box))
    answer = next(in_boxes, "") or "".join(_numbers(_answer_block(reply.text))[-1:])
    target = doc["answer"].rpartition("####")[2].strip().replace(",", "")
    return answer, bool(answer) and not target.startswith("-") and float(answer) == float(target)


def math500(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """Takes the last box, and compares it as text after MATH's own normalisation."""
    answer = _last_box(reply.text) or _answer_block(reply.text)
    return answer, is_equiv(answer, doc["answer"])


def countdown(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """The last box must use each number once, and equal the target. Powers and floor division are accepted."""
    box = _last_box(reply.text)
    expression = (_answer_block(reply.text) or reply.text) if box is None else box
    expression = re.sub(r"\\times|\\cdot", "*", expression.replace(r"\div", "/"))
    if equation := re.search(r"(?<![-+*/()0-9 ])([-+*/()0-9 ]+)=[0-9. ]", expression):
        expression = equation[1]
    value = python_value(expression)
    is_right = (
        value is not None
        and sorted(map(int, re.findall(r"\d+", expression))) == sorted(map(int, doc["input"].split(",")))
        and abs(value - int(doc["output"])) < 1e-5
    )
    return expression.strip(), is_right


def sudoku(reply: WrittenReply, doc: Doc) -> tuple[str, float]:
    """Gives the share of blank cells that equal the stored solution's. A grid of all 4s gets about a quarter."""
    text = reply.text + ("" if reply.is_cut_off else _END)  # The authors keep the end token, which closes an <answer>.
    found = (re.search(place, text, re.DOTALL) for place in _GRID_PLACES)
    grid = next(filter(None, ("".join(match[1].split()) for match in found if match)), "")
    blanks = [cell for cell, given in enumerate(doc["Puzzle"]) if given == "0"]
    return grid, sum(grid[cell : cell + 1] == doc["Solution"][cell] for cell in blanks) / len(blanks)


def _numbers(text: str) -> list[str]:
    """The whole text if Python's `float` accepts it, else the numbers in the text."""
    try:
        float(text)
    except ValueError:
        return re.findall(r"-?\d+\.?\d*", text)
    return [text.strip()]


def _answer_block(reply: str) -> str:
    block = re.search(r"<answer>(.*?)</answer>", reply, re.DOTALL)
    return block[1].strip() if block else ""


def _last_box(reply: str) -> str | None:
    """The content of the last box. Returns the whole reply if it has no box, and None if the box is never closed."""
    if not re.search(r"\\boxed|\\fbox", reply):
        return reply
    box = last_boxed_only_string(reply)
    return box and re.sub(r"\A\\boxed(?: (.*)|\{(.*)\})\Z", r"\1\2", box, flags=re.DOTALL)
