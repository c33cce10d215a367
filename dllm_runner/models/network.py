"""The layers of a Llama-like network, under the checkpoint's own names. `transformer.py` has the arithmetic.

So PEFT and bitsandbytes find what they would in the authors' classes, and those classes' layers can stand in for ours.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.experts import Mixture
from dllm_runner.models.linear import stack_weights


class Block(nn.Module):
    """Layers that stay together on one device."""


def layer_names(shape: Architecture, index: int) -> dict[str, str]:
    """By role, the path of each layer that a block has."""
    names, has_experts = shape.names, shape.routing and index >= shape.routing.dense_layers
    if shape.rotary_width:  # LLaDA2.
        attention = {"query_key_value": "attention.query_key_value", "attention_out": "attention.dense"}
        attention |= {"query_norm": "attention.query_layernorm", "key_norm": "attention.key_layernorm"}
    else:
        attention = {role: getattr(names, role) for role in ("query", "key", "value", "attention_out")}
        if _settings(shape).get("model_type") == "qwen3":
            attention |= {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
    mlp = {"mixture": "mlp"} if has_experts else {role: getattr(names, role) for role in ("gate", "up", "down")}
    return {"attention_norm": names.attention_norm, **attention, "mlp_norm": names.mlp_norm, **mlp}


def build_skeleton(shape: Architecture) -> nn.Module:
    """The layers, without storage."""
    names = shape.names
    with torch.device("meta"):
        # Given a weight, an embedding skips its random initialisation, which on this device imports the compiler.
        embedding = nn.Embedding(shape.vocabulary, shape.width, _weight=torch.empty(shape.vocabulary, shape.width))
        layers: dict[str, nn.Module] = {names.embedding: embedding}
        for index in range(shape.layers):
            layers[f"{names.blocks}.{index}"] = Block()
            for role, name in layer_names(shape, index).items():
                layers[f"{names.blocks}.{index}.{name}"] = _build_layer(shape, role)
        layers[names.final_norm] = nn.RMSNorm(shape.width, shape.norm_eps)
        layers[names.head] = nn.Linear(shape.width, shape.vocabulary, bias=False)
    if shape.tied_head:
        layers[names.head].weight = embedding.weight

    network = nn.Module()
    for path, layer in layers.items():
        *parents, name = path.split(".")
        node = network
        for parent in parents:
            if not hasattr(node, parent):
                node.add_module(parent, nn.Module())
            node = getattr(node, parent)
        node.add_module(name, layer)
    return network.eval()


def _build_layer(shape: Architecture, role: str) -> nn.Module:
    if role == "mixture":
        assert shape.routing
        return Mixture(shape.width, shape.routing)
    if role.endswith("_norm"):
        return nn.RMSNorm(shape.head_width if role in ("query_norm", "key_norm") else shape.width, shape.norm_eps)
    settings, width = _settings(shape), shape.width
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    attention_bias = bool(settings.get("attention_bias")) and settings["model_type"] != "qwen2"
    mlp_bias = bool(settings.get("mlp_bias")) and settings["model_type"] == "llama"
    inputs, outputs, bias = {
        "query_key_value": (width, queries + 2 * keys, False),
        "query": (width, queries, shape.qkv_bias or attention_bias),
        "key": (width, keys, shape.qkv_bias or attention_bias),
        "value": (width, keys, shape.qkv_bias or attention_bias),
        "attention_out": (queries, width, attention_bias),
        "gate": (width, shape.mlp_width, mlp_bias),
        "up": (width, shape.mlp_width, mlp_bias),
        "down": (shape.mlp_width, width, mlp_bias),
    }[role]
    return nn.Linear(inputs, outputs, bias)


def stack_layers(network: nn.Module, shape: Architecture, *, projections: bool) -> None:
    """Joins the weights that one product can serve: a block's experts, and `projections` that read the same input."""
    for index, block in enumerate(network.get_submodule(shape.names.blocks).children()):
        layers = {role: block.get_submodule(name) for role, name in layer_names(shape, index).items()}
        if isinstance(mixture := layers.get("mixture"), Mixture):
            mixture.stack()
        for roles in (("query", "key", "value"), ("gate", "up")) if projections else ():
            if all(type(layers.get(role)) is nn.Linear for role in roles):
                stack_weights([layers[role] for role in roles])


def rotary_frequencies(shape: Architecture) -> tuple[Tensor, float]:
    """A frequency for each pair of channels that turns, and a factor on the angles' sines and cosines."""
    width, settings = shape.rotary_width or shape.head_width, _settings(shape)
    if not settings.get("rope_scaling"):
        return 1 / shape.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
    from transformers import AutoConfig  # Slow to import.
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    changed = {"head_dim": width, "rope_scaling": dict(settings["rope_scaling"])}  # transformers writes into that.
    rotary = LlamaRotaryEmbedding(AutoConfig.for_model(**settings | changed))
    return rotary.inv_freq, rotary.attention_scaling


def other_activation(shape: Architecture) -> nn.Module | None:
    """The MLP's activation, unless it is SiLU."""
    if (name := _settings(shape).get("hidden_act", "silu")) == "silu":
        return None
    from transformers.activations import ACT2FN  # Slow to import.

    return ACT2FN[name]


def _settings(shape: Architecture) -> dict[str, Any]:
    return shape.transformers_config or {}
