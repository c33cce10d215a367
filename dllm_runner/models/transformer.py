"""The bidirectional transformer behind LLaDA and Dream.

The network is only a tree of layers under the checkpoint's own names, and the arithmetic lives outside it. So PEFT
and bitsandbytes find what they would in the authors' classes, and those classes' layers can stand in for ours.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser

_BLOCK_ROLES = ("attention_norm", "query", "key", "value", "attention_out", "mlp_norm", "gate", "up", "down")


class Block(nn.Module):
    """Layers that stay together on one device."""


def build_network(shape: Architecture) -> nn.Module:
    """The layers, without storage."""
    names, width, kv_width = shape.names, shape.width, shape.kv_heads * shape.head_width
    with torch.device("meta"):
        # Given a weight, an embedding skips its random initialisation, which on this device imports the compiler.
        embedding = nn.Embedding(shape.vocabulary, width, _weight=torch.empty(shape.vocabulary, width))
        layers: dict[str, nn.Module] = {names.embedding: embedding}
        for index in range(shape.layers):
            block = {
                names.attention_norm: nn.RMSNorm(width, shape.norm_eps),
                names.query: nn.Linear(width, width, bias=shape.qkv_bias),
                names.key: nn.Linear(width, kv_width, bias=shape.qkv_bias),
                names.value: nn.Linear(width, kv_width, bias=shape.qkv_bias),
                names.attention_out: nn.Linear(width, width, bias=False),
                names.mlp_norm: nn.RMSNorm(width, shape.norm_eps),
                names.gate: nn.Linear(width, shape.mlp_width, bias=False),
                names.up: nn.Linear(width, shape.mlp_width, bias=False),
                names.down: nn.Linear(shape.mlp_width, width, bias=False),
            }
            layers[f"{names.blocks}.{index}"] = Block()
            layers |= {f"{names.blocks}.{index}.{name}": layer for name, layer in block.items()}
        layers[names.final_norm] = nn.RMSNorm(width, shape.norm_eps)
        layers[names.head] = nn.Linear(width, shape.vocabulary, bias=False)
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


class Transformer(LayeredDenoiser):
    def __init__(self, network: nn.Module, shape: Architecture) -> None:
        names = shape.names
        self._embedding, self._final_norm, self._head = map(
            network.get_submodule, (names.embedding, names.final_norm, names.head)
        )
        self._blocks = [
            SimpleNamespace(**{role: block.get_submodule(getattr(names, role)) for role in _BLOCK_ROLES})
            for block in network.get_submodule(names.blocks).children()
        ]
        devices = [next(block.attention_norm.parameters()).device for block in self._blocks]
        self._norm_device = next(self._final_norm.parameters()).device
        self._head_device = next(self._head.parameters(), self._final_norm.weight).device
        super().__init__(network, self._embedding, shape, devices)
        exponents = torch.arange(0, shape.head_width, 2, dtype=torch.float32) / shape.head_width
        self._frequencies = {device: (1 / shape.rope_theta**exponents).to(device) for device in self._devices}
        self.rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = _rotate
        self.gated: Callable[[Tensor, Tensor], Tensor] = _gated
        self.before_attention, self.after_attention = self._project, self._mix

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        return self.run(Packing(feeds, self.device, one_call=self.attends_in_one_call), cache)

    def run(self, packing: Packing, cache: Cache | None) -> Tensor:
        hidden = self._embedding(packing.ids)  # [tokens, width]
        for index, (block, device) in enumerate(zip(self._blocks, self._devices, strict=True)):
            if index == 0 or device != hidden.device:
                hidden, packing = hidden.to(device), packing.to(device)
                angles = packing.positions[:, None, None] * self._frequencies[device]
                cos, sin = angles.cos(), angles.sin()
            heads = self.before_attention(block, hidden, cos, sin)
            attended = packing.attend(*heads, cache[index] if cache else None).flatten(1)
            if index == len(self._blocks) - 1:  # From here on no position looks at another.
                hidden, attended = hidden[packing.wanted_rows], attended[packing.wanted_rows]
            hidden = self.after_attention(block, hidden, attended)
        return self._final_norm(hidden.to(self._norm_device)).to(self._head_device)

    def _project(self, block: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed, heads = block.attention_norm(hidden), (hidden.shape[0], -1, self._shape.head_width)
        queries = self.rotate(block.query(normed).view(heads), cos, sin)
        keys = self.rotate(block.key(normed).view(heads), cos, sin)
        return queries, keys, block.value(normed).view(heads)

    def _mix(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + block.attention_out(attended)
        normed = block.mlp_norm(hidden)
        return hidden + block.down(self.gated(block.gate(normed), block.up(normed)))

    def compile(self, **settings: Any) -> None:
        """The halves of a block, which every layer and every size of pass then share. Attention stays as it is."""
        self.rotate, self.gated = _rotate, _gated  # The compiler fuses these with their neighbours.
        self.before_attention = torch.compile(self._project, dynamic=True, fullgraph=True, **settings)
        self.after_attention = torch.compile(self._mix, dynamic=True, fullgraph=True, **settings)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions, in float32: heads [tokens, heads, head width], by angles [tokens, 1, head width / 2]."""
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up
