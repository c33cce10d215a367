"""Where the weights go on a Ray cluster."""

from dataclasses import dataclass

from dllm_runner.models.placement import Placement


@dataclass(frozen=True, kw_only=True)
class ClusterPlacement(Placement):
    """Of all the replicas. None is in this process, so `devices` is empty."""

    cpu_replicas: int  # On each node. 0 uses the GPUs.
    model_parallel: bool
    replicas: int = 0  # When the run was planned.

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
