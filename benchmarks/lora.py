"""A rank-16 LoRA on every projection, in bfloat16: python -m benchmarks.lora

A few layers of the 100M and 8B shapes, on one thread of a CPU. Errors are of the logits, against PEFT's in float32.
"""

import copy
from dataclasses import replace
from functools import partial

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.random_llada import SHAPES, random_weights
from benchmarks.timing import least_seconds
from dllm_runner.families import LLADA
from dllm_runner.families.family import Architecture
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.linear import lighten_lora
from dllm_runner.models.loading import fill_network
from dllm_runner.models.placement import Placement
from dllm_runner.models.transformer import Transformer

_CONFIG = {"weight_tying": False, "max_sequence_length": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
LAYERS = {"100M": 4, "8B": 2}
TOKENS = (64, 640)


class Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):  # noqa: ANN001, ANN204
        self.operations += 1
        return operation(*arguments, **keywords or {})


def network_in(shape: Architecture, dtype: torch.dtype, *, with_lora: bool = True) -> torch.nn.Module:
    cpu = torch.device("cpu")
    network = fill_network(shape, random_weights(shape, cpu), Placement((cpu,), dtype))
    if with_lora:
        peft.get_peft_model(network, peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*blocks.*(_proj|_out)"))
        generator = torch.Generator().manual_seed(0)
        for name, weight in network.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.02 if "lora_A" in name else 0.001, generator=generator)
    return network


def feeds_of(tokens: int) -> list[Feed]:
    return [Feed(tuple(range(tokens)), list(range(32)))]


def count_and_logits(denoiser: Transformer) -> tuple[int, torch.Tensor]:
    with Counter() as counter:
        logits = denoiser.logits(denoiser.encode(feeds_of(TOKENS[0]))).float()
    return counter.operations, logits


def merge(network: torch.nn.Module) -> float:
    """Returns the largest error of a layer's update after rounding, as a share of that update."""
    errors = []
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "lora_A"):
            before, update = layer.base_layer.weight.float(), layer.get_delta_weight("default")
            layer.merge()
            errors.append(float((layer.base_layer.weight.float() - before - update).norm() / update.norm()))
            network.set_submodule(name, layer.base_layer)
    return max(errors)


@torch.no_grad()
def measure(size: str) -> None:
    shape = replace(LLADA.read_architecture(SHAPES[size] | _CONFIG), layers=LAYERS[size], vocabulary=8192)
    _, exact = count_and_logits(Transformer(network_in(shape, torch.float32), shape))
    networks = {"PEFT's layers": network_in(shape, torch.bfloat16)}
    networks |= {name: copy.deepcopy(networks["PEFT's layers"]) for name in ("ours", "merged")}
    lighten_lora(networks["ours"], torch.bfloat16)
    print(f"{size}: merging is wrong by up to {merge(networks['merged']):.0%} of the update")
    plain = Transformer(network_in(shape, torch.bfloat16, with_lora=False), shape)
    for name, network in networks.items():
        denoiser, times = Transformer(network, shape), []
        for tokens in TOKENS:
            without, taken = least_seconds([partial(each.encode, feeds_of(tokens)) for each in (plain, denoiser)], 10)
            times.append(f"{taken / without:.2f}x on {tokens} tokens")
        (count, logits), operations = count_and_logits(denoiser), count_and_logits(plain)[0]
        error = (logits - exact).norm() / exact.norm()
        print(f"  {name}: {count / operations:.2f}x the operations, error {error:.4f}, time {' and '.join(times)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in LAYERS:
        measure(name)
