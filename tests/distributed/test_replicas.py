"""Several replicas, in real processes, against one."""

import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from dllm_runner import ReplicaError, UserError, evaluate, events
from dllm_runner.distributed import coordinator, store, worker
from dllm_runner.models.loading import Loader
from tests import tiny

TASKS = [tiny.task("toy_add"), tiny.task("toy_colour")]
OPTIONS = {"temperature": 1.0, "max_new_tokens": 8, "num_fewshot": 1, "mc_num": 4, "limit": 12, "show_progress": False}


def assert_same_samples(folder, expected):
    found = tiny.read_lines(folder / "samples.jsonl")
    assert [(sample["prompt"], sample["keys"]) for sample in found] == [(s["prompt"], s["keys"]) for s in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["replies"] == pytest.approx(theirs["replies"], abs=1e-3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    evaluate(tiny.model("llada"), TASKS, folder, device="cpu", **OPTIONS)
    return tiny.read_lines(folder / "samples.jsonl")


@pytest.fixture
def idle_first_rank(monkeypatch):
    """Rank 0 would finish these tiny tasks before another process had started."""
    monkeypatch.setattr(coordinator._WorkQueue, "_work", lambda *_: None)


def test_a_spawned_replica_gives_the_same_answers_and_only_loopback_listens(alone, tmp_path, idle_first_rank):
    addresses = set()

    def look(event):
        if isinstance(event, events.Scored) and not addresses:
            for process in (psutil.Process(), *psutil.Process().children()):
                addresses.update(link.laddr.ip for link in process.net_connections() if link.status == "LISTEN")

    results = evaluate(tiny.model("llada"), TASKS, tmp_path, device="cpu,cpu", listeners=[look], **OPTIONS)
    assert_same_samples(tmp_path, alone)
    assert (results["environment"]["replicas"], addresses) == (2, {"127.0.0.1"})
    assert not multiprocessing.active_children()


def test_a_dead_replica_ends_the_run_which_then_resumes(alone, tmp_path, idle_first_rank):
    def kill(event):
        if isinstance(event, events.Scored):
            for process in multiprocessing.active_children():
                process.kill()

    with pytest.raises(ReplicaError, match="Rank 1 has died"):
        evaluate(tiny.model("llada"), TASKS, tmp_path, device="cpu,cpu", batch_size=1, listeners=[kill], **OPTIONS)
    assert json.loads((tmp_path / "results.json").read_text())["status"] == "failed"

    evaluate(tiny.model("llada"), TASKS, tmp_path, device="cpu", **OPTIONS)
    assert_same_samples(tmp_path, alone)


def test_a_message_above_the_stores_limit_arrives_whole_and_is_freed():
    server = store.private_store()
    channel = store.Channel(torch.distributed.TCPStore(store.LOOPBACK, server.port), "test")
    message, keys = {"text": "é" * 2**21, "ids": list(range(10**5))}, server.num_keys()

    channel.put("0/message/1", message)
    assert channel.take("0/message/1") == message
    assert (channel.take("0/message/1"), server.num_keys()) == (None, keys)


def test_a_group_above_the_stores_limit_is_answered():
    queue = coordinator._WorkQueue(
        store.Channel(store.private_store(), "test"), 0, tiny.engine("llada"), 1, lambda: None
    )
    case = tiny.cases("generation", "llada", False)[0]

    (answer,) = tiny.answers(queue, [replace(tiny.generation(case), stops=("x" * 9 * 2**20,))])
    assert answer.text == case["reply"]


def test_a_rank_with_other_weights_than_the_first_is_refused():
    first, _ = tiny.load(tiny.model("llada"), tiny.adaptor("llada"))
    job = {"identity": worker.identity(first), "options": {"model": tiny.model("llada")}, "threads": 0}
    with pytest.raises(UserError, match="not the same here"):
        worker.load_engine(job, 1, Loader())


# Neither rank finishes a pass until the other has begun one, so both surely take part.
NODE = """
import os, pathlib, sys, time
from dllm_runner.cli.main import main
from dllm_runner.engine import engine

def start_pass(*arguments, real=engine.Pass):
    pathlib.Path(f"worked-{os.environ['RANK']}").touch()
    while not all(pathlib.Path(f"worked-{rank}").exists() for rank in (0, 1)):
        time.sleep(0.05)
    return real(*arguments)

engine.Pass = start_pass
sys.exit(main())
"""


@pytest.mark.slow
def test_two_torchrun_nodes_equal_one_process(alone, tmp_path, port):
    (tmp_path / "node.py").write_text(NODE)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    flags = [f"--{name}={value}" for name, value in OPTIONS.items() if name != "show_progress"]
    command = ["node.py", "run", f"--model={tiny.model('llada')}", f"--tasks={','.join(TASKS)}", *flags]
    command += ["--output=run", "--device=cpu", "--batch-size=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    nodes = [
        subprocess.Popen(
            [*launcher, f"--master-port={port}", f"--node-rank={rank}", *command], cwd=tmp_path, env=environment
        )
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_samples(tmp_path / "run", alone)
