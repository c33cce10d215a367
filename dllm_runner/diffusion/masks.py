"""Which masks a likelihood tries, and what each scored token weighs.

The bound on an answer of n tokens (LLaDA, arXiv:2502.09992) is the mean over all unmasking orders of its
log-probability. That is the sum, over k from 1 to n, of the mean log-probability of a masked token when k are masked.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, islice, pairwise

import numpy as np

Mask = frozenset[int]
MaskWeights = dict[Mask, dict[int, float]]  # By mask, the weight of each position that it scores.


def is_exact(length: int, budget: int) -> bool:
    return 2**length - 1 <= budget


def plan_masks(length: int, budget: int, rng: np.random.Generator) -> MaskWeights:
    """At most `budget` masks whose weighted log-probabilities sum to the bound: exactly, or on average."""
    if is_exact(length, budget):
        return {
            frozenset(mask): dict.fromkeys(mask, 1 / (size * math.comb(length, size)))
            for size in range(length, 0, -1)
            for mask in combinations(range(length), size)
        }

    # Walking an order scores each token once, and a consistent model gives every order the same sum, so little noise
    # is left. Most of that is about which of two neighbours comes first, and walking the reverse order cancels it.
    if budget >= 2 * length - 1:
        orders, strides = _whole_walks(length, budget, rng), length
    else:
        order = _random_order(length, rng)
        orders = [order, order[::-1]][:budget]
        strides = budget // len(orders)

    plan: MaskWeights = defaultdict(lambda: defaultdict(float))
    for order in orders:
        for start, stop in pairwise(length * stride // strides for stride in range(strides + 1)):
            # One pass stands for the steps from `start` to `stop`, so it takes the mask size of one of them at random.
            # The tokens that the stride scores stay masked longest; which others are shown is a matter of chance.
            mask = order[start : length - int(rng.random() * (stop - start))]
            scored = mask[: stop - start]
            weights = plan[frozenset(mask)]
            for position in scored:
                weights[position] += (stop - start) / (len(scored) * len(orders))
    return plan


def _random_order(length: int, rng: np.random.Generator) -> list[int]:
    """The positions, each ranked by a random number that depends only on its distance from the nearer end.

    Every order is equally likely. But two answers of any lengths, given generators in one state, take their beginnings
    and their ends in the same order, and those are what the choices of a question tend to share. Ranking by the tokens
    would align more, but would give choices of one length different masks, and so make their difference noisier.
    """
    ranks = rng.spawn(1)[0].random(length)  # From a stream of their own, so that `rng` stays in step at any length.
    return np.concatenate([ranks[::2], ranks[1::2][::-1]]).argsort().tolist()


def _whole_walks(length: int, budget: int, rng: np.random.Generator) -> list[list[int]]:
    """Orders and their reverses, while their distinct masks fit. The rule favours no position, so it adds no bias."""
    orders: list[list[int]] = []
    masks: set[Mask] = set()
    for order in islice(_orders(length, budget, rng), budget):
        masks.update(frozenset(walk[step:]) for walk in (order, order[::-1]) for step in range(length))
        if len(masks) > budget:
            break
        orders += [order, order[::-1]]
    return orders


def _orders(length: int, budget: int, rng: np.random.Generator) -> Iterator[list[int]]:
    # All the rotations of an order, with their reverses, take every token at every step and need only the n(n - 1) + 1
    # arcs of a circle as masks. A few rotations alone are too much alike.
    turns = length if length * (length - 1) < budget else 1
    while True:
        order = _random_order(length, rng)
        yield from (order[turn:] + order[:turn] for turn in range(turns))
