"""How two runs differ besides their scores, and so whether their scores measure the same thing."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dllm_runner.options import SPECS
from dllm_runner.options.declaring import Trait
from dllm_runner.report.pairing import shared_documents
from dllm_runner.results import Results, TaskResults
from dllm_runner.results.differences import ChangedSetting, changed_settings

# A table need not list these: a score's marks or its documents show them already.
_SHOWN_ELSEWHERE = {"seed", "exact", "exact_likelihood", "limit", "max_samples"}
_FOLLOW_THE_MODEL = {"max_length", "chat_template_digest"}
_SHAPE_THE_PROMPT = {"apply_chat_template", "chat_template_digest", "enable_thinking", "fewshot_as_multiturn"}
_SHAPE_THE_PROMPT |= {"num_fewshot", "system_instruction"}
# An option with one of these traits changes no score, or else the results record what it led to.
_RECORDED_OTHERWISE = Trait.NEUTRAL | Trait.PER_TASK | Trait.CHECKPOINT | Trait.PATH | Trait.THIS_CALL


def every_change(reference: Results, other: Results) -> Iterator[tuple[ChangedSetting, str | None]]:
    """Everything recorded that differs, each with its task, or with None if it concerns the whole run."""
    only_shared = not (reference.is_ours and other.is_ours)  # lm-eval records less.
    before, after = _setup(reference), _setup(other)
    for part in ("model", "adaptor"):
        if before.get(f"{part} digest", "unknown") == after.get(f"{part} digest"):
            after[part] = before[part]  # They are the same files under another name.
    yield from ((change, None) for change in changed_settings(before, after, only_shared=only_shared))
    for name, task in reference.tasks.items():
        if task.settings and other.task(name).settings:
            changes = changed_settings(_settings(task), _settings(other.task(name)), only_shared=only_shared)
            yield from ((change, name) for change in changes if change.name != "exact")


def unlike_settings(reference: Results, other: Results, name: str, ignored: Collection[str] = ()) -> list[str]:
    """What besides the weights sets two scores of a task or group apart, in phrases such as "num_fewshot 5, not 0"."""
    tasks = [task.name for task in reference.task(name).subtasks]
    ignored = {*ignored, *_SHOWN_ELSEWHERE, *(() if has_same_model(reference, other) else _FOLLOW_THE_MODEL)}
    changes = (change for task in tasks for change in _changes(reference, other, task))
    phrases = [str(change) for change in changes if change.name not in ignored]
    for task, ids in shared_documents([reference, other], tasks).items():
        if len(ids) < min(len(reference.documents[task]), len(other.documents[task])):
            phrases.append("other documents")
    return list(dict.fromkeys(phrases))


def unlike_work(reference: Results, other: Results, name: str, ignored: Collection[str]) -> list[str]:
    """Like `unlike_settings`, with what else changes the time that one model takes: its adaptor and its documents."""
    phrases = unlike_settings(reference, other, name, ignored)
    if _identity(reference.adaptor or {}) != _identity(other.adaptor or {}):
        phrases.append("another adaptor" if other.adaptor else "no adaptor")
    before, after = (run.task(name).scored_documents for run in (reference, other))
    return phrases + [f"{after:,} documents, not {before:,}"] * (before != after)


def unlike_prompts(reference: Results, other: Results, task: str) -> list[str]:
    """Like `unlike_settings`, but only for the settings that shape a task's prompts."""
    return [str(change) for change in _changes(reference, other, task) if change.name in _SHAPE_THE_PROMPT]


def differ_only_in_seed(runs: Sequence[Results]) -> bool:
    first, *rest = map(_all_but_the_seed, runs)
    return len({run.seed for run in runs}) == len(runs) and not any(changed_settings(first, other) for other in rest)


def _changes(reference: Results, other: Results, task: str) -> list[ChangedSetting]:
    """The differences that can change one task's score."""
    same_model = has_same_model(reference, other)
    before, after = (
        _settings(run.task(task)) | _precision(run) | (_backend(run) | _run_wide_options(run) if same_model else {})
        for run in (reference, other)
    )
    # lm-eval, a file of replies and another kind of model each record other settings. A missing one is then unknown.
    record_alike = all(run.is_ours and (same_model or "family" in run.model) for run in (reference, other)) and (
        "steps" in before
    ) == ("steps" in after)
    changes = changed_settings(before, after, only_shared=not record_alike)
    return [change for change in changes if not change.name.endswith("_digest") or (change.before and change.after)]


def _all_but_the_seed(run: Results) -> dict[str, Any]:
    facts = {"model": _identity(run.model), "adaptor": _identity(run.adaptor or {})}
    facts |= {"tasks": {task.name for task in run.tasks_run}, "training_step": run.options.get("training_step")}
    for task in run.tasks.values():
        facts |= {f"{task.name} {name}": value for name, value in _settings(task).items() if name != "seed"}
    return facts | _precision(run) | _backend(run) | _run_wide_options(run)


def has_same_model(reference: Results, other: Results) -> bool:
    return model_identity(reference) == model_identity(other)


def model_identity(run: Results) -> str:
    return str(_identity(run.model))


def _identity(weights: dict[str, Any]) -> Any:
    return weights.get("digest") or weights.get("name")


def _settings(task: TaskResults) -> dict[str, Any]:
    return task.settings | ({} if task.version is None else {"task version": task.version})


def _setup(run: Results) -> dict[str, Any]:
    """The weights and the machine, under names such as `model dtype`."""
    facts: dict[str, Any] = {"model": None, "adaptor": None}
    for part, record in (("model", run.model), ("adaptor", run.adaptor or {}), ("environment", run.environment)):
        for key, value in record.items():
            if key not in ("path", "base"):
                facts[part if key == "name" else f"{part} {key}"] = value
    return facts


def _precision(run: Results) -> dict[str, Any]:
    return {name: run.model[name] for name in ("dtype", "load_in_4bit") if run.model.get(name) is not None}


def _backend(run: Results) -> dict[str, Any]:
    arguments = {f"backend_args.{name}": value for name, value in (run.model.get("backend_args") or {}).items()}
    return _as_typed({"backend": run.model.get("backend"), "url": run.model.get("url")} | arguments)


def _run_wide_options(run: Results) -> dict[str, Any]:
    """The options that shape a score and are recorded nowhere else, such as `mask_token` and `answer_column`."""
    recorded = {"tasks", "seed", *run.model, *(name for task in run.tasks.values() for name in task.settings)}
    names = (name for name in run.options if name in SPECS and not SPECS[name].traits & _RECORDED_OTHERWISE)
    return _as_typed({name: run.options[name] for name in names if name not in recorded})


def _as_typed(values: dict[str, Any]) -> dict[str, Any]:
    """Nothing has resolved these values, and their defaults may be on. So a typed False differs from no value."""
    return {name: "false" if value is False else value for name, value in values.items() if value is not None}
