"""Reads the letter of the choice that a reply makes, also as the filter `final_letter` for task files."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from lm_eval.api.filter import Filter
from lm_eval.api.registry import register_filter

from dllm_runner.scoring.answer_finding import find_answer, sentences, without_markup


def final_letter(reply: str, last: str = "J") -> str:
    """The chosen letter, from A to `last`, which is J or later. Several, as in "A or B", are joined by commas."""
    reader = _reader(last)
    return find_answer(reply, reader.leading_letters, reader.unannounced_letters)


@register_filter("final_letter")
class FinalLetter(Filter):
    def apply(self, resps: Iterable[list[str]], docs: Any) -> list[list[str]]:
        return [list(map(final_letter, replies)) for replies in resps]


class _LetterReader:
    def __init__(self, last: str) -> None:
        # "A" and "I" are also words. A lower-case letter counts only where it stands alone.
        letter = rf"\b(?:[B-HJ-{last}]|[AI](?! (?!(?:is|and|or|because|since|as)\b)[a-z]))\b(?!['-]\w|\.\w)"
        letters = rf"{letter}\)?(?:(?:,? (?:and|or) |, ?|/| )(?:[Oo]ption )?\(?{letter}(?! (?:is|are)\b)\)?)*"
        self._capital = re.compile(rf"\b[A-{last}]\b")
        self._leading = re.compile(
            rf"[\s(\[]*(?i:(?:the )?(?:option|choice|letter):? )?[(\[]?({letters}|[a-{last.lower()}](?=[.)]|\s*$))"
        )
        self._opening = re.compile(rf"[(\[]?{letter}(?:[.):\]]| *$| - |,? (?:because|since)\b)", re.MULTILINE)
        self._mention = re.compile(
            rf"(?P<denied>\b(?:not|than|out|eliminate) (?:option )?\(?)?(?P<letters>{letters})"
            r"(?:(?P<chosen>(?:(?<=\))(?: [a-z]+){1,3}?)? is (?:the )?(?:correct|right|best|answer))"
            r"|(?P<reasoned>,? (?:because|since)\b)"
            r"|(?P<dismissed> (?:is|are|does|do)(?:n't| not| wrong| incorrect| false)))?"
        )

    def leading_letters(self, statement: str) -> str:
        match = self._leading.match(without_markup(statement))
        return ", ".join(dict.fromkeys(self._capital.findall(match[1].upper()))) if match else ""

    def unannounced_letters(self, text: str) -> str:
        """The letter that is called right, else the one that opens the reply, else the last that is not ruled out."""
        lines = [without_markup(line).strip() for line in sentences(text)]
        mentions = [m for line in lines for m in self._mention.finditer(line) if not (m["denied"] or m["dismissed"])]
        if chosen := [mention for mention in mentions if mention["chosen"]]:
            return self.leading_letters(chosen[0]["letters"])
        mentions = [mention for mention in mentions if mention["reasoned"]][-1:] or mentions
        openings = [line for line in lines if self._opening.match(line)]
        if len(set(map(self.leading_letters, openings))) > 1:  # The reply goes through the choices one by one.
            mentions = [mention for mention in mentions if mention.string not in set(openings[:10])]
            if not mentions:
                return self.leading_letters(", ".join(map(self.leading_letters, openings)))
        elif lines and (lines[0] in openings or len(lines[0]) <= len("(b)")) and self.leading_letters(lines[0]):
            return self.leading_letters(lines[0])
        return self.leading_letters(mentions[-1]["letters"]) if mentions else ""


_reader = cache(_LetterReader)
