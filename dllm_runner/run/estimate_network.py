"""A checkpoint's network with few layers and random weights, whose passes cost what the real ones do, per layer."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.denoiser import Denoiser
from dllm_runner.models.eight_bit import check_products
from dllm_runner.models.kernels import prepare_products
from dllm_runner.models.loading import fill_network, layered_denoiser, make_denoiser
from dllm_runner.models.network import build_skeleton
from dllm_runner.models.placement import Placement

_MOST_HEAD_WEIGHTS = 2**25  # On a CPU. A head's cost is in proportion to its rows, so some stand for all.
_RANDOM_VALUES = 1_000_003  # Repeated, since drawing every weight takes seconds. A prime, so that rows differ.
_NF4_BYTES = 0.516  # For one weight, with its share of the scales.


class Shortened:
    """Two networks, of `depth` layers and of one more. Their difference is the cost of each further layer."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._checkpoint, self._placement = checkpoint, replace(placement, devices=placement.devices[:1])
        self._skeleton: Any
        if shape := checkpoint.architecture:
            self._skeleton = build_skeleton(shape)
            blocks = self._skeleton.get_submodule(shape.names.blocks).children()
            sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
            self.depth = sizes.index(sizes[-1]) + 1  # Dense layers may come before those with experts.
            self.layers, self.vocabulary = shape.layers, shape.vocabulary
        else:
            from dllm_runner.models.pretrained import build_pretrained_skeleton  # Imports transformers, which is slow.

            self._skeleton = build_pretrained_skeleton(checkpoint)
            self.depth, self.layers = 1, self._skeleton.config.num_hidden_layers
            self.vocabulary = len(self._skeleton.get_input_embeddings().weight)

    def weight_bytes(self, dtype: torch.dtype, in_4bit: bool) -> int:
        """Of the whole network."""
        total = sum(weight.numel() for weight in self._skeleton.parameters())
        linear = (layer for layer in self._skeleton.modules() if isinstance(layer, nn.Linear))
        quantised = sum(layer.weight.numel() for layer in linear if in_4bit and layer.out_features != self.vocabulary)
        return round((total - quantised) * dtype.itemsize + quantised * _NF4_BYTES)

    def build(self) -> tuple[Denoiser, Denoiser]:
        if eight_bits := self._placement.eight_bits:
            check_products(eight_bits, self._placement.devices[0], self._placement.dtype)
        with torch.random.fork_rng(devices=[]):
            return self._of_depth(self.depth), self._of_depth(self.depth + 1)

    def _of_depth(self, layers: int) -> Denoiser:
        (device,) = self._placement.devices
        if not (shape := self._checkpoint.architecture):
            from accelerate import init_empty_weights  # Slow to import.

            config = deepcopy(self._skeleton.config)
            config.num_hidden_layers = layers
            with init_empty_weights(include_buffers=False):  # A class's own initialisation can take half a minute.
                network = type(self._skeleton)(config)
            network.load_state_dict(dict(_random_weights(network, device, tied=False)), strict=False, assign=True)
            network.to(device, self._placement.dtype).eval().requires_grad_(False)
            prepare_products(network, self._placement)
            return make_denoiser(network, self._checkpoint)
        rows = min(shape.vocabulary, _MOST_HEAD_WEIGHTS // shape.width) if device.type == "cpu" else shape.vocabulary
        settings = shape.transformers_config and shape.transformers_config | {"num_hidden_layers": layers}
        shape = replace(shape, layers=layers, vocabulary=rows, transformers_config=settings)
        network = fill_network(shape, _random_weights(build_skeleton(shape), device), self._placement)
        prepare_products(network, self._placement)
        return layered_denoiser(network, shape)


def _random_weights(skeleton: nn.Module, device: torch.device, *, tied: bool = True) -> Iterator[tuple[str, Tensor]]:
    values = (0.02 * torch.randn(_RANDOM_VALUES)).to(device, torch.bfloat16)
    for name, slot in skeleton.named_parameters(remove_duplicate=tied):
        weight = values.repeat(-(-slot.numel() // _RANDOM_VALUES))[: slot.numel()].view(slot.shape)
        yield name, weight + 1 if slot.ndim == 1 and name.endswith("weight") else weight
