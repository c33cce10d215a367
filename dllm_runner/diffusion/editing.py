"""LLaDA2.1's and LLaDA2.2's samplers, which go on editing a block's tokens after they have written them."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple

from dllm_runner.diffusion import schedule
from dllm_runner.diffusion.canvas import Canvas, Passes
from dllm_runner.diffusion.queries import Reading, Shortlists, Tokens

_MOST_PASSES = 1000  # For one block of LLaDA2.2, as in the authors' code.
_TRIES_TO_LEAVE_A_LOOP = 5


def fill_and_edit(canvas: Canvas, block: range) -> Passes:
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
        of_masks = _rows(proposals, [position - block.start for position in masks])
        canvas.commit_best(masks, of_masks, _quota(canvas, of_masks, least=1))
    canvas.settle()  # Until now, even an end token could be edited away.


class _Slot(NamedTuple):
    """One position of a block that LLaDA2.2 is editing."""

    token: int
    confidence: float | None = None
    is_original: bool = False  # A mask that the block started with, and not one that an edit made.


def fill_edit_and_shift(canvas: Canvas, block: range) -> Passes:
    """LLaDA2.2: as 2.1, but a pass may also delete or split a position, which shifts the rest of the block."""
    options, mask_id = canvas.options, canvas.mask_id
    slots = [_Slot(mask_id, is_original=True)] * len(block)
    written_before: set[Tokens] = set()
    post_steps = 0  # Passes that began without an original mask.
    for step in range(_MOST_PASSES):
        shortlists: Shortlists = yield canvas.ask_shortlists(block)
        masks = [index for index, slot in enumerate(slots) if slot.token == mask_id]
        originals = {index for index in masks if slots[index].is_original}
        post_steps += not originals
        least = len(masks)
        if step < options.steps_per_block:
            least += schedule.even_quota(len(block), options.steps_per_block, step) - len(originals)
        of_masks = _rows(shortlists.proposals, masks)
        filled = [masks[index] for index in canvas.rank(of_masks)[: _quota(canvas, of_masks, least)]]
        is_final = post_steps == options.max_post_steps if options.max_post_steps else originals.issubset(filled)
        is_final |= step == _MOST_PASSES - 1

        written = _write(canvas, slots, shortlists, masks if is_final else filled)
        if is_final:
            for index, slot in enumerate(written):
                if slot.token in canvas.conventions.edit_ids:
                    written[index] = _likeliest(shortlists, index, other_than=canvas.conventions.edit_ids)
        else:
            _leave_a_loop(canvas, slots, written, shortlists, written_before)
        is_unchanged = not masks and _tokens(written) == _tokens(slots)
        slots = list(islice(chain(_shifted(canvas, slots, written), repeat(_Slot(mask_id))), len(block)))
        for position, slot in zip(block, slots, strict=True):
            canvas.commit(position, slot.token, slot.confidence)
        if is_final or is_unchanged:
            break
    canvas.settle()  # Until now, even an end token could be edited away.


def _write(canvas: Canvas, slots: list[_Slot], shortlists: Shortlists, filled: list[int]) -> list[_Slot]:
    """The block with some masks filled, and with each token replaced where another is likely enough."""
    threshold, written = canvas.options.editing_threshold or 0, list(slots)
    for index, slot in enumerate(slots):
        token, probability = shortlists.tokens[index][0], shortlists.probabilities[index][0]
        if slot.token not in (canvas.mask_id, token) and probability > threshold:
            written[index] = _Slot(token, probability)
    for index in filled:
        written[index] = _Slot(shortlists.proposals.tokens[index], shortlists.proposals.probabilities[index])
    return written


def _leave_a_loop(
    canvas: Canvas, slots: list[_Slot], written: list[_Slot], shortlists: Shortlists, written_before: set[Tokens]
) -> None:
    """If an earlier pass wrote the same block, changes `written` at some of the positions that this pass changed."""
    changed = [index for index, (old, new) in enumerate(zip(slots, written, strict=True)) if old.token != new.token]
    for _ in range(_TRIES_TO_LEAVE_A_LOOP):
        if changed and _tokens(written) in written_before:
            index = changed[canvas.rng.integers(len(changed))]
            written[index] = _likeliest(shortlists, index, other_than=(written[index].token,))
    written_before.add(_tokens(written))


def _shifted(canvas: Canvas, slots: list[_Slot], written: list[_Slot]) -> Iterator[_Slot]:
    """Carries out the edit tokens. A split puts a new mask before what stood at its position."""
    delete_id, split_id = canvas.conventions.edit_ids
    for old, new in zip(slots, written, strict=True):
        if new.token == split_id:
            yield from (_Slot(canvas.mask_id), old)
        elif new.token != delete_id:
            yield new


def _likeliest(shortlists: Shortlists, index: int, other_than: Tokens) -> _Slot:
    listed = map(_Slot, shortlists.tokens[index], shortlists.probabilities[index])
    return next(slot for slot in listed if slot.token not in other_than)


def _tokens(slots: list[_Slot]) -> Tokens:
    return tuple(slot.token for slot in slots)


def _rows(proposals: Reading, indices: list[int]) -> Reading:
    return Reading._make([column[index] for index in indices] for column in proposals)


def _quota(canvas: Canvas, proposals: Reading, least: int) -> int:
    threshold = canvas.options.threshold
    return schedule.confident_quota(proposals.probabilities, 1 if threshold is None else threshold, least)
