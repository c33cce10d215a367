"""The modules of a Llama-like network. `transformer.py` has the arithmetic.

The modules have the checkpoint's own names. So PEFT and bitsandbytes find them as they would in the authors' classes,
and a live model of such a class can take our network's place.
"""

import torch
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.experts import Mixture
from dllm_runner.models.linear import stack_weights


class TransformerLayer(nn.Module):
    """One layer's attention and MLP. Its modules stay together on one device."""


def module_paths(shape: Architecture, index: int) -> dict[str, str]:
    """By role, the path of each module in one transformer layer."""
    has_experts = shape.routing and index >= shape.routing.dense_layers
    roles = [
        "attention_norm",
        *(["query_key_value"] if shape.joins_qkv else ["query", "key", "value"]),
        "attention_out",
        *(["query_norm", "key_norm"] if shape.has_qk_norms else []),
        "mlp_norm",
        *(["mixture"] if has_experts else ["gate", "up", "down"]),
    ]
    return {role: getattr(shape.names, role) for role in roles}


def transformer_layers(network: nn.Module, shape: Architecture) -> list[dict[str, nn.Module]]:
    """For each transformer layer, its modules by role."""
    return [
        {role: layer.get_submodule(path) for role, path in module_paths(shape, index).items()}
        for index, layer in enumerate(network.get_submodule(shape.names.layers).children())
    ]


def build_skeleton(shape: Architecture) -> nn.Module:
    """The network on the meta device, with shapes but no weights."""
    names = shape.names
    with torch.device("meta"):
        # Given a weight, an embedding skips its random initialisation, which on this device imports the compiler.
        embedding = nn.Embedding(shape.vocabulary, shape.width, _weight=torch.empty(shape.vocabulary, shape.width))
        layers: dict[str, nn.Module] = {names.embedding: embedding}
        for index in range(shape.layers):
            layers[f"{names.layers}.{index}"] = TransformerLayer()
            for role, name in module_paths(shape, index).items():
                layers[f"{names.layers}.{index}.{name}"] = _build_module(shape, role)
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


def _build_module(shape: Architecture, role: str) -> nn.Module:
    if role == "mixture":
        assert shape.routing
        return Mixture(shape.width, shape.routing)
    if role.endswith("_norm"):
        return nn.RMSNorm(shape.head_width if role in ("query_norm", "key_norm") else shape.width, shape.norm_eps)
    width, queries, keys = shape.width, shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    inputs, outputs, bias = {
        "query_key_value": (width, queries + 2 * keys, shape.qkv_bias),
        "query": (width, queries, shape.qkv_bias),
        "key": (width, keys, shape.qkv_bias),
        "value": (width, keys, shape.qkv_bias),
        "attention_out": (queries, width, shape.attention_out_bias),
        "gate": (width, shape.mlp_width, shape.mlp_bias),
        "up": (width, shape.mlp_width, shape.mlp_bias),
        "down": (shape.mlp_width, width, shape.mlp_bias),
    }[role]
    return nn.Linear(inputs, outputs, bias)


def stack_layers(network: nn.Module, shape: Architecture, *, projections: bool) -> None:
    """Joins weights for larger matrix products: each layer's experts and, with `projections`, those with one input."""
    for layers in transformer_layers(network, shape):
        if isinstance(mixture := layers.get("mixture"), Mixture):
            mixture.stack()
        for roles in (("query", "key", "value"), ("gate", "up")) if projections else ():
            if all(type(layers.get(role)) is nn.Linear for role in roles):
                stack_weights([layers[role] for role in roles])


def rotary_frequencies(shape: Architecture) -> tuple[Tensor, float]:
    """A frequency for each pair of rotated channels, and a factor for the sines and cosines."""
    width = shape.rotary_width or shape.head_width
    if not shape.rope_scaling:
        return 1 / shape.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
    from transformers import AutoConfig  # Slow to import.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, parameters = shape.rope_scaling
    sizes = {"head_dim": width, "max_position_embeddings": shape.max_length, "rope_theta": shape.rope_theta}
    config = AutoConfig.for_model("llama", **sizes)
    # Set afterwards, since the constructor complains of a factor below 1, which Nemotron's 3B base model has.
    settings = {"rope_type": kind, "rope_theta": shape.rope_theta, **dict(parameters)}
    setattr(config, "rope_parameters" if hasattr(config, "rope_parameters") else "rope_scaling", settings)
    return ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))


def other_activation(shape: Architecture) -> nn.Module | None:
    """The MLP's activation, unless it is SiLU."""
    if shape.activation == "silu":
        return None
    from transformers.activations import ACT2FN  # Slow to import.

    return ACT2FN[shape.activation]
