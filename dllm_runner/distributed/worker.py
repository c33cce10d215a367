"""SHIM: forwards an old name until its last caller has moved."""

from dllm_runner.distributed.coordinator import count_replicas as count_replicas
