"""Lets a task file run Python only if the user named that file or its folder. A recipe's naming it is not enough."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from lm_eval.api.registry import metric_registry

from dllm_runner.errors import UserError
from dllm_runner.lm_eval_internals import BUILTIN_TASKS
from dllm_runner.tasks.catalog.index import OWN_TASKS
from dllm_runner.tasks.catalog.yaml_keys import Key, read_keys, walk
from dllm_runner.wording import flag

_SHIPPED = (BUILTIN_TASKS, OWN_TASKS)
_LOADS_CODE = ("trust_remote_code", "hf_evaluate", "use_prompt")


@dataclass(frozen=True)
class Trust:
    """`tasks` and `include_path` are what the user typed. `searched` has every folder that the run searches."""

    tasks: Sequence[str]
    include_path: Sequence[str]
    searched: Sequence[str] = ()

    def check(self, path: Path) -> None:
        if path.suffix.lower() not in (".yaml", ".yml") or self._covers(path := path.resolve()):
            return
        if key := next((key for key in read_keys(path) if not self._covers(key.path) and _runs_python(key)), None):
            folders = dict.fromkeys([*self.searched, str(path.parent)])  # The flag replaces a recipe's folders.
            raise UserError(
                f"{key}: this runs Python with all your rights, and only a recipe or a run folder names the file. "
                f"If you trust it, {flag('include_path', shlex.quote(','.join(folders)), verb='pass')}"
            )

    def _covers(self, path: Path) -> bool:
        if any(map(path.is_relative_to, _SHIPPED)):
            return True
        folders = (Path(folder).expanduser().resolve() for folder in self.include_path)
        return any(map(path.is_relative_to, folders)) or any(self._brings(file, path) for file in self._files())

    def _files(self) -> Iterator[Path]:
        named = (Path(name).expanduser() for name in self.tasks if name.lower().endswith((".yaml", ".yml")))
        return (file.resolve() for file in named if file.is_file())

    @staticmethod
    def _brings(named: Path, path: Path) -> bool:
        """Whether naming one file covers `path`. A group's file covers the files beside it, which are its members."""
        return named == path or (named.parent == path.parent and any(key.name == "group" for key in read_keys(named)))


def _runs_python(key: Key) -> bool:
    """Whether a key runs code: through `!function`, a metric or data set that is a script, or unpickled data."""
    nodes = list(walk(key.value))
    pairs = [(key.name, key.value)]
    pairs += [(name.value, value) for node in nodes if isinstance(node, yaml.MappingNode) for name, value in node.value]
    for name, node in pairs:
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        if name in _LOADS_CODE and text.lower() not in ("false", "null"):
            return True
        if name == "metric" and key.name != "aggregate_metric_list" and text not in metric_registry:
            return True
        if name == "dataset_path" and (text == "pandas" or text.endswith(".py")):
            return True
    return any(node.tag == "!function" for node in nodes)
