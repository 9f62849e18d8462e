"""Telling the header of a CSV file from the titles above it and the rows below."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .layout import TIME_COLUMNS, BadFile, Layout, plain_name
from .storage import BLOCK, File

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_WITHIN = 50


class Header(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    names: list[str]


def row_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def find_header(file: File, layout: Layout, encoding: str) -> Header:
    """Of the first rows that name the key's column, the one that names most of the others."""
    with file.text(encoding) as text:
        lines = list(islice(io.StringIO(text.read(BLOCK), newline=""), HEADER_WITHIN))
    key = plain_name(layout.key)
    flagged = (layout.at, layout.priority, layout.payload, *layout.json_columns)
    others = {*TIME_COLUMNS, *[plain_name(name) for name in flagged if name]}

    def fit(row: Header) -> tuple[bool, int]:
        return key in row.names, len(others.intersection(row.names))

    rows = list(_readings(lines))
    best = max(rows, key=lambda row: (fit(row), len(row.names)), default=None)
    if best is None or key not in best.names:
        found = f" Line {best.line} has {best.names!r:.300}." if best else ""
        raise BadFile(f"No header has a column {key!r}.{found} Name the keys' with --key.")
    # A row of data may hold the column's name too, and more cells than it should.
    first, *later = [
        row
        for row in rows
        if (fit(row), row.delimiter) == (fit(best), best.delimiter)
        and len(row.names) >= min(len(best.names), 3)
    ]
    for row in later:
        # As a row of data, its key would be the very name of the column.
        if row.names.index(key) == first.names.index(key) and row.names != first.names:
            raise BadFile(
                f"Either line {first.line} or line {row.line} may be the header. "
                "Name another of its columns, as with --at, or remove the title."
            )
    return first


def _readings(lines: list[str]) -> Iterator[Header]:
    """The row that starts on each line, by each delimiter. A quoted name may hold a line break."""
    for index in range(len(lines)):
        for delimiter in DELIMITERS:
            with suppress(csv.Error):
                rows = row_reader(lines[index:], delimiter)
                names = [plain_name(cell) for cell in next(rows)]
                while names and not names[-1]:
                    names.pop()
                yield Header(index + 1, index + rows.line_num, delimiter, names)
