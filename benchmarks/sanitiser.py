"""How many reference solutions survive each kind of noise, beside EvalPlus's sanitiser.

    pip install --no-deps evalplus==0.3.1 appdirs tempdir wget termcolor
    python -m benchmarks.sanitiser DATA_DIR [--sets humaneval mbpp]

Each solution also gets a bug, which must still fail under every kind of noise.
"""

import argparse
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets

from dllm_runner.scoring.code import problems
from dllm_runner.scoring.code.problems import Problem
from dllm_runner.scoring.code.sandbox import Tests, Verdict, working_sandbox
from tests.scoring.code.noise import NOISE, Solution

SETS = {
    "humaneval": ("openai/openai_humaneval", None),
    "mbpp": ("google-research-datasets/mbpp", "full"),
    "humaneval_plus": ("evalplus/humanevalplus", None),
    "mbpp_plus": ("evalplus/mbppplus", None),
}
BUGS = [("==", "!="), (" < ", " > "), (" + ", " - "), ("True", "False"), (r"return\b ?", "return None and ")]
_sandbox = functools.cache(lambda: working_sandbox("auto"))


def references(data_dir: Path, name: str) -> Iterator[tuple[Problem, Solution]]:
    def load(name: str) -> datasets.Dataset:
        path, config = SETS[name]
        return datasets.load_dataset(str(data_dir / path), config, split="test")

    originals = {doc["task_id"]: doc for doc in load("humaneval")}
    for doc in load(name):
        if name.startswith("mbpp"):
            defined = re.findall(r"^def (\w+)", doc["code"], re.MULTILINE)
            entry_point = next(f for f in defined if re.search(rf"\b{f} *\(", doc["test_list"][0]))
            yield problems.mbpp(doc), Solution("", doc["code"].replace("\r\n", "\n"), entry_point)
        else:
            original = originals[doc["task_id"]]
            problem = problems.humaneval(doc) if name == "humaneval" else problems.humaneval_plus(doc, original)
            yield problem, Solution(doc["prompt"], doc["canonical_solution"], doc["entry_point"])


def with_bug(solution: Solution, fails: Callable[[str], bool]) -> Solution | None:
    """The solution with the first small change that its tests notice."""
    changed = (solution._replace(rest=re.sub(old, new, solution.rest)) for old, new in BUGS)
    return next((bugged for bugged in changed if bugged != solution and fails(bugged.code)), None)


def measure(reference: tuple[Problem, Solution], with_evalplus: bool) -> Counter:
    problem, solution = reference
    sandbox = _sandbox()

    @functools.cache
    def verdict(program: str, tests: Tests = problem.tests) -> Verdict:
        return sandbox.run(program, tests).verdict

    def passes(program: str) -> bool:
        suites = filter(None, (problem.tests, problem.extended_tests))
        return all(verdict(program, tests) is Verdict.PASSED for tests in suites)

    counts = Counter(solutions=1, unsanitised=passes(solution.code))
    bugged = with_bug(solution, lambda program: verdict(program) is Verdict.WRONG_ANSWER)
    for kind, wrap in NOISE.items():
        reply = wrap(solution)
        counts["ours", kind] += (recovered := passes(problem.program_in(reply)))
        if not recovered:
            print(f"  not recovered: {problem.task_id}, {kind}", flush=True)
        if with_evalplus:
            from evalplus.sanitize import sanitize

            # It expects the prompt before a base model's reply and not before a chat model's, so it gets both.
            readings = (sanitize(text, solution.entry_point) for text in (reply, problem.header + reply))
            counts["evalplus", kind] += any(map(passes, readings))
        if bugged:
            counts["bugged replies"] += 1
            counts["bugged replies that pass"] += passes(problem.program_in(wrap(bugged)))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--evalplus", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    for name in args.sets:
        with ThreadPoolExecutor(args.threads) as pool:
            work = functools.partial(measure, with_evalplus=args.evalplus)
            counts = sum(pool.map(work, references(args.data_dir, name)), Counter())
        print(f"{name}: {counts['unsanitised']} of {counts['solutions']} reference solutions pass as they are")
        sanitisers = ["ours", "evalplus"] if args.evalplus else ["ours"]
        for kind in NOISE:
            print(f"  {kind:28}", *(f"{who} {counts[who, kind]:4}" for who in sanitisers))
        totals = (f"{who} {sum(counts[who, kind] for kind in NOISE)}" for who in sanitisers)
        print(f"  of {len(NOISE) * counts['solutions']} replies:", *totals)
        print(f"  {counts['bugged replies that pass']} of {counts['bugged replies']} with a bug pass", flush=True)


if __name__ == "__main__":
    main()
