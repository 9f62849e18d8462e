"""Reading CSV with any delimiter, and telling its header from the titles above it.

Spark's own reader silently repairs bad rows, and has no line numbers.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import conf
from ..values import parse_json
from .formats import Format, Record, Records
from .layout import BadFile, Layout, plain_name, typed_name
from .storage import BLOCK, File

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_WITHIN = 50

_is_value = re.compile(r"^\W?\d|@").search


class Header(NamedTuple):
    """A row that may be the header, read with one delimiter."""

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


class Delimited(Format):
    """A CSV file. Creating one finds its header and its delimiter."""

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        super().__init__(file, layout, encoding)
        csv.field_size_limit(max(csv.field_size_limit(), conf.options().MAX_PAYLOAD_BYTES))
        with closing(self.lines(BLOCK)) as lines:
            self.header = _find_header(lines, layout)
        self.names = self.header.names
        self.fields = [*map(typed_name, self.header.cells)] if layout.keep_names else self.names
        # pandas and R put their row numbers first, in columns with no name.
        self.index_columns = len(list(takewhile(lambda name: not name, self.names)))
        self.text_columns = {plain_name(layout.payload or "payload"), plain_name(layout.key)}
        self.json_columns = {plain_name(name) for name in layout.json_columns}
        for name in self.names:
            if name and self.names.count(name) > 1:
                raise BadFile(f"The header has two columns named {name!r}.")
        for name in sorted(self.json_columns - set(self.names)):
            raise BadFile(f"--json-columns names {name!r}, which is not among {self.names}.")

    def __str__(self) -> str:
        return f"CSV with {DELIMITERS[self.header.delimiter]}, {self.heading()}"

    def heading(self) -> str:
        index = ", less its unnamed first column" if self.index_columns else ""
        return f"its header on {self.unit} {self.header.line}{index}"

    def lines(self, most_characters: int | None = None) -> Generator[str, None, None]:
        with closing(self.file.lines(self.encoding, most_characters)) as lines:
            yield from _with_doubled_quotes(lines) if self.layout.backslash_escapes else lines

    def records(self) -> Records:
        above = self.header.last_line
        with closing(self.lines()) as lines:
            rows, line = _row_reader(islice(lines, above, None), self.header.delimiter), above + 1
            try:
                for cells in rows:
                    if "".join(cells).strip():
                        yield Record(line, cells)
                    line = above + rows.line_num + 1
            except csv.Error as error:
                raise BadFile(
                    f"The row on line {line} has a quote that is not closed where its cell ends, "
                    f"or a cell that is too large ({error}). Inside quotes, write a quote twice. "
                    'If the file has \\" for one, as Spark writes it, pass --backslash-escapes.'
                ) from None

    def values(self, raw: list[str]) -> dict[str, Any]:
        width = len(self.names)
        if not _has_width(raw, width):
            raise ValueError(f"The header has {width} cells, and the row has {len(raw)}.")
        values = {}
        cells = zip(self.names, self.fields, raw, strict=False)
        for name, field, cell in islice(cells, self.index_columns, None):
            cell = unicodedata.normalize("NFC", cell.strip())
            if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2:
                cell = cell[2:-1]  # how an export makes a spreadsheet show 0007 with its zeros
            if name:
                values[field] = self._value(name, cell) if cell else None
            elif cell:
                raise ValueError(f"The cell {cell!r:.60} is in a column that has no name.")
        if all(isinstance(v, str) and plain_name(v) == plain_name(n) for n, v in values.items()):
            raise ValueError("The row repeats the header.")
        return values

    def _value(self, name: str, cell: str) -> Any:
        """Keep a cell as text, so that 007 stays 007, unless it is or is said to be JSON."""
        if name in self.text_columns:
            return cell
        if name in self.json_columns:
            literal = cell.lower() if cell in ("TRUE", "FALSE", "True", "False") else cell
            return parse_json(literal, f"The {name} {cell!r:.60}")
        if cell[0] in "{[":
            try:
                return parse_json(cell, f"The {name} {cell!r:.60}")
            except ValueError:
                if cell.startswith(('{"', '["', '[{"')):
                    raise
        return cell

    def show(self, raw: list[str]) -> str:
        return as_line(raw, delimiter=self.header.delimiter)


def as_line(cells: Iterable[str], **dialect: Any) -> str:
    line = io.StringIO()
    csv.writer(line, **dialect).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Turn backslash escapes into doubled quotes.

    Python's `escapechar` would also swallow the backslashes outside quotes, as in C:\\Users.
    """
    is_quoted = False

    def unescaped(found: re.Match[str]) -> str:
        nonlocal is_quoted
        is_quoted ^= found[0] == '"'
        return {'\\"': '""', "\\\\": "\\"}.get(found[0], '"') if is_quoted else found[0]

    return (re.sub(r'\\[\\"]|"', unescaped, line) for line in lines)


def _find_header(text: Iterable[str], layout: Layout) -> Header:
    """Find the row, among the first few, that names the columns of the key."""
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


def _row_reader(lines: Iterable[str], delimiter: str) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _choose(candidates: list[Header]) -> Header:
    """Take the first, unless it is plainly a title. Titles and data may name the key too."""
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
    """Read the row that starts on a line by each delimiter. A name may hold a line break."""
    for delimiter in DELIMITERS:
        rows = _row_reader(lines[start:], delimiter)
        with suppress(csv.Error, StopIteration):
            cells = next(rows)
            names = [plain_name(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            last_line, below = start + rows.line_num, _below(rows, start, len(names))
            yield Header(start + 1, last_line, delimiter, names, cells[: len(names)], *below)


def _below(rows: "Reader", above: int, width: int) -> tuple[int, set[int]]:
    """Return the `support` and `continued` of a header, from the rows below it."""
    support, continued, end = 0, set[int](), above + rows.line_num
    with suppress(csv.Error):
        for cells in rows:
            first, end = end + 1, above + rows.line_num
            continued.update(range(first + 1, end + 1))
            if "".join(cells).strip():
                support += 1 if _has_width(cells, width) else -1
    return support, continued


def _has_width(cells: list[str], width: int) -> bool:
    """Whether a row has so many cells. Empty ones beyond, which spreadsheets add, do not count."""
    return len(cells) >= width and not "".join(cells[width:]).strip()
