"""NF4 with double quantisation, as QLoRA trainers load their base."""

from typing import Any

import torch
from torch import Tensor, nn

SETTINGS: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}


def quantised(layer: nn.Linear, weight: Tensor, device: torch.device) -> nn.Module:
    """A 4-bit layer in the place of `layer`, whose bias it takes over."""
    import bitsandbytes

    result = bitsandbytes.nn.Linear4bit(
        layer.in_features, layer.out_features, bias=False, compute_dtype=weight.dtype, device="meta", **SETTINGS
    )
    result.weight = bitsandbytes.nn.Params4bit(weight, requires_grad=False, module=result, **SETTINGS).to(device)
    result.bias = layer.bias
    return result.eval()


def transformers_config(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=SETTINGS["quant_type"],
        bnb_4bit_use_double_quant=SETTINGS["compress_statistics"],
        bnb_4bit_compute_dtype=dtype,
    )


def keep_trained_arithmetic(network: nn.Module) -> None:
    """On some CPUs bitsandbytes would repack the weights for a bfloat16 kernel, which fails on widths such as 96."""
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
