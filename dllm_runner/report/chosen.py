"""The lines that open a run: what was chosen for the user, and why."""

from collections.abc import Iterator, Mapping
from typing import Any

from dllm_runner.analysis.scores import grouped, some_of
from dllm_runner.option_types import SetBy

ByTask = Mapping[str, Mapping[str, Any]]

_ALWAYS_SHOWN = ("num_fewshot", "max_new_tokens")
_WHOSE = {SetBy.RECIPE: "the recipe's", SetBy.TASK: "the task's own", SetBy.DEFAULT: "the default"}


def chosen_lines(settings: ByTask, origins: ByTask, reasons: ByTask) -> Iterator[str]:
    """First what holds for every task, and then the rest. What the user set is not repeated."""
    clauses = {task: _clauses(settings[task], origins[task], reasons[task]) for task in origins}
    first = next(iter(clauses.values()), [])
    if shared := [clause for clause in first if all(clause in own for own in clauses.values())]:
        yield f"Chosen for {'every task' if len(clauses) > 1 else next(iter(clauses))}: {'; '.join(shared)}."
    lines = (("; ".join(clause for clause in own if clause not in shared), task) for task, own in clauses.items())
    yield from (f"Chosen for {some_of(tasks)}: {line}." for line, tasks in grouped(lines).items() if line)


def _clauses(settings: Mapping[str, Any], origins: Mapping[str, str], reasons: Mapping[str, str]) -> list[str]:
    """Settings with the same reason share a clause."""
    shown = []
    for name, origin in origins.items():
        is_usual = name in _ALWAYS_SHOWN and (settings[name] or origin == SetBy.RECIPE)
        is_telling = origin == SetBy.RECIPE and name in ("apply_chat_template", "temperature")
        if name in reasons and settings[name] is not None:
            shown.append((f", since {reasons[name]}", _in_words(name, settings[name])))
        elif (is_usual or is_telling) and origin in _WHOSE:
            shown.append((f" ({_WHOSE[SetBy(origin)]})", _in_words(name, settings[name])))
    clauses = grouped(sorted(shown, key=lambda item: item[0].startswith(" (")))
    return [f"{' and '.join(parts)}{why}" for why, parts in clauses.items()]


def _in_words(name: str, value: Any) -> str:
    match name:
        case "apply_chat_template":
            return f"the chat template {'on' if value else 'off'}"
        case "num_fewshot":
            return f"{value} example{'s' * (value != 1)}"
        case "max_new_tokens":
            return f"replies of up to {value:,} tokens"
        case "block_length":
            return f"blocks of {value}"
        case "until" if not value:
            return "no stop strings"
    return f"{name.replace('_', ' ')} {value!r}"
