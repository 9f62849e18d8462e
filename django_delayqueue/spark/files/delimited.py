"""CSV with any delimiter. Spark's reader silently repairs bad rows, and has no line numbers."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...core import conf
from .formats import Format, parse_json
from .header import DELIMITERS, find_header, has_width, row_reader
from .layout import BadFile, Layout, Record, plain_name
from .storage import File, require_decoded


class Delimited(Format):
    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        super().__init__(file, layout, encoding)
        csv.field_size_limit(max(csv.field_size_limit(), conf.options().MAX_PAYLOAD_BYTES))
        self.header = find_header(file, layout, encoding)
        self.names = self.header.names
        self.json_columns = {plain_name(name) for name in layout.json_columns}
        for name in self.names:
            if name and self.names.count(name) > 1:
                raise BadFile(f"Line {self.header.line} has two columns named {name!r}.")
        for name in sorted(self.json_columns - set(self.names)):
            raise BadFile(f"--json-columns names {name!r}, which is not among {self.names}.")

    def __str__(self) -> str:
        line, delimiter = self.header.line, self.header.delimiter
        return f"CSV in {self.encoding} with {DELIMITERS[delimiter]}, its header on line {line}"

    def records(self) -> Iterator[Record]:
        above = self.header.last_line
        with self.file.text(self.encoding) as text:
            rows, line = row_reader(islice(text, above, None), self.header.delimiter), above + 1
            try:
                for cells in rows:
                    if "".join(cells).strip():
                        yield Record(line, cells)
                    line = above + rows.line_num + 1
            except csv.Error as error:
                raise BadFile(
                    f"The row on line {line} has a quote that is not closed where its cell ends, "
                    f"or a cell that is too large ({error}). Inside quotes, write a quote twice."
                ) from None

    def values(self, raw: list[str]) -> dict[str, Any]:
        require_decoded("".join(raw))
        width = len(self.names)
        if not has_width(raw, width):
            raise ValueError(f"The row has {len(raw)} cells, and the header has {width}.")
        values = {}
        for name, cell in zip(self.names, raw, strict=False):
            cell = unicodedata.normalize("NFC", cell.strip())
            if name:
                values[name] = self._value(name, cell) if cell else None
            elif cell:
                raise ValueError(f"The cell {cell!r:.60} is in a column that has no name.")
        if all(isinstance(cell, str) and plain_name(cell) == name for name, cell in values.items()):
            raise ValueError("The row repeats the header.")
        return values

    def _value(self, name: str, cell: str) -> Any:
        """Text, so that 007 stays 007, unless it is a JSON object or array or is said to be."""
        if name in (self.whole_payload, plain_name(self.layout.key)):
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
        line = io.StringIO()
        csv.writer(line, delimiter=self.header.delimiter).writerow(raw)
        return line.getvalue().removesuffix("\r\n")
