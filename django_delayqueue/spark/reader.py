"""`spark.read`, and the columns of the live table and the archive as Spark sees them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from django.db import connections
from django.db.models import Count, Max, Min, QuerySet
from django.db.models.functions import Coalesce, Length
from pyspark.sql import types
from pyspark.sql.datasource import DataSourceReader, InputPartition

from .._compat import raw_rows
from ..core import clock
from ..core.kinds import queue_name_of, serializer_name_of
from ..db import app_models, transactions
from ..db.columns import chunks
from ..exceptions import InvalidArgument
from ..steps import gathers
from .options import Options
from .project import Project, closing_connections

BATCH_ROWS = 10_000
ROWS_PER_PARTITION = 50_000
MOST_PARTITIONS = 8

_TIME = pa.timestamp("us", "UTC")
_SPARK_TYPES = {
    pa.int32(): types.IntegerType(),
    pa.int64(): types.LongType(),
    pa.string(): types.StringType(),
    pa.binary(): types.BinaryType(),
    _TIME: types.TimestampType(),
}


class Column(NamedTuple):
    """A column of a frame, and the field of the model that it is read from."""

    name: str
    field: str
    type: pa.DataType = pa.string()
    is_default: bool = True
    """A sink's table or a stream's checkpoint may be bound to the default columns: add to none."""


_SHARED = (
    Column("id", "id", pa.int64()),
    Column("queue", "pKind"),
    Column("serializer", "pKind"),
    Column("key", "pKey"),
    Column("payload", "payload", pa.binary()),
    Column("headers", "headers"),
    Column("priority", "priority", pa.int32()),
    Column("scheduled_at", "scheduledAtInitially", _TIME),
    Column("created_at", "createdAt", _TIME),
    Column("expires_at", "expiresAt", _TIME),
    Column("reply_to", "replyTo"),
    Column("attempts", "attemptCount", pa.int32()),
    Column("failures", "failureCount", pa.int32()),
    Column("lapses", "lapseCount", pa.int32()),
    Column("owner", "lockOwner"),
    Column("last_error", "lastError"),
    Column("trail", "trail"),
)
_LINKS = (
    Column("group", "group", is_default=False),
    Column("campaign", "campaign", is_default=False),
    Column("workflow", "workflow", is_default=False),
    Column("parent_queue", "parentKind", is_default=False),
    Column("parent_key", "parentKey", is_default=False),
    Column("parent_workflow", "parentWorkflow", is_default=False),
)
TABLES = {
    "live": (*_SHARED, Column("due_at", "scheduledAt", _TIME), *_LINKS),
    "archive": (
        *_SHARED,
        Column("outcome", "outcome"),
        Column("started_at", "startedAt", _TIME),
        Column("finished_at", "finishedAt", _TIME),
        Column("result", "result"),
        Column("error", "errorSummary"),
        Column("source", "source"),
        Column("exported_at", "exportedAt", _TIME),
        *_LINKS,
    ),
}


class Reader(DataSourceReader):
    """Reads either table by ranges of ids, and claims nothing.

    It has no `pushFilters`: Spark would apply one query's filters to the next on the same frame.
    """

    def __init__(self, project: Project, given: Mapping[str, str], columns: list[Column]) -> None:
        narrowing = "queue", "campaign", "since", "until", "exported"
        options = Options(given, "table", *narrowing, "columns", "partitions", "database")
        self.project, self.columns = project, columns
        self.is_archive = options.choice("table", "live", "archive") == "archive"
        self.queue, self.database = options.text("queue"), options.text("database")
        self.partition_count = options.count("partitions")
        time = "finishedAt" if self.is_archive else "scheduledAtInitially"
        exported = options.flag("exported")
        if exported is not None and not self.is_archive:
            raise InvalidArgument("The option 'exported' is for the table 'archive'.")
        filters = {
            f"{time}__gte": options.moment_ms("since"),
            f"{time}__lt": options.moment_ms("until"),
            "campaign": options.campaign(),
            "exportedAt__isnull": None if exported is None else not exported,
        }
        self.filters = {lookup: value for lookup, value in filters.items() if value is not None}

    def partitions(self) -> Sequence[InputPartition]:
        with closing_connections():
            ids = self._rows().aggregate(first=Min("pk"), last=Max("pk"), count=Count("pk"))
        if not ids["count"]:
            return [InputPartition(range(0))]
        usual = min(math.ceil(ids["count"] / ROWS_PER_PARTITION), MOST_PARTITIONS)
        span = range(ids["first"], ids["last"] + 1)
        step = math.ceil(len(span) / (self.partition_count or usual))
        return [InputPartition(span[start : start + step]) for start in range(0, len(span), step)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        start, stop = partition.value.start, partition.value.stop
        rows = self._rows()
        ids = rows.model._base_manager.using(rows.db).order_by("pk").values_list("pk", flat=True)
        with closing_connections():
            while start < stop:
                # Found without the filters, so that each step is a short walk along the ids.
                end = min([stop, *ids.filter(pk__gte=start)[BATCH_ROWS : BATCH_ROWS + 1]])
                yield from read_batches(rows.filter(pk__gte=start, pk__lt=end), self.columns)
                start = end

    def _rows(self) -> QuerySet[Any]:
        using = self.project.alias(self.database)
        model: Any = app_models.ArchivedMessage if self.is_archive else app_models.DelayedMessage
        if self.queue is None:
            rows: QuerySet[Any] = model.objects.using(using)
        else:
            store = self.project.store(self.queue)
            model = model if self.is_archive else store.model
            using = using if self.database else store.using
            rows = model.objects.using(using).in_queue(store.queue)
        return rows.filter(**self.filters)


def choose_columns(table: str, names: str | None = None) -> list[Column]:
    """Parse the option `columns`, in which * stands for the default ones."""
    if table.lower() not in TABLES:
        raise InvalidArgument(f"The option 'table' must be live or archive, not {table!r}.")
    known = {column.name: column for column in TABLES[table.lower()]}
    defaults = [column for column in known.values() if column.is_default]
    try:
        asked = [name.strip() for name in (names or "*").split(",")]
        return [each for name in asked for each in (defaults if name == "*" else [known[name]])]
    except KeyError as error:
        raise InvalidArgument(f"There is no column {error}. Use {', '.join(known)}.") from None


def schema_of(columns: Sequence[Column]) -> types.StructType:
    return types.StructType([types.StructField(c.name, _SPARK_TYPES[c.type]) for c in columns])


def read_batches(rows: QuerySet[Any], columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
    """Read up to BATCH_ROWS rows, in parts that fit in memory however large their payloads are."""
    if rows.model is not app_models.ArchivedMessage:
        wanted = {column.field for column in columns}
        rows = rows.annotate(**{k: v for k, v in gathers.lookups().items() if k in wanted})
    fields = list(dict.fromkeys(column.field for column in columns))
    parts = [rows]
    if large := [Coalesce(Length(name), 0) for name in ("payload", "result") if name in fields]:
        sizes = _fetch(rows.order_by("pk").values_list("pk", sum(large[1:], large[0])))
        ranges = chunks(sizes, BATCH_ROWS, lambda row: row[1])
        parts = [rows.filter(pk__range=(part[0][0], part[-1][0])) for part in ranges]
    for part in parts:
        if found := _fetch(part.values_list(*fields)):
            values = dict(zip(fields, zip(*found, strict=True), strict=True))
            yield pa.record_batch({c.name: _array(c, values[c.field]) for c in columns})


def _fetch(rows: QuerySet[Any, Any]) -> list[Any]:
    """Read rows without Django's converters, so that times stay numbers and JSON stays text."""
    return transactions.run(connections[rows.db], lambda: raw_rows(rows, BATCH_ROWS))


def _array(column: Column, values: Sequence[Any]) -> pa.Array:
    if column.field == "pKind":
        values = list(map(queue_name_of if column.name == "queue" else serializer_name_of, values))
    if column.name == "parent_queue":
        values = [kind and queue_name_of(kind) for kind in values]
    if column.type != _TIME:
        return pa.array(values, column.type)
    if column.name == "due_at":
        values = [None if value == clock.BLOCKED else value for value in values]
    # As in `clock.to_datetime`, one wild value must not break every read.
    ms = pc.max_element_wise(pa.array(values, pa.int64()), 0, skip_nulls=False)
    ms = pc.min_element_wise(ms, clock.LATEST, skip_nulls=False)
    return pc.multiply(ms, 1000).cast(_TIME)
