"""How a whole run's time and memory grow with its documents, beside stock lm-eval with its dummy model.

python -m benchmarks.scaling [DATA_DIR]

Runs MMLU on the tiny LLaDA, on one thread and each size in a fresh process. DATA_DIR holds cais/mmlu; without it, the
Hub is used. Times are CPU seconds, which other work on the machine disturbs little.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FRACTIONS = (0.1, 0.4, 1.0)
_CHILD = "--child"


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def measure(arguments: list[str], folder: Path) -> Usage:
    """The CPU time and peak resident memory of a Python process."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-2000:])
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def run_ours(output: str, *flags: str) -> None:
    """In the child: the ordinary command, with a clock around the network."""
    from dllm_runner.cli.main import main
    from dllm_runner.models.transformer import Transformer

    network_seconds = 0.0

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal network_seconds
            started = time.thread_time()
            result = method(*arguments)
            network_seconds += time.thread_time() - started
            return result

        return call

    Transformer.encode, Transformer.logits = clocked(Transformer.encode), clocked(Transformer.logits)
    model = str(ROOT / "tests" / "tiny-models" / "tiny-llada")
    status = main(["run", "--model", model, "--tasks", "mmlu", "--mc-num", "1", "--output", output, *flags])
    Path(output, "network.json").write_text(json.dumps(network_seconds))
    raise SystemExit(status)


def compare(fraction: float, data: Path | None, scratch: Path) -> dict[str, float]:
    output, folder = scratch / str(fraction), data or scratch
    limit = ["--limit", str(fraction)] if fraction < 1 else []
    ours = measure([__file__, _CHILD, str(output), *limit, *(["--data-dir", str(data)] if data else [])], folder)
    stock = measure(["-m", "lm_eval", "--model", "dummy", "--tasks", "mmlu", *limit], folder)
    samples = [json.loads(line) for line in (output / "samples.jsonl").read_bytes().splitlines()]
    return {
        "documents": len(samples),
        "requests": sum(len(sample["keys"]) for sample in samples),
        "seconds": ours.seconds,
        "outside_network": ours.seconds - json.loads((output / "network.json").read_text()),
        "megabytes": ours.megabytes,
        "stock_seconds": stock.seconds,
        "stock_megabytes": stock.megabytes,
    }


def main(data_dir: str | None = None) -> None:
    data = Path(data_dir).resolve() if data_dir else None
    with tempfile.TemporaryDirectory() as scratch:
        compare(0.001, data, Path(scratch))  # Fills the caches of data sets and task names.
        rows = []
        for fraction in FRACTIONS:
            rows.append(compare(fraction, data, Path(scratch)))
            print(
                *(f"{name} {value:,.1f}".removesuffix(".0") for name, value in rows[-1].items()), sep="; ", flush=True
            )

    for smaller, larger in pairwise(rows):
        added = {name: larger[name] - smaller[name] for name in larger}
        print(
            f"From {smaller['documents']:,} to {larger['documents']:,} documents: "
            f"{1000 * added['seconds'] / added['documents']:.1f} ms a document; outside the network, "
            f"{1000 * added['outside_network'] / added['requests']:.2f} ms a request"
        )
    whole = rows[-1]
    print(f"Outside the network, with start-up: {1000 * whole['outside_network'] / whole['requests']:.2f} ms a request")
    print(f"Peak memory: {whole['megabytes'] / whole['stock_megabytes']:.2f} times stock lm-eval's")


if __name__ == "__main__":
    run_ours(*sys.argv[2:]) if _CHILD in sys.argv else main(*sys.argv[1:])
