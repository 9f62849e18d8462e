"""Removing messages from exported history, by writing the files that hold them anew."""

from contextlib import suppress
from posixpath import basename, dirname
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.clock import HOUR_MS
from ..db.columns import chunks
from .files import storage
from .history import History, alone
from .options import PipelineError


def erase(spark: SparkSession, folder: str, where: Column | str) -> int:
    """Remove the matching messages from an export, with their children. Returns how many."""
    with alone() as require_lock:
        rows = History(spark, folder).stored()
        if rows.isEmpty():
            raise PipelineError(f"{folder} holds no history. Name the one that `export` was given.")
        rows = rows.select("*", "_metadata.file_path", "_metadata.row_index")
        found = rows.where(where)
        doomed: list[dict[str, list[int]]] = []  # for each generation, its rows in each file
        while by_file := _indexes_by_file(found):
            doomed.append(by_file)
            _forget_groups(found)
            parents = found.select(F.col("workflow").alias("parent_workflow"))
            found = rows.join(parents, "parent_workflow", "left_semi")
        # Parents last, so that after a crash they still lead to their children.
        count = 0
        for path in reversed(dict.fromkeys(path for by_file in doomed for path in by_file)):
            indexes = {index for by_file in doomed for index in by_file.get(path, ())}
            require_lock()
            _rewrite(path, indexes)
            count += len(indexes)
    return count


def _indexes_by_file(rows: DataFrame) -> dict[str, list[int]]:
    found = rows.groupBy("file_path").agg(F.collect_set("row_index")).collect()
    return {row[0]: row[1] for row in found}


def _forget_groups(rows: DataFrame) -> None:
    """Take their groups' names out of the statistics, which skip an hour that has become empty."""
    from ..models import HourlyBreakdown

    hour = F.floor(F.unix_millis("finished_at") / HOUR_MS) * HOUR_MS
    by_group = rows.where(F.col("group").isNotNull()).groupBy("queue", "group")
    for queue, group, hours in by_group.agg(F.collect_set(hour)).collect():
        named = HourlyBreakdown.objects.filter(dimension="group", queue=queue, name=group)
        for some in chunks(hours, 500):
            named.filter(hour__in=some).delete()


def _rewrite(url: str, doomed: set[int]) -> None:
    """Replace a file, in one move, with a copy that lacks the rows at these indexes."""
    with storage.naming(url):
        is_local = url.startswith("file:")
        system, path = storage.locate(unquote(urlparse(url).path) if is_local else url)
        hidden = f"{dirname(path)}/.{basename(path)}"  # readers pass over such a name
        with (
            pq.ParquetFile(path, filesystem=system) as old,
            pq.ParquetWriter(hidden, old.schema_arrow, filesystem=system) as new,
        ):
            start = 0
            for batch in old.iter_batches(batch_size=10_000):
                is_kept = [start + index not in doomed for index in range(len(batch))]
                new.write_batch(batch.filter(pa.array(is_kept)))
                start += len(batch)
        with suppress(FileNotFoundError):  # Hadoop's checksum, which the new file would fail
            system.delete_file(f"{hidden}.crc")
        system.move(hidden, path)
