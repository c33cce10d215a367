"""A workbook's cell is read as it is shown, or refused by its row."""

from datetime import date, datetime, time, timedelta

import pytest
from openpyxl import Workbook

from dllm_runner import UserError
from dllm_runner.options import Options
from dllm_runner.tasks.tables.task import read_documents

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
SHOWN = [
    (0.4, "0%", "40%"),
    (0.12345, "0.00%", "12.35%"),
    (2 / 3, "0.00", "0.67"),
    (1.005, "0.00", "1.01"),
    (2.5, "0", "3"),
    (1.5, "0.00", "1.50"),
    (1.5, "0.0##", "1.5"),
    (0.5, "#.00", ".50"),
    (0.5, ".00", ".50"),
    (7, "000", "007"),
    (-1234567.891, "#,##0.00", "-1,234,567.89"),
    (123456789012, "0", "123456789012"),
    (-5, '"$"#,##0.00', "-$5.00"),
    (-1200, "#,##0_);[Red](#,##0)", "(1,200)"),
    (1234.5, ACCOUNTING, "$1,234.50"),
    ("free", ACCOUNTING, "free"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (12, '0" km"', "12 km"),
    (12, 'General" kg"', "12 kg"),
    (0, '0;-0;"none"', "none"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (-100.0, "General", "-100"),
    (7, "@", "7"),
    ("Oslo", '@" city"', "Oslo city"),
    ("007", "0.00", "007"),
    ("two_x000D_\nlines", "General", "two\nlines"),
    (True, "General", "TRUE"),
    (time(7, 15), "h:mm", "7:15"),
    (time(0, 5, 9), "hh:mm:ss", "00:05:09"),
    (time(19, 15), "h:mm AM/PM", "7:15 PM"),
    (time(0, 3, 20), "mm:ss", "03:20"),
    (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    (date(2024, 1, 2), "dd/mm/yyyy", "02/01/2024"),
    (date(2024, 1, 2), "d.m.yyyy", "2.1.2024"),
    (date(2024, 1, 2), "m/d/yy;@", "1/2/24"),
    (datetime(2024, 1, 2, 3, 4), "yyyy\\-mm\\-dd hh:mm", "2024-01-02 03:04"),
]
IN_DOUBT = [
    (2 / 3, "General"),
    (123456789012, "General"),
    (0.5, "# ?/?"),
    (12345, "0.00E+00"),
    (1_500_000, '0.0,,"M"'),
    (5551234, "000-0000"),
    (5, '[>1]"many";"one"'),
    (-0.001, "0.00"),
    (date(2024, 1, 2), "mm-dd-yy"),
    (date(2024, 1, 2), "d-mmm"),
    (time(19, 15), "[$-F400]h:mm:ss\\ AM/PM"),
    (time(0, 1, 2, 600_000), "mm:ss"),
    ("#DIV/0!", "General"),
    ("=1+1", "General"),
]


@pytest.fixture
def sheet():
    sheet = Workbook().active
    sheet.append(["question", "answer"])
    sheet.append(["First?", "A"])
    return sheet


@pytest.fixture
def read(sheet, tmp_path):
    def read():
        sheet.parent.save(tmp_path / "quiz.xlsx")
        return read_documents(tmp_path / "quiz.xlsx", Options(), print)

    return read


def put(cell, value, number_format):
    cell.value, cell.number_format = value, number_format


def test_a_cell_is_read_as_it_is_shown(sheet, read):
    for row, (value, number_format, _) in enumerate(SHOWN, start=3):
        sheet.cell(row, 1, "Next?")
        put(sheet.cell(row, 2), value, number_format)
    assert [document["answer"] for document in read()[1:]] == [shown for _, _, shown in SHOWN]


@pytest.mark.parametrize(("value", "number_format"), IN_DOUBT)
def test_a_cell_in_doubt_is_refused_by_its_row(sheet, read, value, number_format):
    sheet["A4"] = "Next?"
    put(sheet["B4"], value, number_format)
    with pytest.raises(UserError, match=r"quiz\.xlsx, row 4: the cell under 'answer'"):
        read()


def test_a_cell_in_doubt_matters_only_where_the_model_sees_it(sheet, read):
    sheet["C1"], sheet["D1"], sheet["D2"] = "added", "B", "blue"
    put(sheet["C2"], date(2024, 1, 2), "mm-dd-yy")
    assert read()[0]["added"] == "2024-01-02"
    sheet["C1"] = "A"
    with pytest.raises(UserError, match="row 2: the cell under 'a'"):
        read()


def test_a_stray_far_cell_is_named_or_passed_over(sheet, read):
    sheet.parent.create_sheet("notes")["XFD1048576"] = "stray"
    sheet["XFD20000"].number_format = "0.00"
    assert read() == [{"question": "First?", "answer": "A"}]
    sheet["XFD20000"] = "stray"
    with pytest.raises(UserError, match=r"row 20000: 16384 cells under 2 column names; the last is 'stray'"):
        read()
