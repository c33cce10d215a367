"""Replicas as the actors of a Ray cluster that is already running.

Ray is an optional extra and slow to import, so each function imports it.
"""

import logging
import signal
import socket
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from dllm_runner.engine.replicas.dispatch import Handle, Pool
from dllm_runner.engine.replicas.replica import Replica, Report
from dllm_runner.errors import UserError, explain
from dllm_runner.models.placement import Placement, choose_placements, eight_bits_of, named_dtype
from dllm_runner.options import Options
from dllm_runner.wording import flag

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60  # A longer wait for a GPU gets a message.
_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 5  # For the calls that are under way.
_REMEDY = "Start a cluster with `ray start --head`, and run this on one of its nodes."
_addresses: dict[str, str] = {}  # Each cluster's address as the user spelled it, by Ray's spelling.


@dataclass(frozen=True, kw_only=True)
class ClusterPlacement(Placement):
    """The placement of all of a cluster's replicas. None of them is in this process, so `devices` is empty."""

    cpu_replicas: int  # On each node. With 0, the GPUs are used.
    model_parallel: bool
    replicas: int = 0  # The number that the cluster had room for when the run was planned.

    @property
    def kind(self) -> str:
        return "CPU" if self.cpu_replicas else "GPU"

    def shares(self, resources: dict[str, float]) -> list[dict[str, int]]:
        """For a node with these resources, what each of its replicas asks of Ray."""
        if self.cpu_replicas:
            cores = int(resources.get("CPU", 0))
            count = min(self.cpu_replicas, cores)
            return [{"num_cpus": cores // count, "num_gpus": 0} for _ in range(count)]
        gpus = int(resources.get("GPU", 0))
        sizes = [gpus] if gpus and self.model_parallel else [1] * gpus
        return [{"num_cpus": 0, "num_gpus": size} for size in sizes]

    def __str__(self) -> str:
        return f"Ray's {self.kind}s, {self.replicas} replica{'s' * (self.replicas != 1)}"


class Actors(Pool):
    """Fills each node with replicas once, also a node that joins later."""

    def __init__(self, placement: ClusterPlacement) -> None:
        import ray

        super().__init__()
        self._placement, self._class = placement, ray.remote(Replica)
        self._filled: set[str] = set()

    def grow(self) -> list[Handle]:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        started = []
        for node in (node for node in _live_nodes() if node["NodeID"] not in self._filled):
            self._filled.add(node["NodeID"])
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            for number, share in enumerate(self._placement.shares(node["Resources"])):
                placed = self._class.options(scheduling_strategy=on_node, **share)
                actor = placed.remote(device="cuda" if share["num_gpus"] else "cpu", threads=share["num_cpus"])
                name = f"Replica {number} on {node['NodeManagerAddress']}"
                started.append(Handle(name, partial(_submit, actor), partial(ray.kill, actor)))
        self.alive += started
        return started

    def close(self) -> None:
        wait([handle.call("close") for handle in self.alive], _CLOSE_SECONDS)
        super().close()


def _submit(actor: Any, method: str, *arguments: Any) -> Future[Report]:
    return getattr(actor, method).remote(*arguments).future()


def survey(options: Options) -> ClusterPlacement:
    """Joins the cluster, and finds how many replicas it has room for, and in which dtype."""
    if not find_spec("ray"):
        raise UserError(f"{flag('ray')} needs Ray. Install the version that the cluster runs: pip install ray==VERSION")
    devices = [part.strip().lower() for part in (options.device or "auto").split(",")]
    if devices not in (["auto"], ["cuda"]) and set(devices) != {"cpu"}:
        raise UserError(f"Ray chooses the cards, so with {flag('ray')}, device is cuda or cpu, not {options.device!r}.")
    _connect(str(options.ray))
    nodes = [node["Resources"] for node in _live_nodes()]
    on_cpu = "cpu" in devices or (devices == ["auto"] and not any("GPU" in node for node in nodes))
    placement = ClusterPlacement(
        (),
        torch.float32 if options.dtype == "auto" else named_dtype(options.dtype),
        bool(options.load_in_4bit),
        eight_bits_of(options),
        cpu_replicas=len(devices) if on_cpu else 0,
        model_parallel=options.model_parallel,
    )
    if not (replicas := sum(len(placement.shares(node)) for node in nodes)):
        raise UserError(f"The Ray cluster has no {placement.kind}. Add a node that has one, and see `ray status`.")
    dtype = _dtype_of_cards(nodes) if options.dtype == "auto" and not on_cpu else placement.dtype
    return replace(placement, replicas=replicas, dtype=dtype)


def _live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _connect(address: str) -> None:
    """The connection lasts as long as this process. One that the caller has made already is used as it is."""
    import ray

    if address != "auto":
        _check_listening(address)
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in ("auto", joined) and _addresses.get(joined) != address:
            raise UserError(f"This program is already on the Ray cluster at {joined}. Pass ray='auto' to use that.")
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING)
        _addresses[ray.get_runtime_context().gcs_address] = address
    except Exception as error:  # Ray's errors for a bad address, version or token share no narrower class.
        raise UserError(f"Cannot join the Ray cluster at {address} ({explain(error)}). {_REMEDY}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would exit without writing the results.


def _check_listening(address: str) -> None:
    """Refuses an address at which nothing listens, where Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise UserError(f"ray must be auto, or the head's HOST:PORT as `ray start` prints it, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). {_REMEDY}") from error


def _dtype_of_cards(nodes: list[dict[str, float]]) -> torch.dtype:
    """The dtype that all the cluster's GPUs support. This process may have none, so one GPU of each model is asked."""
    import ray

    models = {name for node in nodes if "GPU" in node for name in node if name.startswith("accelerator_type:")}
    ask = ray.remote(_own_dtype)
    asked = [ask.options(num_cpus=0, num_gpus=1, resources={model: 0.001}).remote() for model in models]
    asked = asked or [ask.options(num_cpus=0, num_gpus=1).remote()]
    if ray.wait(asked, num_returns=len(asked), timeout=_PATIENCE_SECONDS)[1]:
        logger.warning("Waiting for Ray to free a GPU. See `ray status`.")
    try:
        return torch.bfloat16 if set(ray.get(asked)) == {torch.bfloat16} else torch.float16
    except ray.exceptions.RayError as error:
        raise UserError(
            f"A GPU node of the Ray cluster is unusable. {explain(getattr(error, 'cause', error))}"
        ) from error


def _own_dtype() -> torch.dtype:
    return choose_placements(Options(device="cuda"))[0].dtype
