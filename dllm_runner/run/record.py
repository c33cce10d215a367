"""What results.json says about the model and the machine."""

import platform
from importlib import metadata
from typing import Any

import torch

import dllm_runner
from dllm_runner.engine.replicas.coordinator import count_replicas
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.placement import Placement

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "accelerate", "datasets", "lm_eval")


def describe_model(checkpoint: Checkpoint, placement: Placement) -> dict[str, Any]:
    return {
        "name": checkpoint.source.name,
        "path": str(checkpoint.source.folder),
        "family": checkpoint.family.name,
        "revision": checkpoint.source.revision,
        "digest": checkpoint.digest,
        "dtype": placement.dtype_name,
        "load_in_4bit": placement.load_in_4bit,
        "max_length": checkpoint.max_length,
        **checkpoint.origins,
    }


def fingerprint(checkpoint: Checkpoint, placement: Placement) -> dict[str, Any]:
    """What every saved answer is tied to."""
    return {
        "model": checkpoint.digest,
        "adaptor": checkpoint.adaptor and checkpoint.adaptor.digest,
        "tokenizer": checkpoint.tokenizer.digest,
        "family": checkpoint.reading,
        "dtype": placement.dtype_name,
        "load_in_4bit": placement.load_in_4bit,
    }


def algorithm_versions(checkpoint: Checkpoint, placement: Placement | None = None) -> dict[str, int]:
    """Raise one, for the checkpoints that it concerns, with any correction that changes an answer."""
    # Generation 2: DiffuCoder's padding token ends a reply.
    # Generation 3: with weights of fewer than 32 bits, the head's output is float32.
    # Likelihood 2: the same, and the choices of a document share their random order.
    is_narrow = placement is not None and placement.dtype != torch.float32
    return {"generation": 3 if is_narrow else 2 if checkpoint.padding_ids else 1, "likelihood": 2}


def describe_environment(placements: list[Placement], *, alone: bool = False) -> dict[str, Any]:
    devices = [device for placement in placements for device in placement.devices]
    libraries = (*_LIBRARIES, "bitsandbytes") if any(place.load_in_4bit for place in placements) else _LIBRARIES
    return {
        "devices": [
            f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
            for device in devices
        ]
        or list(map(str, placements)),  # A cluster's are on other machines.
        "replicas": len(placements) if alone else count_replicas(placements),
        "cuda": torch.version.cuda,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "dllm_eval": dllm_runner.__version__,
        **{name: metadata.version(name) for name in libraries},
    }
