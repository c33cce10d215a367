"""How long each sandbox takes to judge HumanEval's 164 reference programs.

python -m benchmarks.sandbox DATA_DIR [--threads 2]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets

from dllm_runner.scoring.code import problems
from dllm_runner.scoring.code.sandbox import Sandbox, Verdict, working_sandbox


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sandboxes", nargs="+", default=["bubblewrap", "landlock"])
    args = parser.parse_args()
    docs = list(datasets.load_dataset(str(args.data_dir / "openai/openai_humaneval"), split="test"))
    sandboxes = [working_sandbox(kind) for kind in args.sandboxes]

    def judge(sandbox: Sandbox, doc: dict) -> Verdict:
        problem = problems.humaneval(doc)
        return sandbox.run(problem.program_in(doc["canonical_solution"]), problem.tests).verdict

    for sandbox in sandboxes:
        seconds = []
        for _ in range(args.rounds):
            start = time.perf_counter()
            with ThreadPoolExecutor(args.threads) as pool:
                passed = list(pool.map(partial(judge, sandbox), docs)).count(Verdict.PASSED)
            seconds.append(time.perf_counter() - start)
            print(f"{sandbox.kind}: {passed} of {len(docs)} passed in {seconds[-1]:.2f} s")
        print(f"median {statistics.median(seconds):.2f} s, sanitising included, with {args.threads} threads")


if __name__ == "__main__":
    main()
