"""What every format of file has in common, and the readers of JSON and Parquet."""

from collections.abc import Collection, Generator
from contextlib import closing
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..values import as_json, parse_json, plain
from .layout import BadFile, Layout, plain_name
from .storage import File

BLOCK_ROWS = 2000
MAX_DOCUMENT_BYTES = 100 << 20


class Record(NamedTuple):
    """A row as it was found, before `Format.values` has read it."""

    number: int
    """The line on which it starts, or its number among the rows. Both count from 1."""
    raw: Any


Records = Generator[Record, None, None]


class Format:
    """Reads the rows of one file. Its `str` names the format for people."""

    unit = "line"

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        self.file, self.layout, self.encoding = file, layout, encoding

    def __str__(self) -> str:
        raise NotImplementedError

    def records(self) -> Records:
        """Find the rows without reading them, so that a task passes quickly over others' shares."""
        raise NotImplementedError

    def values(self, raw: Any) -> dict[str, Any]:
        """Return a row's values by column. Raises ValueError for a bad row."""
        raise NotImplementedError

    def show(self, raw: Any) -> str:
        """Return a row as the file of rejects has it."""
        return as_json(raw)

    def share(self, index: int, count: int) -> Records:
        """Find the rows that fall to one of `count` tasks, which take blocks of rows in turn."""
        return (each for each in self.records() if each.number // BLOCK_ROWS % count == index)


class JSONLines(Format):
    """A JSON object on each line."""

    def __str__(self) -> str:
        return "JSON Lines"

    def records(self) -> Records:
        with closing(self.file.lines(self.encoding)) as lines:
            is_first = True
            for number, line in enumerate(lines, 1):
                if line := line.strip().lstrip("\ufeff"):
                    if is_first and (line == "{" or line.startswith("[")):
                        raise BadFile(
                            "It is one JSON document, and JSON Lines has an object on each line. "
                            "Pass --format json for an array, or convert it, as with jq -c."
                        )
                    is_first = False
                    yield Record(number, line)

    def values(self, raw: str) -> dict[str, Any]:
        return _object(parse_json(raw, "The line"), "The line")

    def show(self, raw: str) -> str:
        return raw


class JSONArray(Format):
    """One JSON array of objects, which is read whole."""

    unit = "item"

    def __str__(self) -> str:
        return "a JSON array"

    def records(self) -> Records:
        size = len(self.file.head(MAX_DOCUMENT_BYTES + 1))
        require_small(size, "A JSON array", "Convert it to JSON Lines, as with jq -c '.[]'.")
        text = "".join(self.file.lines(self.encoding)).lstrip("\ufeff")
        try:
            items = parse_json(text, "It")
        except ValueError as error:
            raise BadFile(str(error)) from None
        if not isinstance(items, list):
            raise BadFile("It is JSON, but not an array of rows.")
        yield from map(Record._make, enumerate(items, 1))

    def values(self, raw: Any) -> dict[str, Any]:
        return _object(raw, "The item")


class Parquet(Format):
    """A Parquet file, which is read a block of rows at a time."""

    unit = "row"

    def __str__(self) -> str:
        return "Parquet"

    def records(self) -> Records:
        return self.share(0, 1)

    def share(self, index: int, count: int) -> Records:
        with self.file.system.open_input_file(self.file.path) as stream:
            table = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            # Spark's default type for timestamps is in UTC, though it does not say so.
            in_utc = {c.path.split(".")[0] for c in table.schema if c.physical_type == "INT96"}
            start = 1
            for number, batch in enumerate(table.iter_batches(BLOCK_ROWS)):
                if number % count == index:
                    rows = rows_of(batch, self.layout, in_utc)
                    yield from map(Record._make, enumerate(rows, start))
                start += len(batch)

    def values(self, raw: dict[str, Any]) -> dict[str, Any]:
        return raw


def rows_of(
    batch: pa.RecordBatch, layout: Layout, in_utc: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Convert a batch's rows to JSON's values. A binary payload stays bytes."""

    def column(name: str) -> list[Any]:
        is_payload = plain_name(name) == plain_name(layout.payload or "payload")
        if is_payload and pa.types.is_binary(batch[name].type):
            return list(batch[name].to_pylist())
        return plain(batch[name], naive_is_utc=name in in_utc)

    names = batch.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(column, names), strict=True)]


def require_small(size: int, what: str, advice: str) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise BadFile(f"{what} may be up to {MAX_DOCUMENT_BYTES >> 20} MiB unpacked. {advice}")


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object.")
    return value
