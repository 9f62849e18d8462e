import io
import json
import re
import zipfile
from datetime import date, datetime

import openpyxl
import pytest

from django_delayqueue.core import clock
from django_delayqueue.spark.files import formats
from django_delayqueue.spark.options import PipelineError

pytestmark = [pytest.mark.spark, pytest.mark.once]


def book(*rows):
    made = openpyxl.Workbook()
    for row in rows:
        made.active.append(row)
    return made


def saved(made, edit=lambda sheet: sheet):
    """`edit` changes the XML of the sheets, to what other programs write."""
    made.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as before, zipfile.ZipFile(data := io.BytesIO(), "w", 8) as after:
        for name in before.namelist():
            after.writestr(name, (edit if "sheets/" in name else bytes)(before.read(name)))
    return data.getvalue()


def test_a_sheet_gives_what_its_csv_would(read):
    made = book(
        ["Spring campaign"],
        [],
        [None, "Key", "At", "Full Name", "Price", "Born", "VIP"],
        [None, 7, datetime(2031, 3, 14, 9, 30), 'Zoë,\n"Z"', 0.1 + 0.2, date(1990, 1, 2), True],
        [],
        [None, "008", "14.03.2031"],
        [None, 1234567890123456, "14.03.2031"],
    )
    made.active["B4"].number_format = "000"
    first, second, third = read(saved(made), "rows.xlsx")
    fields = {"full_name": 'Zoë,\n"Z"', "price": "0.3", "born": "1990-01-02", "vip": "TRUE"}
    assert (first["number"], first["key"], json.loads(first["payload"])) == (4, "007", fields)
    assert f"{clock.to_datetime(first['due_ms']):%d %H:%M}" == "14 08:30"
    assert (second["number"], json.loads(second["payload"])) == (6, dict.fromkeys(fields))
    assert "rounded by a spreadsheet" in third["problem"]


def test_a_sheet_that_understates_its_size_is_read_whole(read):
    def understate(sheet):
        assert b'ref="A1:B3"' in sheet
        return sheet.replace(b'ref="A1:B3"', b'ref="A1:A2"')

    rows = read(saved(book(["key", "n"], ["a", 1], ["b", 2]), understate))
    assert [row["payload"] for row in rows] == [b'{"n":"1"}', b'{"n":"2"}']


def test_a_formula_gives_its_value_and_is_refused_without_one(read):
    def calculate(sheet):
        sheet = re.sub(rb"<f>1\+1</f><v ?/?>(</v>)?", b"<f>1+1</f><v>2</v>", sheet)
        return sheet.replace(b'<c r="C2"', b'<c r="C2" t="str"')

    made = book(["key", "sum", "blank"], ["a", "=1+1", '=""'])
    assert read(saved(made, calculate))[0]["payload"] == b'{"sum":"2","blank":null}'
    with pytest.raises(PipelineError, match="formula in B2 has never been calculated"):
        read(saved(made))


def test_of_several_sheets_one_has_to_be_named(read):
    made = book()
    made.create_sheet("March").append(["key"])
    made["March"].append(["a"])
    assert read(saved(made))[0]["key"] == "a"
    made.copy_worksheet(made["March"])["A2"] = "b"
    with pytest.raises(PipelineError, match=r"'March', 'March Copy'.*--sheet"):
        read(saved(made))
    assert read(saved(made), sheet="March Copy")[0]["key"] == "b"


def test_a_workbook_that_is_damaged_or_too_large_is_refused(read, monkeypatch):
    made = book(["key"], *[["k" * 100] for _ in range(1000)])
    with pytest.raises(PipelineError, match="not well-formed"):
        read(saved(made, lambda sheet: sheet.replace(b'<row r="60"', b"<row <")))
    monkeypatch.setattr(formats, "MAX_DOCUMENT_BYTES", 1 << 20)
    with pytest.raises(PipelineError, match=r"up to 1 MiB unpacked\. Save it as CSV"):
        read(saved(made, lambda sheet: sheet + b" " * (1 << 20)))


@pytest.mark.parametrize("hide", ["row", "column", "height"])
def test_a_flag_has_to_say_whether_what_is_hidden_counts(read, hide):
    made = book(["key", "note", "n"], ["a", "x", 1], ["b", "y", 2])
    sheet = made.active
    sheet.row_dimensions[9].hidden = sheet.column_dimensions["H"].hidden = True
    assert len(read(saved(made))) == 2  # they are empty
    sheet.row_dimensions[2].hidden = hide == "row"
    sheet.column_dimensions["B"].hidden = hide == "column"
    flat = b'<row r="2" ht="0"' if hide == "height" else b'<row r="2"'
    data = saved(made, lambda xml: xml.replace(b'<row r="2"', flat))

    def found(hidden):
        return [(row["number"], json.loads(row["payload"])) for row in read(data, hidden=hidden)]

    what = "Column B" if hide == "column" else "Row 2"
    with pytest.raises(PipelineError, match=f"{what} is hidden.*--hidden skip or --hidden include"):
        read(data)
    both = [(2, {"note": "x", "n": "1"}), (3, {"note": "y", "n": "2"})]
    assert found("include") == both
    assert found("skip") == ([(2, {"n": "1"}), (3, {"n": "2"})] if hide == "column" else both[1:])


@pytest.mark.parametrize(
    ("key", "shown_as", "is_refused"),
    [
        *[(7, each, True) for each in ('"C-"0000', r"\C0", "000-000", "0%", "[$€-407]0")],
        ("7", '"C-"@', True),
        *[(7, each, False) for each in ("General", "@", "#,##0", "0_);[Red](0)", "[$-409]0")],
    ],
)
def test_numbers_keep_their_values_but_a_key_may_not_show_more(read, key, shown_as, is_refused):
    made = book(["discount", "key"], [0.15, key])
    made.active["A2"].number_format, made.active["B2"].number_format = "0%", shown_as
    [row] = read(saved(made))
    if is_refused:
        assert row["problem"].startswith("The cell B2 holds")
    else:
        assert (row["key"], row["payload"]) == ("7", b'{"discount":"0.15"}')


def test_a_merged_cell_fills_its_rows_and_is_refused_across_columns(read):
    made = book(["Spring"], ["key", "n", "shop"], [1, "a", "Bern"], [2, "b"], [3, "c"], [4, "d"])
    for cells in ("A1:C1", "C3:C4", "B6:C6"):
        made.active.merge_cells(cells)
    *good, bad = read(saved(made))
    assert [json.loads(row["payload"])["shop"] for row in good] == ["Bern", "Bern", None]
    assert bad["problem"] == "The cells B6:C6 are merged across columns."
