"""The ways in which models wrap a right answer, as functions from a solution to a reply."""

import ast
import re
import textwrap
from typing import NamedTuple


class Solution(NamedTuple):
    header: str  # what the prompt gave
    rest: str
    entry_point: str

    @property
    def code(self):
        return (self.header + self.rest).replace("\r\n", "\n").strip("\n").rstrip()


BEFORE = "Sure! Here's a function that solves the problem (it's short):\n\n"
AFTER = "\n\nThis works as follows:\n1. We read the input.\n2. We return the result.\n\nOutput: True\nThat's it!"


def fence(code):
    return f"```python\n{code}\n```"


def example(solution):
    return f"result = {solution.entry_point}(my_input)\nprint(result)\nassert {solution.entry_point}() == 1"


def signature(solution):
    if solution.header:
        return solution.header.strip("\n")
    line = re.search(rf"^def {solution.entry_point} *\(.*", solution.code, re.MULTILINE)[0]
    return f'{line}\n    """Solves the problem."""'


def split_over_blocks(solution):
    """Imports and helpers in one block, and the last statement in another."""
    lines = solution.code.split("\n")
    last = ast.parse(solution.code).body[-1]
    start = min(node.lineno for node in [last, *getattr(last, "decorator_list", [])]) - 1
    helpers, main = "\n".join(lines[:start]), "\n".join(lines[start:])
    return f"First, what we need:\n{fence(helpers)}\nThen the rest:\n{fence(main)}{AFTER}"


def body_indent(solution):
    return re.match(r"\s*", solution.code.split("\n")[ast.parse(solution.code).body[-1].body[-1].lineno - 1])[0]


def cut_off_inside(solution):
    """A further statement of the last definition, which the canvas ends in."""
    is_definition = isinstance(ast.parse(solution.code).body[-1], ast.FunctionDef | ast.ClassDef)
    return f"```python\n{solution.code}\n{body_indent(solution) if is_definition else ''}print(sorted([1, 2,"


NOISE = {
    "none": lambda s: s.rest,
    "prose before and after": lambda s: BEFORE + fence(s.code) + AFTER,
    "no fences": lambda s: BEFORE + s.code + AFTER,
    "no closing fence": lambda s: f"{BEFORE}```python\n{s.code}{AFTER}",
    "no opening fence": lambda s: f"{s.rest.rstrip()}\n```{AFTER}",
    "doubled fences": lambda s: BEFORE + fence(fence(s.code)) + AFTER,
    "fences on the code's lines": lambda s: f"Here: ```python {s.code}``` Done.",
    "indented in a list": lambda s: f"1. The code:\n\n{textwrap.indent(fence(s.code), '   ')}\n\n2. Run it.",
    "several blocks": split_over_blocks,
    "a block of usage": lambda s: (
        f"{fence(s.code)}\nUse it so:\n"
        + fence(f"from solution import {s.entry_point}\nimport missing_package\n{example(s)}")
        + "\n```bash\npython solution.py\n```"
    ),
    "repeated header": lambda s: f"{fence(signature(s))}\nHere it is in full:\n{fence(s.code)}",
    "example calls": lambda s: f"{s.rest.rstrip()}\n\n{example(s)}\n\nif __name__ == '__main__':\n    main()",
    "cut-off statement after": lambda s: f"{s.rest.rstrip()}\n\nprint({s.entry_point}([1, 2,",
    "cut-off statement inside": cut_off_inside,
    "cut-off second copy": lambda s: f"{s.code}\n\n{s.code[: len(s.code) * 9 // 10]}",
}
