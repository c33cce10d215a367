"""The arithmetic of every Llama-like family, over the layers of `network.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing, packing_for
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser
from dllm_runner.models.graphs import Graphs
from dllm_runner.models.layout import Layout
from dllm_runner.models.linear import together
from dllm_runner.models.network import layer_names, other_activation, rotary_frequencies
from dllm_runner.models.steps import PORTABLE, Steps
from dllm_runner.models.tiles import TiledPacking, plan_tiles


class _Block:
    """One block's layers, by what they do."""

    def __init__(self, layers: dict[str, Any], shape: Architecture, steps: Steps) -> None:
        self.attention_norm, self.mlp_norm = layers["attention_norm"], layers["mlp_norm"]
        self.query_norm, self.key_norm = layers.get("query_norm"), layers.get("key_norm")
        self.attention_out, self.device = layers["attention_out"], next(self.attention_norm.parameters()).device
        self.project: Callable[[Tensor], Sequence[Tensor]]
        self.mlp: Callable[[Tensor], Tensor]
        self.waits_for_the_host = False
        if joined := layers.get("query_key_value"):
            widths = [heads * shape.head_width for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
            self.project = lambda normed: joined(normed).split(widths, dim=-1)
        else:
            self.project = together([layers["query"], layers["key"], layers["value"]])
        if mixture := layers.get("mixture"):
            stacked = mixture.stack()
            self.mlp, self.waits_for_the_host = lambda normed: mixture.mix(normed, stacked, steps), not stacked
        else:
            widen, down, activation = together([layers["gate"], layers["up"]]), layers["down"], other_activation(shape)
            gated = (lambda gate, up: activation(gate) * up) if activation else steps.gated
            self.mlp = lambda normed: down(gated(*widen(normed)))


class Transformer(LayeredDenoiser):
    def __init__(self, network: nn.Module, shape: Architecture, steps: Steps = PORTABLE) -> None:
        names, self.steps = shape.names, steps
        self._embedding, self._final_norm, self._head = map(
            network.get_submodule, (names.embedding, names.final_norm, names.head)
        )
        self._blocks = [
            _Block({role: block.get_submodule(name) for role, name in layer_names(shape, index).items()}, shape, steps)
            for index, block in enumerate(network.get_submodule(names.blocks).children())
        ]
        self._norm_device = next(self._final_norm.parameters()).device
        self._head_device = next(self._head.parameters(), self._final_norm.weight).device
        super().__init__(network, self._embedding, shape, [block.device for block in self._blocks])
        frequencies, self._rotary_scale = rotary_frequencies(shape)
        self._frequencies = {device: frequencies.to(device) for device in self._devices}
        self._group = shape.heads // shape.kv_heads
        self.graphs: Graphs | None = None
        if steps.attends_in_tiles and len(self.devices) == 1 and not any(b.waits_for_the_host for b in self._blocks):
            inner = shape.routing.chosen * shape.routing.width if shape.routing else shape.mlp_width
            attention = 2 * (shape.heads + shape.kv_heads) * shape.head_width
            self.graphs = Graphs(self.device, self._group, layer_weights=shape.width * (attention + 3 * inner))

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        layout = Layout(feeds)
        if not self.steps.attends_in_tiles:
            return self.run(packing_for(layout, self.device), cache)
        if self.uses_graphs and self.graphs and (hidden := self.graphs.replay(self.run, layout, cache)) is not None:
            return hidden
        return self.run(TiledPacking(plan_tiles(layout, self._group), self.device), cache)

    def run(self, packing: Packing | TiledPacking, cache: Cache | None) -> Tensor:
        steps, hidden = self.steps, self._embedding(packing.ids)  # [tokens, width]
        update = torch.zeros_like(hidden)  # What the latest layer adds to `hidden`. The next norm does the adding.
        for index, block in enumerate(self._blocks):
            if block.device != hidden.device:
                hidden, update, packing = hidden.to(block.device), update.to(block.device), packing.to(block.device)
            if index == 0 or block.device != self._devices[index - 1]:
                angles = packing.positions[:, None, None] * self._frequencies[block.device]
                cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
            hidden, normed = steps.add_and_norm(hidden, update, block.attention_norm)
            queries, keys, values = (part.unflatten(1, (-1, self._shape.head_width)) for part in block.project(normed))
            queries, keys = (
                steps.rotate(queries, block.query_norm, cos, sin),
                steps.rotate(keys, block.key_norm, cos, sin),
            )
            attended = packing.attend(queries, keys, values, cache[index] if cache else None).flatten(1)
            if index == len(self._blocks) - 1:  # From here on no position looks at another.
                hidden, attended = (states.index_select(0, packing.wanted_rows) for states in (hidden, attended))
            hidden, normed = steps.add_and_norm(hidden, block.attention_out(attended), block.mlp_norm)
            update = block.mlp(normed)
        return self._final_norm((hidden + update).to(self._norm_device)).to(self._head_device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
