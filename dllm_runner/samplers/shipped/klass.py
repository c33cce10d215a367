"""KLASS (Kim et al., arXiv:2511.05664): commit the tokens that are confident, and whose distribution is stable.

conf_threshold: a token's probability must be above this.
kl_threshold: the KL divergence between a position's successive passes must stay below this.
history_length: for how many passes in a row it must stay below.
unmask_strategy: commit `all` ready tokens, or only the most confident (`max_conf`) or most stable (`min_kl`).
"""

import math

import torch

from dllm_runner.errors import UserError
from dllm_runner.samplers import Sampling, Step, declare, even_quota
from dllm_runner.samplers.shipped._arguments import check_numbers

_STRATEGIES = ("all", "max_conf", "min_kl")
_FLOOR = 1e-12


def _next_block(step: Step) -> range:
    """Any pass may be the block's last, and the next block's first pass is compared with that one's logits."""
    return range(step.block.stop, min(step.block.stop + step.options.block_length, len(step.canvas)))


def _check(_: Sampling, history_length: int, unmask_strategy: str, **thresholds: float) -> None:
    check_numbers(0, float, **thresholds)
    check_numbers(1, int, history_length=history_length)
    if unmask_strategy not in _STRATEGIES:
        raise UserError(f"unmask_strategy must be one of {', '.join(_STRATEGIES)}, not {unmask_strategy!r}.")


@declare(takes_back=False, reads=_next_block, check=_check, curve="conf_threshold=0.9,0.7,0.5")
def klass(
    step: Step,
    conf_threshold: float = 0.9,
    kl_threshold: float = 0.01,
    history_length: int = 2,
    unmask_strategy: str = "all",
) -> torch.Tensor:
    state, masks = step.state, step.masks
    if step.number == 0:
        state["logits"], state["calm"] = state.get("next_logits"), [0] * len(step.block)
    if state["logits"] is None:
        proposals, divergences = step.propose(), [math.inf] * len(masks)
    else:
        now, before = (step.at_masks(logits).double().softmax(-1) for logits in (step.logits, state["logits"]))
        proposals, divergences = step.propose_with((now * ((now + _FLOOR).log() - (before + _FLOOR).log())).sum(-1))
    state["logits"], state["next_logits"] = step.logits, step.other_logits
    calm = state["calm"]  # For how many passes in a row each position's divergence has been low.
    for mask, divergence in zip(masks, divergences, strict=True):
        calm[mask] = calm[mask] + 1 if divergence < kl_threshold else 0

    steps = step.options.steps_per_block
    best = sorted(range(len(masks)), key=proposals.probabilities.__getitem__, reverse=True)
    ready = [at for at in best if proposals.probabilities[at] > conf_threshold and calm[masks[at]] >= history_length]
    if step.number >= steps - 1:
        chosen = best
    elif not ready:
        chosen = best[: even_quota(len(step.block), steps, step.number)]
    elif unmask_strategy == "min_kl":
        chosen = [min(sorted(ready), key=divergences.__getitem__)]
    else:
        chosen = ready if unmask_strategy == "all" else ready[:1]
    return step.with_proposals(proposals, chosen)
