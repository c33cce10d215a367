import json
import math

import numpy as np
import pytest
from scipy import stats

from dllm_runner.cli.main import main
from dllm_runner.errors import UserError
from dllm_runner.report.comparison import compare
from dllm_runner.report.comparison_views import comparison_elements, verdict_lines
from dllm_runner.report.layout import print_elements, to_markdown


def only_pair(*folders):
    (pair,) = compare(folders)["comparisons"]
    return pair


def test_pairing_finds_a_gain_that_the_two_scores_own_intervals_would_hide(make_run):
    before = make_run("before", {"quiz": [0] * 50 + [1] * 50})
    after = make_run("after", {"quiz": [1] * 8 + [0] * 42 + [1] * 50}, settings={"quiz": {"steps": 64}})
    pair = only_pair(before, after)
    (score,) = pair["scores"]
    assert (score["verdict"], score["gained"], score["lost"], score["documents"]) == ("better", 8, 0, 100)
    assert score["interval"][0] < score["difference"] == pytest.approx(0.08)
    assert [(flip["doc_id"], flip["change"]) for flip in pair["flips"]] == [(i, "gained") for i in range(8)]
    assert pair["flips"][0].items() >= {"question": "Question 0 of quiz?", "baseline": "no", "other": "yes"}.items()
    assert pair["settings"] == [{"name": "steps", "baseline": 32, "other": 64, "tasks": ["quiz"]}]
    assert pair["warnings"] == []
    assert only_pair(after, before)["scores"][0]["verdict"] == "worse"


def test_every_later_run_is_compared_with_the_first(make_run):
    columns = {"a/run": [1, 0, 1], "b/run": [1, 0, 1], "c/run": [1, 1, 1]}
    comparison = compare([make_run(name, {"quiz": column}) for name, column in columns.items()])
    assert [(pair["other"], pair["scores"][0]["verdict"]) for pair in comparison["comparisons"]] == [
        ("b/run", "identical"),
        ("c/run", "too few to tell"),
    ]
    assert "too few to tell c/run from a/run: 100.0% against 66.7%" in verdict_lines(comparison)[1]


def test_only_documents_that_both_runs_have_are_scored(make_run):
    def changed(doc_id):
        return {0: {"doc": {"question": "Another?"}}, 1: {"prompt": "Reworded"}}.get(doc_id, {})

    whole = make_run("whole", {"quiz": [0, 1, 1, 0, 0, 0], "extra": [1]})
    part = make_run("part", {"quiz": [1, 1, 1, None, None, None]}, sample=changed, status="stopped")
    pair = only_pair(whole, part)
    (score,) = pair["scores"]
    assert (score["baseline"], score["other"], score["documents"], score["marks"]) == (1, 1, 2, ["partial"])
    assert pair["flips"] == []
    expected = [
        "prompts differ for 1",
        "Only whole has extra",
        "stopped",
        "sets differ in quiz: 3",
        "data differ",
    ]
    assert [text in warning for text, warning in zip(expected, pair["warnings"], strict=True)] == [True] * 5


@pytest.mark.parametrize(
    ("totals", "method"),
    [((10 / 40, 30 / 40), "McNemar"), ((1 / 2, 5 / 6), "paired bootstrap")],
    ids=["size", "task"],
)
def test_a_group_is_paired_under_its_own_weighting(make_run, totals, method):
    folders = [
        make_run(
            name,
            {"small": [1] * 10, "large": [1] * right + [0] * (30 - right)},
            results={"all": {"acc,none": total}},
            group_subtasks={"all": ["small", "large"]},
        )
        for name, right, total in zip("ab", (0, 20), totals, strict=True)
    ]
    group, *members = only_pair(*folders)["scores"]
    assert (group["task"], group["method"], group["verdict"], group["documents"]) == (
        "all",
        method,
        "better",
        40,
    )
    assert (group["baseline"], group["other"]) == pytest.approx(totals)
    assert [member["headline"] for member in members] == [False, False]


def test_a_graded_metric_gets_the_paired_t_interval(make_run):
    before, after = np.random.default_rng(0).random((2, 20))
    (score,) = only_pair(make_run("a", {"t": list(before)}), make_run("b", {"t": list(after)}))["scores"]
    assert score["interval"] == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_a_handful_of_changed_documents_is_never_a_difference(make_run):
    runs = make_run("a", {"t": [0.5] * 50}), make_run("b", {"t": [0.75] * 5 + [0.5] * 45})
    (score,) = only_pair(*runs)["scores"]  # A t-test would give p = 0.02, and the sign test gives 0.06.
    assert (score["verdict"], score["interval"]) == ("within noise", None)


def test_a_lower_perplexity_is_better(make_run):
    def run(name, per_word):
        return make_run(
            name,
            {"text": [[-per_word * words - 1, words] for words in range(5, 25)]},
            metric="word_perplexity,none",
            total=lambda pairs: math.exp(-sum(pair[0] for pair in pairs) / sum(pair[1] for pair in pairs)),
            higher_is_better={"text": {"word_perplexity": False}},
        )

    (score,) = only_pair(run("a", 3), run("b", 2))["scores"]
    assert (score["method"], score["verdict"]) == ("paired bootstrap", "better")
    assert score["interval"][0] < score["difference"] < score["interval"][1] < 0


def test_a_score_that_the_documents_do_not_add_up_to_is_not_paired(make_run):
    a, b = (
        make_run(name, {"t": [["ref", "reply"]] * 20}, metric="bleu,none", total=lambda _, x=x: x)
        for name, x in (("a", 20.0), ("b", 30.0))
    )
    (score,) = only_pair(a, b)["scores"]
    assert (score["method"], score["documents"], score["verdict"], score["difference"]) == (
        "unpaired",
        None,
        "higher",
        10,
    )


def test_a_small_change_in_a_metric_that_is_already_in_percent_is_not_scaled(make_run):
    runs = [make_run(name, {"t": [40, 50, last]}, metric="exact_match,none") for name, last in (("a", 60), ("b", 61.5))]
    assert "| 50 | 50.5 | +0.5 |" in to_markdown(comparison_elements(compare(runs)))


def test_what_a_model_wrote_stays_text(make_run, capsys):
    reply = "\x1b[2J[bold]<b>|x"
    wrong = make_run("a", {"quiz": [0]}, sample=lambda _: {"extracted": {"none": reply}})
    blocks = list(comparison_elements(compare([wrong, make_run("b", {"quiz": [1]})])))
    print_elements(blocks)
    assert r"\x1b[2J[bold]<b>|x" in capsys.readouterr().out
    assert r"| \\x1b\[2J\[bold\]\<b\>\|x | yes |" in to_markdown(blocks)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("results.json", json.dumps({"format_version": 2, "scores": {}}), "format version 2"),
        ("results.json", "{", "is not a results file"),
        ("results.json", json.dumps({"format_version": 1}), "holds no scores"),
        ("results.json", None, "holds no results.json"),
        ("samples.jsonl", '{"task": "qu', "Line 1 of .* is damaged"),
    ],
)
def test_an_unreadable_run_is_refused(make_run, file, content, message):
    folders = [make_run(name, {"quiz": [1]}) for name in "ab"]
    (folders[1] / file).unlink()
    if content:
        (folders[1] / file).write_text(content)
    with pytest.raises(UserError, match=message):
        compare(folders)


def test_runs_with_no_task_in_common_are_refused(make_run):
    with pytest.raises(UserError, match="one has quiz and the other exam"):
        compare([make_run("a", {"quiz": [1]}), make_run("b", {"exam": [1]})])


def test_an_unpaired_interval_adds_both_errors(make_run):
    a, b = (make_run(name, {"t": [["x"]] * 20}, total=lambda _, x=x: x) for name, x in (("a", 20.0), ("b", 30.0)))
    (score,) = only_pair(a, b)["scores"]
    assert score["interval"] == pytest.approx(stats.t.interval(0.95, 19, 10, 0.05 * math.sqrt(2)))


def test_a_flip_of_acc_norm_shows_the_choice_that_is_likeliest_per_character(make_run):
    def run(name, value, likelihoods):
        sample = {"choices": [" no", " certainly"], "replies": likelihoods}
        return make_run(name, {"t": [value]}, metric="acc_norm,none", sample=lambda _: sample)

    (flip,) = only_pair(run("a", 0, [-1, -9]), run("b", 1, [-2, -3]))["flips"]
    assert (flip["baseline"], flip["other"]) == ("no", "certainly")


def test_the_same_weights_under_another_name_are_no_change(make_run):
    a, b, c = (
        make_run(name, {"t": [1]}, model={"name": name, "digest": digest}) for name, digest in ("a1", "b1", "c2")
    )
    assert only_pair(a, b)["settings"] == []
    assert [change["name"] for change in only_pair(a, c)["settings"]] == ["model", "model digest"]


def test_each_difference_has_its_cost_and_its_sampler_beside_it(make_run):
    def run(name, passes, seconds, **settings):
        cost = {"forward_passes": passes - 8, "shared_passes": 8, "reply_tokens": 64, "seconds": seconds}
        more = {"cost": {"t": cost | {"tokens_per_forward": 64 / passes}}, "counts": {"t": {"replies": 4}}}
        return make_run(name, {"t": [1, 0]}, settings={"t": settings}, **more)

    comparison = compare([run("plain", 128, 8), run("fast", 32, 4, sampler="klass", exact=False)])
    table = to_markdown(comparison_elements(comparison))
    for row in ("passes per request | 32.0 | 8.0 | 0.25x", "TPF | 0.50 | 2.00 | 4.00x", "request | 2 | 1 | 0.50x"):
        assert row in table
    assert "approximate; sampler klass in fast; passes per request 8.0 against 32.0" in verdict_lines(comparison)[0]


def test_a_flip_shows_the_target_and_both_whole_replies(make_run):
    def run(name, value, reply):
        return make_run(name, {"t": [value]}, sample=lambda _: {"replies": [reply]})

    text = to_markdown(comparison_elements(compare([run("a", 0, "Hm. " * 90 + "\nSo no."), run("b", 1, "So yes.")])))
    assert "| Question 0 of t? | yes | no | yes |" in text
    assert f"**a**\n\n    {'Hm. ' * 90}\n    So no.\n\n**b**\n\n    So yes." in text


def test_a_likelihood_that_is_a_bound_beside_an_exact_one_is_warned_of(make_run):
    exact = make_run("exact", {"t": [1]}, settings={"t": {"exact_likelihood": True}})
    ours = make_run("ours", {"t": [1]}, settings={"t": {"mc_num": 128}})
    (warning,) = only_pair(exact, ours)["warnings"]
    assert "those of ours are lower bounds" in warning


def test_unlike_prompts_are_said_before_all_else_with_their_cause(make_run, capsys):
    plain = make_run("plain", {"quiz": [0] * 20}, settings={"quiz": {"apply_chat_template": False, "num_fewshot": 5}})
    settings = {"quiz": {"apply_chat_template": True, "num_fewshot": 5}}
    chat = make_run("chat", {"quiz": [1] * 20}, settings=settings, sample=lambda n: {"prompt": f"<user>{n}"})
    said = (
        "Warning: The prompts differ for 20 documents of quiz, so the model may not be the only cause. "
        "chat has apply_chat_template on, not off."
    )
    assert main(["compare", str(plain), str(chat)]) == 0
    assert " ".join(capsys.readouterr().out.split()).startswith(said)
    assert [line for line in verdict_lines(compare([plain, chat])) if "prompts" in line] == [said]
    assert verdict_lines(compare([plain, chat]))[0] == said
    assert only_pair(plain, plain)["same_prompts"]

    (chat / "samples.jsonl").unlink()  # As in a log of lm-eval without --log_samples.
    assert verdict_lines(compare([plain, chat]))[0] == said.replace("20 documents of ", "")
