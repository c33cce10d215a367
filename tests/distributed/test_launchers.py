"""Ranks that a launcher started: who they are, and what happens when one is late, gone or frozen."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from dllm_runner import ReplicaError, UserError
from dllm_runner.distributed import launched_worker, rendezvous, store

# As Slurm 22.05 and Open MPI 4.1 set them.
SRUN = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_SIZE": "6"}
TORCHRUN = {"RANK": "5", "LOCAL_RANK": "2", "WORLD_SIZE": "8"}
ADDRESS = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}

# Prints "begun" once it has a store, and runs two verbs in turn.
SCRIPT = """
import sys
from dllm_runner.distributed.coordinator import coordinated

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
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": store.LOOPBACK, "MASTER_PORT": str(port)}
        environment = os.environ | place | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def second_of_two(port):
    return store.Launch(1, 1, 2, store.LOOPBACK, port)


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
    assert store.current_launch() == expected


@pytest.mark.parametrize("address", [{}, ADDRESS | {"MASTER_PORT": "auto"}, ADDRESS | {"MASTER_PORT": "70000"}])
def test_a_missing_or_impossible_address_is_refused(monkeypatch, address):
    monkeypatch.setattr(os, "environ", SRUN | address)
    with pytest.raises(UserError, match="MASTER_PORT"):
        store.current_launch()


def test_a_port_in_use_is_refused():
    with socket.create_server((store.LOOPBACK, 0)) as other, pytest.raises(UserError, match="Set MASTER_PORT"):
        rendezvous.Rendezvous(store.Launch(0, 0, 2, *other.getsockname()))


def test_a_rank_that_starts_after_the_runs_are_over_ends_well(start_rank):
    first = start_rank(0)
    first.stdin.close()
    assert [first.stdout.readline() for _ in range(3)] == ["begun\n", "begun\n", "done\n"]

    assert (start_rank(1).wait(120), first.wait(120)) == (0, 0)


@pytest.mark.parametrize(("fate", "cause"), [(signal.SIGKILL, ""), (signal.SIGSTOP, "silent")])
def test_a_rank_gives_up_on_a_first_rank_that_dies_or_stops_answering(start_rank, port, monkeypatch, fate, cause):
    """A stopped process keeps its connections open and never answers, as a machine that lost power does."""
    first = start_rank(0)
    assert first.stdout.readline() == "begun\n"
    monkeypatch.setattr(store, "SILENCE_SECONDS", 3)
    monkeypatch.setattr(launched_worker, "_HALT_SECONDS", 0.1)
    channel = store.Channel(store.LOOPBACK, port, "dllm/0/0")

    def strike():
        while not channel.beats(1):
            time.sleep(store.POLL_SECONDS)
        first.send_signal(fate)

    threading.Thread(target=strike, daemon=True).start()
    with pytest.raises(ReplicaError, match=rf"Rank 1 has lost rank 0 \({cause}"):
        launched_worker.LaunchedWorker(second_of_two(port), "dllm/0/0").serve()


def test_a_rank_says_whom_it_waits_for_and_then_what_to_check(monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "_QUIET_SECONDS", 0.1)
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 2)
    with socket.socket() as unheard:
        unheard.bind((store.LOOPBACK, 0))
        port = unheard.getsockname()[1]
        with pytest.raises(ReplicaError, match="check MASTER_ADDR"):
            rendezvous.await_store(second_of_two(port))
    assert caplog.text.count(f"Rank 1 is waiting for rank 0 at 127.0.0.1:{port}") == 1


def test_a_job_that_was_suspended_as_a_whole_is_not_dead(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(store, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    silence = store.Silence()

    def means_death_after(seconds):
        now[0] += seconds
        return silence.means_death(7)

    assert [means_death_after(seconds) for seconds in (1, 3600, 5, 10)] == [False, False, False, True]
