"""Reads tensors from safetensors files, or from pickles that hold only tensors."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dllm_runner.errors import UserError

# What DDP, torch.compile, activation checkpointing and FSDP put into the names of the weights that they wrap.
_TRAINING_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?module\.|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


def plain_name(name: str) -> str:
    return _TRAINING_WRAPPERS.sub("", name)


def read_shapes(paths: list[Path]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in read_tensors(paths)}


def read_tensors(paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Maps one file at a time. Values are read only when they are used, so the whole model is never in memory twice."""
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                tensors = load_file(path)
            else:
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or holds more than tensors and could run code. Save the weights as safetensors."
            ) from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise UserError(f"Cannot read {path} ({error}). It may be cut short: copy or download it again.") from error
        yield from ((plain_name(name), tensor) for name, tensor in tensors.items())


def first_mismatch(saved: dict[str, list[int]], wanted: dict[str, list[int]]) -> str | None:
    """Describes the first weight that is missing, unexpected or of the wrong shape. None if all match."""
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            return f"{saved.get(name, 'nothing')} for {name}, where its config calls for {wanted.get(name, 'nothing')}"
    return None
