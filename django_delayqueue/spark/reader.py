"""`spark.read`: either table, by ranges of ids, claiming nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from django.db.models import Count, Max, Min, QuerySet
from pyspark.sql.datasource import DataSourceReader, InputPartition

from ..db import app_models
from ..exceptions import InvalidArgument
from .columns import BATCH_ROWS, Column, batches
from .options import Options
from .project import Project, closing_connections

ROWS_PER_PARTITION = 50_000
MOST_PARTITIONS = 8


class Reader(DataSourceReader):
    # There is no pushFilters: Spark would apply one query's filters to the next on the same frame.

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
                yield from batches(rows.filter(pk__gte=start, pk__lt=end), self.columns)
                start = end

    def _rows(self) -> QuerySet[Any]:
        using = self.project.alias(self.database)
        model: Any = app_models.ArchivedMessage if self.is_archive else app_models.DelayedMessage
        if self.queue is None:
            rows: QuerySet[Any] = model.objects.using(using)
        else:
            store = self.project.store(self.queue)
            model = model if self.is_archive else store.model
            rows = model.objects.using(using if self.database else store.using).in_queue(
                store.queue
            )
        return rows.filter(**self.filters)
