"""What the coordinator spends on each request of GSM8K: python -m benchmarks.coordinator [DATA_DIR]

Two whole runs on a Ray cluster on loopback, with replicas that answer at once. One replica takes few calls, and gives
the cost of a request. 256, which share one real actor, take many, and give the cost of a call. Times are the
coordinator's CPU seconds over all its threads, which other work disturbs little.
DATA_DIR holds openai/gsm8k; without it, the Hub is used.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.ray_cluster import loopback_cluster
from dllm_runner import evaluate, events
from dllm_runner.engine.replicas import coordinator, dispatch, ray_cluster
from dllm_runner.engine.replicas.replica import REPORT_SECONDS, Report
from dllm_runner.engine.runner import Group
from dllm_runner.results.answers import Answer, Cost, Trace

REPLICAS, PROMPT, CANVAS = 256, 1200, 256
GPU_SECONDS = {"exact": 7.63, "dual cache": 0.53}  # A request, on an H200: see docs/performance.md.
MODEL = Path(__file__).parents[1] / "tests" / "tiny-models" / "tiny-llada"


class InstantReplica:
    def __init__(self, **_: object) -> None:
        pass

    def begin(self, *_: object) -> Report:
        return Report({}, {})

    def work(self, groups: list[Group]) -> Report:
        return Report({key: self._answer(hash(key) % 1000) for group in groups for key in group}, {}, len(groups))

    def close(self) -> None:
        pass

    def _answer(self, number: int) -> Answer:
        text = f" She has {number} + 12 = {number + 12} eggs, and sells them.\n" * 12 + f"#### {number}"
        places = list(range(CANVAS))
        trace = Trace(
            places, [f" w{place}" for place in places], places, [round(1 / (3 + place), 4) for place in places]
        )
        return Answer("end", Cost(CANVAS, 0, CANVAS * PROMPT, CANVAS, 0.5), text, trace)


class Usage(NamedTuple):
    requests: int
    calls: int
    seconds: float  # From the first request to the last score.
    other_seconds: float  # Building the prompts before, and writing the results after.


def measure(replicas: int, data_dir: str | None) -> Usage:
    clock: dict[type, float] = {}
    calls, expect = 0, dispatch._Run._call

    class ManyActors(ray_cluster.Actors):
        def grow(self) -> list[dispatch.Handle]:
            started = super().grow()
            copies = [replace(actor) for actor in started for _ in range(replicas - 1)]
            self.alive += copies
            return started + copies

    def count_call(*arguments: Any) -> None:
        nonlocal calls
        calls += 1
        expect(*arguments)

    def listen(event: Any) -> None:
        clock[type(event)] = time.process_time()

    with (
        tempfile.TemporaryDirectory() as output,
        patch.object(ray_cluster, "Replica", InstantReplica),
        patch.object(coordinator, "Actors", ManyActors),
        patch.object(dispatch._Run, "_call", count_call),
    ):
        began = time.process_time()
        options = {"max_length": PROMPT + CANVAS, "max_new_tokens": CANVAS, "show_progress": False}
        results = evaluate(MODEL, "gsm8k", output, ray="auto", data_dir=data_dir, listeners=[listen], **options)
        whole = time.process_time() - began
    assert results["status"] == "complete"
    seconds = clock[events.Scored] - clock[events.Started]
    return Usage(results["n-samples"]["gsm8k"]["effective"], calls, seconds, whole - seconds)


def main(data_dir: str | None = None) -> None:
    with loopback_cluster(nodes=1):
        one, many = measure(1, data_dir), measure(REPLICAS, data_dir)
    print(f"One replica: {one}\n{REPLICAS}: {many}")
    call = (many.seconds - one.seconds) / (many.calls - one.calls)
    request = (one.seconds - one.calls * call) / one.requests
    print(f"{1000 * request:.2f} ms to send, receive, journal and score a request, and {1000 * call:.2f} ms a call")
    for name, seconds in GPU_SECONDS.items():
        # A call ends when its time is up, or at most once for each request that the engine takes.
        most, least = (1 / (request / seconds + call * (1 / REPORT_SECONDS + early / seconds)) for early in (0, 1))
        print(f"One core feeds {least:,.0f} to {most:,.0f} GPUs at {seconds} s a request ({name})")


if __name__ == "__main__":
    main(*sys.argv[1:])
