"""Replaces linear layers by faster ones: 8-bit layers on request, and oneDNN's on an x86 CPU."""

import logging
import platform

import torch
from torch import Tensor, nn

from dllm_runner.errors import explain
from dllm_runner.models.eight_bit import round_linear_layers
from dllm_runner.models.placement import Placement

# Below this many weights, the cost of a call outweighs its arithmetic.
_SMALLEST_PACKED = 256 * 256


class PackedLinear(nn.Module):
    """A float32 linear layer on oneDNN, with its weight laid out once for the CPU's registers.

    torch's default goes through MKL, which lays the weight out again on every call and is slower on AMD processors.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None)

    @property
    def weight(self) -> Tensor:
        """The plain weight, for the few model classes that read it."""
        return self._packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, "none", [], "")


def prepare_products(network: nn.Module, placement: Placement) -> None:
    if placement.eight_bits:
        round_linear_layers(network, placement.eight_bits)
    pack_linear_layers(network)


def pack_linear_layers(network: nn.Module) -> None:
    """Replaces layers one at a time, so that each plain weight is freed before the next is packed."""
    names = [name for name, layer in network.named_modules() if _can_pack(layer)]
    if names and platform.machine().lower() in ("x86_64", "amd64") and _packing_works():
        for name in names:
            network.set_submodule(name, PackedLinear(network.get_submodule(name)))  # type: ignore[arg-type]


def _packing_works() -> bool:
    """Tries oneDNN's operators. They are private to torch, so any build may lack them or change them."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            layer, inputs = nn.Linear(32, 16), torch.randn(2, 3, 32)
            packed = PackedLinear(layer)
            if not (torch.allclose(packed(inputs), layer(inputs), atol=1e-4) and packed.weight.equal(layer.weight)):
                raise RuntimeError("They compute something else.")
    except (AttributeError, RuntimeError, TypeError) as error:
        logging.getLogger(__name__).warning("Running slower, without oneDNN's operators. %s", explain(error))
        return False
    return True


def _can_pack(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _SMALLEST_PACKED
    )
