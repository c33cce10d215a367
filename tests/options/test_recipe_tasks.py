"""Our versions of the tasks that the recipes need and lm-eval lacks."""

import pytest

from dllm_runner.options import Options
from dllm_runner.results.answers import Answer
from dllm_runner.scoring.scorer import score_document
from dllm_runner.tasks.catalog.selection import select
from dllm_runner.tasks.prompts.preparation import build_documents

LETTER_REPLIES = {
    "{right}": 1,
    " {right}. Paris": 1,
    "**{right}**": 1,
    "({right}) is it": 1,
    "{right}\n\nA plant needs light.": 1,
    "A plant needs light, so {right}.": 1,
    "{wrong} is tempting, but the answer is ({right}).": 1,
    "{right} is tempting.\nAnswer: {wrong}": 0,
    "Because.": 0,
    "": 0,
}


def first_document(name, shared):
    selected = next(iter(select([name]).tasks.values()))
    prepared = build_documents(
        selected, Options(data_dir=shared / "datasets", limit=1, allow_code_execution=True), None
    )
    (document,) = prepared.documents

    def score(reply, metric=None):
        reply = reply if isinstance(reply, str) else reply(document.instances[0].doc)
        values = score_document(prepared, document, [Answer("end", text=reply)]).sample["metrics"]
        return values[metric] if metric else next(iter(values.values()))

    return document.instances[0].args[0], score


@pytest.mark.parametrize(
    ("name", "right"), [("mmlu_letter", "B"), ("hellaswag_letter", "D"), ("arc_challenge_letter", "C")]
)
def test_the_letter_is_read_from_a_reply(shared, name, right):
    prompt, score = first_document(name, shared)
    assert all(f"\n{letter}. " in prompt for letter in "ABCD") and prompt.endswith("\nAnswer:")
    assert {reply: score(reply.format(right=right, wrong="A")) for reply in LETTER_REPLIES} == LETTER_REPLIES


def test_gsm8k_bert_asks_the_bare_question_and_reads_the_last_number(shared):
    prompt, score = first_document("gsm8k_bert", shared)
    assert prompt.startswith("Janet") and prompt.endswith("?")
    assert [score(reply) for reply in ("9 * 2 = $18.", "18 - 2 = 16", "18.5")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "metric", "reply"),
    [
        ("humaneval_chat", "pass@1,sanitized", "Sure.\n```python\n{prompt}{canonical_solution}```\nDone."),
        ("humaneval_dream", "pass@1,sanitized", "{canonical_solution}```\nDone."),
        ("mbpp_dream", "pass@1,none", "{code}\n```\nDone."),
    ],
)
@pytest.mark.usefixtures("bubblewrap")
def test_the_reference_solution_passes_a_code_task_and_a_wrong_one_fails(shared, name, metric, reply):
    _, score = first_document(name, shared)
    assert score(lambda doc: reply.format(**doc), metric) == 1
    assert score(lambda doc: reply.format(**doc).replace("return ", "return not "), metric) == 0
