"""The ways to fit a model into less memory, and which families have them."""

import torch

from dllm_runner.errors import UserError
from dllm_runner.families.family import Family
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.placement import Placement
from dllm_runner.wording import flag


def check_ways_to_fit(checkpoint: Checkpoint, placement: Placement) -> None:
    """Refuses 4 bits and model_parallel for a family that lacks them."""
    family = checkpoint.family
    if len(placement.devices) > 1 and not _can_span_devices(checkpoint):
        raise UserError(
            f"model_parallel is not for {family.name} models. Leave it out, and each device runs a replica."
        )
    if placement.load_in_4bit and not _shrinks_in_4_bits(family):
        raise UserError(
            f"load_in_4bit is not for {family.name} models: nearly all their weights are experts, which bitsandbytes "
            f"leaves as they are. Leave it out. If one GPU is too small, {flag('model_parallel')} spreads them over "
            "several."
        )


def weights_do_not_fit(checkpoint: Checkpoint, placement: Placement) -> UserError:
    """The error for weights that do not fit. It suggests only remedies that the family has and the run does not use."""
    ways = ["free some memory"]
    if placement.dtype == torch.float32 and not placement.eight_bits:
        ways.append(flag("dtype", "bfloat16", verb="pass"))
    if _shrinks_in_4_bits(checkpoint.family) and not (placement.load_in_4bit or placement.eight_bits):
        ways.append(flag("load_in_4bit", True, verb="pass"))
    if _can_span_devices(checkpoint) and len(placement.devices) < torch.cuda.device_count() > 1:
        ways.append(f"spread them over all {torch.cuda.device_count()} GPUs with {flag('model_parallel')}")
    return UserError(
        f"The weights of {checkpoint.source.name} do not fit on {placement}. "
        f"To make them fit, {', '.join(ways)}, or use a machine with more memory."
    )


def _can_span_devices(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.architecture or checkpoint.family.transformers_class)


def _shrinks_in_4_bits(family: Family) -> bool:
    """bitsandbytes quantises linear layers, and transformers keeps DiffusionGemma's experts as bare tensors."""
    return not family.transformers_class
