"""A data source of due times alone, for the forecast.

The format "delayqueue" walks a whole table of messages by id. This one reads just the coming part
of the poll index, of any table, those of `Queued` models too. It is apart from `forecast`, which
imports models, because Spark's processes import it before Django is set up.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from django.apps import apps
from django.db.models import Count, Q, QuerySet
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from .._compat import raw_rows
from ..db.store import Store, states_at
from ..exceptions import ConfigurationError
from ..lifecycle.blocking import BY_ITS_GROUP
from .project import Project, closing_connections
from .reader import BATCH_ROWS, MOST_PARTITIONS
from .sessions import install

_SCHEMA = pa.schema({"queue": pa.string(), "due_at": pa.int64(), "messages": pa.int64()})


class ShippedStore(NamedTuple):
    """A queue's rows in one table, in a form that can be sent to Spark's processes."""

    kind: str
    model: str
    using: str


def due_times(spark: SparkSession, stores: Sequence[Store], now: int, end: int) -> DataFrame:
    """Count a `queue`'s `messages` for each `due_at` before `end`. The backlog's is `now`."""
    shipped = [ShippedStore(store.kind, store.model._meta.label, store.using) for store in stores]
    install(spark, DueTimeSource, stores=shipped, window=range(now, end))
    return spark.read.format(DueTimeSource.name()).load()


class DueTimeSource(DataSource):
    """A format whose rows are the due times of `stores` within `window`."""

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
    """The reader of `DueTimeSource`. A partition is some of the stores."""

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
    """Yield pages of due times, each time with its number of messages."""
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
    """Read rows without Django's converters, so that times stay numbers."""
    return store.run(lambda: raw_rows(rows, BATCH_ROWS))
