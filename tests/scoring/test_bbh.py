"""BIG-Bench Hard's answers are letters up to R, numbers, words, lists of words and closing brackets."""

import pytest

from dllm_runner import evaluate
from dllm_runner.options import Options
from dllm_runner.scoring.protocol import Responses, WrittenReply, scorer_of
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.loading import load_task
from tests import tiny


def load(shared, name):
    return load_task(select([name]).tasks[name], Options(data_dir=shared / "datasets"), print)


def is_right(task, reply, target):
    responses = Responses(0, {"input": "Which?", "target": target}, [[WrittenReply(reply, reply)]])
    return bool(scorer_of(task).pipelines["tolerant"](responses).metrics["exact_match"])


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        ("(K)", ["So the answer is (K).", "K", "The answer is **(K) ellipse**"], ["So the answer is (B)."]),
        ("(B)", ["So the answer is B"], ["(B) is close. So the answer is (K).", "The answer is (B) or (M)."]),
        ("} ] >", ["So the answer is } ] >.", "The answer is `}]>`"], ["So the answer is ] >.", "} ] > )", "{ } ] >"]),
        ("}", ["So the answer is }."], ["So the answer is ).", "So the answer is } }.", ""]),
        ("No", ["So the answer is no.", "The answer is **No**"], ["No one lies. So the answer is Yes."]),
        ("valid", ["So the answer is Valid"], ["So the answer is invalid.", "The argument is not valid."]),
        ("-50", ["So the answer is $-50$."], ["So the answer is 50."]),
        ("ash elm oak", ["So the answer is ash, elm, oak."], ["So the answer is elm ash oak.", "ash elm oak yew"]),
        ("dearth, wind, & fire", ["So the answer is dearth, wind, & fire."], ["So the answer is (A)."]),
    ],
)
def test_each_kind_of_answer_is_read(shared, target, right, wrong):
    task = load(shared, "bbh_cot_fewshot_navigate")
    assert [reply for reply in right + wrong if is_right(task, reply, target)] == right


def test_without_examples_a_worded_answer_is_left_to_lm_evals_filters(shared):
    assert "tolerant" not in scorer_of(load(shared, "bbh_cot_zeroshot_navigate")).pipelines


@pytest.mark.slow
def test_the_group_leads_with_the_tolerant_total(shared):
    options = {"data_dir": shared / "datasets", "limit": 1, "num_fewshot": 0, "max_new_tokens": 4}
    results = evaluate(tiny.model("llada"), "bbh", show_progress=False, **options)
    assert len(results["primary_metrics"]) == 28
    assert set(results["primary_metrics"].values()) == {"exact_match,tolerant"}
    assert "exact_match,get-answer" in results["results"]["bbh"]
