"""The arithmetic of every Llama-like family, over the modules of `network.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.families.family import Architecture
from dllm_runner.models.attention import Packing, packing_for
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser
from dllm_runner.models.experts import number_runs
from dllm_runner.models.graphs import Graphs
from dllm_runner.models.hooks import Hooks
from dllm_runner.models.layout import Layout
from dllm_runner.models.linear import DraftUpdate, together
from dllm_runner.models.network import other_activation, rotary_frequencies, transformer_layers
from dllm_runner.models.steps import PORTABLE, Steps
from dllm_runner.models.tiles import TiledPacking, plan_tiles

Rotation = tuple[Tensor, Tensor]  # Cosines and sines, each [tokens, 1, pairs of channels].


class _Layer:
    """One transformer layer's modules, as the functions that a pass calls."""

    def __init__(self, modules: dict[str, Any], shape: Architecture, steps: Steps) -> None:
        self.attention_norm, self.mlp_norm = modules["attention_norm"], modules["mlp_norm"]
        self.query_norm, self.key_norm = modules.get("query_norm"), modules.get("key_norm")
        self.attention_out, self.device = modules["attention_out"], next(self.attention_norm.parameters()).device
        self.project: Callable[[Tensor], Sequence[Tensor]]
        self.mlp: Callable[[Tensor, Tensor | None], Tensor]  # It also takes the tokens' runs, for routing.
        self.waits_for_the_host = False
        if joined := modules.get("query_key_value"):
            widths = [heads * shape.head_width for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
            self.project = lambda normed: joined(normed).split(widths, dim=-1)
        else:
            self.project = together([modules["query"], modules["key"], modules["value"]])
        if mixture := modules.get("mixture"):
            stacked = mixture.stack()
            self.mlp = lambda normed, runs: mixture.mix(normed, runs, stacked, steps)
            self.waits_for_the_host = not stacked
        else:
            widen, down = together([modules["gate"], modules["up"]]), modules["down"]
            activation = other_activation(shape)
            gated = (lambda gate, up: activation(gate) * up) if activation else steps.gated
            self.mlp = lambda normed, _runs: down(gated(*widen(normed)))


class Transformer(LayeredDenoiser):
    def __init__(self, network: nn.Module, shape: Architecture, steps: Steps = PORTABLE) -> None:
        names, self.steps = shape.names, steps
        self._embedding, self._final_norm, self._head = map(
            network.get_submodule, (names.embedding, names.final_norm, names.head)
        )
        self._layers = [_Layer(modules, shape, steps) for modules in transformer_layers(network, shape)]
        self._norm_device = next(self._final_norm.parameters()).device
        self._head_device = next(self._head.parameters(), self._final_norm.weight).device
        super().__init__(network, self._embedding, shape, [layer.device for layer in self._layers])
        frequencies, self._rotary_scale = rotary_frequencies(shape)
        self._frequencies = {device: frequencies.to(device) for device in self._devices}
        self._group = shape.heads // shape.kv_heads
        self.graphs: Graphs | None = None
        waits_for_the_host = any(layer.waits_for_the_host for layer in self._layers)
        if steps.attends_in_tiles and len(self.devices) == 1 and not waits_for_the_host:
            inner = shape.routing.chosen * shape.routing.width if shape.routing else shape.mlp_width
            attention = 2 * (shape.heads + shape.kv_heads) * shape.head_width
            self.graphs = Graphs(self.device, self._group, layer_weights=shape.width * (attention + 3 * inner))

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        layout = Layout(feeds)
        hooks = Hooks(layout) if layout.reaches_inside else None
        if not self.steps.attends_in_tiles:
            return self.run(packing_for(layout, self.device), cache, hooks)
        graphs = self.graphs if self.uses_graphs and not layout.reaches_inside else None  # A replay runs no Python.
        if graphs and (hidden := graphs.replay(self.run, layout, cache)) is not None:
            return hidden
        return self.run(TiledPacking(plan_tiles(layout, self._group), self.device), cache, hooks)

    def run(self, packing: Packing | TiledPacking, cache: Cache | None, hooks: Hooks | None = None) -> Tensor:
        steps, hidden = self.steps, self._embedding(packing.ids)  # [tokens, width]
        update = torch.zeros_like(hidden)  # What the latest layer adds to `hidden`. The next norm does the adding.
        if hooks and 0 in hooks:
            hooks.call(0, hidden, update)
        # After the last attention only the wanted rows matter, unless tokens are routed together or a hook sees them.
        routing = self._shape.routing
        drops_rows_early = not (routing and routing.run_length) and not (hooks and self.layers in hooks)
        for index, layer in enumerate(self._layers):
            if layer.device != hidden.device:
                hidden, update, packing = hidden.to(layer.device), update.to(layer.device), packing.to(layer.device)
            if index == 0 or layer.device != self._devices[index - 1]:
                query_rotation, key_rotation = self._rotations(packing.positions, layer.device)
                runs = number_runs(packing.positions, routing)
            hidden, normed = steps.add_and_norm(hidden, update, layer.attention_norm)
            queries, keys, values = (part.unflatten(1, (-1, self._shape.head_width)) for part in layer.project(normed))
            queries = steps.rotate(queries, layer.query_norm, *query_rotation)
            keys = steps.rotate(keys, layer.key_norm, *key_rotation)
            attended = packing.attend(queries, keys, values, cache[index] if cache else None).flatten(1)
            inputs = [attended, packing.is_draft] if isinstance(layer.attention_out, DraftUpdate) else [attended]
            if index == self.layers - 1 and drops_rows_early:
                hidden, *inputs = (rows.index_select(0, packing.wanted_rows) for rows in (hidden, *inputs))
            hidden, normed = steps.add_and_norm(hidden, layer.attention_out(*inputs), layer.mlp_norm)
            update = layer.mlp(normed, runs)
            if hooks and index + 1 in hooks:
                hooks.call(index + 1, hidden, update, (queries, cache[index][0] if cache else keys))
        hidden = hidden + update if drops_rows_early else (hidden + update).index_select(0, packing.wanted_rows)
        return self._final_norm(hidden.to(self._norm_device)).to(self._head_device)

    def _rotations(self, positions: Tensor, device: torch.device) -> tuple[Rotation, Rotation]:
        """For the queries and for the keys. Scaling a query's rotation scales the query, at no further cost."""
        positions = positions[:, None, None]
        angles = positions * self._frequencies[device]
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        if not (scaling := self._shape.query_scaling):
            return (cos, sin), (cos, sin)
        factors = 1 + scaling.beta * (positions // scaling.period).log1p()
        return (cos * factors, sin * factors), (cos, sin)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
