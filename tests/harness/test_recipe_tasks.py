"""Our versions of the tasks that the recipes need and stock lm-eval lacks."""

import pytest

from dllm_runner.answers import Answer
from dllm_runner.harness.catalog import select
from dllm_runner.harness.preparation import build_documents
from dllm_runner.harness.scorer import score_document
from dllm_runner.options import Options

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
    leaf = next(iter(select([name]).leaves.values()))
    prepared = build_documents(leaf, Options(data_dir=shared / "datasets", limit=1), None)
    (document,) = prepared.documents

    def score(reply):
        return next(iter(score_document(prepared.task, document, [Answer("end", text=reply)]).values.values()))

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
