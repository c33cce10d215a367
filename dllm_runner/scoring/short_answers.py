"""Reads a choice's letter or a few words as a reply's final answer, and compares any short answer."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from dllm_runner.scoring.answer_finding import find_answer, sentences
from dllm_runner.scoring.maths import final_answer, is_equivalent, readings_of

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()\[\]]|</?\w+>|[*`${}\"“”]")
# "A" and "I" are also words, and a small letter is one only when it stands alone.
_LETTER = r"\b(?:[B-HJ]|[AI](?! (?!(?:is|and|or|because|since|as)\b)[a-z]))\b(?!['-]\w|\.\w)"
_LETTERS = rf"{_LETTER}\)?(?:(?:,? (?:and|or) |, ?|/| )(?:[Oo]ption )?\(?{_LETTER}(?! (?:is|are)\b)\)?)*"
_LEADING_LETTERS = re.compile(
    rf"[\s(\[]*(?i:(?:the )?(?:option|choice|letter):? )?[(\[]?({_LETTERS}|[a-j](?=[.)]|\s*$))"
)
_OPENING_LETTER = re.compile(rf"[(\[]?{_LETTER}(?:[.):\]]| *$| - |,? (?:because|since)\b)", re.MULTILINE)
_MENTION = re.compile(
    rf"(?P<denied>\b(?:not|than|out|eliminate) (?:option )?\(?)?(?P<letters>{_LETTERS})"
    r"(?:(?P<chosen>(?:(?<=\))(?: [a-z]+){1,3}?)? is (?:the )?(?:correct|right|best|answer))"
    r"|(?P<reasoned>,? (?:because|since)\b)|(?P<dismissed> (?:is|are|does|do)(?:n't| not| wrong| incorrect| false)))?"
)

_OPENER = re.compile(r"(?:let me|let's|sure|okay|hmm|(?:good|great) question)\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"(?:so|therefore|thus|hence|actually|wait|no, it)\b", re.IGNORECASE)
_LINK = r"(?:\b(?:is|are|was|were|be|it's|that's|called|by|in|at)|:) "
_THEREFORE = r"(?:so|therefore|thus|hence|actually),? "
_LEAD_IN = rf"(?:.*{_LINK}|{_THEREFORE})?"
_BEFORE_WORDS = re.compile(rf"\A(?:{_THEREFORE})?(?:(?:the|an?) |(?:it|this|that|they)\Z)?")
_REASON = re.compile(r",? (?:because|since|which|who)\b|, (?:the|an?) | \(")
_VERDICT = re.compile(r"(yes|no|true|false)[,.!;:] (?!(?:or|yes|no|true|false)\b)")
_SEQUEL = r"(?:,? (?:is|are|was|were|because|since|which|who)\b.*|, (?:the|an?) [^,]*| \([^()]*\))?"
_DOUBT = re.compile(r"\b(?:or|either|neither|not|never|maybe|perhaps|also|and it)\b|n't\b")


class Reading(NamedTuple):
    answer: str  # As the reply states it. Empty when it states none.
    is_right: bool


def final_letter(reply: str) -> str:
    """The letter of the choice that a reply makes. Several, as in "A or B", come joined by commas."""
    return find_answer(reply, _leading_letters, _unannounced_letters)


def states_answer(reply: str, accepted: Sequence[str]) -> bool:
    return read_answer(reply, accepted).is_right


def read_answer(reply: str, accepted: Sequence[str], question: str = "") -> Reading:
    """Each accepted answer decides only the kind of answer that is looked for: a letter, a value or words."""
    readings = [_read_as(reply, answer.strip(), question) for answer in accepted]
    return max(readings, key=lambda reading: (reading.is_right, bool(reading.answer)), default=Reading("", False))


def answer_words(statements: Sequence[str], question: str) -> list[str]:
    """The part of each statement that answers the question: "oxygen" of "The gas is oxygen" and "Oxygen is the gas".

    It is a part that another statement gives by itself, else the one with the fewest of the question's words, else the
    last. The right answer has no say.
    """
    asked = set(re.findall(r"\w+", question.casefold()))
    parts = [_parts(normalised(statement)) for statement in statements]
    given_alone = {own[0] for own in parts if len(own) == 1}

    def merit(part: str) -> tuple[bool, float]:
        words = re.findall(r"\w+", part)
        return part in given_alone, sum(word not in asked for word in words) / max(len(words), 1)

    return [max(reversed(own), key=merit) for own in parts]


def _parts(statement: str) -> list[str]:
    """What stands before and after each "is", without articles and a closing reason. A doubtful one stays whole."""
    if verdict := _VERDICT.match(statement):
        return [verdict[1]]
    clause = _REASON.split(statement, maxsplit=1)[0]
    parts = (_BEFORE_WORDS.sub("", part.strip(), count=1) for part in re.split(_LINK, clause))
    return [statement] if _DOUBT.search(clause) else list(filter(None, parts)) or [statement]


def _read_as(reply: str, right: str, question: str) -> Reading:
    if reply.strip().casefold() == right.casefold():
        return Reading(reply.strip(), True)
    if re.fullmatch(r"\(?[A-J]\)?", right):
        letter = final_letter(reply)
        return Reading(letter, letter == right.strip("()"))
    if values := readings_of(right, question):
        value = final_answer(reply, question)
        return Reading(value, any(is_equivalent(value, right_value) for right_value in values))
    words = find_answer(reply, lambda statement: _MARKUP.sub("", statement).strip(), _main_sentence)
    return Reading(words, _says(normalised(words), normalised(right)))


def _leading_letters(statement: str) -> str:
    match = _LEADING_LETTERS.match(_MARKUP.sub("", statement))
    return ", ".join(dict.fromkeys(re.findall(r"\b[A-J]\b", match[1].upper()))) if match else ""


def _unannounced_letters(text: str) -> str:
    """The letter that is called right, else the one that opens the reply, else the last that is not ruled out."""
    lines = [_MARKUP.sub("", line).strip() for line in sentences(text)]
    mentions = [m for line in lines for m in _MENTION.finditer(line) if not m["denied"] and not m["dismissed"]]
    if chosen := [mention for mention in mentions if mention["chosen"]]:
        return _leading_letters(chosen[0]["letters"])
    mentions = [mention for mention in mentions if mention["reasoned"]][-1:] or mentions
    openings = [line for line in lines if _OPENING_LETTER.match(line)]
    if len({_leading_letters(line) for line in openings}) > 1:  # It goes through the choices.
        mentions = [mention for mention in mentions if mention.string not in set(openings[:10])]
        if not mentions:
            return _leading_letters(", ".join(map(_leading_letters, openings)))
    elif lines and (lines[0] in openings or len(lines[0]) <= len("(b)")):
        return _leading_letters(lines[0]) or (_leading_letters(mentions[-1]["letters"]) if mentions else "")
    return _leading_letters(mentions[-1]["letters"]) if mentions else ""


def _main_sentence(text: str) -> str:
    """The conclusion if there is one, else the first sentence. Short lines in a row are a list, and stay together."""
    lines = [_MARKUP.sub("", line).strip() for line in sentences(text) if not _OPENER.match(line) or " is " in line]
    if len(lines) > 1 and _CONCLUSION.match(lines[-1]):
        return lines[-1]
    is_list = len(set(lines[:2])) == 2 and all(len(line.split()) <= 2 for line in lines[:2])
    return " ".join(lines[: 2 if is_list or (lines and lines[0].endswith(":")) else 1])


def normalised(text: str) -> str:
    """Without case, markup, quotes and a closing full stop."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", "", text).casefold().split()).rstrip(".!。 ")


def _says(statement: str, right: str) -> bool:
    """Whether a statement gives these words as its whole answer, and not as one of several or in denial."""
    if (verdict := _VERDICT.match(statement)) and verdict[1] == right:
        return True
    words = re.escape(re.sub(r"^(?:the|an?) ", "", right))
    match = re.fullmatch(rf"({_LEAD_IN})(?:(?:the|an?) )?{words}({_SEQUEL})", statement)
    return bool(right and match and not _DOUBT.search(match[1] + re.split(r"because|since|which|who", match[2])[0]))
