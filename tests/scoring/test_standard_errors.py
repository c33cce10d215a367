import random

import pytest
from lm_eval.api import metrics

from dllm_runner.scoring.standard_errors import quick_standard_errors


@pytest.mark.parametrize(("aggregation", "labels"), [(metrics.f1_score, 2), (metrics.matthews_corrcoef, 3)])
def test_the_standard_error_is_lm_evals_without_its_resampling(aggregation, labels, monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    draw = random.Random(0)
    truths = [draw.choice([0, 0, *range(labels)]) for _ in range(80)]
    pairs = [(truth, truth if draw.random() < 0.6 else draw.randrange(labels)) for truth in truths]
    theirs = metrics.stderr_for_metric(aggregation, 400)(pairs)  # Good to about 4%.
    monkeypatch.delattr(metrics, "_bootstrap_internal_no_mp")
    with quick_standard_errors():
        assert metrics.stderr_for_metric(aggregation, 100_000)(pairs) == pytest.approx(theirs, rel=0.1)
