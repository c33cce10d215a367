"""Reads an .xlsx workbook row by row, with each cell as an English-language spreadsheet shows it.

Only the common number formats are known: digits, percentages, currencies, and dates and times in figures. For any
other format the cell is marked as doubtful, as is a value whose look depends on the column's width or on the computer's
regional settings.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL

from dllm_runner.errors import UserError, explain
from dllm_runner.tasks.tables.cells import as_cell, check_size, tidy

_GENERAL_WIDTH = 11  # Excel rounds a longer number to fit its column, or gives it an exponent.
_SIGNIFICANT_DIGITS = 15  # What a spreadsheet keeps of a number.
# openpyxl's names for the formats that stand for the computer's own short date, without and with the time.
_REGIONAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_SECTION = re.compile(r'((?:"[^"]*"|\\.|[^;])*);')
_TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^\]-]+)[^\]]*\]
    | (?P<plain>[-+/():,$€£¥ ] | \.(?![#0]))
    | (?P<unseen>[_*]. | \[(?:black|blue|cyan|green|magenta|red|white|yellow|color\d+|\$-409)\])  # Padding, colour.
    | (?P<code>general | am/pm | \[h+\] | [#0.][#0.,]* | y+ | m+ | d+ | h+ | s+ | .)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_DIGITS = re.compile(r"(?P<whole>[#0]*(?:,[#0]{3})*)(?:\.(?P<decimals>0*#*))?")


class ShownCell(NamedTuple):
    text: str  # As a spreadsheet shows it. If there is a doubt, the raw stored value.
    doubt: str = ""  # Why the shown text is unknown, and the remedy. It completes the sentence "the cell ...".


_EMPTY = ShownCell("")


class Sheet(NamedTuple):
    """openpyxl gives either a sheet's formulas or their saved results, so it is opened in both ways."""

    results: Any
    formulas: Any

    def rows(self) -> Iterator[list[ShownCell]]:
        """The rows from row 1 on. Each row ends at its own last cell."""
        for sheet in self:
            sheet.reset_dimensions()  # Otherwise one distant cell would make every row that wide.
        for cells, formulas in zip(self.results.iter_rows(), self.formulas.iter_rows(), strict=True):
            yield [
                _EMPTY if cell is EMPTY_CELL else _shown(cell, is_formula=formula.data_type == "f")
                for cell, formula in zip(cells, formulas, strict=True)
            ]


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Sheet]]:
    """The sheets by name. Rows are parsed on demand, so a damaged file may also raise inside the `with` block."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, size=sum(member.file_size for member in archive.infolist()))
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            # openpyxl only warns of features that saving would lose.
            warnings.filterwarnings("ignore", module="openpyxl")
            results, formulas = (
                stack.enter_context(closing(load_workbook(path, read_only=True, data_only=data_only, keep_links=False)))
                for data_only in (True, False)
            )
            yield {sheet.title: Sheet(sheet, formulas[sheet.title]) for sheet in results.worksheets}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile and of its XML parser.
        raise UserError(
            f"Cannot read {path} as a workbook ({explain(error)}). Check the path, or save it again."
        ) from error


def _shown(cell: Any, *, is_formula: bool) -> ShownCell:
    value = cell.value
    if value is None:
        if is_formula and cell.data_type != "str":  # That type marks a result which is empty text.
            return ShownCell(
                "", "is a formula without a saved result. Open the workbook in a spreadsheet, and save it."
            )
        return _EMPTY
    if cell.data_type == "e":
        return ShownCell(value, f"holds the error {value}. Correct it, or format the column as text and type it again.")
    if isinstance(value, str):
        value = value.replace("_x000D_", "\r").replace("\r\n", "\n")  # How the format stores a carriage return.
    if (text := format_value(value, cell.number_format or "General")) is not None:
        return ShownCell(tidy(text))
    return ShownCell(
        str(as_cell(value)),
        f"holds {value!s:.40} in the number format {cell.number_format!r}, and the file does not tell how that is "
        "shown. Format the column as text and type the value again, or save the sheet as 'CSV UTF-8'.",
    )


class _Section:
    """One of a format's parts between semicolons: codes that stand for the value, with fixed text around them."""

    def __init__(self, section: str) -> None:
        self.codes: list[str] = []
        self.texts = [""]  # Before each code, and after the last.
        for token in _TOKEN.finditer(section):
            if token.lastgroup == "code":
                self.codes.append(token[0].lower())
                self.texts.append("")
            elif token.lastgroup != "unseen":
                self.texts[-1] += token[str(token.lastgroup)]

    def filled(self, values: list[str | None]) -> str | None:
        """The section's text with a value in place of each code. None if any of the values is None."""
        if None in values:
            return None
        return "".join(f"{text}{value}" for text, value in zip(self.texts, [*values, ""], strict=True))


def format_value(value: Any, number_format: str) -> str | None:
    """The value as a spreadsheet shows it in that format, or None if that cannot be told."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str) and "@" not in number_format:
        return value
    sections = [_Section(text) for text in _SECTION.findall(f"{number_format};")]
    if isinstance(value, str):
        return sections[-1].filled([value if code == "@" else None for code in sections[-1].codes])
    if isinstance(value, int | float):
        return _format_number(Decimal(f"{value:.{_SIGNIFICANT_DIGITS}g}"), sections)
    return None if number_format in _REGIONAL_DATES else _format_time(value, sections[0])


def _format_number(number: Decimal, sections: list[_Section]) -> str | None:
    """If a format has a second section, that is for negative numbers and has its own sign. A third is for zero."""
    sections = [section for section in sections if section.codes != ["@"]] or [_Section("General")]
    position = 1 if number < 0 else 2 if number == 0 else 0
    section = sections[position] if position < len(sections) else sections[0]
    if sum(code != "%" for code in section.codes) > 1 or (len(sections) > 1 and "[" in sections[0].codes):
        return None  # Such as a fraction, an exponent, a telephone number or a condition.
    size = abs(number) * 100 ** section.codes.count("%")
    digits = [code if code == "%" else _format_digits(size, code) for code in section.codes]
    if (text := section.filled(digits)) is None or number >= 0 or section is not sections[0]:
        return text
    return f"-{text}" if re.search("[1-9]", str(digits)) else None  # Spreadsheets differ on the sign of -0.00.


def _format_digits(size: Decimal, code: str) -> str | None:
    if code == "general":
        text = f"{size:f}"
        return text if len(text) <= _GENERAL_WIDTH else None
    if not (found := _DIGITS.fullmatch(code)):
        return None
    places = found["decimals"] or ""
    rounded = size.quantize(Decimal(10) ** -len(places), ROUND_HALF_UP, Context(prec=MAX_PREC))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(found["whole"].count("0"))
    if "," in code:
        whole = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", whole)
    if found["decimals"] is None:
        return whole
    decimals = decimals.rstrip("0").ljust(places.count("0"), "0")
    return f"{whole}.{decimals}" if decimals else None  # Spreadsheets differ on a point that nothing follows.


def _format_time(value: date | time | timedelta, section: _Section) -> str | None:
    fields: dict[str, int] = {}
    if isinstance(value, date):
        fields |= {"y": value.year, "month": value.month, "d": value.day}
    if isinstance(value, datetime | time) and not value.microsecond:
        hour = (value.hour - 1) % 12 + 1 if "am/pm" in section.codes else value.hour
        fields |= {"h": hour, "m": value.minute, "s": value.second, "am/pm": value.hour}
    if isinstance(value, timedelta) and value.days >= 0 and not value.microseconds:
        minutes, seconds = divmod(int(value.total_seconds()), 60)
        fields |= {"h": minutes // 60, "m": minutes % 60, "s": seconds}

    codes = [code.strip("[]") for code in section.codes]
    values: list[str | None] = []
    for before, code, after in zip(["", *codes], codes, [*codes[1:], ""], strict=False):
        field = code if code == "am/pm" else code[:1]
        # m means minutes only after hours or before seconds.
        if field == "m" and not (before.startswith("h") or after.startswith("s")):
            field = "month"
        if field not in fields:
            values.append(None)
        elif field == "am/pm":
            values.append("AM" if fields[field] < 12 else "PM")
        elif field == "y":
            values.append(str(fields[field])[-2 if len(code) <= 2 else 0 :])
        else:  # Three letters or more ask for the name of a month or a day, which is in the computer's language.
            values.append(str(fields[field]).zfill(len(code)) if len(code) <= 2 else None)
    return section.filled(values)
