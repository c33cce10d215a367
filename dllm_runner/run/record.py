"""What results.json says about the machine."""

import platform
import re
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import dllm_runner
from dllm_runner.engine.model import Model
from dllm_runner.engine.replicas.coordinator import count_replicas
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options
from dllm_runner.results.answers import Timing

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "accelerate", "datasets", "lm_eval")


def describe_timing(model: Model, options: Options) -> Timing:
    backend = model.describe().get("backend")
    return Timing(
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        hardware=_hardware(model.placements[0]) if model.placements else "unknown hardware",
        replicas=model.replicas,
        batch_size=options.batch_size,
        backend=backend,
        experimental=list(options.experimental),
    )


def _hardware(placement: Placement) -> str:
    """Names one replica's devices without their numbers, so that two cards of one kind count as the same hardware."""
    if not placement.devices:  # A cluster's devices are on other machines.
        return str(placement)
    return " + ".join(
        torch.cuda.get_device_name(device) if device.type == "cuda" else _processor() for device in placement.devices
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")  # On Linux, `platform.processor` gives only the instruction set.
    named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    threads = torch.get_num_threads()
    return f"{named[1].strip() if named else platform.processor() or 'a CPU'} ({threads} thread{'s' * (threads > 1)})"


@cache  # Looking one up reads the library's whole description, and a loaded library keeps its version.
def _version_of(library: str) -> str:
    return metadata.version(library)


def describe_environment(placements: list[Placement], *, alone: bool = False) -> dict[str, Any]:
    devices = [device for placement in placements for device in placement.devices]
    libraries = (*_LIBRARIES, "bitsandbytes") if any(place.load_in_4bit for place in placements) else _LIBRARIES
    return {
        "devices": [
            f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
            for device in devices
        ]
        or list(map(str, placements)),  # A cluster's devices are on other machines.
        "replicas": len(placements) if alone else count_replicas(placements),
        "cuda": torch.version.cuda,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "dllm_eval": dllm_runner.__version__,
        **{name: _version_of(name) for name in libraries},
    }
