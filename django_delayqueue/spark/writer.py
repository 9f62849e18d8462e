"""`df.write` and `df.writeStream`: each task offers its Arrow batches, a transaction apiece."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql import types
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)

from .. import serializers
from ..core import clock
from ..dialects import NewRow
from ..exceptions import InvalidArgument, InvalidPayload
from ..lifecycle.groups import positions
from ..lifecycle.offer import load_rows
from ..lifecycle.rows import build_rows
from ..offers import Offer
from ..storage.store import Store, require_extended
from .options import Options
from .project import Project, closing_connections
from .values import plain

_NESTED = (types.StructType, types.MapType, types.ArrayType)
_COLUMNS: dict[str, tuple[tuple[type, ...], str]] = {
    "key": ((types.StringType, types.IntegralType), "a string or an integer"),
    "payload": (
        (*_NESTED, types.StringType, types.BinaryType),
        "a struct, a map, an array, a string or binary",
    ),
    "scheduled_at": (
        (types.TimestampType, types.NullType),
        "a timestamp, which unlike a date or a timestamp_ntz names one moment",
    ),
    "priority": ((types.IntegralType, types.NullType), "an integer"),
    "headers": (
        (types.StructType, types.MapType, types.StringType, types.NullType),
        "a struct, a map or a JSON string",
    ),
    "group": ((types.StringType, types.IntegralType, types.NullType), "a string or an integer"),
}


class Writer:
    def __init__(
        self, project: Project, given: Mapping[str, str], schema: types.StructType, overwrite: bool
    ) -> None:
        if overwrite:
            raise InvalidArgument('A queue cannot be overwritten: use the mode "append".')
        options = Options(given, "queue", "can_update")
        self.project, self.queue = project, project.require_plain(options.queue())
        self.can_update = options.flag("can_update") is not False
        _check(schema, project.store(self.queue))
        # Fixed here, so that a retried task offers just what it did before, and changes nothing.
        self.now_ms = clock.now_ms()

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        store = self.project.store(self.queue)
        with closing_connections():
            for batch in filter(len, iterator):
                load_rows(store, self._rows_naming_errors(store, batch))
        return WriterCommitMessage()

    def _rows_naming_errors(self, store: Store, batch: pa.RecordBatch) -> list[NewRow]:
        try:
            return self._rows(store, batch)
        except InvalidArgument as error:
            if len(batch) == 1:
                key = batch["key"][0].as_py()
                raise type(error)(f"The row with the key {key!r:.220}: {error}") from None
        # Halve the batch until the row is found, so that the error can name it.
        half = len(batch) // 2
        return self._rows_naming_errors(store, batch[:half]) + self._rows_naming_errors(
            store, batch[half:]
        )

    def _rows(self, store: Store, batch: pa.RecordBatch) -> list[NewRow]:
        for name in ("key", "payload"):
            if batch[name].null_count:
                raise InvalidArgument(f"The {name} is null.")
        names, standard = batch.schema.names, _standard_columns(store)

        def column(name: str) -> pa.Array:
            return batch[name] if name in names and name in standard else pa.nulls(len(batch))

        micros = column("scheduled_at").cast(pa.int64()).fill_null(self.now_ms * 1000)
        own = {name: batch[name].to_pylist() for name in names if name not in standard}
        payloads = _payloads(store, batch["payload"])
        values = zip(
            zip(*serializers.encode_each(store.spec.serializer, payloads), strict=True),
            batch["key"].cast(pa.string()).to_pylist(),
            micros.to_pylist(),
            column("priority").cast(pa.int64()).fill_null(0).to_pylist(),
            _headers(column("headers")),
            column("group").cast(pa.string()).to_pylist(),
            strict=True,
        )
        offers = (
            Offer(
                payload,
                key=key,
                at=clock.Milliseconds(at // 1000),  # type: ignore[arg-type]
                priority=priority,
                can_update=self.can_update,
                headers=headers,
                group=group,
                fields=own and {name: each[index] for name, each in own.items()},
            )
            for index, (payload, key, at, priority, headers, group) in enumerate(values)
        )
        rows = build_rows(store, offers, encoded=True)
        if column("group").null_count == len(batch):
            return rows
        # The job's start only stands in for "now". Such a row is undelayed, and so keeps its order.
        return [
            row._replace(groupPosition=positions.BY_ID) if is_undelayed else row
            for row, is_undelayed in zip(
                rows, column("scheduled_at").is_null().to_pylist(), strict=True
            )
        ]


class BatchWriter(Writer, DataSourceArrowWriter):
    pass


class StreamWriter(Writer, DataSourceStreamArrowWriter):
    pass


def _standard_columns(store: Store) -> list[str]:
    """A table without the mixin may have a field of its own that is called `group`."""
    return [name for name in _COLUMNS if name != "group" or store.shape.is_extended]


def _check(schema: types.StructType, store: Store) -> None:
    standard, own = _standard_columns(store), [field.attname for field in store.shape.own_fields]
    if "group" in schema.names and "group" not in own:
        require_extended(store.model, "There is a column 'group'")
    for name in ("key", "payload"):
        if name not in schema.names:
            raise InvalidArgument(f"There is no column {name!r} among {schema.names}.")
    for field in schema:
        if schema.names.count(field.name) > 1:
            raise InvalidArgument(f"There are two columns named {field.name!r}.")
        if field.name in standard:
            accepted, expected = _COLUMNS[field.name]
            if not isinstance(field.dataType, accepted):
                found = field.dataType.simpleString()
                raise InvalidArgument(f"The column {field.name!r} must be {expected}, not {found}.")
        elif field.name not in own:
            # Passing over a misspelt `scheduled_at` would deliver everything at once.
            raise InvalidArgument(
                f"A message has no place for the column {field.name!r}. Put it in the payload or "
                f"drop it. The columns are {', '.join([*standard, *own])}."
            )


def _payloads(store: Store, column: pa.Array) -> list[Any]:
    if pa.types.is_nested(column.type):
        return plain(column)
    # Text and bytes are the stored form, so the queue's consumers must be able to read them.
    serializer = store.spec.serializer
    return [serializers.decode(serializer, data) for data in column.cast(pa.binary()).to_pylist()]


def _headers(column: pa.Array) -> list[Any]:
    try:
        return [json.loads(each) if isinstance(each, str) else each for each in plain(column)]
    except (ValueError, RecursionError) as error:
        raise InvalidPayload(f"The headers are not JSON: {error}.") from None
