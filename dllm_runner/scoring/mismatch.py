"""Warns when a low score comes from the format of the replies, and not from wrong answers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from dllm_runner.results.headline import TOLERANT
from dllm_runner.scoring.maths import is_maths
from dllm_runner.scoring.reading import without_thinking
from dllm_runner.wording import flag

Sample = dict[str, Any]

_MOST_LABELS = 10
_SUSPICIOUS_SHARE = 0.1


def mismatch_warning(samples: Sequence[Sample], key: str) -> str | None:
    """The warning, if one is due. `key` is the headline, such as "exact_match,none", where higher must be better."""
    has_reader = f"exact_match,{TOLERANT}" in samples[0]["metrics"]
    if has_reader and all(len(target) == 1 or is_maths(target) for sample in samples for target in _targets(sample)):
        # The tolerant reader finds a letter or a number in any format, and many wrong replies contain one by chance.
        return None
    failed = [sample for sample in samples if sample["metrics"].get(key) == 0]
    holding = [sample for sample in failed if _holds_target(sample)]
    if len(failed) == len(samples) and len(holding) >= _SUSPICIOUS_SHARE * len(samples):
        problem = f"{key} is exactly 0, but {len(holding)} of its {len(samples)} replies contain their target"
        return _with_example(problem, holding[0], key)

    labels = {_bare(target) for sample in samples for target in _targets(sample)}
    if key.startswith("exact_match,") and len(labels) <= min(_MOST_LABELS, len(samples) / 2):
        unmatched = [sample for sample in failed if _bare(_extracted(sample, key)) not in {*labels, "", "invalid"}]
        if len(unmatched) > len(samples) / 2:
            miss = f"match none of its {len(labels)} answers" if len(labels) > 1 else "miss its only answer"
            problem = f"{len(unmatched)} of its {len(samples)} replies {miss}"
            return _with_example(problem, unmatched[0], key)
    return None


def _with_example(problem: str, sample: Sample, key: str) -> str:
    return (
        f"{problem}, so the score may measure their form. Document {sample['doc_id']} was read as "
        f"{_extracted(sample, key)[:60]!r}, and its target is {next(_targets(sample), '')[:60]!r}. Try a more "
        f"tolerant metric or task, or show the model the form with {flag('num_fewshot')}."
    )


def _holds_target(sample: Sample) -> bool:
    reply = without_thinking(str(sample["replies"][0]))
    return any(
        re.search(rf"(?<!\w){re.escape(target)}(?!\w)", reply, re.IGNORECASE if len(target) > 1 else re.NOFLAG)
        for target in _targets(sample)
    )


def _targets(sample: Sample) -> Iterator[str]:
    for target in sample["target"] if isinstance(sample["target"], list) else [sample["target"]]:
        if text := str(target).rpartition("####")[2].strip().strip("()"):
            yield text


def _extracted(sample: Sample, key: str) -> str:
    value = sample["extracted"].get(key.rpartition(",")[2])
    return str((value[0] if isinstance(value, list) and value else value) or "")


def _bare(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
