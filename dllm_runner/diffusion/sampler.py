"""The published algorithm: blocks left to right, and within a block the most confident masks first."""

from itertools import count

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.queries import Reading


def plain(canvas: Canvas) -> Passes:
    fill = {"sub_blocks": _fill_sub_blocks, "editing": _fill_and_edit}.get(canvas.conventions.schedule, _fill)
    for block in canvas.blocks():
        yield from fill(canvas, block)


def _fill(canvas: Canvas, block: range) -> Passes:
    for step in count():
        if not (masks := canvas.masks(block)):
            break
        if step == 0 and canvas.options.cache != "none" and canvas.conventions.shift:
            # The row that predicts this position lies before the block, where cached passes do not reach.
            masks, least = masks[:1], 1
        elif not (least := _scheduled_quota(canvas, block, len(masks), step)):
            continue
        yield from _step(canvas, masks, block, least)


def _fill_sub_blocks(canvas: Canvas, block: range) -> Passes:
    """Fast-dLLM v2: the block before gives the first token, and then the sub-blocks are filled in turn."""
    options = canvas.options
    start, size = block.stop - options.block_length, options.sub_block_length or options.block_length
    if start >= 0:  # Else the block starts within the prompt.
        canvas.commit_best([start], (yield canvas.ask_proposals([start], greedy=True)), 1)
        canvas.settle()
    for first in range(start, block.stop, size):
        part = range(first, min(first + size, block.stop))
        while masks := canvas.masks(range(max(first, 0), part.stop)):
            yield from _step(canvas, masks, part, 1)


def _fill_and_edit(canvas: Canvas, block: range) -> Passes:
    """LLaDA2.1: the passes that fill masks also replace tokens, and go on for a while once the block is full."""
    options = canvas.options
    assert options.editing_threshold is not None and options.max_post_steps is not None
    post_steps = options.max_post_steps
    while (masks := canvas.masks(block)) or post_steps:
        post_steps -= not masks
        tokens, proposals = canvas.tokens, (yield canvas.ask_proposals(block, block))
        edits = [
            (position, token, probability)
            for position, token, probability, _ in zip(block, *proposals, strict=True)
            if tokens[position] not in (token, canvas.mask_id) and probability > options.editing_threshold
        ]
        if not (masks or edits):
            break
        for edit in edits:
            canvas.commit(*edit)
        of_masks = Reading(*([column[position - block.start] for position in masks] for column in proposals))
        threshold = 1 if options.threshold is None else options.threshold
        canvas.commit_best(masks, of_masks, schedule.confident_quota(of_masks.probabilities, threshold, 1))
    canvas.settle()  # Until now, even an end token could be edited away.


def _step(canvas: Canvas, masks: list[int], block: range, least: int) -> Passes:
    proposals = yield canvas.ask_proposals(masks, block)
    options, probabilities = canvas.options, proposals.probabilities
    if options.factor is not None:
        least = schedule.factor_quota(probabilities, options.factor)
    elif options.threshold is not None and canvas.conventions.schedule in ("at_least_even", "sub_blocks"):
        least = schedule.confident_quota(probabilities, options.threshold, least)
    elif options.threshold is not None:
        least = schedule.threshold_quota(probabilities, options.threshold)
    canvas.commit_best(masks, proposals, least)
    canvas.settle()


def _scheduled_quota(canvas: Canvas, block: range, masks: int, step: int) -> int:
    options, rule, steps = canvas.options, canvas.conventions.schedule, canvas.options.steps_per_block
    if rule == "at_least_even":  # That of a whole block, also where the prompt takes up part of it.
        return max(schedule.even_quota(options.block_length, steps, step), 1)
    if options.adaptive:
        return 1
    if rule == "timed":
        return schedule.timed_quota(masks, steps, step, canvas.rng if options.remasking == "random" else None)
    if rule == "rounded":
        return schedule.rounded_quota(masks, steps, step)
    return schedule.even_quota(len(block), steps, step)
