"""ReMDM for LLaDA (Wang et al., arXiv:2503.00307, D.4): draft a block, then revise its least confident tokens.

remdm_number: how many tokens each round masks again, and then commits. A block takes two passes per token.
"""

import torch

from dllm_runner.errors import UserError
from dllm_runner.samplers import Sampling, Step, declare
from dllm_runner.samplers.shipped._arguments import check_numbers
from dllm_runner.wording import flag


def _drafted(block_length: int) -> int:
    return 7 * block_length // 8


def _check(options: Sampling, remdm_number: int) -> None:
    check_numbers(0, int, remdm_number=remdm_number)
    if options.steps < options.max_new_tokens or options.steps_per_block > options.block_length:
        raise UserError(f"remdm chooses its own steps, two for each token. Leave {flag('steps')} out.")
    if remdm_number > (most := _drafted(options.block_length)):
        raise UserError(f"remdm drafts {most} tokens of each block, so remdm_number must be at most that.")


@declare(check=_check, curve="remdm_number=1,2,4")
def remdm(step: Step, remdm_number: int = 1) -> torch.Tensor:
    length = len(step.block)
    drafted = _drafted(length)
    revising, count = range(drafted, drafted + length), min(remdm_number, drafted)
    if step.number == 0:
        step.state["confidences"] = {}  # By index in the block, as they were when committed.
    confidences = step.state["confidences"]

    proposals = step.propose()
    best = sorted(range(len(step.masks)), key=proposals.probabilities.__getitem__, reverse=True)
    chosen = best[: count if step.number in revising else 1]
    confidences |= {step.masks[index]: proposals.probabilities[index] for index in chosen}
    tokens = step.with_proposals(proposals, chosen)
    if step.number + 1 in revising:
        for index in sorted(sorted(confidences), key=confidences.get)[:count]:
            tokens[index].fill_(step.mask_id)  # An assignment would wait for the device.
            del confidences[index]
    return tokens
