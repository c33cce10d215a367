"""A programming problem, the functions that build one from each public data set, and the pass@k estimator."""

import math
import re
from dataclasses import dataclass, replace

from dllm_runner.scoring.code.sandbox import Tests
from dllm_runner.scoring.code.sanitiser import sanitise, sanitise_fill
from dllm_runner.scoring.code.statements import error_line, global_names
from dllm_runner.scoring.protocol import Doc

USUAL_KS = (10, 100)  # Papers give pass@k at these, beside pass@1.

# The slowest reference solution needs about a third of this for EvalPlus's hundreds of inputs.
_EXTENDED_CPU_SECONDS = 60

# Faults in the published plain-Python form of EvalPlus's tests, each with the check that EvalPlus itself makes.
_CORRECTIONS = {
    # HumanEval/32 has the arguments swapped, and so fails every solution.
    "assert _poly(*candidate(*inp), inp) <= 0.0001": "assert abs(_poly(*inp, candidate(*inp))) <= 0.0001",
    # Mbpp/737, 787 and 794 compare but never assert, and so pass every solution.
    "        exact_match = exp == (out is not None)\n": (
        "        exact_match = exp == (out is not None)\n    assert exact_match\n"
    ),
}


@dataclass(frozen=True)
class Problem:
    task_id: str
    tests: Tests
    extended_tests: Tests | None = None  # EvalPlus's further tests. They run only if `tests` passed.
    entry_point: str = ""  # If empty, the entry points are the names that the tests use.
    header: str = ""  # Code that the prompt gives.
    suffix: str | None = None  # Infilling only: the code after the gap.
    single_line: bool = False

    def program_in(self, reply: str) -> str:
        """The sanitised program in a reply. Empty if the reply holds none."""
        if self.suffix is not None:
            return sanitise_fill(reply, self.header, self.suffix, single_line=self.single_line)
        return sanitise(reply, self._entry_points(), self.header, also_keep=self._names_in_tests())

    def _entry_points(self) -> frozenset[str]:
        return frozenset([self.entry_point]) if self.entry_point else self._names_in_tests()

    def _names_in_tests(self) -> frozenset[str]:
        if error_line(self.tests.code) is not None:  # The sandbox reports it.
            return frozenset(re.findall(r"\w+", self.tests.code))
        binds, uses = global_names(self.tests.code)
        return uses - binds


def humaneval(doc: Doc) -> Problem:
    tests = Tests(f"{doc['test']}\ncheck({doc['entry_point']})")
    problem = Problem(doc["task_id"], tests, entry_point=doc["entry_point"], header=doc["prompt"])
    if "suffix" not in doc:
        return problem
    return replace(problem, suffix=doc["suffix"], single_line=doc["task_id"].startswith("SingleLine"))


def humaneval_plus(doc: Doc, original: Doc) -> Problem:
    """HumanEval+ does not mark its base tests, so they are taken from the `original` HumanEval document."""
    return replace(humaneval(doc), tests=humaneval(original).tests, extended_tests=_extended(humaneval(doc).tests.code))


def mbpp(doc: Doc) -> Problem:
    """For MBPP, its sanitised subset, and MBPP+. Only MBPP+ has the column `test`, which holds the extended tests."""
    lines = [*(doc.get("test_imports") or []), doc.get("test_setup_code") or "", *doc["test_list"]]
    extended = _extended(doc["test"]) if "test" in doc else None
    return Problem(f"Mbpp/{doc['task_id']}", Tests("\n".join(lines)), extended)


def _extended(code: str) -> Tests:
    for fault, correction in _CORRECTIONS.items():
        code = code.replace(fault, correction)
    # These tests have globals such as `exp`, which must not replace a solution's `from math import exp`.
    return Tests(code, cpu_seconds=_EXTENDED_CPU_SECONDS, own_globals=True)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples include one that passed: the unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
