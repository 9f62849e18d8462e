"""From files to a queue: check every row, and only then write any."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from .. import dialects
from ..core import validation
from ..storage.store import Store, require_extended
from .errors import PipelineError
from .files import storage
from .files.formats import Format
from .files.layout import Layout, plain_name
from .files.messages import default_columns
from .files.source import UNREADABLE, FileSource, open_file
from .history import kept
from .sessions import install

SAMPLE_ROWS = 100
PROBLEMS_SHOWN = 10


class Imported(NamedTuple):
    messages: int
    rejected: int
    repeated: int


class Import:
    """Creating one reads the start of the first file, to find mistakes before Spark starts."""

    def __init__(
        self, path: str, queue: str, layout: Layout, *, rejects: str | None = None
    ) -> None:
        self.queue, self.rejects = validation.name(queue), rejects
        if layout.group:
            require_extended(Store.of(self.queue).model, "--group gives each message a group")
        with _naming(path):
            self.files = storage.find(path)
        if rejects:
            with _naming(rejects):
                target = storage.locate(rejects)[1]
            if any(file.path == target for file in self.files):
                raise PipelineError("--rejects names a file that is being imported.")
        with _naming(self.files[0].path):
            self.table = open_file(self.files[0], layout, whole=False)
            self.layout = _with_defaults(layout, self.table)

    def describe(self) -> str:
        at, tz = self.layout.at, self.layout.tz
        due = f"Times come from {at!r}, in {tz} unless they say otherwise."
        if at is None:
            due = "No column of times was named with --at, so every message is due at once."
        more = f", and {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
        return f"Reading {self.files[0].path} as {self.table}{more}. {due}"

    def run(
        self,
        spark: SparkSession,
        report: Callable[[str], None],
        *,
        dry_run: bool = False,
        can_update: bool = True,
        connections: int = 4,
    ) -> Imported:
        install(spark, FileSource, files=self.files, layout=self.layout)
        read = spark.read.format(FileSource.name()).load(queue=self.queue)
        report("Checking every row")
        with kept(_with_repeats(read, self.table.unit)) as rows:
            is_bad = rows.problem.isNotNull()
            is_new = ~is_bad & ~rows.is_repeat
            [(total, good, bad, fatal)] = rows.agg(
                F.count("*"), F.count_if(is_new), F.count_if(is_bad), F.count_if(rows.is_fatal)
            ).collect()
            if fatal:
                raise self._refusal(rows.where(rows.is_fatal), 1, "")
            if bad and not self.rejects:
                advice = f" {bad:,} of {total:,} rows are bad: mend them, or pass --rejects PATH."
                raise self._refusal(rows.where(is_bad), PROBLEMS_SHOWN, advice)
            if self.rejects:
                self._write_rejects(rows.where(is_bad), self.rejects)
            if good and not dry_run:
                report(f"Offering {good:,} messages")
                self._offer(rows.where(is_new), can_update, connections)
        return Imported(good, bad, total - good - bad)

    def _offer(self, rows: DataFrame, can_update: bool, connections: int) -> None:
        if dialects.server(Store.of(self.queue).connection).single_writer:
            connections = 1
        due = F.timestamp_millis("due_ms").alias("scheduled_at")
        if self.layout.group:
            # One task writes all of a group, in the order of the files.
            shared = rows.repartition(connections, F.coalesce("group", "key"))
            in_order = shared.sortWithinPartitions("file", "place")
            messages = in_order.select("key", "payload", due, "priority", "group")
        else:
            messages = rows.select("key", "payload", due, "priority").coalesce(connections)
        writer = messages.write.format("delayqueue").mode("append")
        writer.save(queue=self.queue, can_update=can_update)

    def _refusal(self, rows: DataFrame, most: int, advice: str) -> PipelineError:
        lines = [
            f"{self.files[file].path}{f', {self.table.unit} {place}' if place else ''}: {problem}"
            for file, place, problem, _ in _in_order(rows).limit(most).collect()
        ]
        return PipelineError("\n".join([f"Nothing was imported.{advice}", *lines]))

    def _write_rejects(self, rows: DataFrame, path: str) -> None:
        with _naming(path):
            system, inner = storage.locate(path)
            stream = system.open_output_stream(inner)
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            writer = csv.writer(text)
            writer.writerow(["file", "place", "problem", "row"])
            for file, *rest in _in_order(rows).toLocalIterator():
                writer.writerow([self.files[file].path, *rest])


def _with_defaults(layout: Layout, table: Format) -> Layout:
    """The layout with its defaults filled in. Refuses one that names a missing column."""
    names: dict[str, Any] = {}
    records: Any = table.records()
    with closing(records):
        for record in islice(records, SAMPLE_ROWS):
            with suppress(ValueError):
                names |= table.file.partition | table.values(record.raw)
    plain = [plain_name(name) for name in names]
    for flag in ("key", "at", "priority", "group", "payload"):
        column = getattr(layout, flag)
        if names and column and plain_name(column) not in plain:
            raise PipelineError(
                f"{table.file.path} has no column {column!r}, only {list(names)!r:.300}. "
                f"Name the right one with --{flag}."
            )
    at, payload = default_columns(layout, names)
    return replace(layout, at=at, payload=payload)


def _with_repeats(rows: DataFrame, unit: str) -> DataFrame:
    """A key's later rows are repeats if they say the same as its first, and else problems."""
    # Bad rows have no key, and would otherwise all go to one task.
    alike = Window.partitionBy("key", F.when(rows.key.isNull(), rows.place))
    in_order = alike.orderBy("file", "place")
    message = F.struct("payload", "due_ms", "priority", "group")
    clash = F.format_string(
        f"The key '%s' is also on {unit} %d%s, with another message.",
        rows.key,
        F.first("place").over(in_order),
        F.when(F.first("file").over(in_order) == rows.file, "").otherwise(" of an earlier file"),
    )
    differs = ~message.eqNullSafe(F.first(message).over(in_order))
    return rows.withColumns(
        {
            "is_repeat": F.row_number().over(in_order) > 1,
            "problem": F.when(differs, clash).otherwise(rows.problem),
        }
    )


def _in_order(rows: DataFrame) -> DataFrame:
    return rows.select("file", "place", "problem", "row").orderBy("file", "place")


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise PipelineError(f"{path}: {error}") from error
