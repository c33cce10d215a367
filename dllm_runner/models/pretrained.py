"""Loads a model through transformers: a masked language model, DiffusionGemma, or a checkpoint's own class."""

import math
import re
import tempfile
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.detection import own_class_name
from dllm_runner.models.fitting import weights_do_not_fit
from dllm_runner.models.hub_kernels import import_bitsandbytes
from dllm_runner.models.placement import Placement, free_bytes
from dllm_runner.models.weights import read_shapes, read_tensors

# DiffusionGemma's layers. Layer n of its encoder and of its decoder share their weights, and so must share a device.
_TEXT_LAYER = re.compile(r"model\.(?:encoder\.language_model|decoder)\.layers\.(\d+)")


def build_pretrained_skeleton(checkpoint: Checkpoint) -> nn.Module:
    with torch.device("meta"):
        return _model_class(checkpoint)(_config(checkpoint))


def load_network(checkpoint: Checkpoint, placement: Placement) -> nn.Module:
    device_map, quantisation = _device_map(checkpoint, placement), None
    if placement.load_in_4bit:
        import_bitsandbytes()
        quantisation = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=placement.dtype,
        )
    saved = dict(read_tensors(checkpoint.files))
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        # transformers would apply an adaptor that it found in the same folder, unasked and unchecked.
        for path in [*checkpoint.files, *checkpoint.source.folder.glob("*.index.json")]:
            (Path(folder) / path.name).symlink_to(path)
        network, report = _model_class(checkpoint).from_pretrained(
            folder,
            config=_config(checkpoint),
            dtype=placement.dtype,
            device_map=device_map,
            use_kernels=False,  # On a GPU, transformers would download kernels from the Hub, and run them.
            # Under transformers 4, ModernBERT would choose flash-attn wherever it is installed, even in float32.
            attn_implementation="sdpa" if checkpoint.config["model_type"] == "modernbert" else None,
            weights_only=True,
            ignore_mismatched_sizes=True,  # Reported below, with the remedy.
            output_loading_info=True,
            quantization_config=quantisation,
        )
    unusable = [
        key if isinstance(key, str) else key[0] for key in (*report["missing_keys"], *report["mismatched_keys"])
    ]
    if unusable:
        raise UserError(
            f"{checkpoint.source.name} has no usable {sorted(unusable)[0]} ({len(unusable)} weights in all), so its "
            "scores would be random. Save the whole model, with any adaptor merged in, and its config."
        )
    if not checkpoint.family.runs_own_class:
        _untie_trained_head(network, saved)
    return network.eval().requires_grad_(False)


def _device_map(checkpoint: Checkpoint, placement: Placement) -> dict[str, torch.device] | None:
    """By module path, its device. transformers' own "auto" would offload to the disk whatever does not fit."""
    first, *others = placement.devices
    if first.type == "cpu" and not others:
        return {"": first} if placement.load_in_4bit else None
    sizes = {name: math.prod(shape) * placement.dtype.itemsize for name, shape in read_shapes(checkpoint.files).items()}
    rooms = [free_bytes(device) for device in placement.devices]
    if sum(sizes.values()) > sum(rooms) and not placement.load_in_4bit:
        raise weights_do_not_fit(checkpoint, placement)
    if not others:
        return {"": first}

    # The first device holds everything but the text layers, which are spread in proportion to the memory that is left.
    rooms[0] = max(rooms[0] - sum(size for name, size in sizes.items() if not _TEXT_LAYER.match(name)), 0)
    skeleton = build_pretrained_skeleton(checkpoint)
    layers = {path: int(match[1]) for path, _ in skeleton.named_modules() if (match := _TEXT_LAYER.fullmatch(path))}
    count = max(layers.values()) + 1
    stops = [round(count * room / sum(rooms)) for room in accumulate(rooms)]
    homes = {path: placement.devices[bisect_right(stops, number)] for path, number in layers.items()}
    return dict.fromkeys(_modules_beside(skeleton, layers), first) | homes


def _modules_beside(module: nn.Module, paths: Collection[str], prefix: str = "") -> Iterator[str]:
    """The largest modules that are not among `paths`, and hold none of them."""
    for name, child in module.named_children():
        if any(path.startswith(f"{prefix}{name}.") for path in paths):
            yield from _modules_beside(child, paths, f"{prefix}{name}.")
        elif prefix + name not in paths:
            yield prefix + name


def _model_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.family.runs_own_class:
        checkpoint.source.python_files()
        return get_class_from_dynamic_module(own_class_name(checkpoint.config), checkpoint.source.folder)
    if checkpoint.family.transformers_class:
        return getattr(transformers, checkpoint.family.transformers_class)
    return transformers.MODEL_FOR_MASKED_LM_MAPPING[type(_config(checkpoint))]


def _config(checkpoint: Checkpoint) -> Any:
    trusted = checkpoint.family.runs_own_class
    config = transformers.AutoConfig.from_pretrained(checkpoint.source.folder, trust_remote_code=trusted)
    if hasattr(config, "reference_compile"):
        config.reference_compile = False  # Under transformers 4, ModernBERT would compile again for every length.
    # transformers 4 does not read ModernBERT's rotary bases where transformers 5 saves them.
    for kind, key in (("full_attention", "global_rope_theta"), ("sliding_attention", "local_rope_theta")):
        if hasattr(config, key) and kind in (checkpoint.config.get("rope_parameters") or {}):
            setattr(config, key, checkpoint.config["rope_parameters"][kind]["rope_theta"])
    return config


def _untie_trained_head(network: Any, saved: dict[str, Tensor]) -> None:
    """Unties the head if it was saved with other values than the embedding, although the config still ties them."""
    head, embedding = network.get_output_embeddings(), network.get_input_embeddings()
    paths = {f"{path}.weight": layer for path, layer in network.named_modules() if layer in (head, embedding)}
    is_tied = len(paths) == 2 and head.weight is embedding.weight
    if is_tied and paths.keys() <= saved.keys() and not torch.equal(*(saved[name] for name in paths)):
        for name, layer in paths.items():
            layer.weight = nn.Parameter(saved[name].to(layer.weight, copy=True))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' long report of unused weights, such as BERT's pooler. We check the weights ourselves."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
