"""Each paper's verdict on model-written replies, beside the sound one."""

from fractions import Fraction

import pytest

from dllm_runner.scoring.protocol import WrittenReply
from dllm_runner.scoring.reading import without_thinking
from dllm_runner.tasks.papers import d1, dream, sound
from dllm_runner.tasks.papers.arithmetic import exact_value, python_value

STORED, OTHER = "1234341221434321", "1234341241232341"
SUDOKU = {"Puzzle": "1234341200000000", "Solution": STORED}


def scores(text, doc, *readers, cut_off=False):
    reply = WrittenReply(text, without_thinking(text), cut_off)
    return tuple(read(reply, doc)[1] for read in readers)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1/0",
        "2+",
        "(1)(2)",
        "()",
        "...",
        "07+1",
        "abs(1)",
        "1 if 1 else 2",
        "99**98**97",
        "(" * 400,
        "-" * 999 + "1",
    ],
    ids=lambda text: text[:16],
)
def test_what_is_not_plain_arithmetic_has_no_value(text):
    assert exact_value(text) is None and python_value(text) is None


def test_only_the_authors_arithmetic_has_powers_floors_and_rounding():
    assert [python_value(text) for text in ("2**3", "7//2", "1/49*49")] == [8, 3, 1 / 49 * 49]
    assert [exact_value(text) for text in ("2**3", "7//2", "1/49*49", "-(1-1.1)")] == [None, None, 1, Fraction(1, 10)]


@pytest.mark.parametrize(
    ("reply", "target", "expected"),
    [
        (r"\boxed{...} \boxed{\$18}", "18", (1, 1)),
        (r"\boxed{8,000}", "8,000", (0, 1)),
        (r"\boxed{8,000}", "8", (1, 0)),
        (r"\boxed{-3}", "-3", (0, 1)),
        (r"<think>\boxed{5}</think> \boxed{18}", "18", (0, 1)),
        ("</reasoning><answer>9 * 2 = 18</answer>", "18", (1, 1)),
        ("", "0", (0, 0)),
    ],
)
def test_d1_gsm8k(reply, target, expected):
    assert scores(reply, {"answer": f"So.\n#### {target}"}, d1.gsm8k, sound.maths) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(r"\boxed{1} so \boxed{\dfrac14}", 1), (r"$\boxed 1/4$", 1), (r"\boxed{0.25}", 0), ("<answer>1/4</answer>", 0)],
)
def test_d1_math500_compares_text(reply, expected):
    assert scores(reply, {"answer": r"\frac{1}{4}"}, d1.math500) == (expected,)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"\boxed{12 \div 3 \times 2}", (1, 1)),
        (r"\boxed{12 / 3 * 2 = 8}", (1, 1)),
        (r"\boxed{8 = 2 × \left(\frac{12}{3}\right)}", (0, 1)),
        (r"\boxed{2(12/3)}", (0, 1)),
        ("</reasoning>\n<answer>\n12 / 3 * 2\n</answer>", (0, 1)),
        ("<answer>\n\\boxed{12 / 3 * 2>", (0, 1)),
        (r"\boxed{12 // 3 * 2}", (1, 0)),
        (r"\boxed{\sqrt{12 / 3 * 2}}", (0, 0)),
        (r"\boxed{2 * 2 * 2}", (0, 0)),
        (r"\boxed{12 - 3 - 2 = 8}", (0, 0)),
        (r"\boxed{12 / 3 * 2}</reasoning><answer>\boxed{8}</answer>", (0, 0)),
        ("", (0, 0)),
    ],
)
def test_d1_countdown(reply, expected):
    assert scores(reply, {"input": "2,3,12", "output": "8"}, d1.countdown, sound.countdown_expression) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<answer>\n{STORED}\n</answer>", (1, 1)),
        (f"<answer>\n{OTHER}", (0.5, 1)),
        ("<answer>```\n1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1\n```</answer>", (1, 1)),
        ("<answer>[[1, 2, 3, 4], [3, 4, 1, 2], [2, 1, 4, 3], [4, 3, 2, 1]]</answer>", (0, 1)),
        (f"<answer>{'4' * 16}</answer>", (0.25, 0)),
        (f"<answer>{STORED}1</answer>", (1, 0)),
        (f"{STORED}</reasoning><answer>1234</answer>", (0, 0)),
        ("<answer>2143432112343412</answer>", (0, 0)),  # A valid grid, with other givens.
        ("", (0, 0)),
    ],
)
def test_d1_sudoku(reply, expected):
    assert scores(reply, SUDOKU, d1.sudoku, sound.sudoku) == expected


def test_a_full_canvas_does_not_close_d1s_answer():
    reply = f"<answer>{STORED[:12]}"
    assert [scores(reply, SUDOKU, d1.sudoku, cut_off=cut_off) for cut_off in (False, True)] == [(0.5,), (0,)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("2+3=5,5*4=20,20-6=14\nInput: 1", (1, 1)),
        (" 2 + 3 = 5, 5*4=20, 20-6=14", (0, 1)),
        ("5*4=20,2+3=5,20-6=14", (1, 0)),  # It uses 5 before it has one.
        ("2-6=-4,3*4=12,12--4=16", (0, 0)),
        ("2*4=8,8+6=14", (0, 0)),
        ("2+3=6,6+4=10,10+6=14", (0, 0)),
        ("2+3 if 1 else 0=5,5*4=20,20-6=14", (0, 0)),
        ("", (0, 0)),
    ],
)
def test_dream_countdown(reply, expected):
    assert scores(reply, {"input": "2,3,4,6,14"}, dream.countdown, sound.countdown_steps) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("1234\n3412\n4123\n23 41\n\nInput", 1), ("1234\n3412\n2341\n4132", 0), (STORED, 0), ("1234\n3412\n2143", 0)],
)
def test_dream_sudoku(reply, expected):
    assert scores(reply, {"input": "1234\n3412\n0000\n0000"}, dream.sudoku) == (expected,)
