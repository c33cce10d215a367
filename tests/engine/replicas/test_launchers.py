"""Ranks that a launcher started: who they are, and what happens when one is late, absent or gone."""

import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch

from dllm_runner import ReplicaError, UserError, evaluate
from dllm_runner.engine.replicas import coordinator, launcher
from tests import tiny

LOOPBACK = "127.0.0.1"

# As Slurm 22.05 and Open MPI 4.1 set them.
SRUN = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_SIZE": "6"}
TORCHRUN = {"RANK": "5", "LOCAL_RANK": "2", "WORLD_SIZE": "8"}
ADDRESS = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}

# Prints "begun" once it has a store, and runs two verbs in turn.
SCRIPT = """
import sys
from dllm_runner.engine.replicas.coordinator import coordinated

@coordinated
def verb():
    print("begun", flush=True)
    sys.stdin.readline()
    return {}

verb(), verb()
print("done", flush=True)
"""


@pytest.fixture
def start_rank(port):
    processes = []

    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        environment = os.environ | place | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def be_rank(monkeypatch, port):
    def be(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        for name, value in place.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(coordinator, "_launches", iter(range(9)))  # As in a new process.
        return launcher.current_launch()

    yield be
    launcher.launchers_store.cache_clear()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN | ADDRESS, (3, 1, 4, "node0", 29500)),
        (SRUN | MPIRUN | ADDRESS, (2, 0, 6, "node0", 29500)),
        (SRUN | TORCHRUN | ADDRESS, (5, 2, 8, "node0", 29500)),
        (MPIRUN, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"} | ADDRESS, None),  # A batch script, with no srun.
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launcher.current_launch() == expected


@pytest.mark.parametrize("address", [{}, ADDRESS | {"MASTER_PORT": "auto"}, ADDRESS | {"MASTER_PORT": "70000"}])
def test_a_missing_or_impossible_address_is_refused(monkeypatch, address):
    monkeypatch.setattr(os, "environ", SRUN | address)
    with pytest.raises(UserError, match="MASTER_PORT"):
        launcher.current_launch()


def test_a_port_in_use_is_refused(be_rank, port):
    with socket.create_server((LOOPBACK, port)), pytest.raises(ReplicaError, match="MASTER_PORT is free"):
        launcher.launchers_store(be_rank(0))


def test_a_rank_that_never_starts_ends_the_wait(be_rank, monkeypatch):
    monkeypatch.setattr(launcher, "JOIN_TIMEOUT", timedelta(seconds=1))
    with pytest.raises(ReplicaError, match="did not meet"):
        launcher.launchers_store(be_rank(0))

    channel = launcher.Channel(torch.distributed.HashStore(), "test")  # As torchrun's, which is there before any rank.
    with channel.beating(1), pytest.raises(ReplicaError, match="Rank 2, 3 did not start"):
        channel.await_heartbeats(range(1, 4))


@pytest.mark.slow
def test_the_first_rank_waits_for_a_late_one_which_then_serves_every_run(start_rank, be_rank):
    be_rank(0)
    second, verb = start_rank(1), coordinator.coordinated(lambda: {"led": True})

    assert [verb(), verb()] == [{"led": True}] * 2
    launcher.launchers_store.cache_clear()  # The store ends, as with its process.
    assert (second.stdout.read(), second.wait(120)) == ("done\n", 0)


@pytest.mark.slow
def test_a_rank_gives_up_on_a_first_rank_that_dies(start_rank, be_rank):
    first = start_rank(0)

    def strike():
        first.stdout.readline()
        first.kill()

    threading.Thread(target=strike, daemon=True).start()
    with pytest.raises(ReplicaError, match="Rank 1 has lost rank 0"):
        launcher.serve(be_rank(1), "dllm/0/0")


@pytest.mark.slow
def test_a_silent_rank_is_left_behind_and_is_not_waited_for(start_rank, be_rank, monkeypatch):
    be_rank(0)
    second = start_rank(1)
    monkeypatch.setattr(launcher, "SILENCE_SECONDS", 1)

    @coordinator.coordinated
    def verb():
        second.kill()
        (handle,) = coordinator._coordinator.get().pool.alive
        assert "silent for 1 seconds" in str(handle.call("work", []).exception(60))
        return evaluate(tiny.model("llada"), tiny.task("toy_add"), limit=2, device="cpu", show_progress=False)

    assert verb()["status"] == "complete"


def test_a_message_above_the_stores_limit_arrives_whole_and_is_freed():
    listener = socket.create_server((LOOPBACK, 0))  # torch's own would listen on every interface.
    port = listener.getsockname()[1]
    server = torch.distributed.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    channel = launcher.Channel(torch.distributed.TCPStore(LOOPBACK, port), "test")
    message, keys = {"text": "é" * 2**21, "ids": list(range(10**5))}, server.num_keys()

    channel.put("call/1/0", message)
    assert channel.take("call/1/0") == message
    assert (channel.take("call/1/0"), server.num_keys()) == (None, keys)


def test_only_a_rank_without_heartbeats_is_silent(monkeypatch):
    monkeypatch.setattr(launcher, "time", type("Clock", (), {"monotonic": iter(range(1, 999)).__next__}))
    channel = launcher.Channel(torch.distributed.HashStore(), "test")
    heartbeats, found = launcher.Heartbeats(channel, range(1, 3)), []
    for _ in range(81):
        channel.count("beat/1", 1)
        found.append(heartbeats.silent_ranks())
    assert found == [[]] * 80 + [[2]]
