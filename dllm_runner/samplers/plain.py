"""The families' published samplers: blocks from left to right, and within a block the most confident masks first."""

from itertools import count, zip_longest

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.editing import fill_and_edit, fill_edit_and_shift


def plain(canvas: Canvas) -> Passes:
    """The family's own way to decode, in the request's mode."""
    if canvas.options.mode in ("autoregressive", "self_speculation"):
        yield from _in_order(
            canvas, canvas.options.block_length - 1 if canvas.options.mode == "self_speculation" else 0
        )
        return
    fills = {"sub_blocks": _fill_sub_blocks, "editing": fill_and_edit, "shifting": fill_edit_and_shift}
    for block in canvas.blocks():
        if canvas.conventions.causal_context:
            yield from _extend(canvas, block.start, drafts=[])
        yield from fills.get(canvas.conventions.schedule, _fill)(canvas, block)


def _in_order(canvas: Canvas, most_drafts: int) -> Passes:
    """Autoregressive decoding. With drafts it is self-speculation, which gives the same reply in fewer passes."""
    while (position := len(canvas.commits)) < len(canvas):
        # A draft's block starts at the newest token, and verifying adds one token after the last draft.
        masks = range(position, min(position + most_drafts, len(canvas) - 1) if position else 0)
        drafts = (yield canvas.ask_drafts(masks)).tokens if masks else []
        yield from _extend(canvas, position, drafts)


def _extend(canvas: Canvas, position: int, drafts: list[int]) -> Passes:
    """Commits a causal pass's own choices from `position` on, up to and including the first that was not drafted."""
    choices = yield canvas.ask_next(position, drafts)
    for token, probability, draft in zip_longest(choices.tokens, choices.probabilities, drafts):
        canvas.commit(position, token, probability)
        position += 1
        if token != draft:
            break
    canvas.settle()


def _fill(canvas: Canvas, block: range) -> Passes:
    for step in count():
        if not (masks := canvas.masks(block)):
            break
        if step == 0 and canvas.options.cache != "none" and canvas.conventions.shift:
            # The row that predicts this position lies before the block, where cached passes do not reach.
            masks, least = masks[:1], 1
        elif not (least := scheduled_quota(canvas, block, len(masks), step)):
            continue
        yield from _step(canvas, masks, block, least)


def _fill_sub_blocks(canvas: Canvas, block: range) -> Passes:
    """Fast-dLLM v2: the previous block predicts the first token, and then the sub-blocks are filled in turn."""
    options = canvas.options
    start, size = block.stop - options.block_length, options.sub_block_length or options.block_length
    if start >= 0:  # Otherwise the block's first token is part of the prompt.
        canvas.commit_best([start], (yield canvas.ask_proposals([start], greedy=True)), 1)
        canvas.settle()
    for first in range(start, block.stop, size):
        part = range(first, min(first + size, block.stop))
        while masks := canvas.masks(range(max(first, 0), part.stop)):
            yield from _step(canvas, masks, part, 1)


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


def scheduled_quota(canvas: Canvas, block: range, masks: int, step: int) -> int:
    """How many of a block's `masks` the family's own schedule fills in a step. It may be 0."""
    options, rule, steps = canvas.options, canvas.conventions.schedule, canvas.options.steps_per_block
    if rule == "at_least_even":  # The quota is a whole block's, even if the prompt fills part of the block.
        return max(schedule.even_quota(options.block_length, steps, step), 1)
    if options.adaptive:
        return 1
    if rule == "timed":
        return schedule.timed_quota(masks, steps, step, canvas.rng if options.remasking == "random" else None)
    if rule == "rounded":
        return schedule.rounded_quota(masks, steps, step)
    return schedule.even_quota(len(block), steps, step)
