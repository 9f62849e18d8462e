"""Computing HourlyStatistic and HourlyBreakdown from the exported files and the archive."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Max
from pyspark.sql import Column, DataFrame, Row, SparkSession, Window
from pyspark.sql import functions as F

from ..core import clock, registry
from ..core.clock import DAY_MS, HOUR_MS
from ..core.kinds import kind_of
from ..core.utils import grouped
from ..db import transactions
from ..db.upserts import upsert
from ..lifecycle import bulk
from ..models import ArchivedMessage, HourlyBreakdown, HourlyStatistic
from .history import IDENTITY, History, alone
from .project import queue_databases
from .sessions import kept

PERCENTILES = (50, 95, 99)
COMMONEST_ERRORS = 5
WORST_GROUPS = 5
LARGEST_PARTS = 100
HOURS_PER_SAVE = 100

_QUEUE_HOUR = ["queue", "hour"]
_DIMENSIONS = HourlyBreakdown.Dimension.values
"""Each is the name of a column too."""
_TIMES = ["scheduled_at", "created_at", "started_at"]
_NEEDED = [*IDENTITY, *_DIMENSIONS, *_TIMES, "outcome", "attempts", "error"]


def summarise(spark: SparkSession, folder: str, report: Callable[[str], None]) -> int:
    """Bring the statistics up to date, and return how many rows were computed."""
    history, now = History(spark, folder), clock.now_ms()
    with alone() as require_lock, ExitStack() as stack:
        history.require_earlier_exports()
        report("Looking for hours that have changed")
        rows = _finished(history, stack)
        changed = list(_changed(rows))
        if changed:
            report(f"Hours to compute: {len(changed):,}")
            _save(_figures(_within(rows, changed)).toLocalIterator(), now, require_lock)
        # So that the admin can tell a quiet queue from a pipeline that has stopped.
        newest = HourlyStatistic.objects.aggregate(hour=Max("hour"))["hour"]
        HourlyStatistic.objects.filter(hour=newest).update(computedAt=now)
    return len(changed)


def _finished(history: History, stack: ExitStack) -> DataFrame:
    """Return every finished message once, with the hour in which it finished."""
    rows = history.stored().select(*_NEEDED, "day")
    for database in queue_databases():
        recent = stack.enter_context(kept(history.unexported(database, _NEEDED)))
        # An export that was killed may have copied some of them already.
        if days := [day for (day,) in recent.select("day").distinct().collect()]:
            rows = rows.unionByName(history.missing(recent, days))
    return rows.withColumn("hour", F.floor(F.unix_millis("finished_at") / HOUR_MS) * HOUR_MS)


def _fingerprint() -> Column:
    """Hash an hour's messages, to tell whether they have changed since it was computed."""
    # A null leaves the hash as it is, so only an hour that lacks its breakdown is computed again.
    return F.bit_xor(F.xxhash64("id", "finished_at", *_DIMENSIONS)).alias("fingerprint")


def _changed(rows: DataFrame) -> Iterator[tuple[str, int]]:
    """Yield each queue and hour whose statistic is missing or out of date."""
    if (first_hour := HourlyStatistic.first_hour_kept()) is not None:
        rows = rows.where(F.col("hour") >= first_hour)  # or they would be computed at every run
    found = rows.groupBy(_QUEUE_HOUR).agg(_fingerprint()).orderBy("hour").toLocalIterator()
    while part := list(islice(found, bulk.CHUNK)):
        stored = HourlyStatistic.objects.filter(hour__range=(part[0].hour, part[-1].hour))
        known = set(stored.values_list("queue", "fingerprint"))
        yield from ((r.queue, r.hour) for r in part if (r.queue, r.fingerprint) not in known)


def _within(rows: DataFrame, hours: Sequence[tuple[str, int]]) -> DataFrame:
    # The condition on the day keeps Spark from opening the other days' files.
    days = {clock.EPOCH.date() + hour // DAY_MS * DAY_MS * clock.MILLISECOND for _, hour in hours}
    wanted = rows.sparkSession.createDataFrame(hours, "queue string, hour long")
    return rows.where(F.col("day").isin(list(days))).join(
        F.broadcast(wanted), _QUEUE_HOUR, "left_semi"
    )


def _figures(rows: DataFrame) -> DataFrame:
    figures = rows.groupBy(_QUEUE_HOUR).agg(*_counts(), _fingerprint())
    for more in (_percentiles(rows), _errors(rows), _breakdown(rows)):
        figures = figures.join(more, _QUEUE_HOUR, "left")
    return figures


def _counts() -> list[Column]:
    outcomes = ArchivedMessage.Outcome.values
    return [
        *[F.count_if(F.col("outcome") == name).alias(name) for name in outcomes],
        F.sum(F.greatest(F.col("attempts") - 1, F.lit(0))).alias("retries"),
    ]


def _lateness() -> Column:
    # A message offered with a time in the past cannot have been waited for until it was offered.
    ready = F.greatest("scheduled_at", "created_at")
    ms = F.unix_millis("started_at") - F.unix_millis(ready)
    return F.when(F.col("attempts") == 1, F.when(ms < 0, 0).otherwise(ms))


def _percentiles(rows: DataFrame) -> DataFrame:
    """Compute exact percentiles by nearest rank. Spark's own holds a whole hour in memory."""
    run_time = F.unix_millis("finished_at") - F.unix_millis("started_at")
    measures = {"lateness": _lateness(), "runTime": run_time}
    tally = (
        rows.withColumns(measures)
        .unpivot([*_QUEUE_HOUR], [*measures], "measure", "ms")
        .where(F.col("ms").isNotNull())
        .groupBy(*_QUEUE_HOUR, "measure", F.greatest("ms", F.lit(0)).alias("ms"))
        .count()
    )
    alike = Window.partitionBy(*_QUEUE_HOUR, "measure")
    rank, total = F.sum("count").over(alike.orderBy("ms")), F.sum("count").over(alike)
    ranked = tally.withColumns({"rank": rank, "total": total})

    def percentile(measure: str, percent: int) -> Column:
        reached = (ranked.measure == measure) & (ranked["rank"] * 100 >= ranked.total * percent)
        return F.min(F.when(reached, ranked.ms)).alias(f"{measure}P{percent}")

    return ranked.groupBy(_QUEUE_HOUR).agg(
        *[percentile(m, p) for m in measures for p in PERCENTILES]
    )


def _errors(rows: DataFrame) -> DataFrame:
    dead = rows.where(F.col("error").isNotNull() & (F.col("outcome") == "failed"))
    tally = dead.groupBy(*_QUEUE_HOUR, "error").count()
    rank = F.row_number().over(Window.partitionBy(*_QUEUE_HOUR).orderBy(F.desc("count"), "error"))
    top = tally.withColumn("rank", rank).where(F.col("rank") <= COMMONEST_ERRORS)
    listed = F.sort_array(F.collect_list(F.struct("rank", "error", "count")))
    return top.groupBy(_QUEUE_HOUR).agg(listed.alias("errors"))


def _breakdown(rows: DataFrame) -> DataFrame:
    """List an hour's largest and worst parts. There may be a group for each message."""
    parts = (
        rows.withColumn("lateness", _lateness())
        .unpivot(
            [*_QUEUE_HOUR, "outcome", "attempts", "lateness"], [*_DIMENSIONS], "dimension", "name"
        )
        .where(F.col("name").isNotNull())
        .groupBy(*_QUEUE_HOUR, "dimension", "name")
        .agg(*_counts(), F.max("lateness").alias("latenessMax"), F.count("*").alias("size"))
    )
    alike = Window.partitionBy(*_QUEUE_HOUR, "dimension")

    def is_among(most: int, column: str) -> Column:
        rank = F.row_number().over(alike.orderBy(F.desc(column), "name"))
        return (rank <= most) & (F.col(column) > 0)

    is_worst = is_among(WORST_GROUPS, "failed") | is_among(WORST_GROUPS, "latenessMax")
    is_group = F.col("dimension") == HourlyBreakdown.Dimension.GROUP.value
    is_kept = F.when(is_group, is_worst).otherwise(is_among(LARGEST_PARTS, "size"))
    part = F.struct(*parts.drop(*_QUEUE_HOUR, "size").columns)
    chosen = parts.withColumn("is_kept", is_kept).where("is_kept")
    return chosen.groupBy(_QUEUE_HOUR).agg(F.collect_list(part).alias("parts"))


def _save(figures: Iterator[Row], now: int, require_lock: Callable[[], None]) -> None:
    connection = connections[HourlyStatistic.objects.all().db]
    while hours := list(islice(figures, HOURS_PER_SAVE)):
        require_lock()
        transactions.run(connection, partial(_replace, hours, now, connection))


def _replace(hours: list[Row], now: int, connection: BaseDatabaseWrapper) -> None:
    """Store hours with their breakdowns in one transaction: the fingerprint vouches for both."""
    breakdowns = HourlyBreakdown.objects.using(connection.alias)
    with transaction.atomic(connection.alias):
        statistics = [_statistic(row.asDict(), now) for row in hours]
        upsert(HourlyStatistic.objects.using(connection.alias), statistics, _QUEUE_HOUR)
        for queue, rows in grouped(hours, lambda row: row.queue).items():
            starts = [row.hour for row in rows]
            breakdowns.filter(dimension__in=_DIMENSIONS, hour__in=starts, queue=queue).delete()
        parts = [
            HourlyBreakdown(queue=row.queue, hour=row.hour, **part.asDict())
            for row in hours
            for part in row.parts or []
        ]
        breakdowns.bulk_create(parts, batch_size=bulk.CHUNK)


def _statistic(figures: dict[str, Any], now: int) -> HourlyStatistic:
    del figures["parts"]
    errors = [{"error": error, "count": count} for _, error, count in figures.pop("errors") or []]
    queue = registry.of_kind(kind_of(figures["queue"], "json"))
    return HourlyStatistic(
        **figures, errors=errors, keepsSuccesses=queue.spec.keep_ms != 0, computedAt=now
    )
