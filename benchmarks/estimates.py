"""`--dry-run`'s estimates against real runs of different kinds: python -m benchmarks.estimates [NAME ...]

Each run has a process of its own, and is timed in CPU seconds on one thread, so a busy machine matters little. The
benchmark fails if an estimate is off by more than 30%. Where replies may stop early, the estimate is a range, and the
run may lie anywhere in it.
"""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.random_llada import random_weights, write_config
from benchmarks.timing import answer_all
from dllm_runner.engine.engine import Engine
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.options import Options
from dllm_runner.run.estimate import CostMeter, RandomNetwork
from dllm_runner.run.log import RunLog
from dllm_runner.run.plan import make_plan

BERT, TOLERANCE = "answerdotai/ModernBERT-base", 0.3
# The model, the documents, the words in a prompt, the words in a choice (0 for a written reply), and the options.
RUNS: dict[str, tuple[str, int, int, int, dict[str, Any]]] = {
    "llada-plain": ("100M", 3, 50, 0, {"max_new_tokens": 32}),
    "llada-dual-cache": ("100M", 5, 200, 0, {"max_new_tokens": 64, "block_length": 16, "cache": "dual"}),
    "sdar-sampled": ("SDAR-100M", 12, 80, 0, {"max_new_tokens": 48, "block_length": 4, "temperature": 1}),
    "llada-prefix-cache": ("100M", 3, 120, 0, {"max_new_tokens": 48, "block_length": 16, "cache": "prefix"}),
    "llada-guided": ("100M", 2, 40, 0, {"max_new_tokens": 32, "steps": 16, "cfg_scale": 1}),
    "llada-one-token-choices": ("100M", 40, 150, 1, {}),
    "sdar-choices": ("SDAR-100M", 12, 80, 6, {}),
    "bert-choices": (BERT, 7, 25, 3, {"mc_num": 8}),
    "bert-replies": (BERT, 2, 15, 0, {"max_new_tokens": 32}),
}


def write_task(folder: Path, documents: int, prompt: int, choice: int, is_english: bool) -> str:
    rng = random.Random(0)
    words = (
        ["the", "a", "river", "town", "old", "man", "saw", "was", "in", "of", "and", "road"]
        if is_english
        else [f"w{n}" for n in range(2, 999)]
    )

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    rows = [
        {"text": text(round(prompt * rng.uniform(0.5, 1.5))), "choices": [text(choice) for _ in range(3)]}
        for _ in range(documents)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    task = {"task": "made_up", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.json"}}}
    task |= {"test_split": "test", "doc_to_text": "text"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    writing = {"output_type": "generate_until", "doc_to_target": "text", "generation_kwargs": {"until": []}}
    (folder / "task.yaml").write_text(json.dumps(task | (choosing if choice else writing)))
    return str(folder / "task.yaml")


def write_model(folder: Path, shape: str) -> str:
    write_config(folder, shape)
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    architecture = open_checkpoint(Options(model=str(folder))).architecture
    assert architecture
    save_file(dict(random_weights(architecture, torch.device("cpu"))), folder / "model.safetensors")
    return str(folder)


def cpu_seconds_and_peak(work: Callable[[], object]) -> tuple[float, int]:
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began = time.thread_time()
    work()
    done.set()
    return time.thread_time() - began, max(sizes)


def check(name: str, folder: Path) -> bool:
    torch.set_num_threads(1)
    shape, documents, prompt, choice, settings = RUNS[name]
    model = shape if shape == BERT else write_model(folder, shape)
    task = write_task(folder, documents, prompt, choice, is_english=shape == BERT)
    options = Options.parse({"model": model, "tasks": task, "device": "cpu", **settings})
    plan = make_plan(options, RunLog([], fail_on_error=True), threading.Event())
    checkpoint, placement = plan.model.checkpoint, plan.model.placements[0]
    network = RandomNetwork(checkpoint, placement)
    program, began = psutil.Process().memory_info().rss, time.process_time()
    estimate = CostMeter(network, None, time.process_time).estimate(plan.tasks)
    spent = time.process_time() - began
    memory = program + network.loaded_bytes() + estimate.working_bytes + estimate.cache_bytes

    engine = Engine.for_checkpoint(Loader().load(checkpoint, placement), checkpoint)
    groups = [document.requests.values() for document in plan.tasks[0].documents]
    seconds, peak = cpu_seconds_and_peak(lambda: answer_all(engine, groups))
    print(
        f"{name}: ran {seconds:.1f} s, estimated {estimate.fewest_seconds:.1f} to {estimate.seconds:.1f} s "
        f"({estimate.seconds / seconds - 1:+.0%}) in {spent:.1f} s; "
        f"peak {peak / 1e9:.2f} GB, estimated {memory / 1e9:.2f} GB ({memory / peak - 1:+.0%})"
    )
    is_timed = estimate.fewest_seconds / (1 + TOLERANCE) <= seconds <= estimate.seconds / (1 - TOLERANCE)
    return is_timed and abs(memory / peak - 1) <= TOLERANCE


def main(names: list[str]) -> bool:
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as folder:
            return check(names[0], Path(folder))
    commands = [[sys.executable, "-m", "benchmarks.estimates", name] for name in names or RUNS]
    return not sum(subprocess.run(command, check=False).returncode != 0 for command in commands)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
