"""From what is scheduled, and the run times in the history, to QueueForecast."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from django.apps import apps
from django.db.models import Count, Q, QuerySet
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from .._compat import raw_rows
from ..core import clock
from ..db.store import Store, states_at
from ..exceptions import ConfigurationError
from ..lifecycle.blocking import BY_ITS_GROUP
from ..models import QueueForecast
from ..status import forecasts, inventory
from ..status.forecasts import HISTORY_DAYS, HOUR_MS, Burst, Question, RunTime, Source
from ..status.inventory import Whereabouts
from .history import DAY_MS, IDENTITY, History, utc_day
from .project import Project, closing_connections, queue_databases
from .reader import BATCH_ROWS, MOST_PARTITIONS
from .sessions import install

# JOINED A data source of due times alone, for the forecast.  The format "delayqueue" walks a
# JOINED whole table of messages by id. This one reads just the coming part of the poll index, of
# JOINED any table, those of `Queued` models too.

_SCHEMA = pa.schema({"queue": pa.string(), "due_at": pa.int64(), "messages": pa.int64()})


class ShippedStore(NamedTuple):
    kind: str
    model: str
    using: str


def due_times(spark: SparkSession, stores: Sequence[Store], now: int, end: int) -> DataFrame:
    """How many `messages` of a `queue` have each `due_at` before `end`. The backlog's is `now`."""
    shipped = [ShippedStore(store.kind, store.model._meta.label, store.using) for store in stores]
    install(spark, DueTimeSource, stores=shipped, window=range(now, end))
    return spark.read.format(DueTimeSource.name()).load()


class DueTimeSource(DataSource):
    project: ClassVar[Project]
    stores: ClassVar[list[ShippedStore]]
    window: ClassVar[range]

    @classmethod
    def name(cls) -> str:
        return "delayqueue_due_times"

    def schema(self) -> str:
        return "queue string, due_at long, messages long"

    def reader(self, schema: StructType) -> "DueTimeReader":
        return DueTimeReader(self.project, self.stores, self.window)


class DueTimeReader(DataSourceReader):
    def __init__(self, project: Project, stores: list[ShippedStore], window: range) -> None:
        self.project, self.stores, self.window = project, stores, window

    def partitions(self) -> Sequence[InputPartition]:
        count = min(len(self.stores), MOST_PARTITIONS) or 1
        return [InputPartition(self.stores[first::count]) for first in range(count)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        with closing_connections():
            for store in map(self._store, partition.value):
                for page in pages(store, self.window.start, self.window.stop):
                    columns = [[store.queue.name] * len(page), *zip(*page, strict=True)]
                    yield pa.record_batch(columns, schema=_SCHEMA)

    def _store(self, shipped: ShippedStore) -> Store:
        using = self.project.alias(shipped.using)
        try:
            return Store.of_kind(shipped.kind, apps.get_model(shipped.model), using)
        except LookupError as error:
            raise ConfigurationError(
                f"{shipped.model} is a table of the project's own, so the project must be "
                f"importable on every Spark node: {error}"
            ) from error


def pages(store: Store, now: int, end: int) -> Iterator[list[tuple[int, int]]]:
    """Due times, each with its number of messages."""
    states = states_at(now)
    # A running message still takes a thread, and one that its group has blocked is due already.
    backlog = [states["due"], states["running"] & Q(scheduledAt__lt=end)]
    if store.shape.has_keys:
        backlog.append(BY_ITS_GROUP)
    for priority in store.run(lambda: store.dialect.due_index.levels(store.kind)):
        rows = store.rows.filter(priority=priority)
        if count := sum(store.run(rows.filter(state).count) for state in backlog):
            yield [(now, count)]
        waiting = rows.filter(lockUuid__isnull=True, scheduledAt__lt=end).order_by("scheduledAt")
        counts = waiting.values_list("scheduledAt").annotate(delayqueue_messages=Count("*"))
        after = now
        while page := _fetch(store, counts.filter(scheduledAt__gt=after)[:BATCH_ROWS]):
            yield page
            after = page[-1][0]


def _fetch(store: Store, rows: QuerySet[Any, Any]) -> list[tuple[int, int]]:
    """Without Django's converters, so that times stay numbers."""
    return store.run(lambda: raw_rows(rows, BATCH_ROWS))


STEPS = 20_000
"""The coming hours are cut into so many, which bounds what the driver gets for each queue."""

_NEEDED = [*IDENTITY, "outcome", "attempts", "owner", "started_at"]


def forecast(
    spark: SparkSession,
    folder: str | None,
    queues: Mapping[str, Whereabouts],
    question: Question,
    report: Callable[[str], None],
) -> list[QueueForecast]:
    """One for each of the queues, in order of name."""
    run_times = _run_times(_finished(spark, folder, question.now), queues, question.now)
    joined = _bursts(spark, queues, question).join(run_times, "queue", "left")
    report("Joining what is scheduled with the run times in the history")
    found = {}
    for row in joined.toLocalIterator():
        bursts = [Burst(*burst) for burst in row.bursts]
        run_time = None if row.ms is None else RunTime(row.ms, row.attempts, Source.HISTORY)
        found[row.queue] = forecasts.make(row.queue, queues[row.queue], bursts, run_time, question)
    return [
        found.get(name) or forecasts.make(name, queues[name], [], None, question)
        for name in sorted(queues)
    ]


def _bursts(
    spark: SparkSession, queues: Mapping[str, Whereabouts], question: Question
) -> DataFrame:
    """A row for each queue. The messages of one step count as due with the first of them."""
    databases = queue_databases()
    stores = [
        store
        for where in queues.values()
        for store in where.stores.values()
        if inventory.is_in_declared_table(store)
        and store.using in databases  # or no worker reads it
    ]
    step_ms = question.hours * HOUR_MS // STEPS
    due_at = F.col("due_at")
    # Rounded up, so that the backlog has a step to itself.
    step = F.ceil((due_at - question.now) / step_ms)
    return (
        due_times(spark, stores, question.now, question.end)
        .groupBy("queue", F.floor(due_at / HOUR_MS), step)
        .agg(F.min(due_at).alias("due_at"), F.sum("messages").alias("messages"))
        .groupBy("queue")
        .agg(F.sort_array(F.collect_list(F.struct("due_at", "messages"))).alias("bursts"))
    )


def _finished(spark: SparkSession, folder: str | None, now: int) -> DataFrame:
    """The recent messages that a handler has run."""
    since = now - HISTORY_DAYS * DAY_MS
    archive = spark.read.format("delayqueue").options(
        table="archive",
        columns=",".join(_NEEDED),
        since=(clock.EPOCH + since * clock.MILLISECOND).isoformat(),
    )
    parts = [archive.load(database=database) for database in queue_databases()]
    rows = reduce(lambda all, part: all.unionByName(part), parts)
    if folder is not None:
        history = History(spark, folder)
        history.require_earlier_exports()
        files = history.stored().where(F.col("day") >= utc_day(F.lit(since))).select(_NEEDED)
        # An exported message stays in the archive until it is pruned.
        rows = rows.unionByName(files).dropDuplicates(IDENTITY)
    return rows.where(F.col("started_at").isNotNull())


def _run_times(finished: DataFrame, queues: Collection[str], now: int) -> DataFrame:
    """Each queue's means, in which a message counts half as much for each day of its age."""
    batches = [(name, forecasts.batch_of(name)) for name in queues]
    took = F.greatest(F.unix_millis("finished_at") - F.unix_millis("started_at"), F.lit(0))
    # The messages of a batch start together in one worker, and each has the whole batch's time.
    starts = (
        finished.join(
            finished.sparkSession.createDataFrame(batches, "queue string, batch long"), "queue"
        )
        .groupBy("queue", "batch", "owner", "started_at")
        .agg(
            F.count("*").alias("messages"),
            F.avg(took).alias("ms"),
            F.sum(F.greatest("attempts", F.lit(1))).alias("attempts"),
            F.bool_or(F.col("outcome") == "succeeded").alias("has_success"),
        )
    )
    calls = F.ceil(F.col("messages") / F.col("batch"))
    hour = F.floor(F.unix_millis("started_at") / HOUR_MS).alias("hour")
    hours = (
        starts.groupBy("queue", hour)
        .agg(
            F.sum("messages").alias("messages"),
            F.sum(F.col("ms") * calls).alias("ms"),
            F.sum("attempts").alias("attempts"),
            F.bool_or("has_success").alias("has_success"),
        )
        # Dead letters outlast successes. Alone, they would make every message look like a failure.
        .where("has_success")
    )
    age = F.greatest(now - F.col("hour") * HOUR_MS, F.lit(0))
    weight = F.pow(0.5, age / DAY_MS)
    messages = F.sum(weight * F.col("messages"))
    return hours.groupBy("queue").agg(
        *[(F.sum(weight * F.col(name)) / messages).alias(name) for name in ("ms", "attempts")]
    )
