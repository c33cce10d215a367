"""Linear layers in fewer and larger products: LoRA without PEFT's casts, and layers that read one input as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.patching import patched

_WIDENED_WEIGHTS = 2**22  # Of a head, that are held in float32 at once.


class LowRankUpdate(nn.Module):
    """A layer and its LoRA in three products. PEFT's takes seven operations, since it computes in float32."""

    def __init__(self, base_layer: Any, down: Tensor, up: Tensor) -> None:
        """`down` is [rank, inputs], and `up` is [outputs, rank], with LoRA's scaling."""
        super().__init__()
        self.base_layer, self.down, self.up = base_layer, down, up

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            return self.forward(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
        base, reduced = self.base_layer, functional.linear(inputs, self.down)
        if type(base) is nn.Linear and inputs.is_cuda:
            # The large product adds to the update as it writes its result, which spares a trip through memory.
            return functional.linear(reduced, self.up, base.bias).addmm_(inputs, base.weight.T)
        return base(inputs).addmm_(reduced, self.up.T)


class DraftUpdate(nn.Module):
    """A layer with a LoRA update that only the tokens of a draft get."""

    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base_layer, self.down, self.up = base_layer, down, up

    def forward(self, inputs: Tensor, is_draft: Tensor) -> Tensor:
        """`is_draft` is 1 or 0 for each row of `inputs`. So drafts can share a pass with other tokens."""
        return self.base_layer(inputs).addmm_(functional.linear(inputs, self.down) * is_draft[:, None], self.up.T)


def set_lora_aside_for_drafts(network: nn.Module, dtype: torch.dtype) -> None:
    """Replaces each of PEFT's layers by a `DraftUpdate`."""
    for name, layer in _plain_lora_layers(network):
        network.set_submodule(name, DraftUpdate(layer.base_layer, *_factors(layer, dtype)))


def lighten_lora(network: nn.Module, dtype: torch.dtype) -> None:
    """For a network in 16 bits, quantised or not. Merging would be faster still, but rounds a small update away."""
    if dtype == torch.float32:
        return
    head = find_head(network)  # It keeps PEFT's layer, which passes on the float32 result of `float32_output`.
    for name, layer in _plain_lora_layers(network):
        if layer.base_layer is not head and layer.base_layer.weight.dtype != torch.float32:
            network.set_submodule(name, LowRankUpdate(layer.base_layer, *_factors(layer, dtype)))


def _plain_lora_layers(network: nn.Module) -> Iterator[tuple[str, Any]]:
    """PEFT's linear layers that have neither DoRA nor a bias of their own."""
    layers: dict[str, Any] = dict(network.named_modules())
    for name, layer in layers.items():
        is_lora = "default" in getattr(layer, "lora_A", ())
        if is_lora and not layer.use_dora["default"] and layer.lora_B["default"].bias is None:
            yield name, layer


def _factors(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    up = layer.lora_B["default"].weight * layer.scaling["default"]
    return layer.lora_A["default"].weight.to(dtype), up.to(dtype)


def stack_weights(layers: Sequence[Any]) -> Tensor:
    """The layers' weights as one matrix, of which each layer's weight is from now on some rows."""
    if (stacked := _as_one_matrix(layers)) is None:
        stacked = torch.cat([layer.weight for layer in layers])
        for layer, rows in zip(layers, stacked.split([len(layer.weight) for layer in layers]), strict=True):
            layer.weight = nn.Parameter(rows, requires_grad=False)
    return stacked


def _as_one_matrix(layers: Sequence[Any]) -> Tensor | None:
    """None unless the layers' weights follow each other in one storage."""
    first, rows = layers[0].weight, 0
    for layer in layers:
        is_next = layer.weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not is_next or layer.weight.untyped_storage().data_ptr() != first.untyped_storage().data_ptr():
            return None
        rows += len(layer.weight)
    return first.detach().as_strided((rows, first.shape[1]), (first.shape[1], 1))


def together(layers: Sequence[Any]) -> Callable[[Tensor], Sequence[Tensor]]:
    """Each layer's output for one input. That takes one product if `stack_weights` joined their weights."""
    bases: list[Any] = [layer.base_layer if isinstance(layer, LowRankUpdate) else layer for layer in layers]
    if any(type(base) is not nn.Linear for base in bases) or (stacked := _as_one_matrix(bases)) is None:
        return lambda inputs: [layer(inputs) for layer in layers]
    joined: Any = nn.Linear(stacked.shape[1], len(stacked), bias=False, device="meta")
    joined.weight, sizes = nn.Parameter(stacked, requires_grad=False), [len(base.weight) for base in bases]
    if bases[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([base.bias for base in bases]), requires_grad=False)
    if downs := [layer.down for layer in layers if isinstance(layer, LowRankUpdate)]:
        ups = [getattr(layer, "up", stacked.new_empty(size, 0)) for layer, size in zip(layers, sizes, strict=True)]
        joined = LowRankUpdate(joined, torch.cat(downs), torch.block_diag(*ups))
    return lambda inputs: joined(inputs).split(sizes, dim=-1)


def find_head(network: nn.Module) -> nn.Linear | None:
    """The last plain layer with an output for each token, under any adaptor."""
    tokens = {len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding)}
    heads = [
        layer
        for path, layer in network.named_modules()
        if type(layer) is nn.Linear and "lora_" not in path and layer.out_features == max(tokens, default=0)
    ]
    return heads[-1] if heads else None


@contextmanager
def float32_output(head: nn.Linear) -> Iterator[None]:
    """The head's sums are not rounded to 16 bits, in which logits of about 20 lie an eighth apart, and often tie."""
    with patched(head, forward=partial(_float32_linear, head)):
        yield


def _float32_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows, weight = inputs.flatten(0, -2).to(layer.weight), layer.weight
    if widens_for_free(weight.device, weight.dtype):
        outputs = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:
        rows, parts = rows.float(), weight.split(max(_WIDENED_WEIGHTS // weight.shape[1], 1))
        outputs = torch.cat([functional.linear(rows, part.float()) for part in parts], dim=-1)
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).unflatten(0, inputs.shape[:-1])


@cache
def widens_for_free(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device's 16-bit product can return its float32 sums, as cuBLAS can."""
    sample = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        torch.mm(sample, sample, out_dtype=torch.float32)
    except RuntimeError:  # As on a CPU, where the weights are then widened instead.
        return False
    return True
