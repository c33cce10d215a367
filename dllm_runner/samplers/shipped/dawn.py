"""DAWN (Luo et al., arXiv:2602.06953): read from attention which tokens depend on which, and commit accordingly.

tau_sink: a position that gets more attention than this on average is a sink, and nothing depends on it.
tau_edge: a position depends on those that it gives at least this much attention.
tau_induce: the confidence that a mask needs if it depends on a confident token that is already there.
tau_low: the confidence that any other mask needs, if it is independent of those that are committed with it.
layers: attention is averaged over this many of the last layers. `steps` does not apply.
"""

import torch
from torch import Tensor

from dllm_runner.samplers import Canvas, Layer, Passes, Sampling, declare, upload
from dllm_runner.samplers.shipped._arguments import check_numbers

_SURE = 0.9


def _check(_: Sampling, layers: int, **thresholds: float) -> None:
    check_numbers(1, int, layers=layers)
    check_numbers(0, float, **thresholds)


def _mean_attention(layer: Layer) -> Tensor:
    return layer.attention().mean(0)


@declare(check=_check, curve="tau_low=0.8,0.7,0.5")
def dawn(
    canvas: Canvas,
    tau_sink: float = 0.01,
    tau_edge: float = 0.07,
    tau_induce: float = 0.7,
    tau_low: float = 0.7,
    layers: int = 4,
) -> Passes:
    hooks = dict.fromkeys(range(1, canvas.layers + 1)[-layers:], _mean_attention)
    for block in canvas.blocks():
        while masks := canvas.masks(block):
            logits = yield canvas.ask_logits(canvas.whole, hooks=hooks)
            device, first = logits.device, canvas.whole.start
            rows, masked = (upload([at - first for at in among], device) for among in (masks, canvas.masks()))
            attention = torch.stack([weights.to(device) for weights in canvas.seen.values()]).mean(0)
            depends = (attention[rows] >= tau_edge) & (attention.mean(0) <= tau_sink)  # [masks, positions]
            is_anchor = ((logits.amax(-1) - logits.logsumexp(-1)).exp() >= _SURE).index_fill(0, masked, False)
            proposals, is_anchored = canvas.propose_with(logits[rows], (depends & is_anchor).any(-1))
            confidences = proposals.probabilities
            induced = {at for at, confidence in enumerate(confidences) if confidence >= tau_induce and is_anchored[at]}
            for index in _choose(confidences, induced, depends[:, rows].tolist(), tau_low):
                canvas.commit(masks[index], proposals.tokens[index], confidences[index])
            canvas.settle()


def _choose(confidences: list[float], induced: set[int], depends: list[list[bool]], tau_low: float) -> set[int]:
    """The masks to commit, as indices. `depends[i][j]` says whether mask i depends on mask j."""
    best = sorted(range(len(confidences)), key=confidences.__getitem__, reverse=True)
    sure, kept = {index for index in best if confidences[index] >= _SURE}, set[int]()
    for index in best:
        if index in sure | induced or confidences[index] < tau_low or any(depends[index][at] for at in sure & induced):
            continue
        if not any(depends[index][other] or depends[other][index] for other in kept):
            kept.add(index)
    return sure | induced | kept or {best[0]}
