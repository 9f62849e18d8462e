"""A data source that gives each row of some files as a checked message, or as a problem."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition

from ...dialects.rows import STATEMENT_BYTES
from ...lifecycle.attempts import storable
from ...lifecycle.rows import build_rows
from ...storage.store import Store
from ..project import Project
from .delimited import Delimited
from .formats import BLOCK_ROWS, Format, JSONLines, Parquet
from .layout import BadFile, Layout, Record
from .messages import to_offer
from .storage import File

FORMATS: dict[str, type[Format]] = {"csv": Delimited, "jsonl": JSONLines, "parquet": Parquet}
BYTES_PER_TASK = 8 << 20
MOST_TASKS_PER_FILE = 8
UNREADABLE = (BadFile, OSError, UnicodeError, pa.ArrowException)

_COLUMNS = {
    "file": ("int", pa.int32()),
    "place": ("long", pa.int64()),
    "key": ("string", pa.string()),
    "payload": ("binary", pa.binary()),
    "due_ms": ("long", pa.int64()),
    "priority": ("int", pa.int32()),
    "group": ("string", pa.string()),
    "problem": ("string", pa.string()),
    "is_fatal": ("boolean", pa.bool_()),
    "row": ("string", pa.string()),
}
_SCHEMA = pa.schema([(name, kind) for name, (_, kind) in _COLUMNS.items()])


def open_file(file: File, layout: Layout, *, whole: bool) -> Format:
    """Without `whole`, look at nothing but the start."""
    head = file.head(4096)
    if layout.format == "parquet" or (layout.format is None and head.startswith(b"PAR1")):
        return Parquet(file, layout, "")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BadFile("It is a workbook or a zip archive. Save it as CSV, or unpack it.")
    encoding = layout.encoding or file.encoding(whole=whole)
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if not start and len(head) < 4096:
        raise BadFile("It is empty.")
    is_json = start.startswith("{") or re.search(r"\.(nd)?jsonl?(\.\w+)?$", file.path.lower())
    return FORMATS[layout.format or ("jsonl" if is_json else "csv")](file, layout, encoding)


class FileSource(DataSource):
    project: ClassVar[Project]
    files: ClassVar[list[File]]
    layout: ClassVar[Layout]

    @classmethod
    def name(cls) -> str:
        return "delayqueue_files"

    def schema(self) -> str:
        return ", ".join(f"`{name}` {kind}" for name, (kind, _) in _COLUMNS.items())

    def reader(self, schema: Any) -> "FileReader":
        return FileReader(self.project, self.options["queue"], self.files, self.layout)


class FileReader(DataSourceReader):
    def __init__(self, project: Project, queue: str, files: list[File], layout: Layout) -> None:
        self.project, self.queue, self.files, self.layout = project, queue, files, layout

    def partitions(self) -> Sequence[InputPartition]:
        # Only a reader that starts at the top knows where a row of CSV begins. So each of a
        # file's tasks skims all of it, and does the costly work on its own share.
        counts = [min(math.ceil(f.size / BYTES_PER_TASK), MOST_TASKS_PER_FILE) for f in self.files]
        return [
            InputPartition((number, index, count))
            for number, count in enumerate(counts)
            for index in range(count)
        ]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        rows = self._rows(*partition.value)
        while part := list(_up_to_a_batch(rows)):
            yield pa.record_batch(list(zip(*part, strict=True)), schema=_SCHEMA)

    def _rows(self, number: int, index: int, count: int) -> Iterator[tuple[Any, ...]]:
        store = self.project.store(self.queue)
        try:
            table = open_file(self.files[number], self.layout, whole=True)
            for record in table.share(index, count):
                yield number, record.place, *self._check(store, table, record)
        except UNREADABLE as error:
            yield number, 0, *_problem(error), True, ""

    def _check(self, store: Store, table: Format, record: Record) -> tuple[Any, ...]:
        shown = table.show(record.raw).encode(errors="backslashreplace").decode()
        try:
            values = table.file.partition | table.values(record.raw)
            offer = to_offer(values, self.layout, store.queue)
            [row] = build_rows(store, [offer])
        except ValueError as error:
            return *_problem(error), isinstance(error, BadFile), shown
        due_ms = row.scheduledAt if offer.at else None
        return row.pKey, row.payload, due_ms, row.priority, row.group, None, False, shown


def _problem(error: Exception) -> tuple[Any, ...]:
    return None, None, None, None, None, storable(str(error), 1000)


def _up_to_a_batch(rows: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    size = 0
    for row in islice(rows, BLOCK_ROWS):
        yield row
        if (size := size + len(row[-1])) > STATEMENT_BYTES:
            return
