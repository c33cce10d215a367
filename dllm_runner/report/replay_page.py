"""The page that replays how a few prompts were answered, and the form in which any page gets its traces."""

import base64
import gzip
import json
from pathlib import Path
from typing import Any

from dllm_runner.report.layout import write_page
from dllm_runner.results.answers import Answer, Trace

ENDINGS = {
    "end": "ended by the model",
    "stop": "ended by a stop string",
    "length": "cut off by the canvas",
    "filtered": "ended by a content filter",
    "refused": "declined by the model",
    "null": "sent without content",
}


def write_replay(path: Path, prompts: list[str], answers: list[Answer]) -> None:
    """`answers` has one answer for each prompt."""
    replies = [
        {
            "prompt": prompt,
            "reply": answer.text,
            "ending": ENDINGS.get(answer.finish_reason),
            "passes": answer.cost.forward_passes + answer.cost.shared_passes,
            "trace": shown_trace(answer.trace),
        }
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    scripts = ("elements.js", "replay.js", "replies.js")
    write_page(path, "Replay", (), scripts=scripts, body="replies.html", data=pack(replies))


def shown_trace(trace: Trace | None) -> dict[str, Any] | None:
    """A trace for replay.js: without the masks left at its end, and with probabilities in percent."""
    if not trace:
        return None
    taken_back = trace.taken_back or []
    filled = [position for position, piece in enumerate(trace.pieces) if piece is not None]
    end = 1 + max([*filled, *(position for position, *_ in taken_back)], default=-1)
    return {
        "pieces": trace.pieces[:end],
        "steps": trace.steps[:end],
        "confidences": [None if share is None else round(100 * share) for share in trace.confidences[:end]],
        "runners_up": [
            others and [[piece, round(100 * share, 1)] for piece, share in others]
            for others in (trace.runners_up or [])[:end]
        ],
        "taken_back": taken_back,
    }


def pack(data: Any) -> str:
    """Gzipped JSON in base64, which the page's script unpacks."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()
