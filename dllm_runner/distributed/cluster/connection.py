"""Joining a Ray cluster that is already running, and seeing what it has."""

import logging
import signal
import socket
import threading
from dataclasses import replace
from typing import Any

import ray
import torch

from dllm_runner.distributed.cluster.placement import ClusterPlacement
from dllm_runner.errors import UserError, explain
from dllm_runner.models.placement import choose_placements, eight_bits_of, named_dtype
from dllm_runner.options import Options

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60  # A longer wait for the cluster is explained.
_CONNECT_SECONDS = 10
_REMEDY = "Start a cluster with `ray start --head`, and run this on one of its nodes."
_addresses: dict[str, str] = {}  # As the user spelled them, by Ray's spelling.


def survey(options: Options) -> ClusterPlacement:
    devices = [part.strip().lower() for part in (options.device or "auto").split(",")]
    if devices not in (["auto"], ["cuda"]) and set(devices) != {"cpu"}:
        raise UserError(f"Ray chooses the cards, so with --ray, device is cuda or cpu, not {options.device!r}.")
    _connect(str(options.ray))
    nodes = [node["Resources"] for node in live_nodes()]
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


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _connect(address: str) -> None:
    """For the rest of this process's life. A caller's own connection is used as it is."""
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
    except Exception as error:  # Its refusals of an address, a version and a token have no other base in common.
        raise UserError(f"Cannot join the Ray cluster at {address} ({explain(error)}). {_REMEDY}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's would exit without writing the results.


def _check_listening(address: str) -> None:
    """Ray would try for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise UserError(f"ray must be auto, or the head's HOST:PORT as `ray start` prints it, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). {_REMEDY}") from error


def _dtype_of_cards(nodes: list[dict[str, float]]) -> torch.dtype:
    """This process may have no card, so one of each model is asked."""
    models = {name for node in nodes if "GPU" in node for name in node if name.startswith("accelerator_type:")}
    ask = ray.remote(_own_dtype)
    asked = [ask.options(num_cpus=0, num_gpus=1, resources={model: 0.001}).remote() for model in models]
    asked = asked or [ask.options(num_cpus=0, num_gpus=1).remote()]
    if ray.wait(asked, num_returns=len(asked), timeout=PATIENCE_SECONDS)[1]:
        logger.warning("Waiting for Ray to free a GPU. See `ray status`.")
    try:
        return torch.bfloat16 if set(ray.get(asked)) == {torch.bfloat16} else torch.float16
    except ray.exceptions.RayError as error:
        raise UserError(
            f"A GPU node of the Ray cluster is unusable. {explain(getattr(error, 'cause', error))}"
        ) from error


def _own_dtype() -> torch.dtype:
    return choose_placements(Options(device="cuda"))[0].dtype
