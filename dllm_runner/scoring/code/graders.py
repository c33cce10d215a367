"""Tasks whose own graders run replies: each needs consent, and is either moved into the sandbox or refused."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS
from dllm_runner.patching import patched
from dllm_runner.scoring.code import builtin
from dllm_runner.scoring.code.sandbox import Sandbox, Tests, Verdict, working_sandbox
from dllm_runner.scoring.code.search import Reach, reach_of
from dllm_runner.scoring.code.statements import error_line

_SCORING_KEYS = ("process_results", "metric_list", "filter_list", "class")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_GRADER_CPU_SECONDS = 60  # The maths grader gives itself 10 for each of several attempts.


def confined(
    config: dict[str, Any], kind: str, *, consent: bool, consent_flag: str = "--allow-code-execution"
) -> tuple[dict[str, Any], Sandbox | None]:
    """The config with its graders in a sandbox of that kind, and the sandbox; None where it needs none."""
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

    if runners and not (consent and kind == "subprocess"):
        raise UserError(
            f"Its grader can run a reply as code ({', '.join(sorted(runners))}), in a way that the sandbox cannot "
            f"confine. To let it reach your files and the network, pass {consent_flag} --sandbox subprocess."
        )
    if not consent and (movable or config.get("unsafe_code")):
        raise UserError(f"It runs code that the model writes. To allow that, pass {consent_flag}.")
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
    """What takes the place of lm-eval's graders while a scoring function runs."""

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
            if self._failure:  # cruxeval would count it as a wrong answer.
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
        if outcome.verdict is not Verdict.PASSED:  # Every answer would then count as wrong.
            raise UserError(f"Its grader, {module}, does not work in the sandbox: {outcome.reason}.")
        return math_equal if is_maths else inside

    def _check_correctness(self, check_program: str, timeout: float = 0) -> bool:
        """cruxeval's program is a function, and then one assertion that holds the reply."""
        program, start, rest = check_program.rpartition("\nassert ")
        return error_line(start + rest) is None and self._passes(program, start + rest)
