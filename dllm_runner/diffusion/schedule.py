"""Each family's rule for a step's quota: the number of masks that the step fills."""

from functools import lru_cache

import numpy as np
import torch

_FINAL_TIME = 1e-3


def even_quota(length: int, steps: int, step: int) -> int:
    """LLaDA: a block's masks are split evenly over its steps, extras first."""
    return length // steps + (step < length % steps)


def rounded_quota(masks: int, steps: int, step: int) -> int:
    """dllm: the masks left divided by the steps left, with halves rounded to the even number."""
    return round(masks / (steps - step))


def timed_quota(masks: int, steps: int, step: int, rng: np.random.Generator | None = None) -> int:
    """Dream: a step from time t to s fills the fraction 1 - s/t of the masks left, and the last step fills the rest.

    The count is rounded down; with `rng`, each mask is filled with that probability instead.
    """
    if step >= steps - 1:
        return masks
    part = _parts(steps)[step]
    return int(rng.binomial(masks, part) if rng else np.float32(masks) * part)


@lru_cache(maxsize=64)
def _parts(steps: int) -> np.ndarray:
    # In torch's float32, as Dream computes it, since rounding decides a count that is nearly a whole number.
    times = torch.linspace(1, _FINAL_TIME, steps + 1, dtype=torch.float32, device="cpu")
    return (1 - times[1:] / times[:-1]).numpy()


def threshold_quota(probabilities: list[float], threshold: float) -> int:
    """Fast-dLLM: the likeliest token, and every other that reaches the threshold."""
    return max(1, sum(probability >= threshold for probability in probabilities))


def confident_quota(probabilities: list[float], threshold: float, least: int) -> int:
    """SDAR and Fast-dLLM v2: every token strictly above the threshold, and at least `least` tokens."""
    return max(least, sum(probability > threshold for probability in probabilities))


def factor_quota(probabilities: list[float], factor: float) -> int:
    """Fast-dLLM: the n likeliest, for the largest n with (n + 1)(1 - p_n) <= factor, and at least one."""
    ranked = enumerate(sorted(probabilities, reverse=True), start=1)
    return max((n for n, probability in ranked if (n + 1) * (1 - probability) <= factor), default=1)
