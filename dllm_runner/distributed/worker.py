"""A replica's side of the store: claim a group whenever there is room for one, and post the answers.

Rank 0 posts each run as `job/N`, its groups as `N/group/I`, and `N/over` and `closed` when no more is wanted.
"""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch

from dllm_runner.distributed.cluster.placement import ClusterPlacement
from dllm_runner.distributed.local import LocalReplica
from dllm_runner.distributed.store import LOOPBACK, POLL_SECONDS, Channel, Launch, current_launch, launchers_store
from dllm_runner.engine.requests import request_from_dict
from dllm_runner.engine.runner import Group, Runner
from dllm_runner.errors import ReplicaError, Stopped, UserError, explain
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement, choose_placements
from dllm_runner.options import Options
from dllm_runner.samplers.loading import unpack_function

_REPORT_SECONDS = 0.5


def own_placements(options: Options) -> list[Placement]:
    """Under a launcher, each process runs only the replica of its local rank."""
    if options.ray:
        if current_launch():
            raise UserError("Ray starts the replicas itself. Run one process with --ray, or leave --ray out.")
        if not find_spec("ray"):
            raise UserError("--ray needs Ray. Install the version that the cluster runs: pip install ray==VERSION")
        from dllm_runner.distributed.cluster.connection import survey

        return [survey(options)]
    placements = choose_placements(options)
    return [placements[launch.local_rank % len(placements)]] if (launch := current_launch()) else placements


def count_replicas(placements: list[Placement]) -> int:
    """In the whole run, given this process's own placements."""
    if placements and isinstance(placements[0], ClusterPlacement):
        return placements[0].replicas
    return launch.size if (launch := current_launch()) else len(placements)


def identity(checkpoint: Checkpoint) -> list[str | None]:
    return [
        checkpoint.digest,
        checkpoint.adaptor.digest if checkpoint.adaptor else None,
        checkpoint.tokenizer.digest,
        *filter(None, [checkpoint.reading]),
    ]


def serve_launched(launch: Launch, prefix: str) -> None:
    """The body of a launcher's rank, other than the first."""
    try:
        serve(Channel(launchers_store(launch), prefix), launch.rank, launch.local_rank)
    except torch.distributed.DistError as error:
        raise ReplicaError(
            f"Rank {launch.rank} has lost rank 0 ({explain(error).splitlines()[0]}). The run can be resumed."
        ) from error


def serve_spawned(index: int, port: int, prefix: str, sampler: bytes) -> None:
    """The body of a process that rank 0 started."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and rank 0 answers for it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    unpack_function(sampler)
    with suppress(torch.distributed.DistError):  # Rank 0 is gone, and with it anyone to tell.
        serve(Channel(torch.distributed.TCPStore(LOOPBACK, port), prefix), rank=index + 1, local_rank=index + 1)


def _exit_with_parent() -> None:
    """If rank 0 is killed early, this process would go on trying to reach it for minutes."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def serve(channel: Channel, rank: int, local_rank: int) -> None:
    """Work on rank 0's runs, until it closes."""
    loader, number = Loader(), 0
    with channel.beating(rank):
        while not channel.count("closed"):
            if (job := channel.peek(f"job/{number}")) is None:
                time.sleep(POLL_SECONDS)
                continue
            if not channel.count(f"{number}/over"):
                loader.keep_base = job["keep_base"]
                with reporting_errors(channel, number, rank):
                    work(channel, number, rank, load_engine(job, local_rank, loader))
            number += 1
    channel.count("left", 1)


def work(channel: Channel, number: int, rank: int, engine: Runner, halt: threading.Event | None = None) -> None:
    """Answer one run's groups, until it is over."""
    held, reported = set[str](), time.monotonic()

    def groups() -> Iterator[Group]:
        while (size := channel.peek(f"{number}/size")) is None:
            yield idle()
        while True:
            # However much fits in one replica, it leaves the others their share.
            while len(held) >= size["share"]:
                yield {}
            if (index := channel.count(f"{number}/claimed", 1) - 1) >= size["groups"]:
                return
            while (group := channel.take(f"{number}/group/{index}")) is None:
                yield idle()
            held.update(group)
            yield {key: request_from_dict(values) for key, values in group.items()}

    def idle() -> Group:
        if not held:
            time.sleep(POLL_SECONDS)
        return {}

    for finished, in_flight, _ in engine.run(groups(), halt):
        held.difference_update(finished)
        if finished or time.monotonic() - reported > _REPORT_SECONDS:
            if channel.count(f"{number}/over"):
                return
            answers = {key: answer.to_dict() for key, answer in finished.items()}
            _post(channel, number, {"rank": rank, "finished": answers, "in_flight": in_flight})
            reported = time.monotonic()


@contextmanager
def reporting_errors(channel: Channel, number: int, rank: int) -> Iterator[None]:
    """Rank 0 raises the error, once, after writing what was finished."""
    try:
        yield
    except Stopped:
        pass
    except Exception as error:
        _post(channel, number, {"rank": rank, "failure": describe_failure(error)})


def describe_failure(error: Exception) -> tuple[str, bool]:
    """Its text, and whether the user can fix it."""
    return (str(error), True) if isinstance(error, UserError) else ("".join(traceback.format_exception(error)), False)


def failure_of(replica: str, text: str, is_user_error: bool) -> Exception:
    return (UserError if is_user_error else ReplicaError)(f"{replica}: {text}")


def load_engine(job: dict[str, Any], local_rank: int, loader: Loader) -> Runner:
    options = Options(**job["options"])
    checkpoint = open_checkpoint(options)
    if identity(checkpoint) != job["identity"]:
        raise UserError(
            f"{checkpoint.source.name} is not the same here as where the run began. Give every machine the same files."
        )
    if job["threads"]:
        torch.set_num_threads(job["threads"])
    placements = choose_placements(options)
    return LocalReplica(checkpoint, placements[local_rank % len(placements)], loader, options.batch_size)


def _post(channel: Channel, number: int, message: dict[str, Any]) -> None:
    channel.put(f"{number}/message/{channel.count(f'{number}/posted', 1) - 1}", message)
