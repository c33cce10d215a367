"""Why two runs' scores of one task may not be of the same measurement."""

from collections.abc import Sequence
from typing import Any

from dllm_runner.analysis.pairing import Side, shared_documents
from dllm_runner.analysis.runs import Results
from dllm_runner.analysis.scores import subtasks_of
from dllm_runner.option_types import Trait
from dllm_runner.options import SPECS

# A score's marks say these, or else the documents do.
_SAID_ELSEWHERE = {"seed", "exact", "exact_likelihood", "limit", "max_samples"}
_OF_THE_MODEL = {"max_length", "chat_template_digest"}
_OF_THE_PROMPT = {"apply_chat_template", "chat_template_digest", "enable_thinking", "fewshot_as_multiturn"}
_OF_THE_PROMPT |= {"num_fewshot", "system_instruction"}
# An option with one of these traits changes no score, or the results record what it led to.
_RECORDED_OTHERWISE = Trait.NEUTRAL | Trait.PER_TASK | Trait.CHECKPOINT | Trait.PATH | Trait.THIS_CALL


def run_wide_facts(results: Results) -> dict[str, Any]:
    """What shapes a run's scores, besides its weights and its tasks' settings: `backend_args.top_p`, `mask_token`."""
    model = results.get("model") or {}
    resolved = {"tasks", "seed", *model, *(name for own in results.get("settings", {}).values() for name in own)}
    facts = {name: model.get(name) for name in ("backend", "url")}
    facts |= {f"backend_args.{name}": value for name, value in (model.get("backend_args") or {}).items()}
    for name, value in results.get("options", {}).items():
        if name in SPECS and name not in resolved and not SPECS[name].traits & _RECORDED_OTHERWISE:
            facts[name] = value
    return {name: value for name, value in facts.items() if value is not None}


def unlike_settings(reference: Side, other: Side, name: str) -> list[str]:
    """Phrases such as "num_fewshot 5, not 0", for a task or a group."""
    tasks = subtasks_of(reference.results, name)
    models = [side.results.get("model") or {} for side in (reference, other)]
    ignored = _SAID_ELSEWHERE if _are_same(models) else _SAID_ELSEWHERE | _OF_THE_MODEL
    differences = (_differences(reference.results, other.results, task).items() for task in tasks)
    phrases = [phrase for own in differences for setting, phrase in own if setting not in ignored]
    ours, theirs = ({task: side.documents.get(task, {}) for task in tasks} for side in (reference, other))
    shared = shared_documents(Side(reference.results, ours), Side(other.results, theirs))
    if any(len(ids) < min(len(ours[task]), len(theirs[task])) for task, ids in shared.items()):
        phrases.append("other documents")
    return list(dict.fromkeys(phrases))


def unlike_prompts(reference: Results, other: Results, task: str) -> list[str]:
    """Such phrases for the settings that shape a task's prompts."""
    return [phrase for setting, phrase in _differences(reference, other, task).items() if setting in _OF_THE_PROMPT]


def _are_same(models: Sequence[dict[str, Any]]) -> bool:
    return len({model.get("digest") or model.get("name") for model in models}) == 1


def _differences(reference: Results, other: Results, task: str) -> dict[str, str]:
    """A phrase for each setting that differs."""
    ours, theirs = _facts(reference, task), _facts(other, task)
    models = [results.get("model") or {} for results in (reference, other)]
    if _are_same(models):
        ours, theirs = ours | run_wide_facts(reference), theirs | run_wide_facts(other)
    # lm-eval, a file of replies and another kind of model record less, and what is left out is unknown.
    same_record = (
        "format_version" in reference and "format_version" in other and ("steps" in ours) == ("steps" in theirs)
    )
    same_record &= all("family" in model for model in models) or _are_same(models)
    phrases = {}
    for name in ours | theirs:
        before, after = ours.get(name), theirs.get(name)
        if not (same_record or (name in ours and name in theirs)) or _words(before) == _words(after) or before == after:
            continue
        if not name.endswith("_digest"):
            phrases[name] = f"{name} {_words(after)}, not {_words(before)}"
        elif before and after:
            phrases[name] = f"another {name.removesuffix('_digest').replace('_', ' ')}"
    return phrases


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
