"""Models of the published shapes with random weights, for benchmarks that need no network."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.families.family import Architecture
from dllm_runner.models.checkpoint import Checkpoint, open_checkpoint
from dllm_runner.models.eight_bit import round_linear_layers
from dllm_runner.models.kernels import pack_linear_layers
from dllm_runner.models.linear import LowRankUpdate
from dllm_runner.models.loading import fill_network, make_denoiser
from dllm_runner.models.network import build_skeleton
from dllm_runner.models.placement import Placement
from dllm_runner.options import Options

SHAPES = {
    "toy": {"d_model": 16, "n_heads": 1, "n_layers": 1, "mlp_hidden_size": 16, "vocab_size": 256},
    "100M": {"d_model": 768, "n_heads": 12, "n_layers": 12, "mlp_hidden_size": 2304, "vocab_size": 8192},
    "8B": {"d_model": 4096, "n_heads": 32, "n_layers": 32, "mlp_hidden_size": 12_288, "vocab_size": 126_464},
}
SHAPES["toy-wide"] = SHAPES["toy"] | {"vocab_size": 8192}
SHAPES["100M-wide"] = SHAPES["100M"] | {"vocab_size": SHAPES["8B"]["vocab_size"]}
_SDAR_KEYS = (
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_hidden_layers",
    "intermediate_size",
    "vocab_size",
)
for _name, _sizes in {"100M": (768, 12, 3, 13, 2304, 8192), "8B": (4096, 32, 8, 36, 12_288, 151_936)}.items():
    SHAPES[f"SDAR-{_name}"] = dict(zip(_SDAR_KEYS, _sizes, strict=True), model_type="sdar")
SHAPES["Nemotron-100M"] = SHAPES["SDAR-100M"] | {"model_type": "nemotron_labs_diffusion"}
SHAPES["Dream-7B"] = dict(zip(_SDAR_KEYS, (3584, 28, 4, 28, 18_944, 152_064), strict=True), model_type="dream")
SHAPES["LLaDA2-mini"] = dict(
    zip(_SDAR_KEYS, (2048, 16, 4, 20, 5120, 157_184), strict=True), model_type="llada2_moe", partial_rotary_factor=0.5,
    num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, first_k_dense_replace=1, num_shared_experts=1,
    n_group=8, topk_group=4, routed_scaling_factor=2.5,
)  # fmt: skip
MASK_ID = 1
_CPU = torch.device("cpu")


def write_config(folder: Path, shape: str) -> None:
    """A config and a tokenizer. It has no end token, so no reply stops early."""
    config = {"model_type": "llada", "mask_token_id": MASK_ID, "weight_tying": False} | SHAPES[shape]
    config |= {"max_sequence_length": 4096, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_model(folder: Path, size: str = "100M", device: torch.device = _CPU) -> None:
    write_config(folder, size)
    shape = open_checkpoint(Options(model=folder)).architecture
    assert shape
    save_file({name: weight.cpu() for name, weight in random_weights(shape, device)}, folder / "model.safetensors")


def random_weights(architecture: Architecture, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in build_skeleton(architecture).named_parameters():
        values = torch.randn(weight.shape, generator=generator, device=device, dtype=torch.bfloat16).mul_(0.02)
        if name == f"{architecture.names.head}.weight":
            values[MASK_ID] = 0  # The published loops would commit a mask, and then try that position for ever.
        yield name, values if weight.ndim > 1 else values + 1


def random_checkpoint(size: str) -> Checkpoint:
    """Without weights."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), size)
        return open_checkpoint(Options(model=folder, **({"model_type": "llada2.0"} if size == "LLaDA2-mini" else {})))


def random_engine(
    size: str,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    load_in_4bit: bool = False,
    packed: bool = False,
    eight_bits: str | None = None,
    lora_rank: int = 0,
) -> tuple[Engine, Architecture]:
    """The weights are made on the device, and never touch the disk."""
    checkpoint = random_checkpoint(size)
    shape = checkpoint.architecture
    assert shape
    network = fill_network(shape, random_weights(shape, device), Placement((device,), dtype, load_in_4bit))
    if eight_bits:
        round_linear_layers(network, eight_bits)
    if lora_rank:
        _add_lora(network.get_submodule(shape.names.layers), lora_rank, device, dtype)
    if packed:  # As a loaded model's are.
        pack_linear_layers(network)
    return Engine.for_checkpoint(make_denoiser(network, checkpoint), checkpoint), shape


def _add_lora(blocks: nn.Module, rank: int, device: torch.device, dtype: torch.dtype) -> None:
    """On every projection, in the form that loading an adaptor leaves."""
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear) and not getattr(layer, "keeps_float32", False):
            down = 0.02 * torch.randn(rank, layer.in_features, device=device, dtype=dtype)
            up = 0.001 * torch.randn(layer.out_features, rank, device=device, dtype=dtype)
            blocks.set_submodule(name, LowRankUpdate(layer, down, up))


def random_requests(
    count: int, shortest: int, longest: int, canvas: int, cache: str = "none", vocabulary: int = 8192
) -> list[Generation]:
    """Prompt lengths are spread evenly over their range. Blocks are of 32, and a step commits one token."""
    rng = random.Random(0)
    lengths = [round(shortest + (longest - shortest) * (index + 0.5) / count) for index in range(count)]
    rng.shuffle(lengths)
    sampling = Sampling(max_new_tokens=canvas, steps=canvas, block_length=32, cache=cache)
    return [
        Generation(prompt=tuple(rng.choices(range(2, vocabulary), k=length)), sampling=sampling) for length in lengths
    ]


def operations(request: Generation, shape: Architecture) -> float:
    """In the products that decide a reply: the last layer's second half and the head run only on the block's masks."""
    sampling, length = request.sampling, request.length
    blocks, rows = sampling.max_new_tokens // sampling.block_length, (sampling.block_length + 1) / 2
    window = {"none": length, "prefix": (blocks + 1) / 2 * sampling.block_length, "dual": sampling.block_length}
    tokens = blocks * length + (sampling.steps - blocks) * window[sampling.cache]
    projections, rest = 3 * shape.width**2, shape.width**2 + 3 * shape.width * shape.mlp_width
    body = tokens * (shape.layers * (projections + 2 * length * shape.width) + (shape.layers - 1) * rest)
    return 2 * (body + sampling.steps * rows * (rest + shape.width * shape.vocabulary))
