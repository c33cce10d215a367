"""What a card would be asked to do, and the host's time: python -m benchmarks.simulate [MODEL:GIB:WORK:COUNT ...]

The real engine runs at full size, with a GPU's budgets and a network that computes nothing. MODEL is sdar or llada,
and GIB is the card's memory. WORK is `five-shot` (prompts of 600 to 1,200 tokens, and replies of 96 to 256), `dual`
(the same with the dual cache), `long` (replies of 500 to 2,000) or `choices` (four of 10 to 30 tokens, after 700 to
1,100). The host's time is CPU time, on one thread.
"""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.random_llada import MASK_ID, random_checkpoint
from benchmarks.timing import answer_all
from dllm_runner.diffusion.likelihood import Span
from dllm_runner.diffusion.queries import Tokens
from dllm_runner.diffusion.sampling import Sampling
from dllm_runner.engine import engine, memory
from dllm_runner.engine.requests import Generation, Likelihood, Request
from dllm_runner.families.family import Architecture
from dllm_runner.models.denoiser import Cache, Feed, LayeredDenoiser
from dllm_runner.models.layout import Layout
from dllm_runner.models.network import build_skeleton
from dllm_runner.models.tiles import plan_tiles

_SIZES = {"sdar": "SDAR-8B", "llada": "8B"}
_VOCABULARY = 8  # Reading a real one's logits is the card's work.
_CONTEXT_BYTES = 0.6 * 2**30
_BY_DEVICE = (memory._ACTIVATION_BYTES, memory._MOST_TOKENS, memory._MOST_LOGITS, engine._MOST_BLOCK_CAUSAL_REPLIES)


class Simulated(NamedTuple):
    passes: int
    sequences: int
    tokens: int  # That were fed.
    useful_tokens: int  # That the answers were charged for. The rest were lost to restarts.
    host_seconds: float


class _Idle(LayeredDenoiser):
    def __init__(self, shape: Architecture) -> None:
        embedding = torch.nn.Embedding(_VOCABULARY, 1)
        super().__init__(embedding, embedding, shape, [torch.device("meta")] * shape.layers)
        self.dtype, self._logits, self.passes = torch.bfloat16, torch.randn(2**17, _VOCABULARY), []
        self._logits[:, 0] = -100  # The unknown token, as which the tokenizer reads the end of a turn.

    def encode(self, feeds: Sequence[Feed], cache: Cache | None = None) -> Tensor:
        layout = Layout(feeds)
        plan_tiles(layout, self._shape.heads // self._shape.kv_heads)
        self.passes.append((len(feeds), len(layout.ids)))
        return self._logits[: len(layout.wanted_rows)]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


def _groups(work: str, count: int, block_length: int, *, is_block_causal: bool) -> Iterator[list[Request]]:
    rng = random.Random(0)

    def words(fewest: int, most: int, vocabulary: range = range(1000, 9000)) -> Tokens:
        return tuple(rng.choices(vocabulary, k=rng.randint(fewest, most)))

    for seed in range(count):
        if work == "choices":
            prompt, blocks = words(700, 1100), block_length if is_block_causal else None
            spans = [Span(prompt, words(10, 30, range(MASK_ID + 1, _VOCABULARY)), ()) for _ in range(4)]
            yield [Likelihood(spans=(span,), mc_num=128, seed=seed, block_length=blocks) for span in spans]
        else:
            length, cache = (
                32 * rng.randint(*((16, 62) if work == "long" else (3, 8))),
                "dual" if work == "dual" else "none",
            )
            sampling = Sampling(max_new_tokens=length, steps=length, block_length=block_length, cache=cache)
            yield [Generation(prompt=words(600, 1200), sampling=sampling)]


def simulate(model: str, gibibytes: float, work: str, count: int) -> Simulated:
    checkpoint = random_checkpoint(_SIZES[model])
    shape, family = checkpoint.architecture, checkpoint.family
    assert shape
    weights = 2 * sum(weight.numel() for weight in build_skeleton(shape).parameters())
    denoiser, groups = (
        _Idle(shape),
        list(_groups(work, count, family.block_length, is_block_causal=bool(family.block_causal))),
    )
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(memory, "free_bytes", lambda _: int(gibibytes * 2**30 - _CONTEXT_BYTES - weights))
        )
        for table in (*_BY_DEVICE, memory._CACHE_SHARE):
            stack.enter_context(patch.dict(table, cpu=table["cuda"]))
        runner, started = engine.Engine.for_checkpoint(denoiser, checkpoint), time.process_time()
        answers = answer_all(runner, groups)
        seconds = time.process_time() - started
    sequences, tokens = map(sum, zip(*denoiser.passes, strict=True))
    return Simulated(
        len(denoiser.passes), sequences, tokens, sum(answer.cost.tokens_fed for answer in answers), seconds
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or ("sdar:79.2:five-shot:512", "sdar:23.6:five-shot:160", "llada:79.2:dual:128"):
        name, size, kind, number = case.split(":")
        found = simulate(name, float(size), kind, int(number))
        print(
            f"{case}: {found.passes} passes of {found.sequences / found.passes:.0f} sequences; "
            f"{1 - found.useful_tokens / found.tokens:.1%} of the tokens were lost to restarts; "
            f"the host takes {1e3 * found.host_seconds / found.passes:.1f} ms a pass, "
            f"and {1e6 * found.host_seconds / found.sequences:.0f} us a sequence"
        )
