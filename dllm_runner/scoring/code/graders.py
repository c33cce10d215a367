"""Tasks whose own graders run the model's replies as code.

A task's scoring functions, and the functions that they call, are searched for ways of running a reply. Such a task
needs the user's consent. Its grader is then moved into the sandbox, or refused if that is not possible.
"""

import dis
import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS
from dllm_runner.patching import patched
from dllm_runner.scoring.code import builtin
from dllm_runner.scoring.code.sandbox import Sandbox, Tests, Verdict, working_sandbox
from dllm_runner.scoring.code.statements import error_line
from dllm_runner.wording import advice, flag

_SCORING_KEYS = ("process_results", "metric_list", "filter_list", "class")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_GRADER_CPU_SECONDS = 60  # The maths grader allows 10 seconds for each of several attempts.
# The functions of lm-eval that run a reply and return a verdict, each with its file. These can be moved into the
# sandbox.
GRADERS = {
    "check_correctness": "cruxeval/utils.py",
    "math_equal": "score/math/math_grader.py",
    "_evaluate_countdown_final_solution": "longproc/metrics.py",
}
_RUNNERS = {"subprocess", "runpy", "parse_expr", "sympify", "CodeEval"}
_SYMPIFYING = {"simplify", "nsimplify", "N", "S"}  # sympy evaluates a string that is given to these.
_PROLOG_METRIC = "VerifiableRewardsForScalableLogicalReasoning"  # slr_bench's, which is fetched from the Hub.
_PACKAGE = Path(__file__).resolve().parents[2]


@dataclass
class Reach:
    """What the search found in one scoring function, and in the functions that it calls."""

    # Each use of one of GRADERS, as the namespace that holds the function and its name there.
    graders: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    code_eval: bool = False  # Whether it calls our stand-in for code_eval.
    runners: set[str] = field(default_factory=set)  # The names that may run a reply and cannot be confined.
    files: set[Path] = field(default_factory=set)


def confined(
    config: dict[str, Any], kind: str, *, consent: bool, consent_flag: str | None = None
) -> tuple[dict[str, Any], Sandbox | None]:
    """Returns the config with its graders moved into a sandbox of that kind, and the sandbox.

    The sandbox is None if the task runs no replies.
    """
    reaches: dict[Any, Reach] = {}
    scoring = {key: config[key] for key in _SCORING_KEYS if key in config}
    _map_functions(scoring, lambda function: reaches.setdefault(function, reach_of(function)))
    movable = {function for function, reach in reaches.items() if reach.graders or reach.code_eval}
    runners = {name for reach in reaches.values() for name in reach.runners}
    metrics = [entry.get("metric") for entry in config.get("metric_list") or () if isinstance(entry, dict)]
    runners |= {metric for metric in metrics if isinstance(metric, str) and "code_eval" in metric}
    is_own = any(BUILTIN_TASKS not in file.parents for reach in reaches.values() for file in reach.files)
    if config.get("class") in movable or (config.get("unsafe_code") and is_own and not (movable or runners)):
        runners.add("its own code")

    give_consent = f"pass {consent_flag}" if consent_flag else flag("allow_code_execution", True, verb="pass")
    if runners and not (consent and kind == "subprocess"):
        raise UserError(
            f"Its grader can run a reply as code ({', '.join(sorted(runners))}), in a way that the sandbox cannot "
            f"confine. To let it reach your files and the network, {give_consent}{advice('', app=' and')} "
            f"{flag('sandbox', 'subprocess')}."
        )
    if not consent and (movable or config.get("unsafe_code")):
        raise UserError(f"It runs code that the model writes. To allow that, {give_consent}.")
    if not (movable or runners):
        return config | ({"unsafe_code": False} if config.get("unsafe_code") else {}), None

    sandbox = working_sandbox(kind)
    stand_ins = _StandIns(sandbox)
    scoring.pop("class", None)
    moved = _map_functions(scoring, lambda f: stand_ins.around(f, reaches[f]) if f in movable else f)
    return config | moved | {"unsafe_code": True}, sandbox


def _map_functions(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_functions(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_functions(item, change) for item in value]
    return change(value) if callable(value) else value


class _StandIns:
    """Replaces lm-eval's graders with sandboxed ones, for as long as a scoring function runs."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._run = functools.cache(sandbox.run)
        self._failure: Exception | None = None

    def around(self, function: Callable[..., Any], reach: Reach) -> Callable[..., Any]:
        stand_ins = [(namespace, name, self._stand_in(namespace[name])) for namespace, name in reach.graders]

        @functools.wraps(function)
        def score(*arguments: Any, **keywords: Any) -> Any:
            with builtin.PATCHING, ExitStack() as stack:
                if reach.code_eval:
                    stack.enter_context(patched(builtin.CODE_EVAL, passes=self._passes))
                    stack.enter_context(patched(sys.modules, evaluate=builtin.EVALUATE))
                for namespace, name, stand_in in stand_ins:
                    stack.enter_context(patched(namespace, **{name: stand_in}))
                result = function(*arguments, **keywords)
            if self._failure:  # cruxeval catches errors, and would count a failure of the sandbox as a wrong answer.
                raise self._failure
            return result

        return score

    def _passes(self, program: str, tests: str, cpu_seconds: int = Tests.cpu_seconds) -> bool:
        try:
            return self._run(program, Tests(tests, cpu_seconds)).verdict is Verdict.PASSED
        except Exception as error:
            self._failure = error
            raise

    def _stand_in(self, grader: Any) -> Callable[..., bool]:
        if grader.__name__ == "check_correctness":
            return self._check_correctness
        module = Path(inspect.getfile(grader))
        source = module.read_text(encoding="utf-8")

        def inside(*arguments: Any, **keywords: Any) -> bool:
            call = f"{grader.__name__}(*{arguments!r}, **{keywords!r})"
            return self._passes(source, f"assert {call}", _GRADER_CPU_SECONDS)

        def math_equal(answer: Any, target: Any, *arguments: Any, **keywords: Any) -> bool:
            # Importing sympy in the sandbox takes a second, and most answers hold nothing that could be run.
            if answer is None or all(text is None or _NUMBER.fullmatch(str(text)) for text in (answer, target)):
                return grader(answer, target, *arguments, **keywords)
            return answer == target or inside(answer, target, *arguments, **keywords)

        is_maths = grader.__name__ == "math_equal"
        example = ("x+x", "2*x") if is_maths else ([1, 2, 3, 4], 10, "1 + 2 = 3\n3 + 3 = 6\n6 + 4 = 10")
        outcome = self._run(source, Tests(f"assert {grader.__name__}(*{example!r})", _GRADER_CPU_SECONDS))
        if outcome.verdict is not Verdict.PASSED:  # Otherwise every answer would count as wrong.
            raise UserError(f"Its grader, {module}, does not work in the sandbox: {outcome.reason}.")
        return math_equal if is_maths else inside

    def _check_correctness(self, check_program: str, timeout: float = 0) -> bool:
        """cruxeval's program is a function, and then one assertion that holds the reply."""
        program, start, rest = check_program.rpartition("\nassert ")
        return error_line(start + rest) is None and self._passes(program, start + rest)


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
    """The names that a function mentions, with aliases resolved, and the objects that it refers to.

    Graders and calls that cannot be confined are added to `reach`.
    """
    steps = list(_instructions(function.__code__))
    words = {step.argval for step in steps if step.opcode in dis.hasname}
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    reach.runners |= (loaded & {"eval", "exec"}) - function.__globals__.keys()

    places = [(function.__globals__, name) for name in loaded & function.__globals__.keys()]
    for namespace, name in places:  # The list grows during the loop, to follow `package.module.function`.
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
    """Whether the value is one of GRADERS. Its source is compared, so that a copy of the task is recognised too."""
    if not isinstance(value, FunctionType) or value.__name__ not in GRADERS:
        return False
    return inspect.getsource(value) in (BUILTIN_TASKS / GRADERS[value.__name__]).read_text(encoding="utf-8")


def _file(function: FunctionType) -> Path:
    file = Path(function.__code__.co_filename)
    return file.resolve() if file.is_absolute() else file  # Code that has no file has a name such as "<string>".


def _is_task_code(file: Path) -> bool:
    is_library = {"site-packages", "dist-packages"} & set(file.parts) or not file.is_absolute()
    is_python_or_ours = {Path(sysconfig.get_path("stdlib")).resolve(), _PACKAGE} & set(file.parents)
    return BUILTIN_TASKS in file.parents or not (is_library or is_python_or_ours)
