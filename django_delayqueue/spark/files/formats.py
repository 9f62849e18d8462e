"""JSON Lines and Parquet, and what every format has in common."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..values import plain
from .layout import BadFile, Layout, Record, plain_name
from .storage import File, require_decoded

BLOCK_ROWS = 2000


class Format:
    """`records` only finds the rows, so that a task can pass quickly over other tasks' shares."""

    unit = "line"

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        self.file, self.layout, self.encoding = file, layout, encoding
        self.whole_payload = plain_name(layout.payload or "payload")

    def __str__(self) -> str:
        raise NotImplementedError

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def values(self, raw: Any) -> dict[str, Any]:
        """By column. Raises ValueError for a bad row."""
        raise NotImplementedError

    def show(self, raw: Any) -> str:
        """The row as the file of rejects has it."""
        raise NotImplementedError

    def share(self, index: int, count: int) -> Iterator[Record]:
        return (each for each in self.records() if each.place // BLOCK_ROWS % count == index)


class JSONLines(Format):
    def __str__(self) -> str:
        return f"JSON Lines in {self.encoding}"

    def records(self) -> Iterator[Record]:
        with self.file.text(self.encoding) as lines:
            is_first = True
            for number, line in enumerate(lines, 1):
                if line := line.strip().lstrip("\ufeff"):
                    if is_first and (line == "{" or line.startswith("[")):
                        raise BadFile(
                            "It is one JSON document, and JSON Lines has an object on each line. "
                            "Convert it, as with jq -c '.[]'."
                        )
                    is_first = False
                    yield Record(number, line)

    def values(self, raw: str) -> dict[str, Any]:
        require_decoded(raw)
        values = parse_json(raw, "The line")
        if not isinstance(values, dict):
            raise ValueError("The line is not a JSON object.")
        return values

    def show(self, raw: str) -> str:
        return raw


class Parquet(Format):
    unit = "row"

    def __str__(self) -> str:
        return "Parquet"

    def records(self) -> Iterator[Record]:
        return self.share(0, 1)

    def share(self, index: int, count: int) -> Iterator[Record]:
        with self.file.system.open_input_file(self.file.path) as stream:
            table = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            # Spark's default type for timestamps is in UTC, though it does not say so.
            in_utc = {c.path.split(".")[0] for c in table.schema if c.physical_type == "INT96"}
            start = 1
            for number, batch in enumerate(table.iter_batches(BLOCK_ROWS)):
                if number % count == index:
                    names = batch.schema.names
                    columns = [self._column(batch[name], name, name in in_utc) for name in names]
                    for place, row in enumerate(zip(*columns, strict=True), start):
                        yield Record(place, dict(zip(names, row, strict=True)))
                start += len(batch)

    def _column(self, column: pa.Array, name: str, in_utc: bool) -> list[Any]:
        if plain_name(name) == self.whole_payload and pa.types.is_binary(column.type):
            return list(column.to_pylist())
        return plain(column, naive_is_utc=in_utc)

    def values(self, raw: dict[str, Any]) -> dict[str, Any]:
        return raw

    def show(self, raw: dict[str, Any]) -> str:
        return json.dumps(raw, ensure_ascii=False, default=repr)


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{what} is nested too deep.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not JSON: {error.msg} at character {error.pos + 1}.") from None
