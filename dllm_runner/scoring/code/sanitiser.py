"""Extracts the program from a reply: the entry point and the code that it depends on, with their text unchanged."""

import builtins
import re
from collections.abc import Collection, Iterable

from dllm_runner.scoring.answer_finding import answer_sections
from dllm_runner.scoring.code.blocks import CodeBlock, find_blocks
from dllm_runner.scoring.code.statements import Statement, error_line

_DEMONSTRATION_NAMES = frozenset({"print", "input", "exit", "quit", "__name__"})
_INTERPRETER_SETTING = re.compile(r"setrecursionlimit|set_int_max_str_digits")
_STAR_IMPORT = re.compile(r"^from \S+ import \*", re.MULTILINE)


def sanitise(reply: str, wanted: Collection[str], header: str = "", also_keep: Collection[str] = ()) -> str:
    """The program in a reply; empty when the reply defines none of the entry points `wanted`.

    `header` is code that the prompt gave: the reply may continue its last function, repeat it or rely on it.
    `also_keep` holds further names that the tests use.
    """
    for section in answer_sections(reply):
        written = _without_rivals(find_blocks(section, header), wanted)
        if entry_points := _bound_by(s for s in written if s.kind != "import") & set(wanted):
            break
    else:
        return ""
    redefined = {s.name for s in written if s.name}
    given = [s for block in find_blocks(header) for s in block]
    roots = {*wanted, *also_keep, *_bound_by(given)}
    given = [s for s in given if s.name not in redefined]
    if section != reply:  # The answer may rely on an import or a helper that stands outside it.
        taken = _bound_by([*given, *written])
        given += [s for s in _without_rivals(find_blocks(reply, header), wanted) if s.binds and not s.binds & taken]

    kept = _needed([*given, *written], roots, entry_points)
    kept.sort(key=lambda statement: statement.kind != "future")
    return "\n\n".join(statement.text for statement in kept) + "\n"


def sanitise_fill(fill: str, prefix: str, suffix: str, *, single_line: bool) -> str:
    """Joins the prefix, the fill and the suffix. Lines at the fill's end that make the program invalid are dropped."""
    if opening_fence := re.match(r"\s*```\w*\n", fill):
        fill = fill[opening_fence.end() :]
    fill = fill.partition("```")[0]
    if not fill.strip():
        return prefix + fill + suffix
    lines = fill.split("\n")
    if single_line:
        return prefix + next(line for line in lines if line.strip()) + "\n" + suffix
    shorter = ("\n".join(lines[:length]) + "\n" for length in range(len(lines), 0, -1))
    programs = (prefix + middle + suffix for middle in (fill, *shorter))
    return next((program for program in programs if error_line(program) is None), prefix + fill + suffix)


def _bound_by(statements: Iterable[Statement]) -> set[str]:
    return {name for statement in statements for name in statement.binds}


def _without_rivals(blocks: list[CodeBlock], wanted: Collection[str]) -> list[Statement]:
    """The blocks' statements, keeping one version of each name that several blocks define. No test is run to choose.

    A finished definition beats a stub or a cut-off copy. Among equals the last fenced block wins, since a reply may
    correct itself. Without fences the first wins, since a base model keeps writing after its answer. Within one block
    all versions are kept, so the last one holds, as in Python.
    """
    block_of = {statement: number for number, block in enumerate(blocks) for statement in block}
    lateness = {statement: number if statement.is_fenced else -1 for statement, number in block_of.items()}
    winners = set()
    for name in {statement.name for statement in block_of if statement.name}:
        versions = [statement for statement in block_of if statement.name == name]
        ranks = {version: (*_rank(version, versions), lateness[version]) for version in versions}
        best = max(versions, key=ranks.__getitem__)
        winners |= {v for v in versions if ranks[v] == ranks[best] and block_of[v] == block_of[best]}

    # `home` maps each name to the block that it is taken from. For a function or class, that is the winner's block. Any
    # other name comes from the first of these that binds it: the entry point's block, a block with a winner, any block.
    home = {winner.name: block_of[winner] for winner in winners}
    for name in set(wanted) - home.keys():  # As in `f = lambda x: x`.
        if bindings := [statement for statement in block_of if statement.kind == "other" and name in statement.binds]:
            home[name] = block_of[max(bindings, key=lateness.__getitem__)]
    entry_blocks, main_blocks = {home[name] for name in wanted if name in home}, set(home.values())
    for statement in sorted(block_of, key=lambda s: (block_of[s] not in entry_blocks, block_of[s] not in main_blocks)):
        for name in statement.binds:
            home.setdefault(name, block_of[statement])

    def stays(statement: Statement) -> bool:
        if statement.name:
            return statement in winners
        if statement.kind == "import":  # Keep it, unless it is a usage example's `from solution import f`.
            return not any(w.name in statement.binds and block_of[w] < block_of[statement] for w in winners)
        own_variables = _bound_by(s for s in blocks[block_of[statement]] if s.kind == "other")
        if any(home[name] != block_of[statement] for name in statement.uses & own_variables):
            return False  # It fills a table that another block replaces.
        return not statement.binds or any(home[name] == block_of[statement] for name in statement.binds)

    return list(filter(stays, block_of))


def _rank(version: Statement, versions: list[Statement]) -> tuple[int, ...]:
    """A sort key for one version of a definition, where higher is better.

    A cut-off copy can still be valid Python. It is recognised because its text repeats the start of another version. A
    finished fence is never cut off, but it may hold an explanation's quote of a definition's first lines.
    """
    if version.is_fenced:
        copied = [other for other in versions if other.text.startswith(version.text + "\n")]
    else:
        others = [*versions[: versions.index(version)], *(v for v in versions if len(v.text) > len(version.text))]
        copied = [other for other in others if other.text.startswith(version.text)]
    return not version.is_stub, all(other.damaged for other in copied), version.returns, not version.damaged


def _needed(statements: list[Statement], roots: set[str], entry_points: set[str]) -> list[Statement]:
    """The statements that the names in `roots` depend on: those that bind a needed name, or change its object."""
    definitions = [statement for statement in statements if statement.name]
    functions = {statement.name for statement in definitions if statement.kind == "function"}
    variables = {name for s in statements if s.kind != "import" for name in s.binds - {s.name}}
    reaches = {statement: _reach(statement, definitions) for statement in statements}
    candidates, seen = [], set(dir(builtins))
    for statement in statements:
        if not _is_example(statement, reaches[statement], entry_points, seen):
            candidates.append(statement)
        seen |= statement.binds

    def is_needed(statement: Statement, names: set[str]) -> bool:
        if statement.binds & names or statement.kind == "future" or _STAR_IMPORT.search(statement.text):
            return True
        if statement.kind != "other" or reaches[statement] & entry_points & functions:
            return False
        touched = (statement.uses - functions - set(dir(builtins))) | (reaches[statement] & variables)
        is_setting = _INTERPRETER_SETTING.search(statement.text) is not None
        return is_setting or (statement.has_effects and bool(touched & names))

    names = set(roots)
    while True:
        kept = [statement for statement in candidates if is_needed(statement, names)]
        used = {name for statement in kept for name in statement.uses}
        if used <= names:
            return kept
        names |= used


def _reach(statement: Statement, definitions: list[Statement]) -> set[str]:
    """The global names that running a statement may touch, through the functions that it calls."""
    names = set(statement.uses)
    while more := {n for d in definitions if d.name in names for n in d.uses} - names:
        names |= more
    return names


def _is_example(statement: Statement, reach: set[str], entry_points: set[str], seen: set[str]) -> bool:
    """Whether a statement only demonstrates the program, as an assertion or a call of `print` does."""
    if statement.kind != "other":
        return statement.kind == "assert"
    if statement.binds & entry_points:  # `f = cache(f)`.
        return "__name__" in statement.uses
    if statement.uses & _DEMONSTRATION_NAMES:
        return True
    # `max = f([1, 2])` would replace something that f relies on.
    return bool(reach & entry_points and statement.binds & seen)
