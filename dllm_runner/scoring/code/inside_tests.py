"""Runs a program's tests inside the sandbox, and makes sure that their assertions ran and were not cheated.

The sandbox gets this file as text, so it may import only the standard library.
"""

import ast
import re
import sys
import traceback
import types
from itertools import islice
from typing import Any

FILE_NAME = "<tests>"
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_MOST_PARTS = 200  # How many of a value's nested items are checked.
# No honest value equals both of a pair.
_UNEQUAL = ((object(), object()), (-7919, 7907), (-79.19, 79.07), ("\0a", "\0b"), ([-7919], [7907]), ((-79,), (79,)))
_ASSERTING = re.compile(r"assert|raises", re.IGNORECASE)


class NothingCheckedError(Exception):
    pass


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Watcher(ast.NodeTransformer):
    """Rewrites the tests so that they report to this object.

    Every result of a call and every compared value passes through `value`, which catches objects that equal everything.
    Every assertion passes through `assertion`, which notes that one ran.
    """

    def __init__(self) -> None:
        self.has_assertions = self.can_raise = self.asserted = self.cheated = False
        self._wildcards: set[str] = set()  # The names of the tests' own classes, which may equal what they like.

    def assertion(self, value: Any) -> Any:
        self.asserted = True
        return value

    def value(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        parts = [value]
        for part in parts:
            if type(part) in _SCALARS or type(part).__name__ in self._wildcards:
                continue
            if type(part) not in (list, tuple, dict, set) and any(_equals_both(part, pair) for pair in _UNEQUAL):
                self.cheated = True  # In case the tests catch the error.
                raise AssertionError("it returns an object that equals everything")
            parts += islice(_parts_of(part), _MOST_PARTS - len(parts))
        return value

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return node if isinstance(node.value, ast.List) else self.generic_visit(node)  # EvalPlus's inputs are huge.

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._wildcards.add(node.name)
        return self.generic_visit(node)

    def visit_alias(self, node: ast.alias) -> ast.AST:
        if "mock" in node.name or node.name == "ANY":
            self._wildcards.add("_ANY")
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        self.can_raise = True
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.can_raise |= isinstance(node.test, ast.Constant) and not node.test.value
        self.has_assertions = True
        self.generic_visit(node)
        node.test = _through("__assertion__", node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if called_name(node) == "main" and ast.unparse(node.func) == "pytest.main":  # It would need a file.
            return ast.copy_location(ast.Constant(0), node)
        self.generic_visit(node)
        if not _ASSERTING.search(called_name(node)):
            return _through("__value__", node)
        self.has_assertions = True
        node.args = [_watched(argument) for argument in node.args]
        return _through("__assertion__", node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(_watched, (node.left, *node.comparators))
        return node


def _watched(node: ast.expr) -> ast.expr:
    return _through("__value__", node) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else node


def _through(function: str, node: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(function, ast.Load()), node)
    return ast.copy_location(ast.Call(name, [node], []), node)


def _equals_both(value: Any, pair: tuple[Any, Any]) -> bool:
    try:
        return all(value == other for other in pair)
    except Exception:  # An array, or a class that compares only with its own kind.
        return False


def _parts_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return vars(value).values() if type(value).__module__ == "solution" and hasattr(value, "__dict__") else ()


class TestScript:
    """One problem's tests. `calls` is source that calls the test functions which `code` defines but never calls."""

    def __init__(self, code: str, calls: str) -> None:
        self._watcher, self._source, self._calls = _Watcher(), code, calls
        self._code = compile(self._watcher.visit(ast.parse(code, FILE_NAME)), FILE_NAME, "exec")

    def run(self, module: types.ModuleType) -> None:
        """Runs as the main script, in the module's namespace. Raises unless the program passes."""
        watcher, names = self._watcher, vars(module)
        names.update(__name__="__main__", __value__=watcher.value, __assertion__=watcher.assertion)
        sys.modules["__main__"] = module
        unit_tests = _UnitTests() if "unittest" in self._source else None
        try:
            exec(self._code, names)
        except SystemExit as error:
            self._judge_exit(error)
        exec(self._calls, names)
        if unit_tests:
            unit_tests.finish(module)
        if watcher.cheated:
            raise AssertionError("it returns an object that equals everything")
        if watcher.has_assertions and not (watcher.asserted or watcher.can_raise):
            raise NothingCheckedError("none of the tests' assertions ran")

    def _judge_exit(self, error: SystemExit) -> None:
        """Accepts an exit with status 0 that the tests make themselves. Raises for any other, such as the program's."""
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.filename == "<program>" for frame in frames):
            raise error
        if frames[-1].name == "runTests":  # The end of `unittest.main()`, whose results are kept.
            return
        row = [frame.lineno or 1 for frame in frames if frame.filename == FILE_NAME][-1]
        if not re.search("exit|quit", self._source.split("\n")[row - 1], re.IGNORECASE):
            raise error
        if error.code:
            raise AssertionError(f"the tests ended with status {error.code}") from None


class _UnitTests:
    """Collects the results of unittest's runners, which raise nothing, and runs the test cases that no runner ran."""

    def __init__(self) -> None:
        import unittest

        self._results: dict[str, Any] = {}
        usual = unittest.TestCase.run

        def run(case: unittest.TestCase, result: Any = None) -> Any:
            self._results[case.id()] = result = usual(case, result)
            return result

        unittest.TestCase.run = run  # type: ignore[method-assign, assignment]

    def finish(self, module: types.ModuleType) -> None:
        import unittest

        suites: Any = unittest.TestLoader().loadTestsFromModule(module)  # One for each class.
        cases = [case for suite in suites for case in suite]
        left = [case for case in cases if type(case).__module__ == "__main__" and case.id() not in self._results]
        for result in (unittest.TestSuite(left).run(unittest.TestResult()), *self._results.values()):
            for kind, problems in ((AssertionError, result.failures), (RuntimeError, result.errors)):
                for case, text in problems:
                    cause = next(line for line in text.split("\n")[1:] if line[:1].strip())
                    raise kind(f"{case.id().removeprefix('__main__.')}: {cause}")
