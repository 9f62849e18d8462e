"""`df.write` and `df.writeStream`: tasks check and stage rows, and the commit publishes them."""

import difflib
import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import pyarrow as pa
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error
from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage

from .. import serializers
from ..campaigns import memory, publishing, staging
from ..campaigns.memory import Terms
from ..campaigns.publishing import WriteCounts
from ..campaigns.staging import Rows
from ..core import registry, validation
from ..core.registry import QueueRef
from ..db import NewRow, own_columns
from ..db.store import Store
from ..exceptions import InvalidArgument, InvalidPayload
from ..lifecycle.rows import headers_text
from .options import Options, PipelineError
from .project import Project, closing_connections
from .values import plain, widened
from .versions import DataSourceStreamArrowWriter

logger = logging.getLogger("django_delayqueue")

T = TypeVar("T")

_NESTED = (types.StructType, types.MapType, types.ArrayType)
_COLUMNS: dict[str, tuple[tuple[type, ...], str]] = {
    "key": ((types.StringType, types.IntegralType), "a string or an integer"),
    "payload": (
        (*_NESTED, types.StringType, types.BinaryType),
        "a struct, a map, an array, a string or binary",
    ),
    "scheduled_at": (
        (types.TimestampType,),
        "a timestamp, which unlike a date or a timestamp_ntz names one moment",
    ),
    "priority": ((types.IntegralType, types.NullType), "an integer"),
    "headers": (
        (types.StructType, types.MapType, types.StringType, types.NullType),
        "a struct, a map or a JSON string",
    ),
    "group": ((types.StringType, types.IntegralType, types.NullType), "a string or an integer"),
}
_REQUIRED = {
    "offer": ("key", "payload"),
    "cancel": ("key",),
    "reschedule": ("key", "scheduled_at"),
}
"""The columns that each action needs. Only an offer takes others too."""
_ACTIONS_OF = {"can_update": ["offer"], "resend": ["offer"], "remember": ["offer", "cancel"]}
_SKIPPED = {
    "left_out": "on a cancel list",
    "finished": "finished, failed or cancelled before",
    "running": "running",
    "superseded": "whose keys have been offered by others meanwhile",
    "refused": "refused by the table, and kept as dead letters",
}

ACCEPTED = ("other-campaign", "undeclared-queue")


def write_counts(queue: QueueRef, write_id: str | None = None) -> WriteCounts | None:
    """Count what became of the rows of a queue's latest write, or of the one with this id."""
    store = Store.of(queue)
    writes = staging.writes_in(store.using).filter(pKind=store.kind, isFinished=True)
    if write_id is not None:
        writes = writes.filter(pk=_name_of(store, write_id))
    counts = writes.order_by("-createdAt").values_list("counts", flat=True).first()
    return None if counts is None else WriteCounts(**counts)


def _name_of(store: Store, write_id: str) -> str:
    return hashlib.sha256(f"{store.kind}|{write_id}".encode()).hexdigest()


@dataclass
class StagedByTask(WriterCommitMessage):
    """What one attempt at a task has staged. Spark passes on only the attempt that it counts."""

    write: str
    task: str
    chunks: int


class Writer:
    """What batch and streaming writes share. It is made on the driver, and copied to the tasks."""

    def __init__(
        self, project: Project, given: Mapping[str, str], schema: types.StructType, overwrite: bool
    ) -> None:
        if overwrite:
            raise InvalidArgument('A queue cannot be overwritten: use the mode "append".')
        options = Options(given, "queue", "action", "campaign", *_ACTIONS_OF, "accept", "write_id")
        self.project, self.queue = project, project.require_plain(options.queue())
        accepted = options.choices("accept", *ACCEPTED)
        self.terms = _terms(options, "other-campaign" in accepted)
        self.write_id = options.text("write_id")
        store = project.store(self.queue).require_keys()
        self.names = _checked_names(schema, store, self.terms.action)
        declared = {*project.queues, *registry.declared}
        if self.queue not in declared and "undeclared-queue" not in accepted:
            raise InvalidArgument(
                f'{undeclared(self.queue, declared)} To go on, pass accept="undeclared-queue".'
            )

    def name(self) -> str:
        """In a task: the name of the write, which is the same for a repeat of it."""
        raise NotImplementedError

    def write(self, iterator: Iterator[pa.RecordBatch]) -> StagedByTask:
        store = self.project.store(self.queue)
        done = StagedByTask(self.name(), uuid.uuid4().hex, 0)
        with closing_connections():
            try:
                for batch in filter(len, iterator):
                    rows = _read(store, self.terms.action, batch.rename_columns(self.names))
                    self._refuse_other_campaigns(store, rows)
                    self._refuse_times_past_expiry(store, rows)
                    done.chunks += staging.stage(store, done.write, done.task, rows)
            except Exception:
                if done.chunks:
                    with suppress(Error):  # a worker removes them later
                        staging.discard(store, done.write, task=done.task)
                raise
        return done

    def _commit(self, write: str, done: Sequence[StagedByTask]) -> None:
        store = self.project.store(self.queue)
        with closing_connections():
            if not staging.is_committed(store, write):
                staging.commit(store, write, self.terms, {each.task: each.chunks for each in done})
            elif self.write_id is not None and staging.is_other_write(store, write, self.terms):
                raise InvalidArgument(
                    f"The write_id {self.write_id!r} has been used for another action or campaign "
                    f"of {self.queue!r}, so nothing was written. Give each write its own."
                )
            elif self.write_id is not None:
                logger.warning("Not repeating the write %r to %r.", self.write_id, self.queue)
            try:
                staging.discard(store, write)
                counts = publishing.publish(store, write)._asdict()
            except Exception as error:
                raise PipelineError(
                    "The write is committed, but not all of it is published yet. A worker or "
                    f"`delayqueue prune` will finish it. The cause: {error!r}"
                ) from error
        skipped = [f"{counts[name]:,} {why}" for name, why in _SKIPPED.items() if counts[name]]
        if skipped and self.write_id is None:  # whoever names a write can ask for its counts
            logger.warning("A write to %r left out rows: %s.", self.queue, "; ".join(skipped))

    def _abort(self, write: str) -> None:
        with closing_connections():
            staging.discard(self.project.store(self.queue), write)

    def _refuse_other_campaigns(self, store: Store, rows: Rows) -> None:
        terms = self.terms
        if terms.can_update and not terms.takes_from_others and store.run(store.rows.exists):
            found = store.run(partial(memory.survey, store, rows.keys, terms))
            for key, campaign in found.taken_from_others(terms).items():
                raise InvalidArgument(
                    f"The key {key!r} is waiting in the campaign {campaign!r}, whose message this "
                    'would replace. Use other keys, or pass accept="other-campaign".'
                )

    def _refuse_times_past_expiry(self, store: Store, rows: Rows) -> None:
        if self.terms.action == "reschedule":
            due_times = dict(zip(rows.keys, rows.due_times, strict=True))
            columns = "pKey", "campaign", "expiresAt"
            find = partial(store.table.find, columns, "pKey", rows.keys, pKind=store.kind)
            for key, campaign, expires_at in store.run(find):
                is_listed = self.terms.campaign in (None, campaign)
                if is_listed and expires_at is not None and expires_at <= due_times[key]:
                    raise InvalidArgument(f"The message {key!r} would expire before its new time.")


class BatchWriter(Writer, DataSourceArrowWriter):
    """The writer of `df.write`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        write_id = uuid.uuid4().hex if self.write_id is None else self.write_id
        self._name = _name_of(self.project.store(self.queue), write_id)

    def name(self) -> str:
        return self._name

    def commit(self, messages: Sequence[WriterCommitMessage | None]) -> None:
        self._commit(self._name, cast(Sequence[StagedByTask], messages))

    def abort(self, messages: Sequence[WriterCommitMessage | None]) -> None:
        self._abort(self._name)


class StreamWriter(Writer, DataSourceStreamArrowWriter):
    """The writer of `df.writeStream`. Each commit has a new one, which the tasks tell its name."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.write_id is not None:
            raise InvalidArgument("A stream takes no 'write_id': its checkpoint names its writes.")

    def name(self) -> str:
        # The query's id is stored in its checkpoint, so a new checkpoint has a new one.
        task, names = TaskContext.get(), ("sql.streaming.queryId", "streaming.sql.batchId")
        query, batch = (task and task.getLocalProperty(name) for name in names)
        if not (query and batch):
            raise PipelineError("Spark has not told this task which micro-batch it belongs to.")
        return staging.batch_name(query, int(batch))

    def commit(self, messages: Sequence[WriterCommitMessage | None], batchId: int) -> None:
        done = cast(Sequence[StagedByTask], messages)
        if any(each.chunks for each in done):
            self._commit(done[0].write, done)

    def abort(self, messages: Sequence[WriterCommitMessage | None], batchId: int) -> None:
        for write in {each.write for each in messages if isinstance(each, StagedByTask)}:
            self._abort(write)


def undeclared(queue: str, declared: Iterable[str]) -> str:
    """Say that a queue is not declared, and name a similar one that is."""
    close = difflib.get_close_matches(queue, sorted(declared), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"This project declares no queue {queue!r}.{hint}"


def _terms(options: Options, accepts_other_campaign: bool) -> Terms:
    action, campaign = options.choice("action", *_REQUIRED), options.campaign()
    for name, actions in _ACTIONS_OF.items():
        if options.flag(name) is not None and action not in actions:
            raise InvalidArgument(f"The action {action!r} has no use for the option {name!r}.")
    remember = options.flag("remember")
    if action == "offer" and campaign:
        if remember is False:
            raise InvalidArgument("A campaign always remembers. To send again, pass resend=True.")
        remember = True
    can_update, resend = options.flag("can_update") is not False, bool(options.flag("resend"))
    takes = accepts_other_campaign or not campaign or action != "offer"
    return Terms(action, campaign, can_update, bool(remember), resend, takes)


def _checked_names(schema: types.StructType, store: Store, action: str) -> list[str]:
    """Return the columns' names as we spell them. Like Spark, this ignores their case."""
    known = [*_COLUMNS, *[field.attname for field in store.shape.own_fields]]
    spelling = {name.lower(): name for name in known}
    names = [name if name in known else spelling.get(name.lower(), name) for name in schema.names]
    required = _REQUIRED[action]
    for name in required:
        if name not in names:
            raise InvalidArgument(f"There is no column {name!r} among {schema.names}.")
    for name, field in zip(names, schema, strict=True):
        if names.count(name) > 1:
            raise InvalidArgument(f"There are two columns named {name!r}.")
        if action != "offer" and name not in required:
            # Whoever passes a payload here may have meant to offer it.
            raise InvalidArgument(
                f"The action {action!r} has no use for the column {name!r}. "
                f"Select only {' and '.join(required)}."
            )
        if name not in known:
            # Passing over a misspelt `scheduled_at` would deliver everything at once.
            raise InvalidArgument(
                f"A message has no place for the column {name!r}. Put it in the payload or "
                f"drop it. The columns are {', '.join(known)}."
            )
        if name in _COLUMNS and not isinstance(field.dataType, _COLUMNS[name][0]):
            expected, found = _COLUMNS[name][1], field.dataType.simpleString()
            raise InvalidArgument(f"The column {name!r} must be {expected}, not {found}.")
    return names


def _read(store: Store, action: str, batch: pa.RecordBatch) -> Rows:
    """Check a batch, and if a row is bad, raise an error that names its key."""
    try:
        return _checked_rows(store, action, batch)
    except InvalidArgument as error:
        if len(batch) == 1:
            key = batch["key"][0].as_py()
            raise type(error)(f"The row with the key {key!r:.220}: {error}") from None
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            _read(store, action, half)
        raise


def _checked_rows(store: Store, action: str, batch: pa.RecordBatch) -> Rows:
    """Apply the checks of `offer` a column at a time, which is several times quicker."""

    def column(name: str) -> pa.Array:
        return batch[name] if name in batch.column_names else pa.nulls(len(batch))

    def optional(name: str, check: Callable[[pa.Array], list[T]]) -> Sequence[T | None]:
        return [None] * len(batch) if column(name).null_count == len(batch) else check(batch[name])

    for name in ("key", "payload", "scheduled_at"):
        if name in batch.column_names and batch[name].null_count:
            raise InvalidArgument(f"The {name} is null.")
    keys = batch["key"].cast(pa.string()).to_pylist()
    for extreme in (min(keys, key=len), max(keys, key=len)):
        validation.key(extreme)
    validation.text(joined := "".join(keys), "key", len(joined))  # for their characters
    due_times = optional("scheduled_at", _due_times)
    if action != "offer":
        return Rows(keys, due_times)
    payloads = serializers.encode_each(store.spec.serializer, _payloads(store, batch["payload"]))
    priorities = column("priority").cast(pa.int64()).fill_null(0)
    for priority in priorities.unique().to_pylist():
        validation.priority(priority)
    headers, groups = optional("headers", _headers), optional("group", _groups)
    fields = []
    if store.shape.own_fields:
        own = {n: widened(batch[n]).to_pylist() for n in batch.column_names if n not in _COLUMNS}
        fields = [_own_fields(store, {n: own[n][row] for n in own}) for row in range(len(batch))]
    return Rows(keys, due_times, *payloads, priorities.to_pylist(), headers, groups, fields)


def _due_times(column: pa.Array) -> list[int]:
    times = [micros // 1000 for micros in column.cast(pa.int64()).to_pylist()]
    for extreme in (min(times), max(times)):
        validation.in_range(extreme, "scheduled_at")
    return times


def _groups(column: pa.Array) -> list[str | None]:
    names = column.cast(pa.string()).to_pylist()
    return [None if name is None else validation.group(name) for name in names]


def _own_fields(store: Store, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given fields as JSON can hold them. The others get their defaults later."""
    own_columns.add(store, NewRow(), given)  # only to check them
    message, fields = store.model(**own_columns.load(store.model, given)), {}
    for field in [field for field in store.shape.own_fields if field.attname in given]:
        is_plain = isinstance(value := field.value_from_object(message), bool | int | float | None)
        fields[field.attname] = value if is_plain else field.value_to_string(message)
    return dict(json.loads(json.dumps(fields, cls=DjangoJSONEncoder)))


def _payloads(store: Store, column: pa.Array) -> list[Any]:
    if pa.types.is_nested(column.type):
        return plain(column)
    # Text and bytes are the stored form, so the queue's consumers must be able to read them.
    serializer = store.spec.serializer
    return [serializers.decode(serializer, data) for data in column.cast(pa.binary()).to_pylist()]


def _headers(column: pa.Array) -> list[str | None]:
    try:
        given = [json.loads(each) if isinstance(each, str) else each for each in plain(column)]
    except (ValueError, RecursionError) as error:
        raise InvalidPayload(f"The headers are not JSON: {error}.") from None
    return [None if each is None else headers_text(each) for each in given]
