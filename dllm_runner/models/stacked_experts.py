"""Stacks, which hold all of a layer's experts in one tensor, and the LoRA that `target_parameters` puts on them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import Tensor, nn

from dllm_runner.models.experts import Mixture
from dllm_runner.models.linear import LowRankUpdate

# By its path in a layer's MLP, the projections that a tensor of [experts, outputs, inputs] holds, in the order of its
# rows. The paths are in the order in which their classes declare them, which is the order in which PEFT wraps them.
_STACKS = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),  # transformers 5.
    "experts.gate_proj": ("gate_proj",),  # dFactory and VeOmni.
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
    "w1": ("gate_proj", "up_proj"),  # dInfer.
    "w2": ("down_proj",),
}
_STACK_NAME = re.compile(rf"(.+\.mlp)\.({'|'.join(map(re.escape, _STACKS))})(?:\.weight)?")
_FACTOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])(?:\.default)?\.weight")
_WRAPPED = re.compile(r"\.base_layer(?=\.|$)")
_FIRST_PEFT_WITH_OUTPUTS_FIRST = Version("0.19.0.dev0")  # Earlier ones took a stack for [experts, inputs, outputs].


def split_experts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors, with each stack of experts replaced by a weight for each expert and projection."""
    for name, tensor in tensors:
        if tensor.ndim != 3 or not (match := _STACK_NAME.fullmatch(name)):
            yield name, tensor
            continue
        projections = _STACKS[match[2]]
        for number, expert in enumerate(tensor):
            for projection, weight in zip(projections, expert.tensor_split(len(projections)), strict=True):
                yield f"{match[1]}.experts.{number}.{projection}.weight", weight


class StackedLora(NamedTuple):
    """LoRA on a stack of experts. Expert e's weight gets `up[e] @ down[e]`."""

    down: Tensor  # [experts, rank, inputs]
    up: Tensor  # [experts, outputs, rank], with LoRA's scaling.


def take_stacked_lora(tensors: dict[str, Tensor], config: dict[str, Any], network: nn.Module) -> dict[str, StackedLora]:
    """Removes the factors of the targeted stacks from an adaptor's tensors, and returns them by the stack's name.

    Raises ValueError if they do not fit. The file names only the module that holds a stack: PEFT wraps that module
    once for each targeted stack, so the first stack's factors are under the most `base_layer`s.
    """
    targets = tuple(f".{target}" for target in config.get("target_parameters") or ())
    shapes = {name: shape for name, shape in _stack_shapes(network).items() if f".{name}".endswith(targets)}
    stacks_of: dict[str, list[str]] = defaultdict(list)
    for name in shapes:
        stacks_of[name.rpartition(".")[0]].append(name)
    saved: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))  # Module, wrapper, A or B.
    for key in list(tensors):
        if (match := _FACTOR_NAME.fullmatch(key)) and (module := _WRAPPED.sub("", match[1])) in stacks_of:
            saved[module][match[1]][match[2]] = tensors.pop(key)
    factors = {}
    for module, wrappers in saved.items():
        if len(wrappers) != len(stacks_of[module]) or any(len(pair) < 2 for pair in wrappers.values()):
            raise ValueError(f"its weights for {module} are not those that its target_parameters calls for")
        for name, wrapper in zip(stacks_of[module], sorted(wrappers, key=len, reverse=True), strict=True):
            factors[name] = wrappers[wrapper]["A"], wrappers[wrapper]["B"]

    # A stack that is not square shows which way round the factors are. Otherwise PEFT's version does.
    telling = (len(b) != shapes[name][1] for name, (_, b) in factors.items() if shapes[name][1] != shapes[name][2])
    is_transposed = next(telling, Version(config.get("peft_version") or "0") < _FIRST_PEFT_WITH_OUTPUTS_FIRST)
    return {name: _by_expert(name, a, b, shapes[name], config, is_transposed) for name, (a, b) in factors.items()}


def _by_expert(
    name: str, a: Tensor, b: Tensor, shape: tuple[int, ...], config: dict[str, Any], is_transposed: bool
) -> StackedLora:
    def setting(key: str, patterns: str) -> float:
        matching = (value for pattern, value in config[patterns].items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(matching, config.get(key, 8))

    experts, rank = shape[0], int(setting("r", "rank_pattern"))
    rows, columns = reversed(shape[1:]) if is_transposed else shape[1:]
    wanted = [experts * rank, columns], [rows, experts * rank]
    if (found := (list(a.shape), list(b.shape))) != wanted:
        raise ValueError(f"it has factors of {found} for {name}, where its config calls for {wanted}")
    scaling = setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)
    a, b = a.unflatten(0, (experts, rank)), b.float().unflatten(1, (rank, experts)).permute(2, 0, 1) * scaling
    return StackedLora(b.mT, a.mT) if is_transposed else StackedLora(a, b)


def _stack_shapes(network: nn.Module) -> dict[str, tuple[int, ...]]:
    """By name, the shape of every stack that an adaptor could target, in the order in which PEFT would wrap them."""
    shapes = {name: tuple(weight.shape) for name, weight in network.named_parameters(remove_duplicate=False)}
    stacks: dict[str, tuple[int, ...]] = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    for path, module in network.named_modules():
        for stack, projections in _STACKS.items() if isinstance(module, Mixture) else ():
            first: Any = module.get_submodule(f"experts.0.{projections[0]}")
            experts = len(module.experts)
            stacks[f"{path}.{stack}"] = experts, first.out_features * len(projections), first.in_features
    return stacks


def add_lora_to_stack(network: nn.Module, name: str, lora: StackedLora) -> None:
    """The update is never merged, since other networks, or DiffusionGemma's other mode, may share the weights."""
    match = _STACK_NAME.fullmatch(name)
    if match and isinstance(mixture := network.get_submodule(match[1]), Mixture):
        projections, layer = _STACKS[match[2]], network.get_submodule(match[1].rpartition(".")[0])
        norm_weight = next(layer.parameters())  # It has the right device and dtype, even if the experts are quantised.
        for expert, down, up in zip(mixture.experts, *(factor.to(norm_weight) for factor in lora), strict=True):
            for projection, rows in zip(projections, up.tensor_split(len(projections)), strict=True):
                setattr(expert, projection, LowRankUpdate(getattr(expert, projection), down, rows))
        return
    path, _, parameter = name.rpartition(".")
    if not isinstance(module := network.get_submodule(path), _UpdatedStacks):
        network.set_submodule(path, module := _UpdatedStacks(module))
    weight = module.base_layer.get_parameter(parameter)
    module.updates[parameter] = StackedLora(*(factor.to(weight) for factor in lora))


class _UpdatedStacks(nn.Module):
    """A module of transformers that holds stacks. As in PEFT, each call adds the updates to copies of the stacks."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.updates: dict[str, StackedLora] = {}

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        stacks = {
            name: torch.baddbmm(self.base_layer.get_parameter(name), lora.up, lora.down)
            for name, lora in self.updates.items()
        }
        return torch.func.functional_call(self.base_layer, stacks, arguments, keywords)
