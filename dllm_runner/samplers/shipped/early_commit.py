"""Prophet (Li et al., arXiv:2508.19982): once the answer's tokens are clear, commit the whole canvas at once.

constraints_text: words that are fixed beforehand, such as 200:The|201:answer|202:is.
answer_start, answer_length: the answer's span. By default it starts two positions after the last fixed word.
early_threshold, mid_threshold, late_threshold: decoding ends once the span's mean gap between its top two logits
reaches this. They apply to the first, middle and last third of the steps.
"""

import re

from dllm_runner.diffusion.queries import Reading
from dllm_runner.errors import UserError
from dllm_runner.samplers import Canvas, Passes, Sampling, declare, even_quota
from dllm_runner.samplers.shipped._arguments import check_numbers
from dllm_runner.wording import flag

_ENTRY = re.compile(r"\s*(\d+)\s*:\s*(\S.*?)\s*", re.DOTALL)


def _constraints(text: str | None) -> list[tuple[int, str]]:
    entries = [_ENTRY.fullmatch(entry) for entry in str(text).split("|")] if text else []
    if None in entries:
        raise UserError(f"constraints_text must be like 200:The|201:answer|202:is, not {text!r}.")
    return [(int(entry[1]), entry[2]) for entry in entries if entry]


def _check(
    options: Sampling, constraints_text: str | None, answer_start: int | None, answer_length: int, **thresholds: float
) -> None:
    check_numbers(0, float, **thresholds)
    check_numbers(0, int, answer_start=answer_start or 0)
    check_numbers(1, int, answer_length=answer_length)
    if not (fixed := _constraints(constraints_text)) and answer_start is None:
        raise UserError("early_commit needs to know where the answer is. Give answer_start or constraints_text.")
    if (max(fixed)[0] + 2 if answer_start is None else answer_start) >= options.max_new_tokens:
        raise UserError(f"early_commit's answer starts past the canvas. Move it, or raise {flag('max_new_tokens')}.")


@declare(check=_check, curve="early_threshold=7.5,5,2.5")
def early_commit(
    canvas: Canvas,
    constraints_text: str | None = None,
    answer_start: int | None = None,
    answer_length: int = 5,
    early_threshold: float = 7.5,
    mid_threshold: float = 5.0,
    late_threshold: float = 2.5,
) -> Passes:
    for start, text in _constraints(constraints_text):
        for position, token in zip(range(start, len(canvas)), canvas.encode(f" {text}"), strict=False):
            canvas.fix(position, token)
    start = max(canvas.commits) + 2 if answer_start is None else answer_start
    answer = range(start, min(start + answer_length, len(canvas)))
    blocks, steps = canvas.blocks(), canvas.options.steps_per_block
    for index, block in enumerate(blocks):
        free = len(canvas.masks(block))
        for step in range(steps):
            if not (masks := canvas.masks()):
                return
            proposals, logits = yield [canvas.ask_proposals(masks, block), canvas.ask_logits(answer, block)]
            first, second = logits.topk(2).values.unbind(-1)
            progress = (index * steps + step + 1) / (len(blocks) * steps)
            threshold = early_threshold if progress < 0.33 else mid_threshold if progress < 0.67 else late_threshold
            if (first - second).mean() >= threshold:
                canvas.commit_best(masks, proposals, len(masks))
                return
            in_block = Reading(*(column[: len(canvas.masks(block))] for column in proposals))
            canvas.commit_best(masks, in_block, even_quota(free, steps, step))
            canvas.settle()
