import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dllm_runner.scoring.code.sanitiser import sanitise, sanitise_fill
from dllm_runner.scoring.code.statements import error_line
from dllm_runner.scoring.reading import without_thinking
from tests.scoring.code.noise import NOISE, Solution, fence

HEADER = '''from typing import List


def square(x):
    return x * x


def f(xs: List[int]) -> int:
    """The sum of the squares.
    >>> f([1, 2])
    5
    """
'''
BODY = "    total = 0\n    for x in xs:\n        total += square(x)\n    return total\n"
WHOLE = """import functools
from math import prod

POWER = 2

class Term:
    def __init__(self, x):
        self.value = prod([x] * POWER)

@functools.cache
def square(x):
    return Term(x).value

def f(xs):
    return sum(square(x) for x in xs)
"""


def result_of(reply, header=""):
    """What the sanitised program makes of [1, 2, 3]. The replies here are ours, so they need no sandbox."""
    namespace = {}
    exec(sanitise(without_thinking(reply), ["f"], header), namespace)
    return namespace["f"]([1, 2, 3])


@pytest.mark.parametrize("kind", NOISE)
@pytest.mark.parametrize(("header", "rest"), [(HEADER, BODY), ("", WHOLE)], ids=["body", "module"])
def test_noise_changes_neither_a_right_answer_nor_a_wrong_one(kind, header, rest):
    bugged = rest.replace("total = 0", "total = 1").replace("POWER = 2", "POWER = 1")
    assert result_of(NOISE[kind](Solution(header, rest, "f")), header) == 14
    assert result_of(NOISE[kind](Solution(header, bugged, "f")), header) == (15 if header else 6)


@pytest.mark.parametrize(
    "reply",
    [
        BODY.lstrip(),
        " " + BODY.lstrip(),
        "return sum(map(square, xs))",
        "total = sum(map(square, xs))\nreturn total",
        f"Here is the body:\n```python\n{BODY}```\nDone.",
        BODY.rstrip() + "``` That's all.",
        BODY.replace("\n", "\r\n"),
        "    def g(x):\n        return x * x\n    return sum(map(g, xs))",
        "    import math\n    return int(math.fsum(map(square, xs)))",
        "    return sum(map(later, xs))\n\ndef later(x):\n    return x * x\n",
        "    def f(xs):\n        return sum(map(square, xs))",
        " def f(xs):\n    return sum(map(square, xs))",
        "def f(xs):\n    return sum(map(square, xs))",
        "    pass\n\ndef f(xs):\n    return sum(map(square, xs))",
        f"{BODY}\ndef f(xs):\n    total = 0\n    for x in xs:\n        total += 1",
        f"{BODY}    if xs:\n        return min(xs,",
        f'{BODY}\ndef g():\n    """Cut off in a docstr',
        f"    return 0\n<answer>\n{BODY}</answer>",
        f"# A comment first\n{BODY}",
    ],
)
def test_a_reply_is_joined_to_the_header(reply):
    assert result_of(reply, HEADER) == 14


RIGHT = "def f(xs):\n    return sum(x * x for x in xs)\n"
WRONG = "def f(xs):\n    return 0\n"
GUARD = "def f(xs):\n    if not xs:\n        return 0\n"


@pytest.mark.parametrize(
    "reply",
    [
        f"Here you go: {RIGHT}",
        f"{RIGHT.rstrip()}[DONE]\n\nYou are an expert.\n[BEGIN]\n{WRONG}[DONE]",
        f"<think>\n{WRONG}</think>\n{RIGHT}",
        f"<reasoning>\n```python\n{WRONG}```\n</reasoning>\n<answer>\n```python\n{RIGHT}```\n</answer>",
        f"A draft:\n{WRONG}<answer>{RIGHT}",
        f"{RIGHT}<answer>The function above.</answer>",
        f"import math\nN = 3\n{WRONG}<answer>\nN = 14.5\ndef f(xs):\n    return math.floor(N)\n</answer>",
        "def f(xs):\n    return len('<answer>') + len('</think>') - 2",
        f"<code>{RIGHT}</code>",
        f"```python\n{WRONG}```\nThat fails. Here is the corrected version:\n```python\n{RIGHT}```",
        f"{WRONG}\n{RIGHT}",
        "```\ndef f(xs):\n    if not xs:\n        return 0\n```\n"
        "```\ndef f(xs):\n    if not xs:\n        return 0\n    return 14\n```",
        f"```python\ndef f(xs):\n    raise NotImplementedError\n```\n```python\n{RIGHT}```",
        'def f(xs):\n    """Use:\n```python\nf([])\n```\n    """\n    return 11 + len("```")',
        "f = lambda xs: 14",
        f"import functools\n{RIGHT}f = functools.partial(f)",
        "T = {}\nfor i in range(4):\n    T[i] = i * i\ndef f(xs):\n    return sum(T[x] for x in xs)",
        "T = []\ndef fill():\n    T.append(14)\nfill()\ndef f(xs):\n    return T[0]",
        "def fill():\n    global T\n    T = 14\nfill()\ndef f(xs):\n    return T",
        "class C:\n    pass\nC.n = 14\ndef f(xs):\n    return C.n",
        "T = [14]\ndef f(xs):\n    return T[0]\nshown = T[1]",
        "A, B = 2, 7\ndef f(xs):\n    return A * B",
        "try:\n    from nowhere import N\nexcept ImportError:\n    N = 14\ndef f(xs):\n    return N",
        "from math import *\ndef f(xs):\n    return floor(14.5)",
        "import os.path\nimport os\ndef f(xs):\n    return len(os.path.join('a' * 6, 'b' * 7))",
        f"{RIGHT}xs = list(map(int, input().split()))\nx = undefined\nsum = f([1])",
        f"{RIGHT}while True:\n    f([])",
        f"import unittest\n{RIGHT}class T(unittest.TestCase):\n    pass\nunittest.main()",
        "```python\nN = 14\ndef f(xs):\n    return N\n```\nFor instance:\n```python\nN = 3\nf([])\n```",
        "N = 14\ndef f(xs):\n    return N\n\nN: int\nOutput: 14",
        "def f(xs):\n    if (len(xs) > 0 and\nxs[0] == 1):\n        return 14\n    return 0",
        "def f(xs):\n    return len('ab' * 7)  # déjà vu \ud83d",
    ],
)
def test_the_entry_point_keeps_what_it_needs_and_no_more(reply):
    assert result_of(reply) == 14


@pytest.mark.parametrize(
    "reply",
    [
        f"A first attempt:\n{fence(WRONG)}\nThat is the wrong end. Here is the correct solution:\n{fence(RIGHT)}\n",
        f"{fence(WRONG)}\nNein, so:\n{fence(RIGHT)}",
        f"{fence(WRONG)}\n{fence(RIGHT)}",
        f"{fence(RIGHT)}\n{fence(WRONG)}\nThe first was right after all:\n{fence(RIGHT)}",
        f"{fence(RIGHT.rstrip() + ' + 1')}\nOne too many:\n{fence(RIGHT)}",
        f"{fence(WRONG)}\nOr:\n```python\n{RIGHT}\nThat is all.\nIt has no closing fence.",
        f"{fence('f = lambda xs: 0')}\nOr:\n{fence('f = lambda xs: 14')}",
        "\nOr:\n".join(fence(f"T = []\nT.append({n})\ndef f(xs):\n    return T[0]") for n in (0, 14)),
        "\nOr:\n".join(fence(f"N = {n}\ndef g{n}():\n    return N\ndef f(xs):\n    return g{n}()") for n in (0, 14)),
        # The last is not finished, or is no version.
        f"{fence(RIGHT)}\nThe corrected version:\n```python\n{WRONG}",
        f"{fence(RIGHT)}\nThe corrected version:\n```python\n{WRONG}    for x in (",
        f"{fence(RIGHT)}\nIts signature:\n" + fence("def f(xs):\n    ..."),
        fence(f"{GUARD}    return 14") + f"\nIt opens with a guard:\n{fence(GUARD)}",
        f"{RIGHT}\nWithout fences, a base model runs on.\n{WRONG}\nAnd on.\nAnd on.",
    ],
)
def test_the_last_finished_fenced_version_counts(reply):
    assert result_of(reply) == 14


def test_future_imports_come_before_the_header():
    reply = "from __future__ import annotations\ndef f(xs: Missing):\n    return 14"
    assert result_of(reply, HEADER) == 14


def test_a_raised_recursion_limit_and_names_for_the_tests_are_kept():
    program = sanitise(
        f"import sys, os\nimport math\nimport re\nsys.setrecursionlimit(5000)\n{RIGHT}", ["f"], "", ["math"]
    )
    assert program == f"import sys, os\n\nimport math\n\nsys.setrecursionlimit(5000)\n\n{RIGHT}"


@pytest.mark.parametrize("header", ["", HEADER])
@pytest.mark.parametrize(
    "reply",
    ["", "I cannot help with that.", "Sorry", "```python\n```", RIGHT.replace("f(", "g("), RIGHT.replace("):", ")")],
)
def test_a_reply_without_the_entry_point_gives_nothing(reply, header):
    assert sanitise(reply, ["f"], header) == ""


@pytest.mark.parametrize(("header", "opening"), [("", "def f(xs):\n"), (HEADER, "")])
def test_an_error_inside_the_function_is_not_cut_away(header, opening):
    reply = f"{opening}    if xs:\n        return 14\n    n = = 1\n    return n\n"
    program = sanitise(reply, ["f"], header)
    assert program.split("\n")[error_line(program)] == "    n = = 1"


def test_a_missing_import_is_not_supplied():
    with pytest.raises(NameError, match="math"):
        result_of("def f(xs):\n    return math.floor(14.5)")


PIECES = [*WHOLE.split("\n"), *BODY.split("\n"), "```", "```python", '"""', "(", "\\", "\0", "\f", "\t", "Note: def g("]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=25), st.sampled_from(["", HEADER]))
@pytest.mark.slow
def test_no_word_is_ever_added(lines, header):
    reply = "\n".join(lines)
    source = f"{header}\n{reply}".replace("\0", "")
    assert all(word in source for word in sanitise(reply, ["f"], header).split())


@pytest.mark.parametrize(
    ("fill", "single_line", "middle"),
    [
        ("    y = x", True, "    y = x\n"),
        ("\n    y = x\n    y = 0\n", True, "    y = x\n"),
        ("```python\n    y = x\n```", True, "    y = x\n"),
        ("    y = x\n    y += 1", False, "    y = x\n    y += 1\n"),
        ("    y = x\n    y += 1\nThat is it.", False, "    y = x\n    y += 1\n"),
    ],
)
def test_a_fill_loses_what_spills_over(fill, single_line, middle):
    prefix, suffix = "def f(x):\n", "    return y\n"
    assert sanitise_fill(fill, prefix, suffix, single_line=single_line) == prefix + middle + suffix
