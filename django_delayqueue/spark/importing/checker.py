"""On the executors: each row of the input becomes a checked message, or a problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from ...core import validation
from ...dialects.rows import STATEMENT_BYTES
from ...lifecycle.attempts import storable
from ...lifecycle.rows import build_rows
from ...storage.store import Store
from ..files.formats import BLOCK_ROWS
from ..files.layout import BadFile, Layout
from ..project import Project
from .messages import Row


class Checked(NamedTuple):
    """A row of the frame that the rest of an import works on."""

    file: int
    place: int
    row: str
    """As the file of rejects shows it."""
    encoding: str = ""
    key: str | None = None
    payload: bytes | None = None
    due_ms: int | None = None
    priority: int | None = None
    group: str | None = None
    date_order: str | None = None
    doubt: str | None = None
    problem: str | None = None
    is_fatal: bool = False


_TYPES = {
    "file": ("int", pa.int32()),
    "place": ("long", pa.int64()),
    "payload": ("binary", pa.binary()),
    "due_ms": ("long", pa.int64()),
    "priority": ("int", pa.int32()),
    "is_fatal": ("boolean", pa.bool_()),
}
_COLUMNS = {name: _TYPES.get(name, ("string", pa.string())) for name in Checked._fields}
_ARROW_SCHEMA = pa.schema([(name, kind) for name, (_, kind) in _COLUMNS.items()])
SCHEMA = ", ".join(f"`{name}` {kind}" for name, (kind, _) in _COLUMNS.items())


@dataclass(frozen=True)
class Checker:
    project: Project
    queue: str
    layout: Layout
    now_ms: int
    """Fixed by the driver, so that every task and every attempt gives a row the same time."""
    keys_only: bool = False

    def store(self) -> Store:
        return self.project.store(self.queue)

    def check(self, store: Store, at: Checked, read: Callable[[], dict[str, Any]]) -> Checked:
        """`at` says where the row is, and `read` gives its values."""
        try:
            row = Row(read(), self.layout)
            if self.keys_only:
                return at._replace(key=validation.key(row.key()), doubt=row.doubt)
            offer = row.offer(store.spec, self.now_ms)
            [new] = build_rows(store, [offer])
        except ValueError as error:
            return at._replace(problem=problem_of(error), is_fatal=isinstance(error, BadFile))
        due_ms = None if offer.at is None else new.scheduledAt
        message = new.pKey, new.payload, due_ms, new.priority, new.group
        return Checked(*at[:4], *message, row.date_order, row.doubt)


def problem_of(error: Exception) -> str:
    return storable(str(error), 1000)


def batches(rows: Iterator[Checked]) -> Iterator[pa.RecordBatch]:
    while part := list(_up_to_a_batch(rows)):
        yield pa.record_batch(list(zip(*part, strict=True)), schema=_ARROW_SCHEMA)


def _up_to_a_batch(rows: Iterator[Checked]) -> Iterator[Checked]:
    size = 0
    for row in islice(rows, BLOCK_ROWS):
        yield row
        if (size := size + len(row.row)) > STATEMENT_BYTES:
            return
