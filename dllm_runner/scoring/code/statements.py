"""Valid Python as top-level statements, each with the names that it binds and reads.

tree-sitter gives the structure. It also accepts much that Python rejects, prose included, so what is valid and
which names are global are left to Python's own compiler. Nothing here runs the code.
"""

import functools
import io
import re
import symtable
import tokenize
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import tree_sitter_python
from tree_sitter import Language, Node, Parser

_FILE_NAME = "<reply>"
_MAY_GO_ON = re.compile(r"""[:(\[{@\\]|"{3}|'{3}""")
_KINDS = {
    "function_definition": "function",
    "class_definition": "class",
    "import_statement": "import",
    "import_from_statement": "import",
    "future_import_statement": "future",
    "assert_statement": "assert",
}


@dataclass(frozen=True, eq=False)
class Statement:
    text: str
    kind: str  # Function, class, import, future, assert or other.
    name: str  # A function's or a class's; else empty.
    binds: frozenset[str]
    uses: frozenset[str]  # Global names, at any depth.
    returns: bool  # A function that gives a value back.
    is_stub: bool  # A definition with only a docstring or a placeholder for its body.
    has_effects: bool  # It may change an object, as `table.append(1)` does and `size = len(table)` does not.
    damaged: bool = False  # It is cut off, or has a syntax error.
    revision: int = 0  # How often the prose before it has announced a correction.


def error_line(source: str) -> int | None:
    """The line, from 0, at which Python rejects the source; None when it is valid."""
    _silence_compiler()
    try:
        compile(source + "\n", _FILE_NAME, "exec", dont_inherit=True)
    except SyntaxError as error:
        return error.lineno - 1 if error.lineno else source.count("\n")
    except (ValueError, RecursionError, MemoryError):  # Bytes that no source may hold, or endless nesting.
        return source.count("\n")
    return None


def valid_length(lines: list[str]) -> int:
    """How many of the first lines are valid Python together."""
    # Most lines of prose are settled without compiling all that follows them.
    if lines and not _MAY_GO_ON.search(lines[0]) and error_line(lines[0]) is not None:
        return 0
    length = len(lines)
    while length and (line := error_line("\n".join(lines[:length]))) is not None:
        length = min(line, length - 1)
    return length


def split_statements(lines: list[str]) -> list[Statement]:
    """The statements of valid source. Those that share a line stay together."""
    root = _parse("\n".join(lines))
    nodes = [node for node in root.children if node.type != "comment"]
    starts = [row for row, column in (node.start_point for node in nodes) if column == 0]
    statements, start = [], 0
    for end in [*starts[1:], len(lines)] if nodes else []:
        text = "\n".join(lines[start:end]).strip("\n").rstrip()
        # tree-sitter ends a block early at some dedented lines inside brackets.
        if error_line(text) is None and not (root.has_error and error_line("\n".join(lines[end:])) is not None):
            statements.append(_describe(text))
            start = end
    return statements


def global_names(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that valid source binds, and those that it uses."""
    _silence_compiler()
    module = symtable.symtable(source + "\n", _FILE_NAME, "exec")
    binds = {name.get_name() for name in module.get_symbols() if name.is_assigned() or name.is_imported()}
    uses = {name.get_name() for name in module.get_symbols() if name.is_referenced()}
    scopes = module.get_children()
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for name in scope.get_symbols():
            # A class body may read a global and bind the same name: `size = size`.
            if name.is_global() or (scope.get_type() == "class" and name.is_referenced()):
                uses.add(name.get_name())
            if name.is_declared_global() and name.is_assigned():
                binds.add(name.get_name())
    return frozenset(binds), frozenset(uses)


def essence(source: str) -> Hashable:
    """Equal for two programs that differ only in blank lines and comments."""
    if error_line(source) is not None:
        return source
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source + "\n", newline=None).readline))
    except (tokenize.TokenError, SyntaxError):  # Before Python 3.12, this tokenizer is not the compiler's.
        return source
    return tuple((token.type, token.string) for token in tokens if token.type not in (tokenize.NL, tokenize.COMMENT))


def _describe(text: str) -> Statement:
    root = _parse(text)
    node = next((child for child in root.children if child.type != "comment"), root)
    node = node.child_by_field_name("definition") or node  # Under its decorators.
    kind = _KINDS.get(node.type, "other")
    binds, uses = global_names(text)
    inner = node.children[0] if node.type == "expression_statement" else node
    is_plain_assignment = inner.type == "assignment" and _field(inner, "left").isidentifier()
    if inner.type == "assignment" and not _field(inner, "right"):  # `Output: 5` is valid Python.
        binds = uses = frozenset()
    name = _field(node, "name") if kind in ("function", "class") else ""
    body = node.child_by_field_name("body")
    is_stub = bool(name) and body is not None and all(map(_is_placeholder, body.named_children))
    returns = kind == "function" and any(
        part.type == "yield" or (part.type == "return_statement" and part.named_child_count > 0)
        for part in _own_nodes(node)
    )
    return Statement(text, kind, name, binds, uses, returns, is_stub, has_effects=not is_plain_assignment)


def _field(node: Node, name: str) -> str:
    child = node.child_by_field_name(name)
    return child.text.decode() if child and child.text else ""


def _is_placeholder(node: Node) -> bool:
    inner = node.children[0] if node.type == "expression_statement" else node
    is_filler = inner.type in ("comment", "string", "ellipsis", "pass_statement")
    return is_filler or (inner.text or b"").startswith(b"raise NotImplementedError")


def _own_nodes(function: Node) -> Iterator[Node]:
    """Everything in a function but for the functions inside it."""
    pending = list(function.children)
    while pending:
        node = pending.pop()
        yield node
        if node.type != "function_definition":
            pending += node.children


def _parse(source: str) -> Node:
    # A parser serves one thread, and costs microseconds to make.
    return Parser(Language(tree_sitter_python.language())).parse(source.encode()).root_node


@functools.cache
def _silence_compiler() -> None:
    """A reply's invalid escapes are not our warnings. `catch_warnings` would not be safe across threads."""
    warnings.filterwarnings("ignore", module=_FILE_NAME)
