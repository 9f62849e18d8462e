"""Finished messages, in Parquet and in the archive. `export` and `stats` both build on this."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date

from django.db import connections
from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DateType

from ..dialects.mutex import mutex
from ..storage.store import app_model
from . import columns
from .errors import PipelineError
from .project import queue_databases

DAY_MS = 86_400_000
# An id alone may repeat, from a second database or from one that was restored.
IDENTITY = ["id", "finished_at", "queue", "key"]
STORED = [column.name for column in columns.TABLES["archive"] if column.name != "exported_at"]


class History:
    def __init__(self, spark: SparkSession, folder: str) -> None:
        if not folder.strip():
            raise PipelineError("The history's folder has no name.")
        self.spark, self.folder = spark, folder.rstrip("/")

    def unexported(self, database: str, names: Sequence[str] = STORED) -> DataFrame:
        options = {"table": "archive", "database": database, "columns": ",".join(names)}
        rows = self.spark.read.format("delayqueue").options(**options, exported=False).load()
        return rows.withColumn("day", utc_day(F.unix_millis("finished_at")))

    def stored(self) -> DataFrame:
        """The files as they are now."""
        schema = columns.schema(columns.choose("archive", ",".join(STORED))).add("day", DateType())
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
        """In a second folder, history would be split and its statistics counted from a part."""
        exported = app_model("ArchivedMessage").objects.filter(exportedAt__isnull=False)
        has_exported = any(exported.using(database).exists() for database in queue_databases())
        if has_exported and self.stored().select("id").isEmpty():
            raise PipelineError(
                f"History has been exported, but {self.folder} holds none. "
                "Name the folder that `export` was given, or move its files here."
            )

    def identities(self, days: Sequence[date]) -> DataFrame:
        return self.stored().where(F.col("day").isin(list(days))).select(IDENTITY)

    def missing(self, rows: DataFrame, days: Sequence[date]) -> DataFrame:
        """Those of the rows, all of these days, that are in no file."""
        return rows.join(self.identities(days), IDENTITY, "left_anti").select(rows.columns)

    def append(self, rows: DataFrame) -> None:
        setting = "spark.sql.parquet.outputTimestampType"
        before = self.spark.conf.get(setting)
        self.spark.conf.set(setting, "TIMESTAMP_MICROS")  # other tools misread the default
        try:
            # Version 1 would publish, along with these files, those that a killed job left.
            writer = rows.write.option("mapreduce.fileoutputcommitter.algorithm.version", 2)
            writer.parquet(self.folder, mode="append", partitionBy="day")
        finally:
            self.spark.conf.set(setting, str(before))


def utc_day(epoch_ms: Column) -> Column:
    """By arithmetic, because Spark's date functions follow the session's zone."""
    return F.date_from_unix_date(F.floor(epoch_ms / DAY_MS).cast("int"))


@contextmanager
def kept(rows: DataFrame) -> Iterator[DataFrame]:
    """Compute rows once, on the executors' disks, for several steps to use."""
    rows = rows.persist(StorageLevel.DISK_ONLY)
    try:
        yield rows
    finally:
        rows.unpersist()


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
