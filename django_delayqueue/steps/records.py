"""The table of step records. Whoever writes to it has locked the message, or will before commit."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from typing import Any, NamedTuple

from ..core import encryption
from ..db import Table, app_models
from ..db.columns import RawRow, text_refs
from ..db.store import Store
from ..exceptions import InvalidArgument, StepError

# The sorts of record. They are stored, so they must not change.
STEP, SLEEP, RECEIVE, GATHER, EVENT = "step", "sleep", "receive", "gather", "event"
WITHDRAWN = "withdrawn"
"""An event that an operator has taken back. It stays, so that no other gets its position."""
EVENTS = (EVENT, WITHDRAWN)

# A step that did not return has one of these sorts instead of STEP.
RAISED = "raised"
"""It raised, and is to be called again. No replay raises this."""
FAILED = "failed"
"""It raised, and the handler went on."""
TENTATIVE = "tentative"
"""It raised, and only another asyncio task went on. The handler may yet fail with it."""
FATAL = "fatal"
"""It was FAILED, and has since made its message a dead letter. A requeue deletes it."""
CANCELLED = "cancelled"
"""Its asyncio task was cancelled, and the handler went on."""
FAILURES = (FAILED, TENTATIVE, FATAL)

NO_POSITION = -1
"""The position of a call that has not been given one yet."""
END = 2**31 - 1
"""A position after every record's."""


class Record(NamedTuple):
    """A row of `Step`, less the address of its message. `details` and `result` are JSON text."""

    id: str
    sort: str
    name: str
    occurrence: int
    position: int = NO_POSITION
    startedAt: int = 0
    finishedAt: int | None = None
    until: int | None = None
    gather: str | None = None
    details: str | None = None
    result: str | None = None

    @property
    def value(self) -> Any:
        return None if self.result is None else json.loads(self.result)

    def detail(self, name: str, default: Any = None) -> Any:
        return json.loads(self.details).get(name, default) if self.details else default

    def with_details(self, **details: object) -> "Record":
        return self._replace(details=json.dumps(json.loads(self.details or "{}") | details))

    @property
    def attempts(self) -> int:
        """How often a step has been called, leaving out calls that a crash or a stop cut short."""
        return int(self.detail("attempts", 1))

    @property
    def waits_for(self) -> str:
        """What its message has in `waitsFor` during this wait."""
        return f"{self.sort}/{self.gather or self.name}"

    @property
    def has_event(self) -> bool:
        """Whether it is a wait that has received one."""
        return self.sort == RECEIVE and self.result is not None

    @property
    def title(self) -> str:
        """What the admin calls it."""
        is_repeated = self.occurrence > 1 and self.sort not in EVENTS
        return f"{self.name} #{self.occurrence}" if is_repeated else self.name

    def __str__(self) -> str:
        return repr(self.name) + (f" (call {self.occurrence})" if self.occurrence > 1 else "")


class Owned(NamedTuple):
    """A record, among those of several workflows."""

    workflow: str
    record: Record


_BRIEF = Record._fields[:-1]
"""The columns less `result`, which may be large."""


def call_of(sort: str) -> str:
    """The call that makes a record of this sort."""
    return STEP if sort in (*FAILURES, RAISED, CANCELLED) else sort


def digest(*parts: object) -> str:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=16).hexdigest()


def first_workflow_id(token: str, row_id: object) -> str:
    """The id for a message's first record.

    It is made from the lease, so that a handler and the sender of an event arrive at the same one.
    """
    return digest(token, row_id)


def address(store: Store, key: str, workflow: str) -> dict[str, str]:
    """The columns that say whose a record is."""
    label = store.model._meta.label_lower
    return {"workflow": workflow, "table": label, "pKind": store.kind, "pKey": key}


def row(
    store: Store, key: str, workflow: str, record: Record, *, is_secret: bool
) -> dict[str, object]:
    """The columns to store for a record."""
    if is_secret and record.sort != RECEIVE:  # whose result only says which event it took
        record = record._replace(result=encryption.encrypt(record.result))
    return address(store, key, workflow) | record._asdict()


def table(store: Store) -> Table:
    return store.related_sql(app_models.Step)


def read(store: Store, workflow: str, **same: Any) -> list[Record]:
    return _loaded(table(store).find(Record._fields, "workflow", [workflow], **same))


def stretch(
    store: Store,
    workflow: str,
    sort: str,
    start: int,
    count: int | None = None,
    *,
    results: bool = False,
    **same: object,
) -> list[Record]:
    """Up to `count` records of a sort from the position `start` on. A negative count reads back."""
    columns, same = Record._fields if results else _BRIEF, same | {"workflow": workflow}
    found = table(store).stretch(columns, "position", start, count, same | {"sort": sort})
    return _loaded(found)


def get(store: Store, workflow: str, id: str) -> Record | None:
    """One record, without its result."""
    return next(iter(_loaded(table(store).find(_BRIEF, "id", [id], workflow=workflow))), None)


def by_id(store: Store, ids: Sequence[str]) -> list[Record]:
    return _loaded(table(store).find(Record._fields, "id", ids))


def last(store: Store, workflow: str, sort: str, **same: Any) -> Record | None:
    """The latest record of a sort, without its result."""
    found = stretch(store, workflow, sort, END, -1)
    # That is nearly always the one, and with a further condition a planner may read them all.
    if found and any(getattr(found[0], name) != value for name, value in same.items()):
        found = stretch(store, workflow, sort, END, -1, **same)
    return next(iter(found), None)


def _loaded(rows: Iterable[RawRow]) -> list[Record]:
    return [
        each._replace(result=encryption.decrypt(each.result))
        if each.result and each.result.startswith(encryption.MARK)
        else each
        for each in starmap(Record, rows)
    ]


def of_workflows(store: Store, workflows: Iterable[str], **same: Any) -> list[Owned]:
    """Their records, without the results."""
    found = find(store, ("workflow", *_BRIEF), workflows, **same)
    return [Owned(workflow, Record(*rest)) for workflow, *rest in found]


def find(store: Store, columns: Sequence[str], workflows: Iterable[str], **same: Any) -> list[Any]:
    """Read some columns of these workflows' records, where other columns have the `same` values."""
    return table(store).find(columns, "workflow", list(workflows), **same)


def update(store: Store, id: str, **changes: object) -> None:
    table(store).update(store.kind, text_refs([id]), changes)


@contextmanager
def checking(what: str = "") -> Iterator[None]:
    """Turn a bad argument into a `StepError`, since every retry would pass it again."""
    try:
        yield
    except InvalidArgument as error:
        raise StepError(f"{what}{error}") from None
