"""A sheet of an .xlsx file, read as the CSV that would be saved from it."""

import csv
import io
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL, ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from .delimited import Delimited, as_line
from .formats import MAX_DOCUMENT_BYTES, Record, Records, require_small
from .layout import BadFile, Layout, plain_name
from .storage import File

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_Cell = tuple[ReadOnlyCell, ReadOnlyCell]
"""A cell as it was last calculated, and as its formula."""

# What openpyxl lets through from a damaged file. An error in XML is a SyntaxError.
_DAMAGE = (LookupError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
_MOST_COLUMNS = 16_384


class Workbook(Delimited):
    """One sheet of a workbook. Creating one loads it, and refuses a damaged or a large one."""

    unit = "row"

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        data = file.head(MAX_DOCUMENT_BYTES + 1)
        require_small(len(data), "A workbook", "Save it as CSV.")
        try:
            size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
            require_small(size, "A workbook", "Save it as CSV.")
            self.sheet = _sheet(_load(data, data_only=True), layout.sheet)
            self.formulas = _load(data, data_only=False)[self.sheet.title]
            self.appearance = _Appearance(self.sheet)
        except BadFile:
            raise
        except _DAMAGE as error:
            raise BadFile(
                f"It is a zip archive, but no readable .xlsx workbook ({error}). "
                "Save it as CSV, or unpack it."
            ) from None
        self.problems: dict[int, str] = {}
        self.key_indexes: list[int] = []
        super().__init__(file, layout, encoding)
        names = {*layout.key_columns, plain_name(layout.group or "")} - {""}
        self.key_indexes = [index for index, name in enumerate(self.names) if name in names]

    def __str__(self) -> str:
        return f"a workbook's sheet {self.sheet.title!r}, {self.heading()}"

    def lines(self, most_characters: int | None = None) -> Generator[str, None, None]:
        """Yield a line of CSV for each row, whatever line breaks its cells have."""
        width = 0
        try:
            for cells in self._rows():
                width = max(width, len(cells))
                yield as_line(cells + [""] * (width - len(cells)), quoting=csv.QUOTE_ALL)
        except BadFile:
            raise
        except _DAMAGE as error:
            raise BadFile(f"The sheet {self.sheet.title!r} is damaged: {error}.") from None

    def records(self) -> Records:
        for number, cells in super().records():
            if number in self.problems:
                cells = _Flawed(cells)
                cells.problem = self.problems[number]
            yield Record(number, cells)

    def values(self, raw: list[str]) -> dict[str, Any]:
        if isinstance(raw, _Flawed):
            raise ValueError(raw.problem)
        return super().values(raw)

    def _rows(self) -> Iterator[list[str]]:
        """Yield the texts of each row that count, and note the rows that have a problem."""
        merged: list[tuple[CellRange, _Cell]] = []
        for number, both in enumerate(zip(self.sheet.rows, self.formulas.rows, strict=True), 1):
            cells = list(zip(*both, strict=True))
            merged = [(area, first) for area, first in merged if number <= area.max_row]
            for area in self.appearance.merged.get(number, ()):
                if area.min_col <= len(cells):
                    merged.append((area, cells[area.min_col - 1]))
            for area, first in merged:
                cells += [(EMPTY_CELL, EMPTY_CELL)] * (area.min_col - len(cells))
                cells[area.min_col - 1] = first
                if area.max_col > area.min_col and first[0].value is not None:
                    self.problems[number] = f"The cells {area.coord} are merged across columns."
            cells = self._counted(number, cells)
            for cell in [cells[index][0] for index in self.key_indexes if index < len(cells)]:
                if cell.value is not None and _adds_text(cell):
                    self.problems[number] = (
                        f"The cell {cell.coordinate} holds {cell.value!r:.60}, but its format "
                        f"{cell.number_format} shows more than that. Save the sheet as CSV to "
                        "import what is shown, or clear the format."
                    )
            yield [_text(*pair) for pair in cells]

    def _counted(self, number: int, cells: list[_Cell]) -> list[_Cell]:
        """Leave out what is hidden. People hide rows to leave them out, but also just to look."""
        is_hidden, columns = number in self.appearance.hidden_rows, self.appearance.hidden_columns
        if self.layout.hidden == "include" or not (is_hidden or columns):
            return cells
        shown = []
        for column, (cell, formula) in enumerate(cells, 1):
            if not is_hidden and column not in columns:
                shown.append((cell, formula))
            elif self.layout.hidden is None and cell.value is not None:
                what = f"Row {number}" if is_hidden else f"Column {get_column_letter(column)}"
                raise BadFile(
                    f"{what} is hidden or filtered out. Say whether hidden rows and columns "
                    "count, with --hidden skip or --hidden include."
                )
        return shown


class _Flawed(list[str]):
    """The cells of a row that cannot be taken as it stands."""

    problem = ""


class _Appearance:
    """What a sheet hides and merges. openpyxl tells that only if it keeps every cell in memory."""

    def __init__(self, sheet: "ReadOnlyWorksheet") -> None:
        self.hidden_rows: set[int] = set()
        self.hidden_columns: set[int] = set()
        self.merged: defaultdict[int, list[CellRange]] = defaultdict(list)
        """By their first rows."""
        row = 0
        with sheet._get_source() as source:
            for _, element in iterparse(source):
                tag, get = element.tag.rpartition("}")[2], element.attrib.get
                if tag == "mergeCell":
                    cells = CellRange(get("ref"))
                    self.merged[cells.min_row].append(cells)
                elif tag == "col" and _is_hidden(element.attrib, "width"):
                    last = min(int(get("max", 0)), _MOST_COLUMNS)
                    self.hidden_columns.update(range(int(get("min", 1)), last + 1))
                elif tag == "row":
                    row = int(float(get("r", row + 1)))
                    if _is_hidden(element.attrib, "ht"):
                        self.hidden_rows.add(row)
                    element.clear()


def _is_hidden(attributes: dict[str, str], size: str) -> bool:
    return attributes.get("hidden") in ("1", "true") or float(attributes.get(size, 1)) == 0


def _load(data: bytes, *, data_only: bool) -> openpyxl.Workbook:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs understate them, and rows would be cut off
    return book


def _sheet(book: openpyxl.Workbook, name: str | None) -> "ReadOnlyWorksheet":
    """Return the sheet with this name, or else the only visible one that holds anything."""
    if name is None:
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = [s for s in shown if any(v is not None for row in s.values for v in row)] or shown
    else:
        sheets = [sheet for sheet in book.worksheets if sheet.title == name]
    if len(sheets) != 1:
        raise BadFile(f"Its sheets are {book.sheetnames!r:.300}. Name one of them with --sheet.")
    return sheets[0]


def _adds_text(cell: ReadOnlyCell) -> bool:
    """Whether its format shows more than digits and their separators, as "C-"0000 does."""
    sections = re.sub(r"[_*].|\[(?!\$[^-]).*?]", "", cell.number_format).split(";")
    if isinstance(cell.value, str):
        return any("@" in each and each.strip() != "@" for each in sections)
    is_plain = re.fullmatch(r"general|@|[0#?,.]*", sections[0].strip(), re.IGNORECASE)
    return not (is_plain or cell.is_date)


def _text(cell: ReadOnlyCell, formula: ReadOnlyCell) -> str:
    """Return a cell's value as a CSV file would have it."""
    value = cell.value
    if value is None:
        if formula.data_type == "f" and cell.data_type == "n":
            raise BadFile(
                f"The formula in {formula.coordinate} has never been calculated. "
                "Open the workbook in a spreadsheet program, and save it."
            )
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        shows_time = re.search("[hs]", re.sub(r'\[.*?]|".*?"', "", cell.number_format.lower()))
        return str(value) if shows_time else str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if abs(value) >= 1e15:  # more digits than a spreadsheet keeps, so no use as a key
        return f"{Decimal(str(value)):E}"
    # A format such as 00000 is how a spreadsheet keeps the zeros of a postcode.
    digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
    return f"{value:.15g}".zfill(digits)
