"""Finished messages in Parquet files, and the export that copies them there from the archive."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from typing import ClassVar, NamedTuple

import pyarrow as pa
from django.db import connections
from django.db.models import Q
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.datasource import DataSource, DataSourceArrowWriter, WriterCommitMessage
from pyspark.sql.types import DateType, StructType

from ..core import clock, registry
from ..core.clock import DAY_MS
from ..db import app_models, transactions
from ..db.columns import chunks
from ..db.mutex import mutex
from ..db.store import Store
from ..lifecycle import prune, rotation
from .options import PipelineError
from .project import Project, closing_connections, queue_databases
from .reader import TABLES, choose_columns, schema_of
from .sessions import install, kept

# An id alone may repeat, from a second database or from one that was restored.
IDENTITY = ["id", "finished_at", "queue", "key"]
STORED = [column.name for column in TABLES["archive"] if column.name != "exported_at"]

IDS_PER_UPDATE = 900


class Exported(NamedTuple):
    """How many messages an export copied, and how many it then deleted from the archive."""

    exported: int
    pruned: int


def export(spark: SparkSession, folder: str, report: Callable[[str], None]) -> Exported:
    """Copy the archive of every database to the folder, and prune what is past `keep`."""
    history = History(spark, folder)
    install(spark, MarkSource)
    # To compress the rows that are kept for a moment would cost more than to write the files.
    uncompressed = _setting(spark, "spark.sql.inMemoryColumnarStorage.compressed", "false")
    with alone() as require_lock, uncompressed:
        exported = sum(_export(history, alias, report, require_lock) for alias in queue_databases())
    stores = [Store.of(queue) for queue in registry.kinds.values()]
    pruned = sum(prune.prune_history(stores, only_exported=True))
    return Exported(exported, pruned)


def _export(
    history: "History",
    database: str,
    report: Callable[[str], None],
    require_lock: Callable[[], None],
) -> int:
    """Copy what the files lack, read it back, and only then mark it as exported."""
    prune.mark(database, prune.EXPORTED)  # from now on, pruning waits for exports
    rotation.encrypt_unexported(database)
    report(f"Reading the archive of {database!r}")
    with kept(history.unexported(database)) as rows:
        counts = {row["day"]: row["count"] for row in rows.groupBy("day").count().collect()}
        if not counts:
            return 0
        days, total = list(counts), sum(counts.values())
        report(f"Writing {total:,} messages, finished from {min(days)} to {max(days)}")
        require_lock()
        history.append(history.missing(rows, days))
        report("Checking the files, and marking what is in them")
        found = rows.select(IDENTITY).join(history.identities(days), IDENTITY, "left_semi")
        if (count := found.count()) < total:
            raise PipelineError(
                f"Only {count:,} of {total:,} messages can be read back from {history.folder}, "
                "so none was marked. Does every Spark node see the same folder there?"
            )
        require_lock()
        # In the order of the table, so that each of its pages is written once.
        rows.select("id").write.format(MarkSource.name()).save(mode="append", database=database)
    return total


class History:
    """A folder of exported messages, with a subfolder for each UTC day."""

    def __init__(self, spark: SparkSession, folder: str) -> None:
        if not folder.strip():
            raise PipelineError("The history's folder has no name.")
        self.spark, self.folder = spark, folder.rstrip("/")

    def unexported(self, database: str, names: Sequence[str] = STORED) -> DataFrame:
        """Return a database's archived messages that are not marked as exported."""
        options = {"table": "archive", "database": database, "columns": ",".join(names)}
        rows = self.spark.read.format("delayqueue").options(**options, exported=False).load()
        return rows.withColumn("day", utc_day(F.unix_millis("finished_at")))

    def stored(self) -> DataFrame:
        """Return the rows of the files as they are now. A missing folder has none."""
        schema = schema_of(choose_columns("archive", ",".join(STORED))).add("day", DateType())
        literal = re.sub(r"[\[\]{}*?\\]", r"\\\g<0>", self.folder)
        reader = self.spark.read.schema(schema).option("basePath", self.folder)
        try:
            rows = reader.parquet(f"{literal}/day=*")
            rows.schema  # noqa: B018 (Spark Connect looks for the files only now)
        except AnalysisException as error:
            if error.getCondition() != "PATH_NOT_FOUND":
                raise
            nulls = [F.lit(None).cast(field.dataType).alias(field.name) for field in schema]
            return self.spark.range(0).select(nulls).limit(0)
        return rows

    def require_earlier_exports(self) -> None:
        """Refuse an empty folder if messages have been exported before.

        In a second folder, history would be split and its statistics counted from a part.
        """
        exported = app_models.ArchivedMessage.objects.filter(exportedAt__isnull=False)
        has_exported = any(exported.using(database).exists() for database in queue_databases())
        if has_exported and self.stored().select("id").isEmpty():
            raise PipelineError(
                f"History has been exported, but {self.folder} holds none. "
                "Name the folder that `export` was given, or move its files here."
            )

    def identities(self, days: Sequence[date]) -> DataFrame:
        return self.stored().where(F.col("day").isin(list(days))).select(IDENTITY)

    def missing(self, rows: DataFrame, days: Sequence[date]) -> DataFrame:
        """Return those of the rows, which are all of these days, that are in no file."""
        return rows.join(self.identities(days), IDENTITY, "left_anti").select(rows.columns)

    def append(self, rows: DataFrame) -> None:
        # Other tools misread the default.
        with _setting(self.spark, "spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS"):
            # Version 1 would publish, along with these files, those that a killed job left.
            writer = rows.write.option("mapreduce.fileoutputcommitter.algorithm.version", 2)
            writer.parquet(self.folder, mode="append", partitionBy="day")


@contextmanager
def _setting(spark: SparkSession, name: str, value: str) -> Iterator[None]:
    before = spark.conf.get(name)
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.set(name, str(before))


def utc_day(epoch_ms: Column) -> Column:
    """Return the date in UTC, by arithmetic: Spark's date functions follow the session's zone."""
    return F.date_from_unix_date(F.floor(epoch_ms / DAY_MS).cast("int"))


@contextmanager
def alone() -> Iterator[Callable[[], None]]:
    """Lock out other runs: exports would copy rows twice, and statistics miss rows in transit.

    Yields a check that the lock is still held, to call before each write.
    """
    with mutex(connections[queue_databases()[0]], "pipeline") as lock:
        if lock is None:
            raise PipelineError("Another export or stats is running on this database.")

        def require_lock() -> None:
            if not lock.is_held():
                raise PipelineError(
                    "The lock that keeps out a second export or stats was lost, because its "
                    "connection was closed or its file was removed. Run this step again."
                )

        yield require_lock
        require_lock()


class MarkSource(DataSource):
    """A format that sets `exportedAt` for the ids that are written to it."""

    project: ClassVar[Project]

    @classmethod
    def name(cls) -> str:
        return "delayqueue_exported"

    def writer(self, schema: StructType, overwrite: bool) -> "Marker":
        return Marker(self.project, self.options["database"])


class Marker(DataSourceArrowWriter):
    """The writer of `MarkSource`, which runs on the executors."""

    def __init__(self, project: Project, database: str) -> None:
        self.project, self.database = project, database

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        using = self.project.alias(self.database)
        archive = app_models.ArchivedMessage.objects.using(using)
        with closing_connections():
            for batch in iterator:
                for ids in chunks(sorted(batch["id"].to_pylist()), IDS_PER_UPDATE):
                    has_gaps = ids[-1] - ids[0] >= len(ids)
                    among = Q(pk__in=ids) if has_gaps else Q(pk__range=(ids[0], ids[-1]))
                    mark = partial(archive.filter(among).update, exportedAt=clock.now_ms())
                    transactions.run(connections[using], mark)
        return WriterCommitMessage()
