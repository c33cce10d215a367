"""Reading tensors from safetensors files, or from pickles that hold nothing else."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dllm_runner.errors import UserError


def read_shapes(paths: list[Path]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in read_tensors(paths)}


def read_tensors(paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Mapped from one file at a time: values are read only when used, and a model never sits whole in memory."""
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                yield from load_file(path).items()
            else:
                yield from torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items()
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or holds more than tensors and could run code. Save the weights as safetensors."
            ) from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise UserError(f"Cannot read {path} ({error}). It may be cut short: copy or download it again.") from error


def first_mismatch(saved: dict[str, list[int]], wanted: dict[str, list[int]]) -> str | None:
    """In words, a saved weight that has no place of its shape, or a place that has no weight."""
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name):
            return f"{saved.get(name, 'nothing')} for {name}, where its config calls for {wanted.get(name, 'nothing')}"
    return None
