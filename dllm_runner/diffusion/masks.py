"""Which masks a likelihood tries, and what each scored token weighs.

The bound on an answer of n tokens (LLaDA, arXiv:2502.09992) is the mean over all unmasking orders of its
log-probability. That is the sum, over k from 1 to n, of the mean log-probability of a masked token when k are masked.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, pairwise

import numpy as np
import xxhash

Mask = frozenset[int]
MaskWeights = dict[Mask, dict[int, float]]  # By mask, the weight of each position that it scores.


def is_exact(length: int, budget: int) -> bool:
    return 2**length - 1 <= budget


def plan_masks(answer: Sequence[int], budget: int, rng: np.random.Generator) -> MaskWeights:
    """At most `budget` masks whose weighted log-probabilities sum to the bound: exactly, or on average."""
    length = len(answer)
    if is_exact(length, budget):
        return {
            frozenset(mask): dict.fromkeys(mask, 1 / (size * math.comb(length, size)))
            for size in range(length, 0, -1)
            for mask in combinations(range(length), size)
        }

    # Walking an order scores each token once, and a consistent model gives every order the same sum, so little noise
    # is left. Most of that is about which of two neighbours comes first, and walking the reverse order cancels it.
    if budget >= 2 * length - 1:
        orders, strides = _whole_walks(answer, budget, rng), length
    else:
        order = _random_order(answer, rng)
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


def _random_order(answer: Sequence[int], rng: np.random.Generator) -> list[int]:
    """The positions, sorted by a salted hash of each token's id and of how often that id came before.

    No two tokens of an answer have the same such name, so every order is equally likely. But two answers that draw the
    same salt take the tokens that they have in common in the same order, wherever those stand.
    """
    salt, seen, ranks = int(rng.integers(2**63)), Counter[int](), []
    for token in answer:
        ranks.append(xxhash.xxh3_64_intdigest(f"{salt} {token} {seen[token]}".encode()))
        seen[token] += 1
    return sorted(range(len(answer)), key=ranks.__getitem__)


def _whole_walks(answer: Sequence[int], budget: int, rng: np.random.Generator) -> list[list[int]]:
    """Orders and their reverses, while their distinct masks fit. The rule favours no position, so it adds no bias."""
    orders: list[list[int]] = []
    masks: set[Mask] = set()
    for order in islice(_orders(answer, budget, rng), budget):
        masks.update(frozenset(walk[step:]) for walk in (order, order[::-1]) for step in range(len(answer)))
        if len(masks) > budget:
            break
        orders += [order, order[::-1]]
    return orders


def _orders(answer: Sequence[int], budget: int, rng: np.random.Generator) -> Iterator[list[int]]:
    # All the rotations of an order, with their reverses, take every token at every step and need only the n(n - 1) + 1
    # arcs of a circle as masks. A few rotations alone are too much alike.
    length = len(answer)
    turns = length if length * (length - 1) < budget else 1
    while True:
        order = _random_order(answer, rng)
        yield from (order[turn:] + order[:turn] for turn in range(turns))
