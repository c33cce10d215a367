"""The markers around a model's thinking, and where stop strings apply in a reply that thinks."""

import re
from collections.abc import Iterable

# Each opening marker, with the one that closes it.
MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>": "<channel|>",  # Gemma
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed
    "◁think▷": "◁/think▷",  # Kimi
}
# With its special tokens dropped, gpt-oss reads "analysisSix sevens...assistantfinal42".
_BARE_ANALYSIS = r"analysis(?=[A-Z][\w']*[,:]? (?!=)|.*assistantfinal)"
OPENING = rf"\s*(?i:(?:<\|start\|>assistant)?(?:{'|'.join(map(re.escape, MARKERS))}))|{_BARE_ANALYSIS}"
CLOSING = rf"(?i:{'|'.join(map(re.escape, MARKERS.values()))})|assistantfinal"

_OPENING, _CLOSING = re.compile(OPENING, re.DOTALL), re.compile(rf"(?:{CLOSING})\s*")
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|◁[^◁▷\s]{1,40}▷"
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_CLOSES = re.compile(r"/|(?<![a-z])end(?![a-z])", re.IGNORECASE)


def is_marker(token: str) -> bool:
    """Whether a special token is part of a marker. Decoding must keep it, or thinking would pass for the answer."""
    is_part = any(token in re.findall(_TAG, marker) for pair in MARKERS.items() for marker in pair)
    return is_part or bool(_ABOUT_THINKING.search(token))


def answer_start(reply: str) -> int | None:
    """The index from which stop strings count, which is after any opening thinking. None if that has not ended."""
    if not (opening := _OPENING.match(reply)):
        return 0
    closing = _CLOSING.search(reply, opening.end())
    return closing.end() if closing else None


def is_only_thinking(reply: str) -> bool:
    """Whether a reply opens with thinking, and has no answer after it."""
    start = answer_start(reply)
    return start is None or 0 < start == len(reply)


def may_yet_think(start_of_reply: str) -> bool:
    """Whether the text so far could still grow into a marker that opens thinking."""
    text = start_of_reply.lstrip().lower()
    return any(opening.lower().startswith(text) for opening in MARKERS)


def up_to_stop(reply: str, stops: Iterable[str]) -> str:
    """Cuts a finished reply at the first stop string after its thinking, which the prompt may have opened."""
    start = closing.end() if (closing := _CLOSING.search(reply)) else answer_start(reply)
    ends = (reply.find(stop, start) for stop in stops if stop and start is not None)
    return reply[: min((end for end in ends if end >= 0), default=len(reply))]


def closing_in_template(template: str) -> str | None:
    """The marker that ends thinking in a chat template, or None if the template has none."""
    known = (closing for closing in MARKERS.values() if closing in template)
    own = (tag for tag in re.findall(_TAG, template) if _ABOUT_THINKING.search(tag) and _CLOSES.search(tag))
    return next(known, None) or next(own, None)


def closing_owed(prompt: str, template: str = "") -> str | None:
    """For a prompt that ends by opening the model's thinking, the marker that will close it."""
    prompt = prompt[-200:].rstrip().removesuffix("thought")  # Gemma's marker is followed by the channel's name.
    if known := next((closing for opening, closing in MARKERS.items() if prompt.endswith(opening)), None):
        return known
    tag = re.search(rf"(?:{_TAG})\Z", prompt)
    if not tag or _CLOSES.search(tag[0]) or not _ABOUT_THINKING.search(tag[0]):
        return None
    by_convention = re.sub("(?i)begin|start", lambda word: "END" if word[0].isupper() else "end", tag[0])
    return closing_in_template(template) or (by_convention if by_convention != tag[0] else f"{tag[0][0]}/{tag[0][1:]}")
