import functools

import pytest
import yaml
from lm_eval.api.instance import Instance

from dllm_runner import DiffusionLM, evaluate
from dllm_runner.cli.main import main
from dllm_runner.errors import TaskError, UserError
from dllm_runner.models.loading import Loader
from dllm_runner.scoring import judged_task
from dllm_runner.tasks import reversal
from tests import tiny
from tests.scoring.small_sets import read_run, scores, write_lines

KEY = "sk-made-up-for-this-test"


def test_gsm8k_has_a_tolerant_metric_beside_its_own(score):
    texts = ["#### 1", "The answer is 2. That took 9 steps.", "It is $3.00", "The answer is 7, not 4"]
    results, _ = score("gsm8k", numbered(*texts))
    assert scores(results, "gsm8k") == {
        "exact_match,strict-match": 0.25,
        "exact_match,flexible-extract": 0.5,
        "exact_match,tolerant": 0.75,
    }
    assert results["primary_metrics"]["gsm8k"] == "exact_match,tolerant"


def test_math_has_a_tolerant_metric_beside_its_own(score, shared):
    reply = "So the answer is $\\frac{4}{2}$.\n\nQ: And 1 + 2?\nA: $\\boxed{3}$"
    results, _ = score("minerva_math_algebra", [{"doc_id": 0, "reply": reply}], "--data-dir", shared / "datasets")
    expected = {"exact_match,none": 0, "math_verify,none": 0, "exact_match,tolerant": 1}
    assert scores(results, "minerva_math_algebra") == expected


def test_a_table_of_questions_has_a_tolerant_metric_beside_its_own(score, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n1 + 1?,2\n1 + 2?,3\n")
    results, _ = score(tmp_path / "sums.csv", numbered("The answer is 2.", "The answer is 3 or 4."))
    assert scores(results, "sums") == {"exact_match,none": 0, "exact_match,tolerant": 0.5}


@pytest.fixture
def judged(tmp_path, judge_server, monkeypatch):
    """Runs a judged task of three sums, into tmp_path/run."""
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setattr(judged_task, "Endpoint", functools.partial(judged_task.Endpoint, first_pause=0.001))
    rows = [{"number": n, "question": f"What is {n} + 1?", "reply": "Not the model's."} for n in range(3)]
    write_lines(tmp_path / "open.jsonl", rows)

    def run(judge=None, target="{{number + 1}}", **options):
        section = {"rubric": "#{{number}} {{prompt}} {{reply}}", "verdicts": {"good": 1, "partly": 0.5, "bad": 0}}
        config = {"task": "open", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "open.jsonl"}}}
        config |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": target}
        (tmp_path / "open.yaml").write_text(yaml.safe_dump(config | {"metadata": {"judge": section | (judge or {})}}))
        options = {"judge_url": judge_server.url, "judge_model": "m", "max_new_tokens": 16} | options
        return evaluate(tiny.model("llada"), str(tmp_path / "open.yaml"), tmp_path / "run", **options)

    return run


def test_a_failed_judgement_is_missing_and_only_it_is_asked_again(judged, judge_server, tmp_path, capsys):
    answers = {"#0": (500, f"No luck with {KEY}", {}), "#1": "Verdict: good", "#2": "Verdict: partly"}
    judge_server.rule = lambda question: answers.get(question[:2], "OK")
    results = judged()
    assert scores(results, "open") == {"judge_score,none": 0.75, "judge_missing,none": pytest.approx(1 / 3)}
    assert results["primary_metrics"]["open"] == "judge_score,none"
    assert any("judgements failed" in warning for warning in results["warnings"])
    samples = read_run(tmp_path / "run")[1]
    assert [sample["details"]["verdicts"] for sample in samples] == [["missing"], ["good"], ["partly"]]
    assert KEY not in "".join([*capsys.readouterr(), *(file.read_text() for file in (tmp_path / "run").iterdir())])

    answers["#0"], judge_server.requests = "Verdict: bad", []
    words = ["score", tmp_path / "run", "--output", tmp_path / "again", "--judge-url", judge_server.url]
    assert main(list(map(str, words))) == 0
    assert scores(read_run(tmp_path / "again")[0], "open") == {"judge_score,none": 0.5, "judge_missing,none": 0}
    (request,) = judge_server.requests
    assert request["messages"][0]["content"].startswith(f"#0 What is 0 + 1? {samples[0]['replies'][0].rstrip()}")


def test_a_judge_that_loses_its_key_fails_the_task(judged, judge_server):
    judge_server.script, judge_server.rule = ["OK", "Verdict: good"], lambda _: (401, "Expired", {})
    with pytest.raises(TaskError, match="The judge stopped answering: HTTP 401"):
        judged(fail_on_error=True)


@pytest.fixture
def rivers(tmp_path):
    """A task file in which each answer is one of two rivers."""
    write_lines(tmp_path / "rivers.jsonl", [{"question": f"{n}?", "answer": ["Nile", "Po"][n % 2]} for n in range(4)])

    def write(**changes):
        config = {"task": "rivers", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rivers.jsonl"}}}
        config |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
        (tmp_path / "rivers.yaml").write_text(yaml.safe_dump(config | changes))
        return tmp_path / "rivers.yaml"

    return write


def numbered(*replies):
    return [{"doc_id": row, "reply": reply} for row, reply in enumerate(replies)]


def test_thinking_is_not_scored_but_stays_in_the_samples(score, rivers):
    replies = ["<think>Po?</think>\nNile", "<think>Po</think>Nile", "The answer is the Nile.", "<think>Po"]
    results, samples = score(rivers(metadata={"tolerant": "answer"}), numbered(*replies))
    assert scores(results, "rivers") == {"exact_match,none": 0.25, "exact_match,tolerant": 0.5}
    assert [sample["replies"][0] for sample in samples] == replies


def test_a_named_end_of_thinking_holds_in_a_run_and_in_the_lm_eval_model(tmp_path):
    """The toy model says " The answer is 5.", so the stop string comes before the end of its thinking."""
    options = {"think_end_token": "answer is", "until": ["The", "."], "block_length": 8, "show_progress": False}
    evaluate(tiny.model("llada"), tiny.task("toy_add"), tmp_path, limit=1, **options)
    (sample,) = read_run(tmp_path)[1]
    assert sample["replies"][0].startswith(" The answer is 5.")
    request = Instance("generate_until", {}, (sample["prompt"], {"max_gen_toks": 32}), 0)
    assert DiffusionLM(tiny.model("llada"), **options).generate_until([request]) == ["5"]
    with pytest.raises(UserError, match="is an id or a special token"):
        DiffusionLM(tiny.model("llada"), think_end_token="151668")


def test_a_named_end_of_thinking_holds_when_scoring(score, rivers):
    replies = numbered("Po?\n\nNo. [/T] Nile\n\nQ: More?", "[/T]Po", "Po[/T]Nile", "Po[/T]Nile")
    results, _ = score(rivers(), replies, "--think-end-token", "[/T]")
    assert scores(results, "rivers") == {"exact_match,none": 0.75}
    assert results["settings"]["rivers"]["think_end_token"] == "[/T]"


@pytest.mark.parametrize(
    ("replies", "warning"),
    [
        (["Nile river", "Nile", "Po", "Nile"], "is exactly 0, but 1 of its 4 replies contain their target"),
        (["Nile", "Po river", "Po river", "Nile river"], "3 of its 4 replies match none of its 2 answers"),
        (["Nile", "Po", "<think>", "<think>"], "2 of the first 4 replies end before their thinking does"),
        (["Po", "Nile", "Po", "Nile"], None),
    ],
)
def test_a_score_that_measures_form_says_so(score, rivers, replies, warning):
    warnings = [line for line in score(rivers(), numbered(*replies))[0]["warnings"] if line.startswith("rivers")]
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_overwrite_discards_the_verdicts_too(judged, judge_server):
    judge_server.rule = lambda _: "Verdict: good"
    judged()
    judge_server.rule = lambda _: "Verdict: bad"
    assert scores(judged(), "open")["judge_score,none"] == 1
    assert scores(judged(overwrite=True), "open")["judge_score,none"] == 0


def test_with_no_verdict_at_all_there_is_no_score(judged, judge_server):
    judge_server.rule = lambda _: "OK"
    results = judged()
    assert scores(results, "open") == {"judge_score,none": None, "judge_missing,none": 1}
    assert any(warning.startswith("open has no score for judge_score,none,") for warning in results["warnings"])


def test_the_judge_is_checked_before_the_weights_load(judged, judge_server, monkeypatch):
    monkeypatch.delattr(Loader, "load")
    judge_server.rule = lambda _: (404, "No such model", {})
    for arguments, message in [
        ({}, "No such model"),
        ({"target": "numbr"}, "no column 'numbr'"),
        ({"judge_url": None}, "--judge-url"),
        ({"judge": {"rubric": "Is {{target}} right?"}}, "never shows the judge the reply"),
        ({"judge": {"verdicts": {"good": 1}}}, "two or more verdicts"),
    ]:
        with pytest.raises(UserError, match=message):
            judged(**arguments)


def test_the_reversal_test_asks_both_ways(tmp_path, score):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("first,second\n春天来了,花都开了\nUp the hill,Down the dale\n", encoding="utf-8")
    tasks = ["reversal_forward", "reversal_backward"]
    results = evaluate(tiny.model("llada"), tasks, tmp_path / "run", reversal_pairs=pairs, apply_chat_template=False)
    assert [(sample["prompt"], sample["target"]) for sample in read_run(tmp_path / "run")[1]] == [
        ("春天来了的下一句是什么？ 直接输出句子即可。", "花都开了"),
        ('What is the line after "Up the hill"? Just output the line.', "Down the dale"),
        ("花都开了的上一句是什么？ 直接输出句子即可。", "春天来了"),
        ('What is the line before "Down the dale"? Just output the line.', "Up the hill"),
    ]
    settings = results["settings"]["reversal_forward"]
    assert [settings[name] for name in ("max_new_tokens", "steps", "block_length", "logits_eos_inf")] == [
        28,
        28,
        28,
        True,
    ]
    replies = [{"doc_id": 0, "reply": "是：春天来了。"}, {"doc_id": 1, "reply": "Down the dale"}]
    results, _ = score("reversal_backward", replies, "--reversal-pairs", pairs)
    assert scores(results, "reversal_backward") == {"contains,none": 0.5}


def test_the_reversal_test_needs_whole_pairs(tmp_path):
    with pytest.raises(UserError, match="--reversal-pairs"):
        evaluate(tiny.model("llada"), "reversal_forward")
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"first": "a", "second": "b"}, {"first": "a", "second": ""}])
    with pytest.raises(UserError, match="line 2: a pair needs"):
        reversal.load_pairs(str(pairs))
