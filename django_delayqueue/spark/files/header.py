"""Telling the header of a CSV file from the titles above it and the rows below."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .layout import BadFile, Layout, plain_name

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_WITHIN = 50

_is_value = re.compile(r"^\W?\d|@").search


class Header(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    names: list[str]
    cells: list[str]
    """The names as they were typed."""
    support: int
    """How many more of the rows below have its width than do not."""
    continued: set[int]
    """The lines below that go on with a quoted cell, and so start no row."""


def row_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def find_header(text: Iterable[str], layout: Layout) -> Header:
    above = (layout.header_line or 1) - 1
    lines = list(islice(text, above + HEADER_WITHIN))
    starts = range(above, above + 1 if layout.header_line else len(lines))
    readings = [list(_readings(lines, start)) for start in starts]
    keys = layout.key_columns
    keyed = [[row for row in line if {*keys} <= {*row.names}] for line in readings]
    if not any(keyed):
        widest = _widest([row for line in readings for row in line]) if any(readings) else None
        found = f" Line {widest.line} has {widest.names!r:.300}." if widest else ""
        wanted = " and ".join(f"a column {key!r}" for key in keys)
        raise BadFile(f"No header has {wanted}.{found} Name the keys' with {layout.named[0][1]}.")
    candidates = [_widest(line) for line in keyed if line]
    flagged = {name for name, _ in layout.named}
    return _choose([row for row in candidates if flagged <= set(row.names)] or candidates)


def _choose(candidates: list[Header]) -> Header:
    """The first, unless it is plainly a title. A title and a row of data may name the key too."""
    chosen, *later = candidates
    for row in later:
        is_other_row = row.line not in chosen.continued and row.names != chosen.names
        if is_other_row and row.support > 0 and not any(map(_is_value, row.names)):
            if chosen.support >= 0 and len(row.names) <= len(chosen.names):
                raise BadFile(
                    f"Either line {chosen.line} or line {row.line} may be the header. "
                    "Say which with --header-line."
                )
            chosen = row
    return chosen


def _widest(rows: list[Header]) -> Header:
    return max(rows, key=lambda row: len(row.names))


def _readings(lines: list[str], start: int) -> Iterator[Header]:
    """The row that starts on a line, by each delimiter. A quoted name may hold a line break."""
    for delimiter in DELIMITERS:
        rows = row_reader(lines[start:], delimiter)
        with suppress(csv.Error, StopIteration):
            cells = next(rows)
            names = [plain_name(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            last_line, below = start + rows.line_num, _below(rows, start, len(names))
            yield Header(start + 1, last_line, delimiter, names, cells[: len(names)], *below)


def _below(rows: Any, above: int, width: int) -> tuple[int, set[int]]:
    support, continued, end = 0, set[int](), above + rows.line_num
    with suppress(csv.Error):
        for cells in rows:
            first, end = end + 1, above + rows.line_num
            continued.update(range(first + 1, end + 1))
            if "".join(cells).strip():
                support += 1 if has_width(cells, width) else -1
    return support, continued


def has_width(cells: list[str], width: int) -> bool:
    """Empty cells beyond it do not count, since spreadsheets add them."""
    return len(cells) >= width and not "".join(cells[width:]).strip()
