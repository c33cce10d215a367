"""Decoding beside a slow scorer in pure Python: python -m benchmarks.slow_scorer

Whole runs of the tiny LLaDA, whose many small operations suffer most. The scorer takes twice as long as the decoding.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.real_tasks import TINY
from benchmarks.timing import timed
from dllm_runner import evaluate
from dllm_runner.run import session
from dllm_runner.run.decoding import Decoder

DOCUMENTS = 100


def measure(busy_seconds: float) -> tuple[float, float]:
    """How long the decoding lasted, and the `seconds` in the results. Each document keeps the scorer busy so long."""
    lasted: list[float] = []
    score, decode = session.score_document, Decoder.run

    def score_slowly(*arguments: object) -> object:
        end = time.thread_time() + busy_seconds
        while time.thread_time() < end:
            sum(range(1000))
        return score(*arguments)

    with (
        tempfile.TemporaryDirectory() as output,
        patch.object(session, "score_document", score_slowly),
        patch.object(Decoder, "run", lambda decoder: lasted.append(timed(decode, decoder)[0])),
    ):
        options = {"limit": DOCUMENTS, "max_new_tokens": 32, "batch_size": 4, "show_progress": False}
        results = evaluate(TINY / "tiny-llada", TINY / "tasks" / "toy_add.yaml", Path(output), **options)
    return lasted[0], results["cost"]["toy_add"]["seconds"]


def main() -> None:
    busy_seconds = 2 * measure(0)[0] / DOCUMENTS
    rounds = [(measure(0), measure(busy_seconds)) for _ in range(3)]
    alone, beside = ([min(column) for column in zip(*side, strict=True)] for side in zip(*rounds, strict=True))
    for name, before, after in zip(("Decoding lasts", "The results say"), alone, beside, strict=True):
        print(f"{name} {before:.2f} s alone and {after:.2f} s beside the scorer: {after / before:.2f}x")


if __name__ == "__main__":
    main()
