"""Real runs for the tests of this folder: in this process, or in a child that can be killed."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from dllm_runner.cli.main import main
from dllm_runner.results.journal import SavedJournal
from tests import tiny

# Sampled replies and estimated likelihoods, so that every answer depends on its random draws.
RANDOM = {"temperature": 1.5, "remasking": "random", "steps": 4, "max_new_tokens": 16, "mc_num": 3, "seed": 7}
TASKS = f"{tiny.task('toy_add')},{tiny.task('toy_place')}"


def command(output, **options):
    options = {"model": tiny.model("llada"), "tasks": TASKS, "limit": 4, "output": output} | RANDOM | options
    flags = (f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value)
    return ["run", *flags]


def run(output, **options):
    """The exit status."""
    return main(command(output, **options))


def start(output, file_size_limit=None, **options):
    """The command in a child. It is forked from a process that has the libraries imported, which saves seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dllm_runner.run.evaluate", "dllm_runner.cli.run", "scipy.io", __name__])
    child = context.Process(target=_child, args=(command(output, **options), file_size_limit))
    child.start()
    return child


def _child(words, file_size_limit):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a terminal. A shell's `&` leaves it ignored.
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.exit(main(words))


def wait_for_lines(child, output, count):
    """Returns once the journal has this many lines, or the child has ended."""
    while child.is_alive() and journal_bytes(output).count(b"\n") < count:
        time.sleep(0.002)


def journal_bytes(output):
    path = Path(output) / "journal.jsonl"
    return path.read_bytes() if path.exists() else b""


def saved_keys(output):
    return [saved.label.key for saved in SavedJournal.read(Path(output) / "journal.jsonl").answers]


def results(output):
    return json.loads((Path(output) / "results.json").read_bytes())


def samples(output):
    return tiny.read_lines(Path(output) / "samples.jsonl")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(output, reference):
    """Equal samples and scores. Likelihoods may differ by rounding, since they were batched differently."""
    expected = [sample | {"replies": pytest.approx(sample["replies"], abs=1e-3)} for sample in samples(reference)]
    assert samples(output) == expected
    assert results(output)["results"] == results(reference)["results"]
    assert results(output)["status"] == "complete"
