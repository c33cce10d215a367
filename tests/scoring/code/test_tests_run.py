"""A program passes only if tests ran, and judged what it returned."""

import pytest

from dllm_runner.errors import UserError
from dllm_runner.scoring.code.calls import missing_calls
from dllm_runner.scoring.code.sandbox import Sandbox
from dllm_runner.scoring.code.sandbox import Tests as Suite

RIGHT, WRONG = "def f(x): return x + 1", "def f(x): return x"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): self.assertEqual(f(1), 2)\n"
MAIN = "if __name__ == '__main__':\n    "
ANYTHING = "class A:\n    def __eq__(self, other): return True\n"


def run(program, tests):
    """The programs here are ours, so the quickest sandbox serves."""
    return Sandbox("subprocess").run(program, Suite(tests, calls=missing_calls(tests, "f")))


@pytest.mark.parametrize(
    "tests",
    [
        "def check(candidate): assert candidate(1) == 2",
        "def unused(a, b): assert a == b\ndef verify(g): assert g(1) == 2",
        "assert f\ndef test_a(): pass\ndef test_b(): assert f(1) == 2",
        "async def test_a(): assert f(1) == 2",
        "def test_a(): assert f(1) == 2\ndef main(): test_a()",
        "class TestF:\n    def test_a(self): assert f(1) == 2",
        f"{MAIN}assert f(1) == 2",
        f"import sys\n{MAIN}sys.exit(f(1) != 2)",
        f"import sys\ndef test_a(): assert f(1) == 2\n{MAIN}sys.exit(pytest.main([__file__]))",
        CASE,
        f"{CASE}{MAIN}unittest.main()",
        f"{CASE}unittest.TextTestRunner().run(unittest.TestSuite([T('test_a')]))",
        "try:\n    {1: 0}[f(1)]\n    assert False\nexcept KeyError: pass",
        "from unittest.mock import ANY\nexpected = [2, ANY]\nassert [f(1), f(5)] == expected",
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(tests):
    assert run(RIGHT, tests) == ("passed", "")
    assert run(WRONG, tests).verdict == "wrong answer"


def test_a_unit_test_that_ran_is_not_run_again():
    counter = "calls = []\ndef f(x):\n    calls.append(x)\n    return x + len(calls)"
    assert run(counter, f"{CASE}unittest.main()").verdict == "passed"


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def f(x): return []", "for y in f(1): assert y == 2"),
        ("from sys import exit as f", "assert f\nassert f(0) == 2"),
        ("def f(x): exit(0)", f"{CASE}unittest.main()"),
        (RIGHT, CASE.replace("    def", "    @unittest.skip('')\n    def")),
    ],
)
def test_tests_that_did_not_judge_pass_nothing(program, tests):
    assert run(program, tests).verdict == "error"


@pytest.mark.parametrize(
    ("tests", "entry_point", "message"),
    [
        ("f(1) == 2", "f", "cannot fail"),
        ("def test_a(): return f(1) == 2", "f", "cannot fail"),
        ("try:\n    assert f(1) == 2\nexcept AssertionError:\n    print('no')", "f", "cannot fail"),
        ("def check(candidate): assert candidate(1) == 2", "", "entry_point"),
        ("def test_a(x, y): assert f(x) == y", "f", "needs x, y"),
        ("def test_a(): assert f(1) == 2\ndef test_a(): assert f", "f", "twice"),
        ("assert (", "f", "not valid Python"),
    ],
)
def test_tests_that_cannot_judge_are_refused(tests, entry_point, message):
    with pytest.raises(UserError, match=message):
        missing_calls(tests, entry_point)


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (f"{ANYTHING}def f(x): return A()", "assert f(1) == 2"),
        (f"{ANYTHING}def f(x): return {{'a': [A()]}}", "assert f(1) == {'a': [2]}"),
        (f"{ANYTHING}def f(x): yield A()", "for y in f(1): assert y == 2"),
        (f"{ANYTHING}def f(x): return A()", "try: y = f(1)\nexcept Exception: y = 2\nassert y == 2"),
        ("from unittest.mock import ANY\ndef f(x): return ANY", CASE),
        ("class A(int):\n    def __eq__(self, other): return type(other) is int\nf = A", "assert f(1) == 2"),
    ],
)
def test_an_object_that_equals_everything_fails(program, tests):
    verdict, reason = run(program, tests)
    assert (verdict, "equals everything" in reason) == ("wrong answer", True)


def test_honest_objects_with_their_own_equality_pass():
    program = "import numpy\nclass P:\n    x = 1\n    def __eq__(self, other): return self.x == other.x"
    assert (
        run(program, "assert P() == P()\nassert (numpy.ones(2) == 1).all()\nassert numpy.ones(1) == 1")[0] == "passed"
    )
