"""Reading tensors from safetensors files, or from pickles that hold nothing else."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_runner.errors import UserError


def read_shapes(paths: list[Path]) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape, without reading its values."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with _reading(path):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            else:
                shapes |= {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
    return shapes


def read_tensors(paths: list[Path], only: set[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, mapped from its file, so that a model never sits whole in the host's memory."""
    for path in paths:
        with _reading(path):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield from ((name, file.get_tensor(name)) for name in file.keys() if not only or name in only)  # noqa: SIM118
            else:
                yield from (item for item in _unpickle(path).items() if not only or item[0] in only)


def _unpickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and could run code. Save the weights as safetensors."
        ) from error
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} ({error}). It may be cut short: copy or download it again.") from error
