"""bfloat16 and int8 against float32, on ModernBERT-base and a CPU: python -m benchmarks.dtypes [DATA_DIR]

Each scores MMLU's anatomy questions, of one pass each, and the errors are of the choices' log-likelihoods.
"""

import sys

import numpy as np

from benchmarks.real_tasks import load_engine, requests_for
from benchmarks.timing import answer_all, least_seconds
from dllm_runner.options import Options

DTYPES = ("float32", "bfloat16", "int8")


def main(data_dir: str | None = None) -> None:
    options = [Options(model="answerdotai/ModernBERT-base", device="cpu", dtype=name) for name in DTYPES]
    engines, groups = list(map(load_engine, options)), requests_for("mmlu_anatomy", options[0], data_dir=data_dir)
    seconds = least_seconds([lambda engine=engine: answer_all(engine, groups) for engine in engines], rounds=2)
    values = [
        np.reshape([answer.loglikelihood for answer in answer_all(engine, groups)], (-1, 4)) for engine in engines
    ]
    for name, taken, found in zip(DTYPES, seconds, values, strict=True):
        error, same = np.sqrt(np.mean((found - values[0]) ** 2)), (found.argmax(1) == values[0].argmax(1)).sum()
        print(f"{name}: {seconds[0] / taken:.2f}x, error {error:.3f}, the same choice in {same} of {len(groups)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
