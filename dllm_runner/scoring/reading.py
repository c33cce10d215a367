"""Removes the thinking from a reply, since thinking is never scored."""

import re
from collections.abc import Iterable

from dllm_runner.families.thinking import CLOSING, MARKERS, OPENING, closing_owed

# A program may hold a tag in a string, and prose may quote one. Such quotes match this pattern and are skipped.
_QUOTED = r"""(?<!\w)[rfb]?(?:"[^"\n]{0,200}"|'[^'\n]{0,200}'(?!\w)|`[^`\n]{1,200}`(?!`))"""
_THINKING_END = re.compile(rf"{_QUOTED}|(?P<tag>{CLOSING})")
_THINKING_START = re.compile(OPENING, re.DOTALL)
_REASONING = re.compile(r"\s*<reasoning>.*?</reasoning>", re.IGNORECASE | re.DOTALL)
_ANSWER_TAG = re.compile(rf"{_QUOTED}|(?P<tag><answer>)", re.IGNORECASE)
_GAP = re.compile(r"\s*\n(?=  |\t)|\s*")  # Code keeps its indentation.
_END_OF_CHANNEL = re.compile(r"<\|(?:return|end)\|>\s*\Z")  # The markers of gpt-oss.


def without_thinking(
    reply: str, end_token: str | None = None, stops: Iterable[str] = (), *, opens_thinking: bool = False
) -> str:
    """The text that follows the thinking. Empty if the thinking never ends.

    With an `end_token`, decoding ignored the stop strings, since thinking is full of them. So `stops` are applied here.
    `opens_thinking` means that the reply starts inside the thinking, even if it has no opening marker.
    """
    if end_token and end_token in reply:
        end = reply.rindex(end_token) + len(end_token)
    elif tags := _tags(_THINKING_END, reply):
        end = tags[-1].end()
    elif reasoning := _REASONING.match(reply):
        end = reasoning.end()
    elif opens_thinking or _THINKING_START.match(reply):
        end = next((tag.start() for tag in _tags(_ANSWER_TAG, reply)), len(reply))
    else:
        end = 0
    text = _END_OF_CHANNEL.sub("", _GAP.sub("", reply[end:], count=1)) if end else reply
    for stop in stops if end_token else ():
        if stop and stop in text:
            text = text[: text.index(stop)]
    return text


def conclusion_of(reply: str, finish_reason: str, prompt: str, end_token: str | None, stops: Iterable[str]) -> str:
    """Like `without_thinking`, but uses the prompt and the finish reason to tell whether the reply starts as thinking.

    A reply without `end_token` may have answered with no thinking. That is assumed only if the reply ended by itself.
    """
    is_unfinished = bool(end_token) and finish_reason not in ("end", "stop")
    is_opened = closing_owed(prompt) in (*MARKERS.values(), end_token or "")
    return without_thinking(reply, end_token, stops, opens_thinking=is_unfinished or is_opened)


def _tags(pattern: re.Pattern[str], reply: str) -> list[re.Match[str]]:
    return [match for match in pattern.finditer(reply) if match["tag"]]
