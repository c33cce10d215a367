"""bfloat16 and int8 against float32, on ModernBERT-base and a CPU: python -m benchmarks.dtypes [DATA_DIR]

Each scores MMLU's anatomy questions, of one pass each, and the errors are of the choices' log-likelihoods.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.real_tasks import MODEL, load_engine, requests_for
from benchmarks.timing import answer_all, least_seconds
from dllm_runner.errors import UserError
from dllm_runner.options import Options

DTYPES = ("float32", "bfloat16", "int8")


def main(data_dir: str | None = None) -> None:
    options, engines = Options(model=MODEL, device="cpu", data_dir=data_dir), {}
    for name in DTYPES:
        try:
            engines[name] = load_engine(replace(options, dtype=name))
        except UserError as refusal:  # This CPU lacks the instructions.
            print(refusal)
    groups = requests_for("mmlu_anatomy", options)
    works = [partial(answer_all, engine, groups) for engine in engines.values()]
    values = [np.reshape([answer.loglikelihood for answer in work()], (-1, 4)) for work in works]
    seconds = least_seconds(works, rounds=2)
    for name, taken, found in zip(engines, seconds, values, strict=True):
        error, same = np.sqrt(np.mean((found - values[0]) ** 2)), (found.argmax(1) == values[0].argmax(1)).sum()
        print(f"{name}: {seconds[0] / taken:.2f}x, error {error:.3f}, the same choice in {same} of {len(groups)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
