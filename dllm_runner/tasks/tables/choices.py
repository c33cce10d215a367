"""Reads a table's choices, and works out which choice each row's answer names."""

import ast
import re
from collections.abc import Sequence
from string import ascii_lowercase

from dllm_runner.errors import UserError
from dllm_runner.tasks.tables.cells import CellValue, TableRow, tidy
from dllm_runner.wording import flag

_LIST_COLUMNS = ("choices", "options")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option)[ _-]?|\()?([a-z]|\d{1,2})[).]?")
_LETTER = re.compile(r"\(?([a-z])[).]?")
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# JSON, Python and NumPy lists. NumPy's have no commas, and `literal_eval` would join their items into one.
_LIST_ITEM = re.compile(rf"""\s*(?:({_QUOTED})\s*,?|([^,'"\s][^,]*)(?:,|$))""")


def find_choice_columns(columns: Sequence[str], where: str) -> list[str]:
    """The one column that lists the choices, or one column per choice in order. Empty if the table has no choices."""
    lists = [name for name in columns if name in _LIST_COLUMNS]
    marks = {name: found[1] for name in columns if name not in lists and (found := _CHOICE_COLUMN.fullmatch(name))}
    positions = {name: int(mark) if mark.isdigit() else ascii_lowercase.index(mark) + 1 for name, mark in marks.items()}
    # A column such as `n` or `x` is too far along the alphabet to be a choice.
    separate = sorted((name for name in marks if positions[name] <= len(marks) + 1), key=positions.__getitem__)
    separate = separate if len(separate) > 1 else []
    first = min(1, positions[separate[0]]) if separate else 1
    in_sequence = [positions[name] for name in separate] == list(range(first, first + len(separate)))
    if not in_sequence or len(lists) + bool(separate) > 1:
        raise UserError(
            f"{where}: the columns {', '.join(map(repr, lists + separate))} are not one full set of choices. "
            f"Keep either `choices` or A, B and so on, or name them in order with {flag('choice_columns')}."
        )
    return lists or separate


def may_hold_choices(column: str) -> bool:
    return column in _LIST_COLUMNS or bool(_CHOICE_COLUMN.fullmatch(column))


def read_choices(rows: Sequence[TableRow], columns: Sequence[str]) -> list[list[str]]:
    """Each row's choices in order. An empty one keeps its place, so that the letters after it stay right."""
    if len(columns) > 1:
        cells: list[CellValue] = [[row.cells.get(name, "") for name in columns] for row in rows]
    else:
        cells = [row.cells.get(columns[0], "") for row in rows]
    separator = _separator([cell for cell in cells if isinstance(cell, str) and cell])
    return [_choices(row, cell, separator) for row, cell in zip(rows, cells, strict=True)]


def read_labels(rows: Sequence[TableRow], answers: Sequence[str], choices: Sequence[list[str]]) -> list[int]:
    """The index of each row's right choice. An answer may be a choice's text, its letter or its number.

    If only one of these readings fits every row, that reading also settles the rows that are ambiguous by themselves.
    """
    by_text = [_by_text(*pair) for pair in zip(answers, choices, strict=True)]
    by_letter = [_by_letter(*pair) for pair in zip(answers, choices, strict=True)]
    if (None in by_text) != (None in by_letter):
        return [label for label in (by_letter if None in by_text else by_text) if label is not None]
    # Answers are read as numbers only if most of them match no choice's text. Otherwise the rest are typing mistakes.
    if by_text.count(None) > len(rows) / 2 and all(re.fullmatch(r"\d{1,4}(\.0)?", answer) for answer in answers):
        return _by_number(rows, [int(float(answer)) for answer in answers], choices)

    labels = []
    for row, answer, offered, text, letter in zip(rows, answers, choices, by_text, by_letter, strict=True):
        if text is not None and letter is not None and offered[text] != offered[letter]:
            raise row.error(
                f"the answer {answer!r} is ambiguous: it is one choice's text, and the letter of another, "
                f"{offered[letter]!r}. Reorder this row's choices so that the two agree."
            )
        if (label := letter if text is None else text) is None:
            raise _not_a_choice(row, answer, offered)
        labels.append(label)
    return labels


def also_fit_as_numbers(answers: Sequence[str], choices: Sequence[list[str]]) -> bool:
    """Whether every answer is a choice's text, and could as well be a position, counted from 0 or from 1."""
    pairs = list(zip(answers, choices, strict=True))
    if not all(re.fullmatch(r"\d{1,4}", answer) and answer in offered for answer, offered in pairs):
        return False
    return any(all(0 <= int(answer) - first < len(offered) for answer, offered in pairs) for first in (0, 1))


def quoted_items(cell: str) -> list[str]:
    """The items of a cell such as ["Oslo", "oslo"]. Empty for unquoted items, since [5, 6, 8] is one answer."""
    items = parse_list(cell) if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]", cell) else None
    return [text for item in items or () if (text := tidy(item))]


def _separator(cells: list[str]) -> str | None:
    """The separator of choices. It is chosen for the whole column, so a semicolon inside one choice splits nothing."""
    cells = [cell for cell in cells if parse_list(cell) is None]
    for separator in "\n|;":
        if sum(separator in cell for cell in cells) > len(cells) / 2:
            return separator
    # Commas are common inside choices, and in numbers.
    regular = len({cell.count(",") for cell in cells}) == 1
    return "," if regular and not any(re.search(r"\d,\d{3}", cell) for cell in cells) else None


def _choices(row: TableRow, cell: CellValue, separator: str | None) -> list[str]:
    items: Sequence[CellValue]
    if isinstance(cell, dict):
        if sorted(cell) != list(ascii_lowercase[: len(cell)]):
            raise row.error("the choices must be a list, or an object whose keys are A, B and so on.")
        items = [cell[letter] for letter in sorted(cell)]
    elif isinstance(cell, str):
        items = parse_list(cell) or (cell.split(separator) if separator else [cell])
    else:
        items = cell
    texts = [tidy(item) for item in items if isinstance(item, str)]
    if len(texts) < len(items):
        raise row.error("each choice must be text, not a list or an object.")
    if len(set(texts) - {""}) < 2:
        raise row.error(
            f"cannot find two different choices in {cell!r:.80}. Give each a column (A, B and so on), "
            'or write them as one|two or ["one", "two"].'
        )
    return texts


def parse_list(cell: str) -> list[str] | None:
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    items, position, body = [], 0, cell[1:-1].strip()
    while found := _LIST_ITEM.match(body, position):
        if found[2] and not set(found[2]).isdisjoint("[]"):
            return None  # Not a list, but choices that are in brackets themselves: [0, 1]|[1, 2].
        try:
            text = ast.literal_eval(found[1].replace("\\/", "/")) if found[1] else found[2]
            items.append(text.encode("utf-16", "surrogatepass").decode("utf-16"))  # JSON escapes an emoji in halves.
        except (SyntaxError, ValueError):
            return None
        position = found.end()
    return items if position == len(body) else None


def _by_text(answer: str, choices: list[str]) -> int | None:
    if answer in choices:
        return choices.index(answer)
    alike = [position for position, choice in enumerate(choices) if choice.casefold() == answer.casefold()]
    return alike[0] if len(alike) == 1 else None


def _by_letter(answer: str, choices: list[str]) -> int | None:
    found = _LETTER.fullmatch(answer.lower())
    return _offered(ascii_lowercase.index(found[1]), choices) if found else None


def _by_number(rows: Sequence[TableRow], numbers: list[int], choices: Sequence[list[str]]) -> list[int]:
    first = 0 if 0 in numbers else 1
    for row, number, offered in zip(rows, numbers, choices, strict=True):
        if _offered(number - first, offered) is None:
            raise _not_a_choice(row, str(number), offered)
    if first == 1 and None not in map(_offered, numbers, choices):
        raise rows[0].error(
            f"the answer '{numbers[0]}' is ambiguous: no row shows whether choices are counted from 0 or from 1. "
            "Give each answer as a letter, or as the choice's text."
        )
    return [number - first for number in numbers]


def _offered(position: int, choices: list[str]) -> int | None:
    return position if position < len(choices) and choices[position] else None


def _not_a_choice(row: TableRow, answer: str, choices: list[str]) -> UserError:
    listed = ", ".join(f"{choice[:40]!r}" for choice in choices if choice)
    return row.error(f"the answer {answer[:80]!r} is not among the choices {listed}. Give a choice's letter or text.")
