"""Where the rows of an import come from, and what their first few say about the columns."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count, islice
from typing import Any, ClassVar

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from ..files import storage
from ..files.delimited import Delimited
from ..files.formats import Format, JSONArray, JSONLines, Parquet, rows_of
from ..files.layout import TIME_COLUMNS, BadFile, Layout, plain_name, typed_name
from ..files.storage import UNREADABLE, File, naming
from ..files.workbook import Workbook
from ..options import PipelineError
from ..sessions import install, map_batches
from ..values import as_json
from .checker import SCHEMA, Checked, Checker, batches, problem_of

_HEAD = 4096
_BINARY: dict[str, tuple[type[Format], bytes]] = {
    "parquet": (Parquet, b"PAR1"),
    "xlsx": (Workbook, b"PK\x03\x04"),
}
_TEXT: dict[str, type[Format]] = {"csv": Delimited, "json": JSONArray, "jsonl": JSONLines}
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf")

BYTES_PER_TASK = 8 << 20
MOST_TASKS_PER_FILE = 8

SAMPLE_ROWS = 100


class Input:
    """Files or a table. Its `layout` is the given one, with the defaults that `sample` shows."""

    unit = "row"
    paths: Sequence[str] = ()

    def __init__(self, name: str, sample: list[dict[str, Any]], layout: Layout) -> None:
        self.name, self.sample = name, sample
        self.layout = _with_defaults(layout, name, [*dict.fromkeys(chain.from_iterable(sample))])

    def rows(self, spark: SparkSession, checker: Checker) -> DataFrame:
        """Return every row, checked, with the columns of `Checked`."""
        raise NotImplementedError

    def part(self, file: int) -> str:
        """Name a file, or a partition of a table."""
        raise NotImplementedError

    def as_typed(self, column: str) -> str:
        """Spell a column's name as the header does."""
        return column

    def where(self, file: int, number: int) -> str:
        """Say where a row is, as in "rows.csv, line 7". The number 0 stands for the whole file."""
        return f"{self.part(file)}, {self.unit} {number}" if number else self.part(file)


class Files(Input):
    """The files at some paths. The first is opened at once, to find mistakes before Spark runs."""

    def __init__(self, paths: Sequence[str], layout: Layout) -> None:
        found: dict[str, File] = {}
        for path in paths:
            with naming(path):
                found |= {file.path: file for file in storage.find(path)}
        self.paths, self.files, sample = list(found), list(found.values()), []
        with naming(self.paths[0]):
            self.first = open_file(self.files[0], layout)
            with closing(self.first.records()) as records:
                for record in islice(records, SAMPLE_ROWS):
                    with suppress(ValueError):
                        sample.append(values_of(self.first, record.raw))
        self.unit = self.first.unit
        super().__init__(self.paths[0], sample, layout)

    def __str__(self) -> str:
        more = f", and {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
        return f"{self.name} as {self.first}{more}"

    def rows(self, spark: SparkSession, checker: Checker) -> DataFrame:
        install(spark, FileSource, files=self.files, checker=checker)
        return spark.read.format(FileSource.name()).load()

    def part(self, file: int) -> str:
        return self.paths[file]

    def as_typed(self, column: str) -> str:
        cells = self.first.header.cells if isinstance(self.first, Delimited) else []
        return next((typed_name(c) for c in cells if plain_name(c) == plain_name(column)), column)


class Table(Input):
    """Any table of the session's catalog. Its partitions stand in for files."""

    def __init__(self, spark: SparkSession, name: str, layout: Layout, *, keys_only: bool) -> None:
        table = spark.table(name)
        columns = table.columns
        layout = _with_time_of_day(layout, columns)
        _require_named(layout, name, columns)
        if keys_only or layout.columns or layout.payload:  # the rest need not be read
            needed = {*TIME_COLUMNS, *[name for name, _ in layout.named]}
            columns = [column for column in columns if plain_name(column) in needed]
        # By number, because PySpark takes a dot in a name for a field of a struct.
        numbered = table.toDF(*[f"c{number}" for number in range(len(table.columns))])
        self.table = numbered.select(*[f"c{table.columns.index(column)}" for column in columns])
        self.columns = columns
        first = self.table.limit(SAMPLE_ROWS).toArrow().rename_columns(columns).to_batches()
        super().__init__(name, [row for batch in first for row in rows_of(batch, layout)], layout)

    def __str__(self) -> str:
        return f"the table {self.name}"

    def rows(self, spark: SparkSession, checker: Checker) -> DataFrame:
        columns, settled = self.columns, checker.with_order_of(row.copy for row in self.sample)

        def check(given: Iterator[pa.RecordBatch]) -> Iterator[Checked]:
            store, numbers, task = checker.store(), count(1), TaskContext.get()
            for batch in given:
                for row in rows_of(batch.rename_columns(columns), checker.layout):
                    at = Checked(task.partitionId() if task else 0, next(numbers), as_json(row))
                    yield checker.check(store, at, row.copy, lambda: settled)

        return map_batches(self.table, lambda given: batches(check(given)), SCHEMA)

    def part(self, file: int) -> str:
        return f"{self.name}, partition {file}"


def _with_defaults(layout: Layout, source: str, names: list[str]) -> Layout:
    """Fill in the columns of the time and of the whole payload, where no flag names them."""
    layout = _with_time_of_day(layout, names)
    _require_named(layout, source, names)
    plain = [plain_name(name) for name in names]
    if not (layout.at or layout.all_at):
        found = [names[plain.index(name)] for name in TIME_COLUMNS if name in plain]
        layout = replace(layout, at=next(map(typed_name, found), None))
    rest = set(plain) - layout.outside_payload - set(layout.key_columns)
    if rest == {"payload"} and not (layout.payload or layout.columns or layout.rename):
        layout = replace(layout, payload="payload")
    return layout


def _with_time_of_day(layout: Layout, names: list[str]) -> Layout:
    """Split `--at date,time`, unless one column has that very name."""
    if not layout.at or "," not in layout.at or plain_name(layout.at) in map(plain_name, names):
        return layout
    day, _, time_of_day = map(str.strip, layout.at.partition(","))
    return replace(layout, at=day, time_of_day=time_of_day)


def _require_named(layout: Layout, source: str, names: list[str]) -> None:
    plain = [plain_name(name) for name in names]
    for column, flag in layout.named:
        if names and column not in plain:
            raise PipelineError(
                f"{source} has no column {column!r}, only {names!r:.300}. "
                f"Name the right one with {flag}."
            )


class FileSource(DataSource):
    """A format that reads files, and checks each of their rows."""

    files: ClassVar[list[File]]
    checker: ClassVar[Checker]

    @classmethod
    def name(cls) -> str:
        return "delayqueue_files"

    def schema(self) -> str:
        return SCHEMA

    def reader(self, schema: StructType) -> "FileReader":
        return FileReader(self.files, self.checker)


class FileReader(DataSourceReader):
    """The reader of `FileSource`. A partition is one share of the rows of one file."""

    def __init__(self, files: list[File], checker: Checker) -> None:
        self.files, self.checker = files, checker

    def partitions(self) -> Sequence[InputPartition]:
        # Only a reader that starts at the top knows where a row of CSV begins. So each of a
        # file's tasks skims all of it, and does the costly work on its own share.
        counts = [min(math.ceil(f.size / BYTES_PER_TASK), MOST_TASKS_PER_FILE) for f in self.files]
        return [
            InputPartition((file, index, max(count, 1)))
            for file, count in enumerate(counts)
            for index in range(max(count, 1))
        ]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return batches(self._rows(*partition.value))

    def _rows(self, file: int, index: int, count: int) -> Iterator[Checked]:
        store = self.checker.store()
        try:
            table = open_file(self.files[file], self.checker.layout)
            everything = (partial(values_of, table, raw) for _, raw in table.records())
            settled = cache(partial(self.checker.with_order_of, everything))
            for number, raw in table.share(index, count):
                shown = table.show(raw).encode(errors="backslashreplace").decode()
                at = Checked(file, number, shown)
                yield self.checker.check(store, at, partial(values_of, table, raw), settled)
        except UNREADABLE as error:
            yield Checked(file, 0, "", problem=problem_of(error), is_fatal=True)


def values_of(table: Format, raw: Any) -> dict[str, Any]:
    """Return a row's values by column, with those that the names of its folders give."""
    return table.file.partition | table.values(raw)


def open_file(file: File, layout: Layout) -> Format:
    """Open a file in the format that the flags name, or else that its first bytes show."""
    head = file.head(_HEAD)
    for name, (kind, magic) in _BINARY.items():
        if layout.format == name or (layout.format is None and head.startswith(magic)):
            return kind(file, layout, "")
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadFile("It is an .xls workbook, or has a password. Save it as CSV, or as .xlsx.")
    if head.startswith(_COMPRESSED):
        raise BadFile("It is compressed. Unpack it, or name it .gz, .bz2 or .zst if it is one.")
    encoding = file.encoding(layout.encoding)
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    if not start and len(head) < _HEAD:
        raise BadFile("It is empty.")
    return _TEXT[layout.format or _text_format(file, start)](file, layout, encoding)


def _text_format(file: File, start: str) -> str:
    if re.match(r"\[\s*[{\]]", start):
        return "json"
    is_json = start.startswith("{") or re.search(r"\.(nd)?jsonl?(\.\w+)?$", file.path.lower())
    return "jsonl" if is_json else "csv"
