"""A rank-16 LoRA on every projection, in bfloat16: python -m benchmarks.lora

Four layers of the 100M shape, on one thread of a CPU. Errors are of the logits, against PEFT's in float32.
"""

import copy
import time
from dataclasses import replace

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.random_llada import SHAPES, random_weights
from dllm_runner.families import LLADA
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.kernels import lighten_lora
from dllm_runner.models.loading import fill_network
from dllm_runner.models.placement import Placement
from dllm_runner.models.transformer import Transformer

_CONFIG = {"weight_tying": False, "max_sequence_length": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
SHAPE = replace(LLADA.read_architecture(SHAPES["100M"] | _CONFIG), layers=4)
FEEDS = [Feed(tuple(range(64)), list(range(32)))]


class Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):  # noqa: ANN001, ANN204
        self.operations += 1
        return operation(*arguments, **keywords or {})


def network_in(dtype: torch.dtype, *, with_lora: bool = True) -> torch.nn.Module:
    cpu = torch.device("cpu")
    network = fill_network(SHAPE, random_weights(SHAPE, cpu), Placement((cpu,), dtype))
    if with_lora:
        peft.get_peft_model(network, peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*blocks.*(_proj|_out)"))
        generator = torch.Generator().manual_seed(0)
        for name, weight in network.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.02 if "lora_A" in name else 0.001, generator=generator)
    return network


def measure(network: torch.nn.Module) -> tuple[int, float, torch.Tensor]:
    denoiser, seconds = Transformer(network, SHAPE), []
    with Counter() as counter:
        logits = denoiser.logits(denoiser.encode(FEEDS)).float()
    for _ in range(5):
        started = time.process_time()
        denoiser.encode(FEEDS)
        seconds.append(time.process_time() - started)
    return counter.operations, min(seconds), logits


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    exact, (operations, seconds, _) = (
        measure(network_in(torch.float32))[2],
        measure(network_in(torch.bfloat16, with_lora=False)),
    )
    networks = {"PEFT's layers": network_in(torch.bfloat16)}
    networks |= {name: copy.deepcopy(networks["PEFT's layers"]) for name in ("ours", "merged")}
    lighten_lora(networks["ours"])
    for name, layer in list(networks["merged"].named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            networks["merged"].set_submodule(name, layer.base_layer)
    for name, network in networks.items():
        count, taken, logits = measure(network)
        error = (logits - exact).norm() / exact.norm()
        print(f"{name}: {count / operations:.2f}x the operations, {taken / seconds:.2f}x the time, error {error:.4f}")


if __name__ == "__main__":
    main()
