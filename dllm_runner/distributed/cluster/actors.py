"""The replicas that a verb has on the cluster."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dllm_runner.distributed.cluster.connection import live_nodes
from dllm_runner.distributed.cluster.placement import ClusterPlacement
from dllm_runner.distributed.cluster.replica import Replica

_CLOSE_SECONDS = 5  # For the calls that are under way.


@dataclass(frozen=True, eq=False)
class Actor:
    handle: Any
    name: str
    device: str
    threads: int  # 0 leaves them alone.


class Actors:
    """Each node is filled once. An actor that dies is not started again, since what killed it may do so for ever."""

    def __init__(self, placement: ClusterPlacement) -> None:
        self.alive: list[Actor] = []
        self._placement, self._class = placement, ray.remote(Replica)
        self._nodes: set[str] = set()

    def fill_new_nodes(self) -> list[Actor]:
        started = []
        for node in live_nodes():
            if node["NodeID"] not in self._nodes:
                self._nodes.add(node["NodeID"])
                on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                for number, share in enumerate(self._placement.shares(node["Resources"])):
                    handle = self._class.options(scheduling_strategy=on_node, **share).remote()
                    name = f"Replica {number} on {node['NodeManagerAddress']}"
                    started.append(Actor(handle, name, "cuda" if share["num_gpus"] else "cpu", share["num_cpus"]))
        self.alive += started
        return started

    def drop(self, actor: Actor) -> None:
        self.alive.remove(actor)
        ray.kill(actor.handle)  # One that was only out of reach would keep its GPU.

    def close(self) -> None:
        if closing := [actor.handle.close.remote() for actor in self.alive]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for actor in list(self.alive):
            self.drop(actor)
