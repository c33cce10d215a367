"""Several lines for one id in a file of replies are samples, with no option."""

import pytest

from dllm_runner.run.score import score_run
from tests.scoring.small_sets import write_lines


@pytest.fixture
def scored(score, tmp_path):
    rows = [{"question": "What is 11 + 2?", "answer": "13"}, {"question": "What is 7 + 7?", "answer": "14"}]

    def run(replies, *words):
        lines = [{"doc_id": row, "reply": reply} for row, own in enumerate(replies) for reply in own.split()]
        return score(write_lines(tmp_path / "sums.jsonl", rows), lines, *words)

    return run


def column(samples, metric):
    return [sample["metrics"][f"{metric},tolerant"] for sample in samples]


def test_they_give_pass_at_k_and_a_vote_also_when_scored_again(scored, tmp_path):
    results, samples = scored(["12 13 13 13", "14 15 15 17"])
    assert [column(samples, name) for name in ("pass@1", "pass@4", "maj@4")] == [[0.75, 0.25], [1, 1], [1, 0]]
    assert (column(samples, "exact_match"), results["warnings"]) == ([0, 1], [])
    assert score_run(tmp_path / "scored", {"show_progress": False})["results"] == results["results"]


def test_every_sample_counts_where_documents_have_unequal_numbers(scored):
    results, samples = scored(["12 13 13 13", "14 15"])
    assert column(samples, "pass@1") == [0.75, 0.5]
    assert results["warnings"] == ["sums: documents have 2 to 4 replies each, so pass@k goes up to k = 2."]


def test_repeats_takes_only_the_first(scored):
    results, samples = scored(["12 13 13 13", "14 15 15 17"], "--repeats", "2")
    assert column(samples, "pass@1") == [0.5, 0.5]
    assert results["warnings"] == ["sums: it reads 2 of a document's replies, and there are up to 4."]
