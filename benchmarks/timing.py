"""Timing work, and running requests to their end."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from dllm_runner.engine.requests import Request
from dllm_runner.engine.runner import Runner
from dllm_runner.models.kernels import pack_linear_layers
from dllm_runner.results.answers import Answer

Result = TypeVar("Result")


def timed(work: Callable[..., Result], *arguments: object, **keywords: object) -> tuple[float, Result]:
    """Seconds, and what the work returned."""
    _wait_for_the_gpu()
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    _wait_for_the_gpu()
    return time.perf_counter() - started, result


def least_seconds(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """For each piece of work. They take turns, so that a slow spell of the machine favours none."""
    return [min(column) for column in zip(*([timed(work)[0] for work in works] for _ in range(rounds)), strict=True)]


class Limit:
    """A device's sustained rate in square matrix products of random numbers, in operations a second."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seconds: float = 3.0, side: int = 0) -> None:
        side = side or (8192 if device.type == "cuda" else 2048)
        layer = torch.nn.Sequential(torch.nn.Linear(side, side, bias=False, device=device, dtype=dtype))
        pack_linear_layers(layer.requires_grad_(False))
        inputs = torch.randn(side, side, device=device, dtype=dtype)
        repeats = math.ceil(seconds / least_seconds([lambda: layer(inputs)], rounds=2)[0])
        self.rate = 2 * side**3 * repeats / timed(lambda: all(layer(inputs) is not None for _ in range(repeats)))[0]

    def share(self, operations: float, seconds: float) -> float:
        return operations / seconds / self.rate


def answer_all(runner: Runner, groups: Iterable[Iterable[Request]]) -> list[Answer]:
    keyed = [{f"{row}/{column}": item for column, item in enumerate(group)} for row, group in enumerate(groups)]
    finished = {key: answer for update in runner.run(keyed) for key, answer in update.finished.items()}
    return [finished[key] for group in keyed for key in group]


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
