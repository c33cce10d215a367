import pytest

from dllm_runner.analysis.scores import is_finished


@pytest.mark.parametrize("status", ["complete", "stopped", "failed"])
@pytest.mark.parametrize(
    ("settings", "scored", "finished"),
    [
        ({}, 100, True),
        ({}, 1, False),
        ({"limit": 1}, 1, True),
        ({"limit": 1.0}, 1, False),
        ({"limit": 0.105}, 11, True),
        ({"limit": 0.105}, 10, False),
        ({"limit": 500}, 100, True),
        ({"limit": 50, "max_samples": 20}, 20, True),
        ({"max_samples": 20}, 19, False),
    ],
)
def test_a_task_is_finished_by_its_own_counts(status, settings, scored, finished):
    results = {
        "status": status,
        "failures": {"broken": "No data."} if status == "failed" else {},
        "n-samples": {"quiz": {"original": 100, "effective": scored}, "whole": {"original": 5, "effective": 5}},
        "settings": {"quiz": settings},
        "group_subtasks": {"both": ["quiz", "whole"], "with_broken": ["whole", "broken"]},
    }
    found = [is_finished(results, name) for name in ("quiz", "both", "whole", "with_broken")]
    assert found == [finished, finished, True, False]
