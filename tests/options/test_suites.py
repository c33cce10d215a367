import math

import pytest

from dllm_runner import evaluate
from dllm_runner.options.recipes.suites import expand_suites
from dllm_runner.report.comparison import compare
from dllm_runner.results import Results
from dllm_runner.run.summary import add_summaries
from tests import tiny


def test_a_suite_expands_to_its_tasks_once():
    expected = ("piqa", "ifeval", "hellaswag", "arc_easy", "arc_challenge", "gsm8k")
    assert expand_suites(["piqa", "quick", "smollm_round_fast", "gsm8k"]) == expected


def test_ifeval_avg_is_the_mean_of_the_prompt_level_scores():
    scores = {"prompt_level_strict_acc,none": 0.3, "prompt_level_loose_acc,none": 0.5, "inst_level_loose_acc,none": 0.9}
    scores |= {"prompt_level_strict_acc_stderr,none": 0.02, "prompt_level_loose_acc_stderr,none": 0.04}
    results = Results.from_json({"results": {"ifeval": scores, "arc_easy": {"acc,none": 1}}})
    add_summaries(results, ["quick"])
    summary = results.tasks["ifeval_avg"].values
    assert (summary["acc,none"], summary["acc_stderr,none"]) == pytest.approx((0.4, 0.03))
    assert "arc_avg" not in results.tasks  # Half of it is missing.


@pytest.mark.slow
def test_a_summary_is_in_the_results_and_can_be_compared(tmp_path, capsys):
    # Toy tasks under the suite's names. On the adaptor, toy_colour drops from 1 to 0 and toy_place does not.
    stand_ins = dict.fromkeys(("ifeval", "hellaswag", "piqa", "arc_easy"), "toy_colour") | {
        "arc_challenge": "toy_place"
    }
    for name, toy in stand_ins.items():
        tiny.changed_task(tmp_path, toy, task=name)
    options = {"tasks": "quick", "include_path": tmp_path, "limit": 8, "mc_num": 2}
    evaluate(tiny.model("llada"), output=tmp_path / "base", **options)
    results = evaluate(tiny.model("llada"), adaptor=tiny.adaptor("llada"), output=tmp_path / "tuned", **options)
    easy, hard, mean = (results["results"][name] for name in ("arc_easy", "arc_challenge", "arc_avg"))
    assert easy["acc,none"] < mean["acc,none"] == (easy["acc,none"] + hard["acc,none"]) / 2
    assert mean["acc_stderr,none"] == math.hypot(easy["acc_stderr,none"], hard["acc_stderr,none"]) / 2
    assert "arc_avg  acc  1.0000 +/- 0.0000 (partial)" in capsys.readouterr().out

    (pair,) = compare([tmp_path / "base", tmp_path / "tuned"])["comparisons"]
    score = next(score for score in pair["scores"] if score["task"] == "arc_avg")
    assert (score["verdict"], score["documents"], score["other"]) == ("worse", 16, mean["acc,none"])
