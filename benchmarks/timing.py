"""Timing one piece of work, and running requests to their end."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from dllm_runner.answers import Answer
from dllm_runner.engine.requests import Request
from dllm_runner.engine.runner import Runner

Result = TypeVar("Result")


def timed(work: Callable[..., Result], *arguments: object, **keywords: object) -> tuple[float, Result]:
    """Seconds, and what the work returned."""
    _wait_for_the_gpu()
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    _wait_for_the_gpu()
    return time.perf_counter() - started, result


def answer_all(runner: Runner, groups: Iterable[Iterable[Request]]) -> list[Answer]:
    keyed = [{f"{row}/{column}": item for column, item in enumerate(group)} for row, group in enumerate(groups)]
    finished = {key: answer for update in runner.run(keyed) for key, answer in update.finished.items()}
    return [finished[key] for group in keyed for key in group]


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
