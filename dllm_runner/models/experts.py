"""A mixture of experts, under the names that LLaDA-MoE and LLaDA2 give its weights.

transformers' own differ between its versions, in their names and in whether they loop. Here each expert keeps its
linear layers, which adaptors name, while their weights are slices of one tensor for a grouped matrix product.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.families.family import Routing

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ALIGNMENT = 16  # In bytes, which the grouped product needs of each row.


class _Slice(nn.Linear):
    """Of its own class, so that it is not laid out anew for the CPU."""


class _Router(nn.Linear):
    keeps_float32 = True  # In 16 bits, scores that are close would choose other experts.


class _Expert(nn.Module):
    def __init__(self, width: int, inner: int, linear: type[nn.Linear]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(width, inner, bias=False), linear(width, inner, bias=False)
        self.down_proj = linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class Mixture(nn.Module):
    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__()
        self._routing = routing
        self.gate = _Router(width, routing.experts, bias=False)
        if routing.groups:
            self.gate.expert_bias = nn.Parameter(torch.empty(routing.experts))
        self.experts = nn.ModuleList(_Expert(width, routing.width, _Slice) for _ in range(routing.experts))
        self.shared_experts = _Expert(width, routing.shared_width, nn.Linear) if routing.shared_width else None
        for name in _PROJECTIONS:  # Buffers, so that networks which share a base share these.
            self.register_buffer(f"stacked_{name}", None, persistent=False)

    def stack(self) -> None:
        """After loading, and again after an adaptor. Experts that are quantised, or have unmerged LoRA, stay apart."""
        for name in _PROJECTIONS:
            layers, stacked = [getattr(expert, name) for expert in self.experts], getattr(self, f"stacked_{name}")
            if any(
                type(layer) is not _Slice or layer.in_features * layer.weight.itemsize % _ALIGNMENT for layer in layers
            ):
                stacked = None
            elif stacked is None or any(
                layer.weight.data_ptr() != part.data_ptr() for layer, part in zip(layers, stacked, strict=True)
            ):
                stacked = torch.stack([layer.weight for layer in layers])
                for layer, part in zip(layers, stacked, strict=True):
                    layer.weight = nn.Parameter(part, requires_grad=False)
            setattr(self, f"stacked_{name}", stacked)

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        weights, chosen = self._route(tokens)  # [tokens, chosen]
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self._routing.experts, device=experts.device), right=True)
        outputs = self._run_experts(tokens[order // self._routing.chosen], ends.int())
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        mixed = (outputs * weights[..., None]).sum(1).to(hidden.dtype).view_as(hidden)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(hidden)

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        routing, scores = self._routing, self.gate(tokens.float())
        if not routing.groups:
            return scores.softmax(-1).topk(routing.chosen)
        scores = scores.sigmoid()
        biased = (scores + getattr(self.gate, "base_layer", self.gate).expert_bias).unflatten(-1, (routing.groups, -1))
        passed_over = biased.topk(2).values.sum(-1).topk(routing.groups - routing.chosen_groups, largest=False).indices
        biased = biased.scatter(1, passed_over[..., None].expand(-1, -1, biased.shape[-1]), -torch.inf)
        chosen = biased.flatten(1).topk(routing.chosen).indices
        weights = scores.gather(1, chosen)
        return weights / (weights.sum(-1, keepdim=True) + 1e-20) * routing.scale, chosen

    def _run_experts(self, rows: Tensor, ends: Tensor) -> Tensor:
        """The rows of all requests, sorted by expert. `ends` has where each expert's stop."""
        gate, up, down = (getattr(self, f"stacked_{name}") for name in _PROJECTIONS)
        if gate is None or up is None or down is None:
            parts = zip(self.experts, rows.tensor_split(ends[:-1].tolist()), strict=True)
            return torch.cat([expert(part) for expert, part in parts if len(part)])
        inner = functional.silu(torch._grouped_mm(rows, gate.mT, ends)) * torch._grouped_mm(rows, up.mT, ends)
        return torch._grouped_mm(inner, down.mT, ends)


def stack_experts(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, Mixture):
            layer.stack()
