"""Packs a run's samples and traces for the page's browser.

They go in gzipped parts that the page opens on demand, so that it loads as quickly for all of MMLU as for ten
documents, and so that writing it holds one part in memory at a time.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from dllm_runner.report.replay_page import ENDINGS, pack, shown_trace
from dllm_runner.report.samples import as_text, is_right, one_line, question_of, right_choices, target_of
from dllm_runner.results import Results, Sample, Scale, Score
from dllm_runner.results.answers import Answer
from dllm_runner.results.journal import JOURNAL, SavedJournal
from dllm_runner.results.scores import metric_label

PART_SIZE = 200
_ENDING_TAGS = {"length": "cut off", "filtered": "filtered", "refused": "refused", "null": "no content"}


class SavedReplies:
    """The replies in a run's journal. Their traces stay on disk until one is asked for."""

    def __init__(self, run: Results) -> None:
        self._journal = SavedJournal(run.folder / JOURNAL)
        if any(task.settings.get("output_type", "generate_until") == "generate_until" for task in run.tasks_run):
            self._journal = SavedJournal.read(self._journal.path, skip_damaged=True)
        self._by_key = {saved.label.key: saved for saved in self._journal.answers if saved.answer.text is not None}

    def __len__(self) -> int:
        return len(self._by_key)

    def whole(self, key: str) -> Answer | None:
        """The reply with its trace, or None if the journal lacks it."""
        return self._journal.with_trace(self._by_key[key]) if key in self._by_key else None


def packed_samples(run: Results, replies: SavedReplies) -> Iterator[tuple[str, str]]:
    """Yields each part as its element's id and its text. The last part is an index of all the samples."""

    def traces(sample: Sample) -> list[dict[str, Any] | None]:
        return [shown_trace(reply.trace) if reply else None for reply in map(replies.whole, sample.get("keys", ()))]

    samples, index = run.samples(), []
    headlines = {task.name: task.headline for task in run.scored_tasks}
    for part, batch in enumerate(iter(lambda: list(islice(samples, PART_SIZE)), [])):
        for place, sample in enumerate(batch):
            index.append([sample["task"], sample["doc_id"], _tags(sample, headlines.get(sample["task"])), part, place])
        yield f"samples-{part}", pack(list(map(_shown, batch)))
        yield f"traces-{part}", pack(list(map(traces, batch)))
    yield "sample-index", pack(index)


def _tags(sample: Sample, headline: Score | None) -> list[str]:
    """The words by which the page can filter the sample."""
    metric = headline.metric if headline else next(iter(sample["metrics"]), "")
    right = None if headline and headline.scale is Scale.NUMBER else is_right(sample, metric)
    tags = [] if right is None else ["right" if right else "wrong"]
    if any(isinstance(reply, str) and not reply.strip() for reply in sample["replies"]):
        tags.append("empty")
    tags += [tag for reason, tag in _ENDING_TAGS.items() if reason in sample.get("finish_reasons", ())]
    # The verdicts are about the sanitised code, which may pass although the code that the headline scored fails.
    of_other_code = "sanitized" in sample.get("extracted", ()) and not metric.endswith(",sanitized")
    verdicts = (sample.get("details") or {}).get("verdicts") or []
    tags += [f"{'sanitized: ' * of_other_code}{as_text(verdict)}" for verdict in verdicts]
    return list(dict.fromkeys(tags))


def _shown(sample: Sample) -> dict[str, Any]:
    shown: dict[str, Any] = {"question": one_line(question_of(sample)), "prompt": as_text(sample["prompt"])}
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
