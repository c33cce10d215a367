"""Reads a YAML task's keys with their files and line numbers, following its includes. Nothing in the task is run."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from dllm_runner.errors import UserError
from dllm_runner.user_files import check_yaml_size, read_yaml_bytes


class Key(NamedTuple):
    """A top-level key, in the file that sets it."""

    path: Path
    name: str
    line: int
    value: yaml.Node

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}, key {self.name!r}"

    def functions(self) -> Iterator[tuple[str, Path, str]]:
        """For each `!function` under this key: the module's name, its path beside the YAML file, and the function."""
        for node in walk(self.value):
            if node.tag == "!function":
                module, _, function = str(node.value).rpartition(".")
                yield module, self.path.parent / f"{module.replace('.', '/')}.py", function

    def texts(self) -> Iterator[str]:
        return (node.value for node in walk(self.value) if isinstance(node, yaml.ScalarNode))


def read_keys(path: Path, including: tuple[Path, ...] = ()) -> list[Key]:
    """The keys of a file and of the files that it includes. If two keys have the same name, the later one applies."""
    path = path.resolve()
    own = _own_keys(path)
    inherited = []
    for key in own:
        if key.name == "include":
            for node in key.value.value if isinstance(key.value, yaml.SequenceNode) else [key.value]:
                included = (path.parent / str(node.value)).resolve()
                if not included.is_file():
                    raise UserError(f"{key}: there is no file {included}. The path is relative to the including file.")
                if included in (*including, path):
                    raise UserError(f"{key}: {included} ends up including itself. Remove one of the includes.")
                inherited += read_keys(included, (*including, path))
    return inherited + own


def _own_keys(path: Path) -> list[Key]:
    try:
        check_yaml_size(document := read_yaml_bytes(path))
        root = yaml.compose(document, Loader=yaml.SafeLoader)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except yaml.MarkedYAMLError as error:
        raise UserError(_describe(error, path)) from None
    except yaml.YAMLError:
        raise UserError(f"{path} holds bytes that are not text in UTF-8. Save it as UTF-8.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} holds no keys. A task file has lines such as `task: my_task`.")
    keys = [Key(path, str(name.value), name.start_mark.line + 1, value) for name, value in root.value]
    for key in keys:
        for node in walk(key.value):
            if isinstance(node, yaml.MappingNode) and any(isinstance(name, yaml.MappingNode) for name, _ in node.value):
                raise UserError(f"{key}: a template that starts with a brace needs quotes around it.")
            if node.tag not in (*yaml.SafeLoader.yaml_constructors, "!function"):
                raise UserError(f"{key}: there is no tag {node.tag!r}. Write !function, or put quotes around the text.")
    return keys


def _describe(error: yaml.MarkedYAMLError, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None and mark.buffer is not None
    # The opening quote of an unclosed string is far above where the parser gives up.
    line = error.context_mark.line if error.context_mark and "scanning" in str(error.context) else mark.line
    above = [text for text in mark.buffer.splitlines()[: line + 1] if text[:1].isalpha()]
    key = f", key {above[-1].split(':')[0]!r}" if above else ""
    return (
        f"{path}, line {line + 1}{key}: not valid YAML ({error.problem}). Indent with spaces, put a plain space "
        "after each colon, and put quotes around text that holds a colon or starts with a brace."
    )


def walk(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        yield from walk(item[1] if isinstance(item, tuple) else item)
