"""How the time to read an answer grows with the reply: a ratio of 8 is linear, and 64 is quadratic.

    python -m benchmarks.maths_reader

It fails when a ratio is above 16.
"""

import sys
import time
import timeit
from functools import partial

from dllm_runner.scoring.reading import without_thinking
from dllm_runner.scoring.short_answers import read_answer

CHARACTERS, GROWTH, LIMIT = 4_000, 8, 16
# What a model that is stuck repeats until its canvas is full.
LOOPS = [
    "She has 3 + 4 = 7 eggs. ",
    "The answer is 5. ",
    "the answer is ",
    "Answer: ",
    "#### 1\n",
    "\\boxed{",
    "\\boxed{1} and ",
    "<answer>",
    "</reasoning>",
    "\\(",
    "$1 ",
    "1, ",
    "1 = ",
    "1",
    "A. b\nB. c\n",
    "is ",
    '"',
    " ",
    "\n",
]


def read_as_every_kind(reply: str) -> None:
    read_answer(without_thinking(reply), ["18", "C", "Oslo"])


def seconds(loop: str, characters: int) -> float:
    reply = f"So {loop * (characters // len(loop))} and"
    return min(timeit.repeat(partial(read_as_every_kind, reply), timer=time.process_time, number=1, repeat=2))


def main() -> int:
    ratios = []
    for loop in LOOPS:
        short, long = seconds(loop, CHARACTERS), seconds(loop, CHARACTERS * GROWTH)
        ratios.append(long / short)
        print(f"{loop!r:30} {short * 1000:8.1f} ms {long * 1000:8.1f} ms {ratios[-1]:6.1f}x", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
