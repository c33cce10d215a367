"""Completes a user's tests with calls of the test functions that they define but never call."""

import ast
import functools
import re

from dllm_runner.errors import UserError
from dllm_runner.scoring.code.inside_tests import called_name
from dllm_runner.scoring.code.statements import error_line, parse

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_CHECKING = re.compile(r"assert|raises|check|fail|exit|verify|expect", re.IGNORECASE)
_RUNNER = re.compile(r"test|check|main$|run", re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def missing_calls(tests: str, entry_point: str) -> str:
    """The Python source to run after the tests. Refuses tests that could never fail, or that cannot be called."""
    if (line := error_line(tests)) is not None:
        raise UserError(f"The task's tests are not valid Python, at line {line + 1} of {tests[:100]!r}. Correct them.")
    tree = parse(tests)
    if _checks_nothing(tree):
        raise UserError(f"The tests {tests[:100]!r} cannot fail on a wrong answer. Use `assert`, and do not catch it.")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    statements = [part for node in tree.body for part in (node.body if isinstance(node, ast.If) else [node])]
    calls = []
    for node in statements:
        if isinstance(node, _Function) and node.name not in used:
            calls += _call_of(node, node.name, _required(node), entry_point)
        elif isinstance(node, ast.ClassDef) and node.name.startswith("Test") and node.name not in used:
            calls += [] if node.bases else _method_calls(node, entry_point)  # unittest runs a class with a base.
    if repeated := next((call for call in calls if calls.count(call) > 1 and call.endswith("()")), None):
        raise UserError(f"The tests define {repeated} twice, so the first would never run. Rename one.")
    return "\n".join(calls)


def _method_calls(tests: ast.ClassDef, entry_point: str) -> list[str]:
    """The calls of a plain class's test methods, as pytest would make them."""
    methods = {node.name: node for node in tests.body if isinstance(node, _Function)}
    if fixture := next((name for name in methods if name.startswith("setup")), None):
        raise UserError(f"Only pytest would call {tests.name}.{fixture}. Use a unittest.TestCase with setUp.")
    return [
        call
        for name, method in methods.items()
        if name.startswith("test")
        for call in _call_of(method, f"{tests.name}().{name}", _required(method)[1:], entry_point)
    ]


def _call_of(function: _Function, name: str, parameters: list[str], entry_point: str) -> list[str]:
    """A list with the call of a test function. The list is empty if the function is only a helper."""
    parts = list(ast.walk(function))
    asserts = any(map(_is_check, parts))
    if not (asserts or _RUNNER.match(function.name)):
        return []
    called = {called_name(part) for part in parts if isinstance(part, ast.Call)}
    takes_program = len(parameters) == 1 and (name == "check" or parameters[0] in {*called, "candidate"})
    if takes_program and not entry_point:
        raise UserError(f"The tests never call {name}. Set metadata.code.entry_point, and it gets that function.")
    if parameters and not takes_program:
        if function.name.startswith("test"):
            raise UserError(f"The tests never call {name}, which needs {', '.join(parameters)}. Add the calls to them.")
        return []
    call = f"{name}({entry_point if parameters else ''})"
    return [f"__import__('asyncio').run({call})" if isinstance(function, ast.AsyncFunctionDef) else call]


def _required(function: _Function) -> list[str]:
    names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
    return names[: len(names) - len(function.args.defaults)]


def _is_check(node: ast.AST) -> bool:
    is_call = isinstance(node, ast.Call) and _CHECKING.search(called_name(node)) is not None
    return is_call or isinstance(node, ast.Assert | ast.Raise)


def _checks_nothing(tree: ast.Module) -> bool:
    """Whether the tests cannot fail, as with `print(f(1) == 2)`.

    A bare call counts as a check that nothing is raised.
    """
    parts = list(ast.walk(tree))
    tries = [part for part in parts if isinstance(part, ast.Try) and any(map(_catches_assertions, part.handlers))]
    caught = {part for node in tries for statement in node.body for part in ast.walk(statement)}
    if any(_is_check(part) and part not in caught for part in parts):
        return False
    compares = any(isinstance(part, ast.Compare | ast.Assert) and "__main__" not in ast.dump(part) for part in parts)
    calls = {called_name(part) for part in parts if isinstance(part, ast.Call)}
    return compares or not calls or "testmod" in calls


def _catches_assertions(handler: ast.ExceptHandler) -> bool:
    return not handler.type or bool(re.search(r"\b(?:AssertionError|(?:Base)?Exception)\b", ast.unparse(handler.type)))
