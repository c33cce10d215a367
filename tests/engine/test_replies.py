import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dllm_runner.engine.replies import ReplyReader
from dllm_runner.models.checkpoint import open_checkpoint
from dllm_runner.options import Options
from tests import tiny


def reader_for(model, *stops):
    checkpoint = open_checkpoint(Options(model=model))
    end_ids = checkpoint.conventions(max(checkpoint.tokenizer.known_ids) + 1).end_ids
    return ReplyReader(checkpoint.tokenizer, end_ids, checkpoint.family.end_of_turn, stops), checkpoint.tokenizer


@pytest.mark.parametrize(
    ("family", "stops", "canvas", "reply"),
    [
        ("llada", (), "a<|eot_id|>b", ("a", "end")),
        ("llada", ("b",), "a<|endoftext|>b", ("a", "end")),
        ("llada", ("c", "b"), "abc<|endoftext|>", ("a", "stop")),
        ("llada", ("<|start_header_id|>",), "a<|start_header_id|>b", ("a", "stop")),
        ("llada", ("",), "a<|start_header_id|>b", ("ab", "length")),
        ("dream", (), "a<|im_end|>b", ("a", "end")),
        ("bert", (), "a[PAD]b", ("a", "end")),
        ("bert", (), "a\n\n[/Answer]\n", ("a\n", "end")),
        ("bert", (), "a[/Answer]", ("a", "end")),
    ],
)
def test_where_a_reply_ends(family, stops, canvas, reply):
    reader, tokenizer = reader_for(tiny.model(family), *stops)
    assert reader.read(list(tokenizer.encode(canvas))) == reply


def test_a_marker_that_is_spelled_out_ends_the_reply():
    reader, tokenizer = reader_for(tiny.model("llada"))
    assert reader.read([*tokenizer.encode("a<|eot"), *tokenizer.encode("_id|>b")]) == ("a", "end")

    reader, tokenizer = reader_for(tiny.UNCASED)
    assert reader.read(list(tokenizer.encode("Paris\n[/Answer]\n\nmore"))) == ("paris", "end")


@pytest.mark.parametrize(
    ("start", "settled"), [("xa", False), ("xab", False), ("xabd", True), ("xabc", True), ("xb", True)]
)
def test_a_stop_waits_while_an_earlier_longer_one_could_match(start, settled):
    reader, tokenizer = reader_for(tiny.model("llada"), "b", "abc")
    assert reader.is_settled(list(tokenizer.encode(start))) == settled


READER, TOKENIZER = reader_for(tiny.model("bert"), "b", "abé", "\n\n", "\ufffd")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(["a", "b", "é", "床", "\n", "[/Ans", "wer]", "[SEP]"]), max_size=8))
@pytest.mark.slow
def test_a_settled_start_has_the_reply_of_the_whole_canvas(parts):
    canvas = [token for part in parts for token in TOKENIZER.encode(part)]

    settled = [canvas[:end] for end in range(len(canvas) + 1) if READER.is_settled(canvas[:end])]
    assert {READER.read(start).text for start in settled} <= {READER.read(canvas).text}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(["a", "b", "é", "床", "\n", "[/Ans", "wer]", "[SEP]", "x y " * 20]), max_size=8))
def test_reading_only_the_new_tokens_settles_as_soon(parts):
    canvas = [token for part in parts for token in TOKENIZER.encode(part)]
    for end in range(1, len(canvas) + 1):
        is_settled = READER.is_settled(canvas[:end])
        assert READER.is_settled(canvas[:end], end - 1) == is_settled
        if is_settled:
            break
