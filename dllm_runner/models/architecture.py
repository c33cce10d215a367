from typing import Any

from dllm_runner.families import FAMILIES
from dllm_runner.families.family import Architecture  # noqa: F401


def read_architecture(config: dict[str, Any]) -> Any:
    return FAMILIES[config["model_type"].lower()].read_architecture(config)
