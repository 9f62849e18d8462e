"""A sheet of an .xlsx file, read as the CSV that would be saved from it."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Generator
from datetime import datetime
from decimal import Decimal
from typing import Any

import openpyxl

from .delimited import Delimited, as_line
from .formats import MAX_DOCUMENT_BYTES, require_small
from .layout import BadFile, Layout
from .storage import File

# What openpyxl lets through from a damaged file. An error in XML is a SyntaxError.
_DAMAGE = (LookupError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


class Workbook(Delimited):
    unit = "row"

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        data = file.head(MAX_DOCUMENT_BYTES + 1)
        require_small(len(data), "A workbook", "Save it as CSV.")
        try:
            size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
            require_small(size, "A workbook", "Save it as CSV.")
            self.sheet = _sheet(_load(data, data_only=True), layout.sheet)
            self.formulas = _load(data, data_only=False)[self.sheet.title]
        except BadFile:
            raise
        except _DAMAGE as error:
            raise BadFile(
                f"It is a zip archive, but no readable .xlsx workbook ({error}). "
                "Save it as CSV, or unpack it."
            ) from None
        super().__init__(file, layout, encoding)

    def __str__(self) -> str:
        return f"a workbook's sheet {self.sheet.title!r}, {self.heading()}"

    def lines(self, most_characters: int | None = None) -> Generator[str, None, None]:
        """One for each row, whatever line breaks its cells have."""
        width = 0
        try:
            for row, formulas in zip(self.sheet.rows, self.formulas.rows, strict=True):
                cells = list(map(_text, row, formulas))
                width = max(width, len(cells))
                yield as_line(cells + [""] * (width - len(cells)), quoting=csv.QUOTE_ALL)
        except BadFile:
            raise
        except _DAMAGE as error:
            raise BadFile(f"The sheet {self.sheet.title!r} is damaged: {error}.") from None


def _load(data: bytes, *, data_only: bool) -> Any:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs understate them, and rows would be cut off
    return book


def _sheet(book: Any, name: str | None) -> Any:
    if name is None:
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = [s for s in shown if any(v is not None for row in s.values for v in row)] or shown
    else:
        sheets = [sheet for sheet in book.worksheets if sheet.title == name]
    if len(sheets) != 1:
        raise BadFile(f"Its sheets are {book.sheetnames!r:.300}. Name one of them with --sheet.")
    return sheets[0]


def _text(cell: Any, formula: Any) -> str:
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
