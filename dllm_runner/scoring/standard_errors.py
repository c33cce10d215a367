"""Quick standard errors of F1 and MCC. lm-eval calls scikit-learn for each resample, which takes minutes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from lm_eval.api import metrics

from dllm_runner.lm_eval_internals import bootstrapping_with

_RESAMPLES = 10_000


def quick_standard_errors() -> AbstractContextManager[None]:
    return bootstrapping_with(_from_confusion_matrix)


def _from_confusion_matrix(aggregation: Callable[..., float], pairs: Sequence[Any]) -> float | None:
    """The bootstrap standard error, or None for any other metric than F1 and MCC.

    Resampling the (right label, chosen label) pairs is the same as drawing the confusion matrix from a multinomial.
    """
    if aggregation not in (metrics.f1_score, metrics.matthews_corrcoef):
        return None
    kinds, counts = np.unique(np.array(pairs), axis=0, return_counts=True)  # [kinds, 2], [kinds]
    draws = np.random.default_rng(0).multinomial(len(pairs), counts / len(pairs), _RESAMPLES).astype(float)
    right, chosen = kinds[:, :1], kinds[:, 1:]
    if aggregation is metrics.f1_score:
        numerator = 2 * draws @ ((right == 1) & (chosen == 1))[:, 0]
        denominator = draws @ (kinds == 1).sum(1)
    else:
        total, labels = len(pairs), np.unique(kinds)
        actual, predicted = draws @ (right == labels), draws @ (chosen == labels)  # [resamples, labels]
        numerator = total * draws @ (right == chosen)[:, 0] - (actual * predicted).sum(1)
        denominator = np.sqrt((total**2 - (actual**2).sum(1)) * (total**2 - (predicted**2).sum(1)))
    # Where a score is undefined, scikit-learn gives 0.
    return float(np.divide(numerator, denominator, out=np.zeros(_RESAMPLES), where=denominator > 0).std(ddof=1))
