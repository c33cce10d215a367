"""Finds where a reply ends, and whether a canvas's first tokens already decide the reply."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dllm_runner.families.thinking import answer_start, may_yet_think
from dllm_runner.models.tokenizer import Tokenizer
from dllm_runner.results.answers import FinishReason

_LONGEST_OPENING = 32  # The most tokens in a marker that opens thinking.


class ReplyText(NamedTuple):
    text: str
    finish_reason: FinishReason


class ReplyReader:
    """A reply runs up to its first end token, and then up to the earliest end marker or stop string in its text.

    Stop strings do not count within any thinking at the start of a reply.
    """

    def __init__(
        self, tokenizer: Tokenizer, end_ids: Collection[int], end_markers: Sequence[str], stops: Sequence[str]
    ) -> None:
        self._tokenizer = tokenizer
        # Decoding drops special tokens, so a stop that is one has to match by id.
        self._final_ids: dict[int, FinishReason] = {
            tokenizer.special_ids[stop]: "stop" for stop in stops if stop in tokenizer.special_ids
        }
        self._final_ids |= dict.fromkeys(end_ids, "end")
        # A lossy tokenizer decodes a marker differently: uncased BERT turns "[/Answer]" into " [ / answer ]".
        respelled = [tokenizer.decode(tokenizer.encode(marker)) for marker in end_markers]
        respelled += [f" {text}" for text in respelled if text and text not in end_markers]
        self._endings: dict[str, FinishReason] = {stop: "stop" for stop in stops if stop}
        self._endings |= {marker: "end" for marker in (*end_markers, *respelled) if marker.strip()}
        # The most tokens that an ending can span, and a few more, since a text's first token may decode differently.
        self._reach = max((len(ending.encode(errors="replace")) for ending in self._endings), default=0) + 4

    def read(self, tokens: list[int]) -> ReplyText:
        text, reason = self._up_to_final_token(tokens)
        position, ending = self._earliest_ending(text)
        return ReplyText(text[:position], self._endings[ending] if ending else reason)

    def is_settled(self, tokens: list[int], checked: int = 0) -> bool:
        """Whether every canvas that starts with these tokens has the same reply.

        An earlier call has found that the first `checked` of them do not decide it.
        """
        # A stop string at the very start counts only once the words after it have shown that no thinking follows.
        is_past_start = checked > self._reach + _LONGEST_OPENING
        if is_past_start and self.read(tokens[checked - self._reach :]).finish_reason == "length":
            return False
        text, reason = self._up_to_final_token(tokens)
        if reason != "length":
            return True
        text = text.rstrip("\ufffd")  # The bytes of an incomplete character may yet become anything.
        position, ending = self._earliest_ending(text)
        if ending is not None and self._endings[ending] == "stop" and may_yet_think(text):
            return False
        return ending is not None and not any(
            longer.startswith(text[start:])
            for longer in self._endings
            for start in range(max(len(text) - len(longer) + 1, 0), position)
        )

    def _up_to_final_token(self, tokens: list[int]) -> ReplyText:
        if finals := self._final_ids.keys() & tokens:
            position = min(map(tokens.index, finals))
            return ReplyText(self._tokenizer.decode_reply(tokens[:position]), self._final_ids[tokens[position]])
        return ReplyText(self._tokenizer.decode_reply(tokens), "length")

    def _earliest_ending(self, text: str) -> tuple[int, str | None]:
        after_thinking = answer_start(text)
        starts = {"end": 0, "stop": len(text) if after_thinking is None else after_thinking}
        places = ((text.find(ending, starts[reason]), ending) for ending, reason in self._endings.items())
        found = [(position, ending) for position, ending in places if position >= 0]
        return min(found, default=(len(text), None))
