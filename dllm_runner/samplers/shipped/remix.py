"""ReMix (Ye et al., arXiv:2602.22868): feed each mask a blend of the tokens that it is likely to become.

threshold: a token is committed if its confidence is above this. `steps` does not apply.
js_threshold: a mask loses its blend if its distribution has moved by a Jensen-Shannon divergence above this, in nats.
beta_mix: the blend's share of a mask's input. The rest is the mask's own embedding.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dllm_runner.samplers import Canvas, Layer, Passes, declare, upload
from dllm_runner.samplers.shipped._arguments import check_numbers

_CANDIDATES = 50
_FLOOR = torch.finfo(torch.float32).eps


@declare(check=lambda _, **arguments: check_numbers(0, float, **arguments), curve="threshold=0.9,0.7,0.5")
def remix(canvas: Canvas, threshold: float = 0.9, js_threshold: float = 0.3, beta_mix: float = 0.5) -> Passes:
    stored: dict[int, Tensor] = {}  # By position, its distribution in the latest pass.
    blocks = canvas.blocks()
    for block, following in zip(blocks, [*blocks[1:], range(0)], strict=True):
        hooks: dict[int, Callable[[Layer], None]] = {}
        while masks := canvas.masks(block):
            logits = yield canvas.ask_logits([*masks, *following], hooks=hooks)
            proposals, most = canvas.propose(logits[: len(masks)]), min(max(int(0.7 * len(masks)), 5), 20)
            best = sorted(range(len(masks)), key=proposals.probabilities.__getitem__, reverse=True)
            confident = sum(confidence > threshold for confidence in proposals.probabilities)
            for index in best[: min(max(confident, 1), most)]:
                canvas.commit(masks[index], proposals.tokens[index], proposals.probabilities[index])
            canvas.settle()

            previous, stored = stored, dict(zip([*masks, *following], logits.softmax(-1), strict=True))
            if previous and (left := canvas.masks(block)):
                now, before = (torch.stack([by_position[at] for at in left]) for by_position in (stored, previous))
                now = now.masked_fill(_divergence(now, before)[:, None] > js_threshold, 0)
                stored |= zip(left, now, strict=True)
                hooks = {0: partial(_replace_inputs, left, _blend(canvas, now, beta_mix))}


def _divergence(first: Tensor, second: Tensor) -> Tensor:
    first, second = first.clamp(min=_FLOOR), second.clamp(min=_FLOOR)
    middle = (first + second) / 2
    return (first * (first / middle).log() + second * (second / middle).log()).sum(-1) / 2


def _blend(canvas: Canvas, distributions: Tensor, share: float) -> Tensor:
    """[masks, width]. The weight that the likeliest tokens leave over goes to the mask's embedding."""
    weights, tokens = distributions.topk(min(_CANDIDATES, distributions.shape[-1]))
    is_dropped = weights.cumsum(-1) > (2 * weights[:, :1]).clamp(0.2, 0.9)
    weights[:, 1:].masked_fill_(is_dropped[:, 1:], 0)
    mask = canvas.embed(canvas.mask_id)
    return mask + share * (weights.to(mask.device)[..., None] * (canvas.embed(tokens) - mask)).sum(1)


def _replace_inputs(positions: list[int], embeddings: Tensor, layer: Layer) -> None:
    layer.hidden[upload(layer.rows(positions), embeddings.device)] = embeddings
