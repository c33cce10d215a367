"""Warms an engine up, and records each request's latency and the peak memory."""

import threading
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain, islice

import psutil
import torch

from dllm_runner.engine.runner import Group, Runner, Update
from dllm_runner.engine.turns import model_clock

# A request's first pass fills its cache, and the next ones read it, so they run different kernels.
_WARM_UP_PASSES = 3
_WARM_UP_SECONDS = 2.0  # No further pass is begun after this long, since a large model's pass is slow on a CPU.


def warmed_up(
    engine: Runner, groups: Iterable[Group], cancel: threading.Event | None
) -> Generator[Update, None, Iterable[Group]]:
    """Runs a few passes of the first request and discards them, so that one-time costs fall on no request.

    Yields empty updates until a request is ready. Returns the groups, including the one that it looked at.
    """
    groups = iter(groups)
    for group in groups:
        if group:
            deadline = time.monotonic() + _WARM_UP_SECONDS
            with closing(engine.run([dict(islice(group.items(), 1))], cancel)) as updates:
                for _ in islice(updates, _WARM_UP_PASSES):
                    if time.monotonic() > deadline:
                        break
            return chain([group], groups)
        yield Update({}, {})
    return ()


def measured(updates: Generator[Update, None, None], devices: Sequence[torch.device]) -> Generator[Update, None, None]:
    """Adds to each answer's cost its latency, and the most memory that `devices` have held since the first update.

    The clock runs only while the engine works, so the caller's time between updates is in no latency.
    """
    gpus, process = [device for device in devices if device.type == "cuda"], psutil.Process()
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    admitted: dict[str, float] = {}  # By key, the value of `elapsed` before the request's first pass.
    elapsed, most_resident, resumed = 0.0, 0, model_clock()
    with closing(updates):
        for update in updates:
            admitted |= dict.fromkeys(update.in_flight.keys() - admitted.keys(), elapsed)
            before, elapsed = elapsed, elapsed + model_clock() - resumed
            if devices and not gpus:  # The system keeps only one peak for a process, and a sweep has many runs in one.
                most_resident = max(most_resident, process.memory_info().rss)
            peak = sum(map(torch.cuda.max_memory_allocated, gpus)) + most_resident if update.finished else 0
            for key, answer in update.finished.items():
                answer.cost.record_latency(elapsed - admitted.pop(key, before))
                answer.cost.peak_bytes = peak
            yield update
            resumed = model_clock()
