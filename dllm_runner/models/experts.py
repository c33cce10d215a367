"""A mixture of experts, under the weight names of LLaDA-MoE, LLaDA2 and SDAR.

We do not use transformers' experts, whose names and speed differ between its versions. Here each expert keeps its own
linear layers, for adaptors to name. Their weights are slices of one tensor, for a grouped matrix product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dllm_runner.families.family import Routing
from dllm_runner.models.linear import LowRankUpdate, stack_weights
from dllm_runner.models.steps import Steps

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ALIGNMENT = 16  # The grouped product needs each row to be a multiple of this many bytes.


class _Slice(nn.Linear):
    """An expert's linear layer. Having its own class keeps `pack_linear_layers` from replacing it."""


class _Router(nn.Linear):
    keeps_float32 = True  # In 16 bits, scores that are close would choose other experts.


class _Expert(nn.Module):
    def __init__(self, width: int, inner: int, linear: type[nn.Linear]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(width, inner, bias=False), linear(width, inner, bias=False)
        self.down_proj = linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class _Stacked(NamedTuple):
    """One projection of all the experts."""

    weights: Tensor  # [experts, outputs, inputs]
    lora: tuple[Tensor, Tensor] | None  # [experts, rank, inputs] and [experts, outputs, rank]

    def apply(self, rows: Tensor, ends: Tensor, steps: Steps) -> Tensor:
        outputs = steps.grouped_product(rows, self.weights, ends)
        if self.lora:
            outputs += steps.grouped_product(steps.grouped_product(rows, self.lora[0], ends), self.lora[1], ends)
        return outputs


class Mixture(nn.Module):
    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__()
        self._routing = routing
        self.gate = _Router(width, routing.experts, bias=False)
        if routing.is_biased:
            self.gate.expert_bias = nn.Parameter(torch.empty(routing.experts))
        self.experts = nn.ModuleList(_Expert(width, routing.width, _Slice) for _ in range(routing.experts))
        self.shared_experts = _Expert(width, routing.shared_width, nn.Linear) if routing.shared_width else None

    def stack(self) -> list[_Stacked] | None:
        """Stacks each of the three projections. Returns None for quantised experts or PEFT's, which run one by one."""
        layers = [[getattr(expert, name) for expert in self.experts] for name in _PROJECTIONS]
        bases = [[each.base_layer if isinstance(each, LowRankUpdate) else each for each in row] for row in layers]
        if any(
            type(base) is not _Slice or base.in_features * base.weight.itemsize % _ALIGNMENT
            for row in bases
            for base in row
        ):
            return None
        return [
            _Stacked(stack_weights(plain).unflatten(0, (len(plain), -1)), _stack_lora(adapted))
            for plain, adapted in zip(bases, layers, strict=True)
        ]

    def mix(self, tokens: Tensor, runs: Tensor | None, stacked: list[_Stacked] | None, steps: Steps) -> Tensor:
        """[tokens, width] in and out. `runs` is what `number_runs` returned, and `stacked` what `stack` returned."""
        weights, chosen = self._route(tokens, runs)  # [tokens, chosen]
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(self._routing.experts, device=experts.device)
        rows, ends = (
            tokens[order // self._routing.chosen],
            torch.searchsorted(experts, every, right=True, out_int32=True),
        )
        if stacked:
            gate, up, down = stacked
            outputs = down.apply(steps.gated(gate.apply(rows, ends, steps), up.apply(rows, ends, steps)), ends, steps)
        else:
            parts = zip(self.experts, rows.tensor_split(ends[:-1].tolist()), strict=True)
            outputs = torch.cat([expert(part) for expert, part in parts if len(part)])
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        mixed = (outputs * weights[..., None]).sum(1).to(tokens.dtype)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(tokens)

    def _route(self, tokens: Tensor, runs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's experts."""
        routing, scores = self._routing, self.gate(tokens.float())
        if routing.is_biased:
            scores = scores.sigmoid()
            biased = scores + getattr(self.gate, "base_layer", self.gate).expert_bias
            allowed = _within_groups(biased, routing) if runs is None else _within_capacity(biased, runs, routing)
            chosen = allowed.topk(routing.chosen).indices
            weights = scores.gather(1, chosen)
        else:
            weights, chosen = scores.softmax(-1).topk(routing.chosen)
        if routing.weight_sum is not None:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * routing.weight_sum
        return weights, chosen


def number_runs(positions: Tensor, routing: Routing | None) -> Tensor | None:
    """For each token of a pass, the number of the run that it is routed with. None if tokens are routed alone.

    A sequence is always fed from the start of a run, and padding has position 0. So no run mixes two sequences.
    """
    return (positions % routing.run_length == 0).cumsum(0) - 1 if routing and routing.run_length else None


def _within_groups(scores: Tensor, routing: Routing) -> Tensor:
    """Scores [tokens, experts], at minus infinity outside the groups whose two best scores have the largest sums."""
    grouped = scores.unflatten(-1, (routing.groups, -1))
    passed_over = grouped.topk(2).values.sum(-1).topk(routing.groups - routing.chosen_groups, largest=False).indices
    return grouped.scatter(1, passed_over[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)


def _within_capacity(scores: Tensor, runs: Tensor, routing: Routing) -> Tensor:
    """Scores [tokens, experts], at minus infinity outside the experts that score highest anywhere in a token's run."""
    # A row for each token is room for every run. Counting the runs would make the host wait.
    highest = torch.full_like(scores, -torch.inf).scatter_reduce_(0, runs[:, None].expand_as(scores), scores, "amax")
    admitted = highest.topk(routing.capacity).indices[runs]
    return torch.full_like(scores, -torch.inf).scatter_(1, admitted, scores.gather(1, admitted))


def _stack_lora(layers: list[Any]) -> tuple[Tensor, Tensor] | None:
    """Stacks the experts' LoRA factors, padded with zeros to one rank. Each layer's own factors become views."""
    if not (rank := max((len(layer.down) for layer in layers if isinstance(layer, LowRankUpdate)), default=0)):
        return None
    weight, rank = layers[0].weight, rank + -rank % (_ALIGNMENT // layers[0].weight.itemsize)
    downs, ups = weight.new_zeros(len(layers), rank, weight.shape[1]), weight.new_zeros(len(layers), len(weight), rank)
    for layer, down, up in zip(layers, downs, ups, strict=True):
        if isinstance(layer, LowRankUpdate):
            layer.down, layer.up = down[: len(layer.down)].copy_(layer.down), up[:, : len(layer.down)].copy_(layer.up)
    return downs, ups
