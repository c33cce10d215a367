"""Packs a run's samples and traces for the page's browser.

They go in gzipped parts that the page opens on demand, so that it loads as quickly for all of MMLU as for ten
documents, and so that writing it holds one part in memory at a time.
"""

import base64
import gzip
import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from dllm_runner.analysis.runs import Run, Sample
from dllm_runner.analysis.samples import as_text, is_right, question_of, right_choices, target_of
from dllm_runner.analysis.scales import Scale
from dllm_runner.analysis.scores import Score, metric_label, scores_of
from dllm_runner.journal import JOURNAL

PART_SIZE = 200
ENDINGS = {"end": "ended by the model", "stop": "ended by a stop string", "length": "cut off by the canvas"}


class _Traces:
    """Finds traces in a journal without holding them: for BBH they take 150 MB."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._offsets: dict[str, int] = {}
        if journal.exists():
            with journal.open("rb") as file:
                for line in file:
                    if b'"pieces"' in line and line.endswith(b"\n") and "answer" in (record := _parsed(line)):
                        self._offsets[record["key"]] = file.tell() - len(line)

    def read(self, key: str) -> dict[str, Any] | None:
        if key not in self._offsets:
            return None
        with self._journal.open("rb") as file:
            file.seek(self._offsets[key])
            return shown_trace(json.loads(file.readline())["answer"]["trace"])


def shown_trace(trace: dict[str, Any] | None) -> dict[str, Any] | None:
    """A trace for replay.js: without the masks left at its end, and with probabilities in percent."""
    if not trace:
        return None
    taken_back = trace.get("taken_back") or []
    filled = [position for position, piece in enumerate(trace["pieces"]) if piece is not None]
    end = 1 + max([*filled, *(position for position, *_ in taken_back)], default=-1)
    return {
        "pieces": trace["pieces"][:end],
        "steps": trace["steps"][:end],
        "confidences": [None if share is None else round(100 * share) for share in trace["confidences"][:end]],
        "runners_up": [
            others and [(piece, round(100 * share, 1)) for piece, share in others]
            for others in (trace.get("runners_up") or [])[:end]
        ],
        "taken_back": taken_back,
    }


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except ValueError:  # A torn line is no answer: resuming drops it too.
        return {}


def packed_samples(run: Run) -> Iterator[tuple[str, str]]:
    """Each part's element id and text, and last an index of them all."""
    traces = _Traces(run.folder / JOURNAL)
    samples = run.samples()
    index = []
    headlines = {task: scores[0] for task in run.results["results"] if (scores := scores_of(run.results, task))}
    for part, batch in enumerate(iter(lambda: list(islice(samples, PART_SIZE)), [])):
        for place, sample in enumerate(batch):
            index.append([sample["task"], sample["doc_id"], _tags(sample, headlines.get(sample["task"])), part, place])
        yield f"samples-{part}", pack([_shown(sample) for sample in batch])
        yield f"traces-{part}", pack([[traces.read(key) for key in sample.get("keys", ())] for sample in batch])
    yield "sample-index", pack(index)


def _tags(sample: Sample, headline: Score | None) -> list[str]:
    """What the sample can be filtered by."""
    metric = headline.metric if headline else next(iter(sample["metrics"]), "")
    right = None if headline and headline.scale is Scale.NUMBER else is_right(sample, metric)
    tags = [] if right is None else ["right" if right else "wrong"]
    if any(isinstance(reply, str) and not reply.strip() for reply in sample["replies"]):
        tags.append("empty")
    if "length" in sample.get("finish_reasons", ()):
        tags.append("cut off")
    # Verdicts are on the sanitised code, which may pass where the headline metric's fails.
    of_other_code = "sanitized" in sample.get("extracted", ()) and not metric.endswith(",sanitized")
    verdicts = (sample.get("details") or {}).get("verdicts") or []
    tags += [f"{'sanitized: ' * of_other_code}{as_text(verdict)}" for verdict in verdicts]
    return list(dict.fromkeys(tags))


def _shown(sample: Sample) -> dict[str, Any]:
    shown: dict[str, Any] = {"question": question_of(sample), "prompt": as_text(sample["prompt"])}
    sections = [("Target", target_of(sample))]
    if choices := sample.get("choices"):
        if contexts := sample.get("contexts"):
            choices = [f"…{context[-80:]}{choice}" for context, choice in zip(contexts, choices, strict=True)]
        likelihoods = (value if value is not None and math.isfinite(value) else None for value in sample["replies"])
        shown["choices"] = list(zip(choices, likelihoods, strict=False))
        shown["right"] = right_choices(sample)
    else:
        shown["replies"] = [as_text(reply) for reply in sample["replies"]]
        shown["endings"] = [ENDINGS.get(reason) for reason in sample.get("finish_reasons", ())]
        sections[:0] = [
            ("Extracted" if name == "none" else f"Extracted: {name}", as_text(value))
            for name, value in sample.get("extracted", {}).items()
            if name != "none" or as_text(value) != as_text(sample["replies"])
        ]
    facts = {name: as_text(value) for name, value in (sample["metrics"] | (sample.get("details") or {})).items()}
    sections.append(("Scores", "\n".join(f"{metric_label(name)}: {text}" for name, text in facts.items() if text)))
    return shown | {"sections": sections}


def pack(data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()
