"""Splits valid Python into top-level statements, with the names that each binds and reads. The code is never run."""

import ast
import re
import symtable
import threading
import warnings
from dataclasses import dataclass

_FILE_NAME = "<reply>"
_MAY_GO_ON = re.compile(r"""[:(\[{@\\]|"{3}|'{3}""")
_KINDS = {
    ast.FunctionDef: "function",
    ast.AsyncFunctionDef: "function",
    ast.ClassDef: "class",
    ast.Import: "import",
    ast.ImportFrom: "import",
    ast.Assert: "assert",
}
_PARSING = threading.Lock()  # Before Python 3.11.8, `ast.parse` can fail when two threads are in it.
# Compiling a reply can warn of invalid escapes. `catch_warnings` would not be safe across threads, so this is global.
warnings.filterwarnings("ignore", module=_FILE_NAME)


@dataclass(frozen=True, eq=False)
class Statement:
    text: str
    kind: str  # Function, class, import, future, assert or other.
    name: str  # The name of the function or class that it defines, else empty.
    binds: frozenset[str]
    uses: frozenset[str]  # Global names, at any depth.
    returns: bool  # It is a function that returns or yields a value.
    is_stub: bool  # A definition with only a docstring or a placeholder for its body.
    has_effects: bool  # It may change an object, as `table.append(1)` does and `size = len(table)` does not.
    damaged: bool = False  # It is cut off, or has a syntax error.
    is_fenced: bool = False  # Its block stands in a fence, and the reply got to the end of that block.


def error_line(source: str) -> int | None:
    """The line, from 0, at which Python rejects the source; None when it is valid."""
    try:
        compile(source + "\n", _FILE_NAME, "exec", dont_inherit=True)
    except SyntaxError as error:
        return error.lineno - 1 if error.lineno else source.count("\n")
    except (ValueError, RecursionError, MemoryError):  # Bytes that no source may hold, or endless nesting.
        return source.count("\n")
    return None


def parse(source: str) -> ast.Module:
    with _PARSING:
        return ast.parse(source + "\n", _FILE_NAME)


def valid_length(lines: list[str]) -> int:
    """The largest number of leading lines that together are valid Python."""
    # Most lines of prose are settled without compiling all that follows them.
    if lines and not _MAY_GO_ON.search(lines[0]) and error_line(lines[0]) is not None:
        return 0
    length = len(lines)
    while length and (line := error_line("\n".join(lines[:length]))) is not None:
        length = min(line, length - 1)
    return length


def split_statements(lines: list[str]) -> list[Statement]:
    """The top-level statements of valid source. Statements that share a line are kept as one."""
    nodes = parse("\n".join(lines)).body
    starts = [getattr(node, "decorator_list", None) or [node] for node in nodes if node.col_offset == 0]
    statements, start = [], 0
    for end in [*(first.lineno - 1 for first, *_ in starts[1:]), len(lines)] if nodes else []:
        text = "\n".join(lines[start:end]).strip("\n").rstrip()
        if error_line(text) is None:  # Otherwise a backslash would join the line to the next.
            statements.append(_describe(text))
            start = end
    return statements


def global_names(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that valid source binds, and those that it uses."""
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


def essence(source: str) -> str:
    """A key that is equal for programs which differ only in layout and comments."""
    try:
        return ast.dump(parse(source)) if error_line(source) is None else source
    except RecursionError:
        return source


def _describe(text: str) -> Statement:
    node = parse(text).body[0]
    kind, has_effects = _KINDS.get(type(node), "other"), True
    binds, uses = global_names(text)
    match node:
        case ast.ImportFrom(module="__future__"):
            kind = "future"
        case ast.AnnAssign(value=None):  # `Output: 5` is valid Python.
            binds = uses = frozenset()
        case ast.Assign(targets=[ast.Name(), *_]) | ast.AnnAssign(target=ast.Name()):
            has_effects = False
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return Statement(text, kind, "", binds, uses, False, False, has_effects)
    returns = kind == "function" and _gives_a_value(node)
    return Statement(text, kind, node.name, binds, uses, returns, all(map(_is_placeholder, node.body)), has_effects)


def _is_placeholder(node: ast.stmt) -> bool:
    match node:
        case ast.Raise(exc=ast.Name(id=name) | ast.Call(func=ast.Name(id=name))):
            return name == "NotImplementedError"
        case ast.Expr(value=ast.Constant(value=value)):
            return isinstance(value, str) or value is ...
    return isinstance(node, ast.Pass)


def _gives_a_value(function: ast.AST) -> bool:
    _, *parts = ast.walk(function)
    nested = {inner for part in parts if _KINDS.get(type(part)) == "function" for inner in ast.walk(part)}
    return any(
        isinstance(part, ast.Yield | ast.YieldFrom) or (isinstance(part, ast.Return) and part.value is not None)
        for part in parts
        if part not in nested
    )
