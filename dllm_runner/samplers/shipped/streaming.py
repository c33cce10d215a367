"""Streaming-dLLM (Xiao et al., arXiv:2601.17917): leave out distant masks, and lower the threshold as masks get fewer.

threshold: the confidence that a token needs in a block's first pass. `steps` does not apply.
window_size: how many positions after the block are kept. The canvas's last position is always kept.
confidence_alpha: the share by which the threshold would fall if no mask were left.
"""

from dllm_runner.samplers import Canvas, Passes, Sampling, declare
from dllm_runner.samplers.shipped._arguments import check_numbers


def _check(_: Sampling, window_size: int, **numbers: float) -> None:
    check_numbers(0, int, window_size=window_size)
    check_numbers(0, float, **numbers)


@declare(cache=True, check=_check, curve="threshold=0.9,0.7,0.5")
def streaming(canvas: Canvas, threshold: float = 0.9, window_size: int = 32, confidence_alpha: float = 0.3) -> Passes:
    for block in canvas.blocks():
        far = range(block.stop + window_size, len(canvas) - 1)
        onward = [position for position in range(block.start, canvas.whole.stop) if position not in far]
        fed, masked_share = list(canvas.whole), 1.0
        while masks := canvas.masks(block):
            proposals = yield canvas.ask_proposals(masks, fed=fed, without=far)
            needed = threshold * (1 - confidence_alpha * (1 - masked_share))
            best = max(proposals.probabilities)
            for position, token, confidence in zip(masks, proposals.tokens, proposals.probabilities, strict=True):
                if confidence >= needed or position == masks[proposals.probabilities.index(best)]:
                    canvas.commit(position, token, confidence)
            canvas.settle()
            fed, masked_share = onward, len(set(onward).intersection(canvas.masks())) / len(onward)
        if ends := [token for token in canvas.tokens[block.start : block.stop] if token in canvas.eos_ids]:
            for position in canvas.masks():
                canvas.commit(position, ends[0])
