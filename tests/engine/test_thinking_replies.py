"""Stop strings, in a reply that thinks."""

import copy

import pytest

from dllm_runner.engine.replies import ReplyReader
from dllm_runner.models.tokenizer import Tokenizer
from tests import tiny


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("start", ["", "\n"])
def test_a_stop_counts_only_after_the_thinking(start, is_special):
    plain = tiny.load(tiny.model("llada"))[0].tokenizer
    backend = copy.deepcopy(plain.backend)
    backend.add_special_tokens(["<think>", "</think>"] * is_special)
    tokenizer = Tokenizer(backend, plain.specials, plain.mask_id, None)
    reader, reply = ReplyReader(tokenizer, (), (), ["\n"]), f"{start}<think>One.\nTwo.\n</think>\n\nNile"
    canvas = list(tokenizer.encode(f"{reply}\nMore"))

    assert reader.read(canvas) == (reply, "stop")
    settled = next(end for end in range(1, len(canvas)) if reader.is_settled(canvas[:end], end - 1))
    assert reader.read(canvas[:settled]).text == reply
