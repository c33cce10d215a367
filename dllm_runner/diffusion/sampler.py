"""The published algorithm: blocks left to right, and within a block the most confident masks first."""

from itertools import count

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.queries import Reading
from dllm_runner.diffusion.sampling import Sampling


def plain(canvas: Canvas) -> Passes:
    options = canvas.options
    for block in canvas.blocks():
        for step in count():
            if not (masks := canvas.masks(block)):
                break
            quota: int | None
            if step == 0 and options.cache != "none" and canvas.conventions.shift:
                # The row that predicts this position lies before the block, where cached passes do not reach.
                masks, quota = masks[:1], 1
            elif (quota := _scheduled_quota(canvas, block, len(masks), step)) == 0:
                continue
            proposals = yield canvas.ask_proposals(masks, block)
            canvas.commit_best(masks, proposals, quota or _adaptive_quota(options, proposals))
            canvas.settle()


def _scheduled_quota(canvas: Canvas, block: range, masks: int, step: int) -> int | None:
    options = canvas.options
    if options.adaptive:
        return None
    if canvas.conventions.timed_steps:
        rng = canvas.rng if options.remasking == "random" else None
        return schedule.timed_quota(masks, options.steps_per_block, step, rng)
    return schedule.even_quota(len(block), options.steps_per_block, step)


def _adaptive_quota(options: Sampling, proposals: Reading) -> int:
    if options.factor is not None:
        return schedule.factor_quota(proposals.probabilities, options.factor)
    assert options.threshold is not None
    return schedule.threshold_quota(proposals.probabilities, options.threshold)
