"""Which masks a likelihood tries, and what each scored token weighs.

The bound on an answer of n tokens (LLaDA, arXiv:2502.09992) is the mean over all unmasking orders of its
log-probability. That is the sum, over k from 1 to n, of the mean log-probability of a masked token when k are masked.
"""

import math
from collections import defaultdict
from itertools import combinations, pairwise

import numpy as np

Mask = frozenset[int]
Plan = dict[Mask, dict[int, float]]  # By mask, the weight of each position that it scores.


def is_exact(length: int, budget: int) -> bool:
    return 2**length - 1 <= budget


def plan_masks(length: int, budget: int, rng: np.random.Generator) -> Plan:
    """At most `budget` masks whose weighted log-probabilities sum to the bound: exactly, or on average."""
    if is_exact(length, budget):
        return {
            frozenset(mask): dict.fromkeys(mask, 1 / (size * math.comb(length, size)))
            for size in range(length, 0, -1)
            for mask in combinations(range(length), size)
        }

    # Walking an order scores each token once, and a consistent model gives every order the same sum, so little noise
    # is left. Most of that is about which of two neighbours comes first, and walking the reverse order cancels it.
    pairs = (budget - 1) // (2 * (length - 1))  # All walks share their first mask.
    # Better still are all the rotations of an order: they and their reverses share n(n - 1) masks, the arcs of a
    # circle, and take every token at every step.
    circles = (budget - 1) // (length * (length - 1))
    orders = [rng.permutation(length).tolist() for _ in range(circles or pairs or 1)]
    if circles:
        orders = [order[turn:] + order[:turn] for order in orders for turn in range(length)]
    if budget > 1:
        orders += [order[::-1] for order in orders]
    strides = length if pairs else budget // len(orders)

    plan: Plan = defaultdict(lambda: defaultdict(float))
    for order in orders:
        for start, stop in pairwise(length * stride // strides for stride in range(strides + 1)):
            # One pass stands for the steps from `start` to `stop`, so it takes the mask size of one of them at random.
            # The tokens that the stride scores stay masked longest; which others are shown is a matter of chance.
            mask = order[start : length - int(rng.integers(stop - start))]
            scored = mask[: stop - start]
            weights = plan[frozenset(mask)]
            for position in scored:
                weights[position] += (stop - start) / (len(scored) * len(orders))
    return plan
