"""Batching prompts of mixed length for a BERT-style model: python -m benchmarks.padding [MODEL]

One pass, timed with its sequences split into calls in several ways: from none of padding to all in one call.
On a CPU, ModernBERT is never padded, so it has nothing to show here.
"""

import random
import sys

import torch

from benchmarks.timing import least_seconds
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.models.denoiser import Feed
from dllm_runner.models.loading import Loader
from dllm_runner.models.padded import PaddedDenoiser
from dllm_runner.models.placement import choose_placements
from dllm_runner.options import Options

CALL_TOKENS = (0, 8, 32, 128, 512, 2048, 10**6)


@torch.no_grad()
def main(model: str = "google-bert/bert-base-cased", dtype: str = "auto") -> None:
    options, rng = Options(model=model, dtype=dtype), random.Random(0)
    denoiser = Loader().load(open_checkpoint(options), choose_placements(options)[0])
    assert isinstance(denoiser, PaddedDenoiser)
    lengths = [round(10 * 20 ** rng.random()) for _ in range(64)]  # From 10 to 200 tokens, and more of the short.
    feeds = [Feed(tuple(rng.choices(range(10, 400), k=length)), [0]) for length in lengths]

    def encode_with(call_tokens: float) -> None:
        denoiser.call_tokens = call_tokens
        denoiser.encode(feeds)

    ways = (denoiser.call_tokens, *CALL_TOKENS)
    ours, *others = seconds = least_seconds([lambda cost=cost: encode_with(cost) for cost in ways], rounds=3)
    for denoiser.call_tokens, taken in zip(ways, seconds, strict=True):
        calls = len(list(denoiser._similar_lengths(feeds)))
        print(f"A call costed at {denoiser.call_tokens:,.0f} tokens: {calls} calls, {taken:.3f} s")
    print(f"Ours, the first, takes {ours / min(others):.2f}x the time of the best of the others")


if __name__ == "__main__":
    main(*sys.argv[1:])
