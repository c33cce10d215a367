"""dKV-Cache, the Decode variant (Ma et al., arXiv:2505.15781): cache a token's keys one step after it is committed.

cache_steps: within a block, every so many passes feed everything again. Tokens are committed as in plain decoding.
"""

from collections.abc import Sequence
from itertools import count

from dllm_runner.samplers import Canvas, Passes, declare, scheduled_quota
from dllm_runner.samplers.shipped._arguments import check_numbers


@declare(cache=True, check=lambda _, **arguments: check_numbers(1, int, **arguments), curve="cache_steps=2,4,8")
def dkv_cache(canvas: Canvas, cache_steps: int = 8) -> Passes:
    for block in canvas.blocks():
        steps, passes, earlier_masks = count(), 0, list[int]()
        while masks := canvas.masks(block):
            if quota := scheduled_quota(canvas, block, len(masks), next(steps)):
                fed: Sequence[int] = canvas.whole if passes < 2 or passes % cache_steps == 0 else earlier_masks
                passes, earlier_masks = passes + 1, canvas.masks()
                canvas.commit_best(masks, (yield canvas.ask_proposals(masks, fed=fed)), quota)
                canvas.settle()
