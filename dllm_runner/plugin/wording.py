"""Words for the app's users, who have fields in place of flags and commands."""

import re

from dllm_runner.plugin.fields import FIELDS, SHOWN, title

_FLAG = re.compile(r"(?P<verb>\b[Pp]ass )?(?<![\w-])--(?P<no>no-)?(?P<name>[a-z][a-z0-9-]*)(?P<word> [\w-]+)?")
_COMMANDS = {
    r"`dllm-eval tasks[^`]*` lists [\w ]+": "Give the name of an lm-eval task, or the path of a task file",
    r"`dllm-eval recipes` lists them": 'The list under "Recipe" has them',
    r"one that `dllm-eval samplers` lists": "a shipped one",
    r"Choose another --output, or pass": "Pass",
    r"Read some in samples\.jsonl": "Read some in report.html",
    r"run the same command": "queue the task again",
    r"Resuming the run": "Queuing the task again",
    r"and resume(?: the run)?\.": "and queue the task again.",
}


def field_name(name: str) -> str:
    """Where a user of the app sets an option."""
    return f'"{title(name).partition(" (")[0]}"' if name in SHOWN else f"{name} in More options"


def name_fields(message: str) -> str:
    for command, words in _COMMANDS.items():
        message = re.sub(command, words, message)
    return _FLAG.sub(_reword, message)


def _reword(flag: re.Match[str]) -> str:
    name, word = flag["name"].replace("-", "_"), (flag["word"] or "").strip()
    if name not in FIELDS:
        return flag[0]
    spec = FIELDS[name]
    is_value = word in spec.choices or word.isupper() or word.isdigit()
    value = word if is_value else ""
    if spec.kind == "switch" and (flag["no"] or flag["verb"] or name not in SHOWN):
        value = "off" if flag["no"] else "on"
    if name in SHOWN:
        words = field_name(name) + (f" to {value}" if value else "")
    else:
        words = field_name(f"{name}={value}" if value else name)
    verb = {"Pass ": "Set ", "pass ": "set "}.get(flag["verb"], "")
    return verb + words + ("" if is_value else flag["word"] or "")
