"""Why two runs' scores of one task may not be of the same measurement."""

from collections.abc import Iterator
from typing import Any

from dllm_runner.analysis.pairing import Side, shared_documents
from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import subtasks_of

# A score's marks say these, or else the documents do.
_SAID_ELSEWHERE = {"seed", "exact", "exact_likelihood", "limit", "max_samples"}
_OF_THE_MODEL = {"max_length", "chat_template_digest"}


def unlike_settings(reference: Side, other: Side, name: str) -> list[str]:
    """Phrases such as "num_fewshot 5, not 0", for a task or a group."""
    tasks = subtasks_of(reference.results, name)
    phrases = [phrase for task in tasks for phrase in _settings(reference.results, other.results, task)]
    ours, theirs = ({task: side.documents.get(task, {}) for task in tasks} for side in (reference, other))
    shared = shared_documents(Side(reference.results, ours), Side(other.results, theirs))
    if any(len(ids) < min(len(ours[task]), len(theirs[task])) for task, ids in shared.items()):
        phrases.append("other documents")
    return list(dict.fromkeys(phrases))


def _settings(reference: Results, other: Results, task: str) -> Iterator[str]:
    ours, theirs = _facts(reference, task), _facts(other, task)
    models = [results.get("model") or {} for results in (reference, other)]
    same_model = len({model.get("digest") or model.get("name") for model in models}) == 1
    # lm-eval, a file of replies and another kind of model record less, and what is left out is unknown.
    same_record = (
        "format_version" in reference and "format_version" in other and ("steps" in ours) == ("steps" in theirs)
    )
    same_record &= all("family" in model for model in models) or same_model
    for name in ours | theirs:
        if name in _SAID_ELSEWHERE or (name in _OF_THE_MODEL and not same_model):
            continue
        before, after = ours.get(name), theirs.get(name)
        if not (same_record or (name in ours and name in theirs)) or _words(before) == _words(after) or before == after:
            continue
        if not name.endswith("_digest"):
            yield f"{name} {_words(after)}, not {_words(before)}"
        elif before and after:
            yield f"another {name.removesuffix('_digest').replace('_', ' ')}"


def _facts(results: Results, task: str) -> dict[str, Any]:
    model = results.get("model") or {}
    weights = {name: model[name] for name in ("dtype", "load_in_4bit") if model.get(name) is not None}
    version = {"task version": versions[task]} if task in (versions := results.get("versions", {})) else {}
    return results.get("settings", {}).get(task, {}) | weights | version


def _words(value: Any) -> str:
    if value is None or value is False or value in ({}, [], "none"):
        return "off"
    text = "on" if value is True else str(value)
    return text if len(text) <= 60 else f"{text[:30]}…{text[-29:]}"
