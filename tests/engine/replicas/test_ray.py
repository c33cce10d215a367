"""A real Ray cluster on loopback, against one process."""

import importlib
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks.ray_cluster import LOOPBACK, add_node, loopback_cluster
from dllm_runner import ReplicaError, UserError, evaluate, events, generate
from dllm_runner.engine.replicas.coordinator import own_placements
from dllm_runner.engine.replicas.ray_cluster import ClusterPlacement
from dllm_runner.options import Options
from tests import tiny
from tests.engine.replicas.test_replicas import OPTIONS, TASKS, assert_same_samples

SAMPLER = """
from ray_gate import pass_gate

def mine(step, gate):
    pass_gate(gate)
    proposals = step.propose()
    return step.with_proposals(proposals, step.canvas.rank(proposals)[:1])
"""
# A replica waits in its first pass until a second has one too, and in its tenth until a third has.
GATE = """
import itertools, os, pathlib, time
passes = itertools.count(1)

def pass_gate(gate):
    gate, number = pathlib.Path(gate), next(passes)
    (gate / f"{os.getpid()}.{number}").touch()
    while not (gate / "open").exists() and len(list(gate.glob("*.1"))) < {1: 2, 10: 3}.get(number, 0):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster(nodes=1) as cluster:
        yield cluster


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_node_is_killed_and_another_joins_and_the_answers_stay_the_same(cluster, tmp_path, monkeypatch):
    code, gate, second = tmp_path / "code", tmp_path / "gate", add_node(cluster)
    code.mkdir(), gate.mkdir()
    (code / "mine.py").write_text(SAMPLER)
    (code / "ray_gate.py").write_text(GATE)
    monkeypatch.chdir(tiny.TINY)
    run = OPTIONS | {"sampler": f"{code}/mine.py:mine", "sampler_args": {"gate": str(gate)}, "batch_size": 1}
    (gate / "open").touch()
    evaluate("tiny-llada", TASKS, tmp_path / "alone", device="cpu", **run)
    for file in gate.iterdir():
        file.unlink()

    def remove_code(event):  # So the replicas cannot read it from the disk that they share with this process.
        if isinstance(event, events.Started):
            code.rename(tmp_path / "gone")

    on_terminate = signal.getsignal(signal.SIGTERM)
    own_placements(Options(ray=cluster.address))
    assert signal.getsignal(signal.SIGTERM) is on_terminate

    with ThreadPoolExecutor() as pool:
        run |= {"ray": cluster.address, "listeners": [remove_code]}
        running = pool.submit(evaluate, "tiny-llada", TASKS, tmp_path / "ray", **run)
        try:
            wait_for(lambda: running.done() or len(list(gate.glob("*.10"))) == 2)
            family = psutil.Process().children(recursive=True)
            addresses = {link.laddr.ip for one in family for link in one.net_connections() if link.status == "LISTEN"}
            cluster.remove_node(second, allow_graceful=False)
            third = add_node(cluster)
            results = running.result(300)
        finally:
            (gate / "open").touch()
    cluster.remove_node(third)

    assert_same_samples(tmp_path / "ray", tiny.read_lines(tmp_path / "alone" / "samples.jsonl"))
    journals = [tiny.read_lines(tmp_path / name / "journal.jsonl") for name in ("alone", "ray")]
    assert len(journals[0]) == len(journals[1])
    assert (results["status"], results["environment"]["devices"]) == ("complete", ["Ray's CPUs, 2 replicas"])
    assert " ".join(results["warnings"]).count("unanswered requests go to the others") == 1
    assert {address.removeprefix("::ffff:") for address in addresses} == {LOOPBACK}
    workers = [int(file.stem) for file in gate.glob("*.1")]
    assert len(workers) == 3
    wait_for(lambda: not any(map(is_running, workers)))


@pytest.mark.slow
def test_a_function_reaches_the_replica_and_a_run_that_loses_the_last_one_resumes(cluster, tmp_path, monkeypatch):
    (tmp_path / "ray_counts.py").write_text("COUNT = 2\ndef count():\n    return COUNT")
    (tmp_path / "ray_own.py").write_text(
        "import os, ray_counts\n"
        "def own(step, home):\n"
        "    if os.getpid() != home and step.canvas.options.max_new_tokens == 6:\n"
        "        os._exit(1)\n"
        "    proposals = step.propose()\n"
        "    return step.with_proposals(proposals, step.canvas.rank(proposals)[:ray_counts.count()])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    sampler = importlib.import_module("ray_own").own
    run = OPTIONS | {"model": tiny.model("llada"), "tasks": TASKS[0], "sampler": sampler}
    run |= {"sampler_args": {"home": os.getpid()}}
    evaluate(output=tmp_path / "alone", **run)
    evaluate(output=tmp_path / "ray", ray="auto", **run)
    assert_same_samples(tmp_path / "ray", tiny.read_lines(tmp_path / "alone" / "samples.jsonl"))

    run |= {"max_new_tokens": 6, "output": tmp_path / "lost"}
    with pytest.raises(ReplicaError, match=r"No replica is left\. Replica 0 on 127\.0\.0\.1 has died"):
        evaluate(ray="auto", **run)
    assert json.loads((tmp_path / "lost" / "results.json").read_text())["status"] == "failed"
    assert evaluate(**run)["status"] == "complete"


@pytest.mark.slow
def test_gpus_are_preferred_and_must_be_there(cluster):
    with pytest.raises(UserError, match="has no GPU"):
        own_placements(Options(ray="auto", device="cuda"))
    node = add_node(cluster, gpus=2)  # Ray takes our word for them.
    try:
        (placement,) = own_placements(Options(ray="auto", dtype="float16"))
        assert (str(placement), placement.dtype) == ("Ray's GPUs, 2 replicas", torch.float16)
        if not torch.cuda.is_available():
            with pytest.raises(UserError, match=r"GPU node of the Ray cluster is unusable.*sees no CUDA GPU"):
                own_placements(Options(ray="auto"))
    finally:
        cluster.remove_node(node)


@pytest.mark.parametrize(
    ("cpu_replicas", "model_parallel", "node", "expected"),
    [
        (0, False, {"CPU": 64.0, "GPU": 3.0}, [(0, 1)] * 3),
        (0, True, {"CPU": 64.0, "GPU": 3.0}, [(0, 3)]),
        (0, True, {"CPU": 64.0}, []),
        (1, False, {"CPU": 5.0, "GPU": 1.0}, [(5, 0)]),
        (2, False, {"CPU": 5.0}, [(2, 0)] * 2),
        (2, False, {"CPU": 1.0}, [(1, 0)]),
        (1, False, {}, []),
    ],
)
def test_a_node_is_shared_out(cpu_replicas, model_parallel, node, expected):
    placement = ClusterPlacement((), torch.float32, cpu_replicas=cpu_replicas, model_parallel=model_parallel)
    assert [(share["num_cpus"], share["num_gpus"]) for share in placement.shares(node)] == expected


def test_what_cannot_work_is_refused_before_ray_is_asked(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind((LOOPBACK, 0))
        address = f"{LOOPBACK}:{unheard.getsockname()[1]}"
        for options, words in (
            ({"ray": address}, "No Ray cluster answers"),
            ({"ray": f"ray://{address}"}, "HOST:PORT"),
            ({"ray": "local"}, "HOST:PORT"),
            ({"ray": address, "device": "cuda:1"}, "Ray chooses the cards"),
        ):
            with pytest.raises(UserError, match=words):
                own_placements(Options(**options))
        with pytest.raises(UserError, match="no use for ray"):
            generate(tiny.model("llada"), "Hello", ray=address)
        for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": "1"}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match="Ray starts the replicas itself"):
            own_placements(Options(ray=address))
