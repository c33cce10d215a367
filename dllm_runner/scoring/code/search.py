"""Searches a task's scoring functions, and the task's code that they call, for ways of running a reply."""

import dis
import functools
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dllm_runner.lm_eval_internals import BUILTIN_TASKS
from dllm_runner.scoring.code import builtin

# lm-eval's functions that run a reply and return a verdict, by their files. The sandbox can stand in for these.
GRADERS = {
    "check_correctness": "cruxeval/utils.py",
    "math_equal": "score/math/math_grader.py",
    "_evaluate_countdown_final_solution": "longproc/metrics.py",
}
_RUNNERS = {"subprocess", "runpy", "parse_expr", "sympify", "CodeEval"}
_SYMPIFYING = {"simplify", "nsimplify", "N", "S"}  # sympy evaluates a string that is given to these.
_PROLOG_METRIC = "VerifiableRewardsForScalableLogicalReasoning"  # slr_bench's, which is fetched from the Hub.
_PACKAGE = Path(__file__).parents[2]


@dataclass
class Reach:
    """What one scoring function leads to."""

    graders: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # Each as a namespace, and its name there.
    code_eval: bool = False  # Through our stand-in.
    runners: set[str] = field(default_factory=set)  # What may run a reply, and cannot be confined.
    files: set[Path] = field(default_factory=set)


def reach_of(scoring: Callable[..., Any]) -> Reach:
    reach, names = Reach(), set()
    pending, seen = [f for f in _functions_in(scoring) if _PACKAGE not in _file(f).parents], set()
    while pending:
        if (function := pending.pop()) in seen:
            continue
        seen.add(function)
        reach.files.add(_file(function))
        mentioned, values = _read(function, reach)
        names |= mentioned
        pending += (
            callee
            for value in values
            for callee in _functions_in(value)
            if callee.__globals__ is function.__globals__ or _is_task_code(_file(callee))
        )
    reach.runners |= names & _RUNNERS
    if "sympy" in names and "parse_latex" not in names:
        reach.runners |= names & _SYMPIFYING
    if any(file.is_file() and _PROLOG_METRIC.encode() in file.read_bytes() for file in reach.files):
        reach.runners.add("swipl")
    return reach


def _read(function: FunctionType, reach: Reach) -> tuple[set[str], list[Any]]:
    """The names that a function mentions, aliases resolved, and the objects that it refers to."""
    steps = list(_instructions(function.__code__))
    words = {step.argval for step in steps if step.opcode in dis.hasname}
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    reach.runners |= (loaded & {"eval", "exec"}) - function.__globals__.keys()

    places = [(function.__globals__, name) for name in loaded & function.__globals__.keys()]
    for namespace, name in places:  # It grows, for `package.module.function`.
        if isinstance(module := namespace[name], ModuleType):
            known = {word for other, word in places if other is vars(module)}
            places += [(vars(module), word) for word in (words & vars(module).keys()) - known]
    values = list(inspect.getclosurevars(function).nonlocals.values())
    for namespace, name in places:
        if _is_grader(namespace[name]):
            reach.graders.append((namespace, name))
        else:
            values.append(namespace[name])
    imported = {step.argval for step in steps if step.opname == "IMPORT_FROM"}
    reach.runners |= imported & GRADERS.keys()

    origins = {part for value in values for part in _origin(value)}
    names = {part for word in words for part in word.split(".")} | origins
    if names & {"os", "posix"}:
        reach.runners |= names & {"system", "popen"}
    asks_for_it = any(step.argval == "code_eval" for step in steps if step.opname == "LOAD_CONST")
    if asks_for_it and "evaluate" in origins:
        reach.runners.add("code_eval")
    has_stand_in = "evaluate" in words or any(value is builtin.EVALUATE.load for value in values)
    reach.code_eval |= (asks_for_it and has_stand_in) or any(value is builtin.CODE_EVAL for value in values)
    return names, values


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _origin(value: Any) -> tuple[str, ...]:
    """The package that an object comes from, and its own name or its class's."""
    if isinstance(value, ModuleType):
        return (value.__name__.partition(".")[0],)
    named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return str(getattr(named, "__module__", "")).partition(".")[0], getattr(named, "__name__", "")


def _functions_in(value: Any) -> list[FunctionType]:
    """The plain functions behind a function, a partial, a decorated function, a class, an instance or a table."""
    if isinstance(value, functools.partial):
        return [f for part in (value.func, *value.args, *value.keywords.values()) for f in _functions_in(part)]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [f for item in items if callable(item) for f in _functions_in(item)]
    if inspect.isroutine(value):
        functions = [getattr(value, "__func__", value), inspect.unwrap(value)]
    else:
        members = vars(value if inspect.isclass(value) else type(value)).values()
        functions = [getattr(member, "__func__", member) for member in members]
    return [function for function in functions if isinstance(function, FunctionType)]


def _is_grader(value: Any) -> bool:
    """By its text, so that a copy of the task counts too."""
    if not isinstance(value, FunctionType) or value.__name__ not in GRADERS:
        return False
    return inspect.getsource(value) in (BUILTIN_TASKS / GRADERS[value.__name__]).read_text(encoding="utf-8")


def _file(function: FunctionType) -> Path:
    return Path(function.__code__.co_filename)


def _is_task_code(file: Path) -> bool:
    is_library = {"site-packages", "dist-packages"} & set(file.parts) or not file.is_absolute()
    is_python_or_ours = {Path(sysconfig.get_path("stdlib")), _PACKAGE} & set(file.parents)
    return BUILTIN_TASKS in file.parents or not (is_library or is_python_or_ours)
