"""A real Ray cluster on loopback, for tests and benchmarks. It contacts no other address."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

LOOPBACK = "127.0.0.1"
_ENVIRONMENT = {
    # Despite its name it holds on Linux. Else Ray finds its address by pointing a socket at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}


@contextmanager
def loopback_cluster(nodes: int) -> Iterator[Any]:
    """Each node has one core. `auto` means this cluster."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        os.environ |= _ENVIRONMENT | {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        import ray
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        # Ray read the variable when it was first imported, which may have been earlier.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and the statistics off, this process would ask the clouds' metadata addresses.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        for _ in range(nodes):
            add_node(cluster)
        os.environ["RAY_ADDRESS"] = cluster.address
        yield cluster


def add_node(cluster: Any, gpus: int = 0) -> Any:
    """Where Ray finds a TPU, it asks a metadata address about it, so it is told that there is none."""
    quiet = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False, "resources": {"TPU": 0}}
    return cluster.add_node(
        num_cpus=1, num_gpus=gpus, node_ip_address=LOOPBACK, dashboard_agent_listen_port=None, **quiet
    )
