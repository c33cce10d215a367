"""EB-Sampler (Ben-Hamu et al., arXiv:2505.24857): commit as many tokens as a budget of entropy allows.

gamma: the entropy that a step may spend, in nats. `steps` does not apply.
"""

import torch

from dllm_runner.samplers import Step, declare
from dllm_runner.samplers.shipped._arguments import check_numbers


@declare(takes_back=False, check=lambda _, gamma: check_numbers(0, gamma=gamma), curve="gamma=0.001,0.1,1")
def entropy_bounded(step: Step, gamma: float = 0.1) -> torch.Tensor:
    proposals, entropies = step.propose_with(torch.special.entr(step.at_masks(step.logits).softmax(-1)).sum(-1))
    order = step.canvas.rank(proposals)
    ranked = torch.tensor(entropies)[order]
    spent = ranked.cumsum(0) - ranked.cummax(0).values  # The largest is free, so the first always qualifies.
    return step.with_proposals(proposals, order[: int((spent <= gamma).sum())])
