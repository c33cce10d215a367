"""The sheets of an .xlsx workbook, row by row, with each cell as a spreadsheet shows it."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL

from dllm_runner.errors import UserError, explain
from dllm_runner.tasks.tables.cells import as_cell, tidy
from dllm_runner.tasks.tables.limits import check_size
from dllm_runner.tasks.tables.number_formats import format_value


class ShownCell(NamedTuple):
    text: str  # The stored value, if there is a doubt.
    doubt: str = ""  # Why the file does not tell what a spreadsheet shows, and the remedy. It ends a sentence.


_EMPTY = ShownCell("")


class Sheet(NamedTuple):
    """openpyxl gives either a sheet's formulas or their saved results, so it is opened in both ways."""

    results: Any
    formulas: Any

    def rows(self) -> Iterator[list[ShownCell]]:
        """From row 1, each as far as its own last cell."""
        for sheet in self:
            sheet.reset_dimensions()  # Or one far cell would make every row as wide as its own.
        for cells, formulas in zip(self.results.iter_rows(), self.formulas.iter_rows(), strict=True):
            yield [
                _EMPTY if cell is EMPTY_CELL else _shown(cell, is_formula=formula.data_type == "f")
                for cell, formula in zip(cells, formulas, strict=True)
            ]


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Sheet]]:
    """By name. Rows are parsed only when they are asked for, so damage can also show within the block."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, size=sum(member.file_size for member in archive.infolist()))
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module="openpyxl")  # They name features that saving would lose.
            results, formulas = (
                stack.enter_context(closing(load_workbook(path, read_only=True, data_only=data_only, keep_links=False)))
                for data_only in (True, False)
            )
            yield {sheet.title: Sheet(sheet, formulas[sheet.title]) for sheet in results.worksheets}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets those of zipfile and of its XML parser through.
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
