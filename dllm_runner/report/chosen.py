"""The lines that open a run: what was chosen for the user, and why."""

from collections.abc import Iterator, Mapping
from typing import Any

from dllm_runner.analysis.scores import grouped, some_of
from dllm_runner.option_types import SetBy

ByTask = Mapping[str, Mapping[str, Any]]

_ALWAYS_SHOWN = ("num_fewshot", "max_new_tokens")
_WHOSE = {SetBy.RECIPE: "the recipe's", SetBy.TASK: "the task's own", SetBy.DEFAULT: "the default"}


def chosen_lines(settings: ByTask, origins: ByTask, reasons: ByTask) -> Iterator[str]:
    """Tasks with the same choices share a line. What the user set is not repeated; results.json has everything."""
    lines = ((_line(settings[task], origins[task], reasons[task]), task) for task in origins)
    for line, tasks in grouped(lines).items():
        if line:
            yield f"Chosen for {some_of(tasks)}: {line}."


def _line(settings: Mapping[str, Any], origins: Mapping[str, str], reasons: Mapping[str, str]) -> str:
    shown = []
    for name, origin in origins.items():
        is_usual = name in _ALWAYS_SHOWN and (settings[name] or origin == SetBy.RECIPE)
        is_telling = origin == SetBy.RECIPE and name in ("apply_chat_template", "temperature")
        if name in reasons and settings[name] is not None:
            shown.append((f", since {reasons[name]}", _in_words(name, settings[name])))
        elif (is_usual or is_telling) and origin in _WHOSE:
            shown.append((f" ({_WHOSE[SetBy(origin)]})", _in_words(name, settings[name])))
    clauses = grouped(sorted(shown, key=lambda item: item[0].startswith(" (")))
    return "; ".join(f"{' and '.join(parts)}{why}" for why, parts in clauses.items())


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
