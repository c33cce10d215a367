"""Matrix products in 8 bits, which are approximate: float8 for a GPU, and int8 for a CPU."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from dllm_runner.errors import UserError, explain
from dllm_runner.wording import flag

_ALIGNMENT = 16  # The GPU's kernels need both sides of a weight to be multiples of this.


class ScaledLinear(nn.Module, ABC):
    """A quantised linear layer. Each weight row and each token has its own scale, so requests do not affect others."""

    largest: ClassVar[float]
    needs: ClassVar[str]
    _rounded: Tensor
    _scales: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._dtype = layer.weight.dtype
        rounded, scales = self._round(layer.weight.detach())
        self.register_buffer("_rounded", self._lay_out(rounded), persistent=False)
        self.register_buffer("_scales", scales.T.contiguous(), persistent=False)  # [1, outputs]

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, for DoRA and the few model classes that read it."""
        identity = torch.eye(self.in_features, device=self._scales.device)
        return self._multiply(*self._round(identity)).T

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._multiply(*self._round(inputs.reshape(-1, self.in_features)))
        return (outputs if self.bias is None else outputs + self.bias).view(*inputs.shape[:-1], -1)

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / self.largest
        return self._cast(rows / scales), scales

    @abstractmethod
    def _cast(self, scaled: Tensor) -> Tensor: ...

    @abstractmethod
    def _lay_out(self, rounded: Tensor) -> Tensor: ...

    @abstractmethod
    def _multiply(self, rounded: Tensor, scales: Tensor) -> Tensor: ...


class Float8Linear(ScaledLinear):
    largest, needs = 448.0, "a card from Ada or Hopper on"

    def _cast(self, scaled: Tensor) -> Tensor:
        return scaled.to(torch.float8_e4m3fn)

    def _lay_out(self, rounded: Tensor) -> Tensor:
        return rounded.T

    def _multiply(self, rounded: Tensor, scales: Tensor) -> Tensor:
        return torch._scaled_mm(rounded, self._rounded, scales, self._scales, out_dtype=self._dtype)


class Int8Linear(ScaledLinear):
    largest, needs = 127.0, "an x86 CPU with VNNI or AMX"

    def _cast(self, scaled: Tensor) -> Tensor:
        return scaled.round_().to(torch.int8)

    def _lay_out(self, rounded: Tensor) -> Tensor:
        self._zeros = torch.zeros(len(rounded), dtype=torch.int64)
        return torch.ops.onednn.qlinear_prepack(rounded, None)

    def _multiply(self, rounded: Tensor, scales: Tensor) -> Tensor:
        weight = self._rounded, self._scales[0], self._zeros
        # No bias, no rounding of the output, and no activation.
        no_more: tuple[object, ...] = None, 1.0, 0, self._dtype, "none", [], ""
        # Shifted by 128, because without AMX only unsigned inputs have a fast kernel.
        unsigned = rounded.view(torch.uint8) ^ 128
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 128, *weight, *no_more).mul_(scales)


_LAYERS: dict[str, type[ScaledLinear]] = {"float8": Float8Linear, "int8": Int8Linear}


def check_products(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a device on which 8-bit products fail. It tries the largest values, which overflow without VNNI."""
    layer = nn.utils.skip_init(nn.Linear, 64, 64, bias=False, device=device, dtype=dtype).requires_grad_(False)
    ones = layer.weight.fill_(1).clone()
    try:
        if not torch.allclose(_LAYERS[name](layer)(ones), 64 * ones, rtol=0.01):
            raise RuntimeError("its products are wrong")
    except (AttributeError, RuntimeError, ValueError) as error:
        raise UserError(
            f"dtype {name} does not work on {device} ({explain(error).splitlines()[0]}). It needs "
            f"{_LAYERS[name].needs}. Choose another {flag('dtype')}."
        ) from error


def round_linear_layers(network: nn.Module, name: str) -> None:
    """Quantises the linear layers, except the head, routers and LoRA factors, which are small or sensitive."""
    vocabulary = max(len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding))
    paths = [
        path
        for path, layer in network.named_modules()
        if type(layer) is nn.Linear
        and layer.out_features != vocabulary
        and not (layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT)
        and not ("lora_" in path or getattr(layer, "keeps_float32", False))
    ]
    for path in paths:  # One at a time, so that each plain weight is freed before the next is rounded.
        network.set_submodule(path, _LAYERS[name](network.get_submodule(path)))  # type: ignore[arg-type]
