"""The forecast's job on Spark: what is scheduled, joined with the run times in the history.

`status.forecasts` makes the figures from those, and needs no PySpark.
"""

from collections.abc import Callable, Collection, Mapping
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core import clock
from ..core.clock import DAY_MS, HOUR_MS
from ..models import QueueForecast
from ..status import forecasts, inventory
from ..status.forecasts import HISTORY_DAYS, Burst, Question, RunTime, Source
from ..status.inventory import Whereabouts
from .due_times import due_times
from .history import IDENTITY, History, utc_day
from .project import queue_databases

STEPS = 20_000
"""The coming hours are cut into so many, which bounds what the driver gets for each queue."""

_NEEDED = [*IDENTITY, "outcome", "attempts", "owner", "started_at"]


def forecast(
    spark: SparkSession,
    folder: str | None,
    queues: Mapping[str, Whereabouts],
    question: Question,
    report: Callable[[str], None],
    *,
    are_all: bool,
) -> list[QueueForecast]:
    """Make and save each queue's forecast, in order of name. If they `are_all`, keep no other."""
    run_times = _run_times(_finished(spark, folder, question.now), queues, question.now)
    joined = _bursts(spark, queues, question).join(run_times, "queue", "left")
    report("Joining what is scheduled with the run times in the history")
    found = {}
    for row in joined.toLocalIterator():
        bursts = [Burst(*burst) for burst in row.bursts]
        run_time = None if row.ms is None else RunTime(row.ms, row.attempts, Source.HISTORY)
        found[row.queue] = forecasts.make(row.queue, queues[row.queue], bursts, run_time, question)
    made = [
        found.get(name) or forecasts.make(name, queues[name], [], None, question)
        for name in sorted(queues)
    ]
    forecasts.save(made, are_all=are_all)
    return made


def _bursts(
    spark: SparkSession, queues: Mapping[str, Whereabouts], question: Question
) -> DataFrame:
    """Return each queue's bursts. The messages of one step count as due with the first of them."""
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
        since=clock.to_utc(since).isoformat(),
    )
    parts = [archive.load(database=database) for database in queue_databases()]
    rows = reduce(lambda rows, part: rows.unionByName(part), parts)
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
