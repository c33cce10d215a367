"""Linear layers in fewer operations: LoRA without PEFT's casts, and one matrix product for layers with one input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.patching import patched

_WIDENED_WEIGHTS = 2**22  # The most weights of a head that are converted to float32 at once.


class LowRankUpdate(nn.Module):
    """A layer and its LoRA, in three matrix products. PEFT's layer takes seven operations, as it casts to float32."""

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
    """In 16 bits, replaces PEFT's layers by `LowRankUpdate`. Merging would be faster, but rounds small updates away."""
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
    """Joins the layers' weights into one matrix, and returns it. Each layer's weight becomes a view of its rows."""
    if (stacked := _as_one_matrix(layers)) is None:
        stacked = torch.cat([layer.weight for layer in layers])
        for layer, rows in zip(layers, stacked.split([len(layer.weight) for layer in layers]), strict=True):
            layer.weight = nn.Parameter(rows, requires_grad=False)
    return stacked


def _as_one_matrix(layers: Sequence[Any]) -> Tensor | None:
    """A view of the layers' weights as one matrix, if they follow each other in one storage. Otherwise None."""
    first, rows = layers[0].weight, 0
    for layer in layers:
        is_next = layer.weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not is_next or layer.weight.untyped_storage().data_ptr() != first.untyped_storage().data_ptr():
            return None
        rows += len(layer.weight)
    return first.detach().as_strided((rows, first.shape[1]), (first.shape[1], 1))


def together(layers: Sequence[Any]) -> Callable[[Tensor], Sequence[Tensor]]:
    """A function from one input to each layer's output. It is one product if `stack_weights` joined the layers."""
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
    """The last linear layer with an output for each token of the vocabulary. It may be inside an adaptor's layer."""
    tokens = {len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding)}
    heads = [
        layer
        for path, layer in network.named_modules()
        if type(layer) is nn.Linear and "lora_" not in path and layer.out_features == max(tokens, default=0)
    ]
    return heads[-1] if heads else None


@contextmanager
def float32_output(head: nn.Linear) -> Iterator[None]:
    """Makes the head return float32. In bfloat16, logits of about 20 lie an eighth apart, and so often tie."""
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
