"""Models of LLaDA's and SDAR's shapes with random weights, for benchmarks that need no network."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine.engine import Engine
from dllm_runner.engine.requests import Generation
from dllm_runner.families.family import Architecture
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.eight_bit import round_linear_layers
from dllm_runner.models.experiments import with_experiments
from dllm_runner.models.kernels import pack_linear_layers
from dllm_runner.models.loading import build_skeleton, fill_network, make_denoiser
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
    SHAPES[f"SDAR-{_name}"] = dict(zip(_SDAR_KEYS, _sizes, strict=True))
MASK_ID = 1
_CPU = torch.device("cpu")


def write_config(folder: Path, shape: str) -> None:
    """A config and a tokenizer. It has no end token, so no reply stops early."""
    config = SHAPES[shape] | {
        "model_type": "sdar" if "SDAR" in shape else "llada",
        "mask_token_id": MASK_ID,
        "weight_tying": False,
    }
    config |= {
        "max_sequence_length": 4096,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
    }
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


def random_engine(
    size: str,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    load_in_4bit: bool = False,
    packed: bool = False,
    eight_bits: str | None = None,
    experimental: tuple[str, ...] = (),
) -> tuple[Engine, Architecture]:
    """The weights are made on the device, and never touch the disk."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), size)
        checkpoint = open_checkpoint(Options(model=folder))
    shape = checkpoint.architecture
    assert shape
    network = fill_network(shape, random_weights(shape, device), Placement((device,), dtype, load_in_4bit))
    if eight_bits:
        round_linear_layers(network, eight_bits)
    if packed:  # As a loaded model's are.
        pack_linear_layers(network)
    return Engine.for_checkpoint(with_experiments(make_denoiser(network, checkpoint), experimental), checkpoint), shape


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
