"""What the model sees."""

import pytest

from dllm_runner.engine.model import RequestOrigin
from dllm_runner.engine.task_settings import resolve_sampling
from dllm_runner.errors import UserError
from dllm_runner.families import BERT, DREAM, LLADA
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from dllm_runner.tasks.prompts.encoding import Encoder
from tests import tiny


def encoder_for(model, **options):
    options = Options(model=model, **options)
    checkpoint = open_checkpoint(options)

    def encode(kind, *arguments, chat=False, origin=("task", 0, 0)):
        return Encoder(checkpoint, options).encode(kind, arguments, RequestOrigin(*origin), chat=chat, greedy=False)

    return encode, checkpoint.tokenizer


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_authors_tokens(family):
    encode, tokenizer = encoder_for(tiny.model(family))
    for case in tiny.cases("generation", family, False):
        request, _ = encode("generate_until", case["prompt"], {}, chat=case["chat"])
        assert (list(request.prompt), list(request.suffix)) == (case["prompt_ids"], case["suffix_ids"])
        if case["chat"]:
            assert tokenizer.render_chat([{"role": "user", "content": case["question"]}]) == case["prompt"]
    for case in tiny.cases("likelihood", family, False):
        request, _ = encode("loglikelihood", case["context"], case["continuation"])
        assert list(map(list, request.spans[0])) == [case["prompt_ids"], case["target_ids"], case["suffix_ids"]]


@pytest.mark.parametrize("model", ["answerdotai/ModernBERT-base", tiny.UNCASED, "roberta"])
@pytest.mark.parametrize("context", ["Answer:", "Some long question. " * 30 + "Answer: ", "Answer:\nopt"])
def test_choices_keep_their_own_tokens(model, context):
    encode, tokenizer = encoder_for(tiny.named(model))
    choices = ["ion", "ics"] if context.endswith("opt") else ["A", "B"] if context.endswith(" ") else [" A", " B"]

    spans = [encode("loglikelihood", context, choice).request.spans[0] for choice in choices]
    assert [tokenizer.decode(span.answer).strip("# ").lower() for span in spans] == [c.strip().lower() for c in choices]
    assert spans[0].prompt == spans[1].prompt


def test_trailing_whitespace_moves_to_the_answer_only_without_a_template():
    encode, tokenizer = encoder_for(tiny.model("llada"))
    answers = [encode("loglikelihood", "A:\n", "It", chat=chat).request.spans[0].answer for chat in (False, True)]
    assert list(map(tokenizer.decode, answers)) == ["\nIt", "It"]


@pytest.mark.parametrize(("family", "opening"), [("llada", ()), ("dream", (503,)), ("bert", (501,))])
def test_a_long_prompt_is_cut_from_the_left_after_its_opening_token(family, opening):
    encode, tokenizer = encoder_for(tiny.model(family), max_length=20, max_new_tokens=8)
    text = "0123456789" * 3

    request, truncated = encode("generate_until", text, {})
    assert (truncated, request.length) == (True, 20)
    assert request.prompt == opening + tokenizer.encode(text)[len(opening) - len(request.prompt) :]
    request, truncated = encode("loglikelihood", text, " red")
    assert (truncated, request.length, request.spans[0].prompt[: len(opening)]) == (True, 20, opening)
    assert not encode("generate_until", "01", {}).truncated


def test_what_cannot_fit_is_refused():
    encode, _ = encoder_for(tiny.model("bert"), max_length=20)
    with pytest.raises(UserError, match="reply of 256"):
        encode("generate_until", "Q", {})
    with pytest.raises(UserError, match="answer of 30 tokens"):
        encode("loglikelihood", "Q", "0123456789" * 3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("max_length", "window"), [(50, 50), (None, 1024)])
def test_rolling_windows_are_disjoint_and_cover_the_text(family, max_length, window):
    encode, tokenizer = encoder_for(tiny.model(family), max_length=max_length)
    text = "0123456789" * 150

    request, _ = encode("loglikelihood_rolling", text)
    assert sum((span.answer for span in request.spans), ()) == tokenizer.encode(text)
    assert request.length == window


def test_seeds_follow_the_document_and_the_repeat():
    encode, _ = encoder_for(tiny.model("llada"))
    origins = [("a", 0, 0), ("a", 0, 1), ("a", 1, 0), ("b", 0, 0)]
    seeds = {encode("generate_until", "Q", {}, origin=origin).request.seed for origin in origins}
    seeds.add(encoder_for(tiny.model("llada"), seed=1)[0]("generate_until", "Q", {}, origin=origins[0]).request.seed)

    assert len(seeds) == 5
    assert encode("loglikelihood", "Q", " a").request.seed == encode("loglikelihood", "R", " b").request.seed


@pytest.mark.parametrize(
    ("family", "options", "task", "expected"),
    [
        (LLADA, {}, {}, {"max_new_tokens": 256, "steps": 256, "block_length": 32, "top_p": 1, "temperature": 0}),
        (DREAM, {}, {"max_gen_toks": 64}, {"steps": 64, "block_length": 64, "top_p": 0.95, "remasking": "entropy"}),
        (DREAM, {"temperature": 0.1}, {"do_sample": False}, {"temperature": 0.1}),
        (DREAM, {"remasking": "maskgit_plus"}, {}, {"remasking": "low_confidence"}),
        (BERT, {}, {"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        (
            BERT,
            {"steps": 4},
            {"temperature": 0.7, "top_p": 0.5, "steps": 9},
            {"temperature": 0.7, "top_p": 0.5, "steps": 4},
        ),
    ],
)
def test_the_user_beats_the_task_which_beats_the_default(family, options, task, expected):
    assert vars(resolve_sampling(Options(**options), task, family)).items() >= expected.items()
