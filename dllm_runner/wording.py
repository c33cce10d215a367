"""Words for messages. A message names an option through `flag`, so that a user of the app is told of a field instead.

The plugin lists its form's fields in the environment of a job, which the job's replicas inherit.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import PurePath

FORM_FIELDS = "DLLM_EVAL_FORM_FIELDS"  # Holds JSON that maps an option's name to the title of its field.
_FORM_VERBS = {"": "", "Pass": "Set", "pass": "set"}


def flag(name: str, value: object = None, *, verb: str = "") -> str:
    """An option as its user would set it: `--cache none`, or `cache=none in More options`.

    A switch takes True or False as its value. `verb` is "Pass" or "pass", which for a form becomes "Set" or "set".
    """
    if FORM_FIELDS not in os.environ:
        words = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        return f"{verb} {words} {'' if value is None or isinstance(value, bool) else value}".strip()
    value = ("on" if value else "off") if isinstance(value, bool) else value
    if title := json.loads(os.environ[FORM_FIELDS]).get(name):
        words = f'"{title}"' if value is None else f'"{title}" to {value}'
    else:
        words = f"{name if value is None else f'{name}={value}'} in More options"
    return f"{_FORM_VERBS[verb]} {words}".strip()


def option(name: str) -> str:
    """An option as the subject of a sentence: its own name, or the title of its field if the form has one."""
    title = json.loads(os.environ.get(FORM_FIELDS, "{}")).get(name)
    return f'"{title}"' if title else name


def advice(command_line: str, *, app: str) -> str:
    """Chooses between two wordings of a remedy, since a user of the app has no commands and no --output."""
    return app if FORM_FIELDS in os.environ else command_line


def run_again() -> str:
    return advice("run the same command", app="queue the task again")


def copy_the_task() -> str:
    return advice("copy the task with `dllm-eval tasks --copy`", app="copy the task's YAML file from lm-eval")


def short_name(path: str | PurePath) -> str:
    """The last part of a path or a Hub id. A version's folder, as in a registry's NAME/v1, gives "NAME v1"."""
    path = PurePath(path)
    return f"{path.parent.name} {path.name}".strip() if re.fullmatch(r"v\d+", path.name) else path.name


def some_of(names: Sequence[str]) -> str:
    """Lists up to four names, or else the first three and how many more there are."""
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"
