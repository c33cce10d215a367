"""Finds the place where a reply states its final answer. The right answer is never consulted.

The time taken is linear in the reply's length: each pattern scans the reply once, or looks at a window of fixed size.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from dllm_runner.scoring.languages import words_for

Reader = Callable[[str], str]  # Finds one kind of answer in a text. Returns empty text if there is none.

_WINDOW = 600  # The longest answer, in characters.
# A program may hold a tag in a string, and prose may quote one. Such quotes match this pattern and are skipped.
_QUOTED = r"""(?<!\w)[rfb]?(?:"[^"\n]{0,200}"|'[^'\n]{0,200}'(?!\w)|`[^`\n]{1,200}`(?!`))"""
_SECTION_TAG = re.compile(rf"{_QUOTED}|(?P<tag><answer>|</answer\b|</reasoning>)", re.IGNORECASE)

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()\[\]]|</?\w+>|[*`${}\"“”]")
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:St|Mr|Dr|Mt)\.) +(?! |Or\b|Maybe\b|Perhaps\b)|\n+|(?<=[。।\uff1f])"
)
_NEXT_QUESTION = re.compile(
    rf"(?:(?<=[\n。])|(?<=[.!?।] ))[ #*]{{0,8}}(?:Q|Question|Problem|(?![a-z]){words_for('question')})"
    r"(?: ?\d+)?\** ?[:\uff1a]"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s?(?=\{)|\\boxed ((?:-?\d|\\|[a-zA-Z](?=\$))[^\s$]{0,80})")
_EMPTY_BOX = re.compile(r"\\boxed\{[\s.?_]*\}")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\]]|\\quad|\\text\{|\}|\b[a-z]_?\d? ?=|\band\b|\bor\b){1,30}")
_PLACEHOLDER = re.compile(r"\s*|\D*\b(?:answer|result)\b\D*", re.IGNORECASE)
_FINAL = re.compile(r"####(?!#| *\d[.)] +[A-Z*])|final answer\**(?: is\b|:| *(?=\n))", re.IGNORECASE)
_PHRASE = re.compile(
    r"(?:answer(?: to (?:the|this|your) \w+)?|(?:correct|right|best) (?:option|choice|letter|one))"
    r"\** (?:is|(?:should|would|must) be)\b|\bI(?:'ll| will| would)? (?:choose|pick|select|go with)\b"
    # Telugu announces an answer with the bare noun. Before a colon, that is a label.
    rf"|(?!{words_for('answer')}\** ?[:\uff1a]){words_for('answer_is')}",
    re.IGNORECASE,
)
# "Answer:" counts only before a few words. Before a long line, it introduces the working and not the result.
_LABEL = re.compile(
    rf"(?:\b(?i:answer|correct (?:option|choice))|{words_for('answer')} ?)\**[:\uff1a]"
    r"(?=\s{0,9}(?:(?:\S{1,80} ){0,3}\S{1,80} *$|\W{0,4}[A-J]\b))"
    r"(?!.{0,80}[\u0e00-\u0e7f\u3040-\u9fff]{3}.{0,80}\d)",  # Thai, Japanese and Chinese have no spaces to count.
    re.MULTILINE,
)
_FILLER = re.compile(r"(?:[\s:\uff1a]|\*+(?=[\s:])|\b(?:about|approximately|therefore|thus|just|clearly|indeed)\b,?)*")
_NUMBERED_LIST = re.compile(r"1[.)] .*\n\s*2[.)] ", re.DOTALL)
_SUPPOSITION = re.compile(r"\b(?:if|suppose|might think)\b[^.!?\n]*\Z", re.IGNORECASE)
_CORRECTION = re.compile(
    r"\b(?:wait|actually|correct(?:ion|ed| answer)|mistake|sorry|oops|wrong|incorrect|no(?=[,.])|instead|reconsider"
    r"|second thoughts?)\b",
    re.IGNORECASE,
)
_PLEASANTRY = re.compile(
    r"\b(?:let me know|hope (?:this|that|it)|feel free|thanks|thank you|happy to|anything else)\b", re.IGNORECASE
)


class _Claim(NamedTuple):
    end: int  # Where the marker, such as "the answer is", ends in the text.
    answer: str


def answer_sections(reply: str) -> list[str]:
    """The parts of a reply that may hold its final answer, with the likeliest first.

    They are the <answer> blocks from last to first, then the text after </reasoning>, then the whole reply.
    """
    tags = [match for match in _SECTION_TAG.finditer(reply) if match["tag"]]
    ends = [*(tag.start() for tag in tags), len(reply)][1:]
    blocks = [reply[tag.end() : end] for tag, end in zip(tags, ends, strict=True) if tag[0].lower() == "<answer>"]
    conclusions = [reply[tag.end() :] for tag in [tag for tag in tags if tag[0].lower() == "</reasoning>"][-1:]]
    return [*reversed(blocks), *conclusions, reply]


def find_answer(reply: str, read: Reader, guess: Reader) -> str:
    r"""The reply's final answer, or empty text if it has none.

    `read` takes an answer from the start of the statement that follows a marker. It gets a \boxed answer as `\(...\)`.
    `guess` takes an answer from a text that has no marker.
    """
    reply = _EMPTY_BOX.sub("", reply).strip()
    if next_question := _NEXT_QUESTION.search(reply):
        reply = reply[: next_question.start()]
    sections = answer_sections(reply)
    for section in sections:
        is_brief = section is not reply and len(sentences(section)) == 1 and "\\boxed" not in section
        if answer := _announced(section, read, guess) or (is_brief and guess(section.strip())):
            return answer
    return next(filter(None, (guess(section.strip()) for section in sections)), "")


def sentences(text: str) -> list[str]:
    """The text's sentences, without questions and closing pleasantries, which state no answer."""
    parts = (part.strip()[-_WINDOW:] for part in _SENTENCE_END.split(text))
    return [part for part in parts if part and not part.endswith("?") and not _PLEASANTRY.search(part)]


def without_markup(text: str) -> str:
    """Removes Markdown's emphasis, LaTeX's delimiters and text commands, HTML tags, and double quotes."""
    return _MARKUP.sub("", text)


def last_box(solution: str) -> str:
    r"""The content of the last \boxed in a MATH reference solution. Earlier boxes are other forms of that answer."""
    return "".join(_last_boxes(solution)[-1:])


def _last_boxes(text: str) -> list[str]:
    """The content of the last box, and of the boxes that form one list with it, in the order of the text."""
    contents: list[str] = []
    following = None
    for box in reversed(list(_BOX.finditer(text))):
        content, length = (box[1].rstrip("."), 0) if box[1] else _braced(text[box.end() : box.end() + _WINDOW])
        if following is not None and not _joins_boxes(text[box.end() + length : following]):
            break
        if not _PLACEHOLDER.fullmatch(content):
            contents.append(content)
            following = box.start()
    return contents[::-1]


def _joins_boxes(text: str) -> bool:
    return bool(_BETWEEN_BOXES.fullmatch(text) and re.search(r",|\band\b|\bor\b", text))


def _braced(window: str) -> tuple[str, int]:
    """The content of the braces that open the window, and the length up to the closing brace.

    If the closing brace is missing, a closing tag or the end of the line takes its place.
    """
    window = re.sub(r"</[a-z].*", "\n", window, flags=re.DOTALL)
    depth, line_end = 0, 0
    for mark in re.finditer(r"\\.|[{}\n]", window):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return window[1 : mark.start()].strip(), mark.end()
        if mark[0] == "\n" and depth == 1:
            line_end = line_end or mark.start()
    return window[1:line_end].strip(), line_end


def _announced(text: str, read: Reader, guess: Reader) -> str:
    """The answer that follows the strongest kind of marker in the text, or empty text if there is no marker."""
    if final := list(_claims(text, _FINAL, read)):
        return _settled(text, sorted([*final, *(c for c in _claims(text, _PHRASE, read) if c > final[0])]))
    # The last box, since steps are boxed too.
    if (boxes := _last_boxes(text)) and (answer := read(_as_formula(boxes))):
        return answer
    # "####" may be a Markdown heading.
    in_a_sentence = (claim for claim in _claims(text, _FINAL, guess) if text[claim.end - 1] != "#")
    for claims in (in_a_sentence, _claims(text, _PHRASE, read), _claims(text, _LABEL, read)):
        if found := list(claims):
            return _settled(text, found)
    return ""


def _claims(text: str, marker: re.Pattern[str], read: Reader) -> Iterator[_Claim]:
    """The answers that follow each match of a marker, except answers that the text only supposes or asks about."""
    for match in marker.finditer(text):
        window = _FILLER.sub("", text[match.end() : match.end() + _WINDOW], count=1)
        display = re.match(r"\$\$.+?\$\$|\\\[.+?\\\]", window, re.DOTALL)
        statement = display[0] if display else _SENTENCE_END.split(window, maxsplit=1)[0]
        supposed = marker is _PHRASE and _SUPPOSITION.search(text[max(0, match.start() - 80) : match.start()])
        if supposed or statement.endswith("?") or _NUMBERED_LIST.match(window):
            continue
        if answer := read(_as_formula(boxes) if (boxes := _last_boxes(statement)) else statement):
            yield _Claim(match.end(), answer)


def _as_formula(boxes: list[str]) -> str:
    return r"\({}\)".format(re.sub(r"(?<!\\)\\[()]", "", ", ".join(dict.fromkeys(boxes))))


def _settled(text: str, claims: list[_Claim]) -> str:
    """The first claimed answer, unless the reply corrects itself. Later claims are usually echoes or afterthoughts."""
    answer = claims[0].answer
    for previous, claim in pairwise(claims):
        if _CORRECTION.search(text, previous.end, claim.end):
            answer = claim.answer
    return answer
