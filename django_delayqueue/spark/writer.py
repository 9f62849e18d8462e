"""`df.write` and `df.writeStream`: tasks check and stage rows, and the commit publishes them."""

import difflib
import hashlib
import json
import logging
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error
from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage

from .. import serializers
from ..campaigns import memory, staging
from ..campaigns.memory import Terms
from ..campaigns.staging import Staged, WriteCounts
from ..core import registry, validation
from ..core.registry import QueueRef
from ..db import NewRow, app_models, own_columns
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
    "finished": "finished or cancelled before",
    "running": "running",
    "refused": "refused by the table, and kept as dead letters",
}

ACCEPTED = ("other-campaign", "undeclared-queue")


def write_counts(queue: QueueRef, write_id: str | None = None) -> WriteCounts | None:
    """Count what became of the rows of a queue's latest write, or of the one with this id."""
    store = Store.of(queue)
    writes = store.related_table(app_models.BulkWrite).filter(pKind=store.kind, isFinished=True)
    if write_id is not None:
        writes = writes.filter(pk=_name_of(store, write_id))
    counts = writes.order_by("-createdAt").values_list("counts", flat=True).first()
    return None if counts is None else WriteCounts(**counts)


def _name_of(store: Store, write_id: str) -> str:
    return hashlib.sha256(f"{store.kind}|{write_id}".encode()).hexdigest()


@dataclass
class StagedByTask(WriterCommitMessage):
    """Spark passes on only the message of the attempt that it counts."""

    write: str
    task: str
    chunks: int


class Writer:
    def __init__(
        self, project: Project, given: Mapping[str, str], schema: types.StructType, overwrite: bool
    ) -> None:
        if overwrite:
            raise InvalidArgument('A queue cannot be overwritten: use the mode "append".')
        options = Options(given, "queue", "action", "campaign", *_ACTIONS_OF, "accept", "write_id")
        self.project, self.queue = project, project.require_plain(options.queue())
        self.terms, self.write_id = _terms(options), options.text("write_id")
        self.accepted = options.choices("accept", *ACCEPTED)
        store = project.store(self.queue).require_keys()
        self.names = _checked_names(schema, store, self.terms.action)
        declared = {*project.queues, *registry.declared}
        if self.queue not in declared and "undeclared-queue" not in self.accepted:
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
                    rows = self._read(partial(self._rows, store), batch.rename_columns(self.names))
                    self._refuse_other_campaigns(store, rows)
                    self._refuse_times_past_expiry(store, rows)
                    done.chunks += staging.stage(store, done.write, done.task, rows)
            except Exception:
                if done.chunks:
                    with suppress(Error):  # a worker removes them later
                        staging.discard(store, done.write, done.task)
                raise
        return done

    def _commit(self, write: str, messages: Sequence[Any]) -> None:
        store = self.project.store(self.queue)
        with closing_connections():
            if not staging.is_committed(store, write):
                tasks = {message.task: message.chunks for message in messages}
                chunks = _without_repeats(store, staging.staged_chunks(store, write, tasks))
                staging.commit(store, write, self.terms, chunks)
            elif self.write_id is not None and staging.is_other_write(store, write, self.terms):
                raise InvalidArgument(
                    f"The write_id {self.write_id!r} has been used for another action or campaign "
                    f"of {self.queue!r}, so nothing was written. Give each write its own."
                )
            elif self.write_id is not None:
                logger.warning("Not repeating the write %r to %r.", self.write_id, self.queue)
            try:
                staging.discard(store, write)
                counts = staging.publish(store, write)._asdict()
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

    def _refuse_other_campaigns(self, store: Store, rows: Sequence[Staged]) -> None:
        terms = self.terms
        may_replace = terms.action == "offer" and terms.campaign and terms.can_update
        if may_replace and "other-campaign" not in self.accepted and store.run(store.rows.exists):
            found = store.run(partial(memory.survey, store, [row.key for row in rows], terms))
            for key, campaign in found.taken_from_others(terms).items():
                raise InvalidArgument(
                    f"The key {key!r} is waiting in the campaign {campaign!r}, whose message this "
                    'would replace. Use other keys, or pass accept="other-campaign".'
                )

    def _refuse_times_past_expiry(self, store: Store, rows: Sequence[Staged]) -> None:
        if self.terms.action == "reschedule":
            due_times = {row.key: row.due_at for row in rows}
            columns = "pKey", "campaign", "expiresAt"
            find = partial(store.table.find, columns, "pKey", list(due_times), pKind=store.kind)
            for key, campaign, expires_at in store.run(find):
                is_listed = self.terms.campaign in (None, campaign)
                if is_listed and expires_at is not None and expires_at <= due_times[key]:
                    raise InvalidArgument(f"The message {key!r} would expire before its new time.")

    def _read(self, read: Callable[[pa.RecordBatch], list[T]], batch: pa.RecordBatch) -> list[T]:
        """What `read` makes of each row, or an error that names a bad row's key."""
        try:
            for name in ("key", "payload", "scheduled_at"):
                if name in self.names and batch[name].null_count:
                    raise InvalidArgument(f"The {name} is null.")
            return read(batch)
        except InvalidArgument as error:
            if len(batch) == 1:
                key = batch["key"][0].as_py()
                raise type(error)(f"The row with the key {key!r:.220}: {error}") from None
        # Halve the batch until the row is found.
        half = len(batch) // 2
        return self._read(read, batch[:half]) + self._read(read, batch[half:])

    def _rows(self, store: Store, batch: pa.RecordBatch) -> list[Staged]:
        def column(name: str) -> pa.Array:
            return batch[name] if name in self.names else pa.nulls(len(batch))

        def checked(check: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
            return [None if value is None else check(value) for value in values]

        # With the checks that `offer` uses, but a column at a time, which takes half as long.
        names = checked(validation.key, batch["key"].cast(pa.string()).to_pylist())
        micros = column("scheduled_at").cast(pa.int64()).to_pylist()
        due_times = checked(lambda at: validation.in_range(at // 1000, "scheduled_at"), micros)
        if self.terms.action != "offer":
            return list(map(Staged, names, due_times))
        payloads = _payloads(store, batch["payload"])
        encoded, are_json = serializers.encode_each(store.spec.serializer, payloads)
        priorities = column("priority").cast(pa.int64()).fill_null(0)
        checked(validation.priority, priorities.unique().to_pylist())
        own = {n: widened(batch[n]).to_pylist() for n in self.names if n not in _COLUMNS}
        fields: Iterable[dict[str, Any] | None] = [None] * len(batch)
        if store.shape.own_fields:
            given = ({name: own[name][index] for name in own} for index in range(len(batch)))
            fields = map(partial(_own_fields, store), given)
        rows = zip(
            names,
            due_times,
            [data.decode("latin-1") for data in encoded],
            are_json,
            priorities.to_pylist(),
            checked(headers_text, _headers(column("headers"))),
            checked(validation.group, column("group").cast(pa.string()).to_pylist()),
            fields,
            strict=True,
        )
        return list(map(Staged._make, rows))


class BatchWriter(Writer, DataSourceArrowWriter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        write_id = uuid.uuid4().hex if self.write_id is None else self.write_id
        self._name = _name_of(self.project.store(self.queue), write_id)

    def name(self) -> str:
        return self._name

    def commit(self, messages: Sequence[WriterCommitMessage | None]) -> None:
        self._commit(self._name, messages)

    def abort(self, messages: Sequence[WriterCommitMessage | None]) -> None:
        self._abort(self._name)


class StreamWriter(Writer, DataSourceStreamArrowWriter):
    """Spark makes a new one for each commit, which learns the write's name from the tasks."""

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

    def commit(self, messages: Sequence[Any], batchId: int) -> None:
        if any(message.chunks for message in messages):
            self._commit(messages[0].write, messages)

    def abort(self, messages: Sequence[Any], batchId: int) -> None:
        for write in {message.write for message in messages if message is not None}:
            self._abort(write)


def undeclared(queue: str, declared: Iterable[str]) -> str:
    close = difflib.get_close_matches(queue, sorted(declared), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"This project declares no queue {queue!r}.{hint}"


def _terms(options: Options) -> Terms:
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
    return Terms(action, campaign, can_update, bool(remember), resend)


def _without_repeats(store: Store, chunks: Sequence[int]) -> list[int]:
    """Drop the rows that repeat another, and refuse those that only repeat its key.

    Returns the chunks that are left. The keys are sorted in a temporary file, as any number may be.
    """
    left = dict.fromkeys(chunks)
    with closing(sqlite3.connect("")) as scratch:
        run = scratch.execute
        run("CREATE TABLE staged (key TEXT, chunk INTEGER)")
        run("CREATE TABLE repeated (key TEXT PRIMARY KEY, message BLOB)")
        for chunk in chunks:
            listed = staging.keys_as_json(store, chunk)
            run("INSERT INTO staged SELECT value, ? FROM json_each(?)", (chunk, listed))
        run("INSERT INTO repeated SELECT key, NULL FROM staged GROUP BY key HAVING count(*) > 1")

        def is_first(row: Staged) -> bool:
            found = run("SELECT message FROM repeated WHERE key = ?", (row.key,)).fetchone()
            if found is None:
                return True
            message = hashlib.sha256(repr(row).encode()).digest()
            if found[0] not in (None, message):
                raise InvalidArgument(
                    f"The key {row.key!r} is in several rows that differ, so nothing was written. "
                    "Keep one row for each key."
                )
            run("UPDATE repeated SET message = ? WHERE key = ?", (message, row.key))
            return found[0] is None

        affected = "SELECT DISTINCT chunk FROM staged WHERE key IN (SELECT key FROM repeated)"
        has_repeats = run("SELECT 1 FROM repeated").fetchone()
        for (chunk,) in sorted(run(affected)) if has_repeats else ():
            rows = list(filter(is_first, staging.read(store, chunk)))
            staging.rewrite(store, chunk, rows)
            if not rows:
                del left[chunk]
    return list(left)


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


def _own_fields(store: Store, given: Mapping[str, Any]) -> dict[str, Any]:
    """Only the given ones are staged. The defaults of the others are made when it is published."""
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


def _headers(column: pa.Array) -> list[Any]:
    try:
        return [json.loads(each) if isinstance(each, str) else each for each in plain(column)]
    except (ValueError, RecursionError) as error:
        raise InvalidPayload(f"The headers are not JSON: {error}.") from None
