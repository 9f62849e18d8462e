"""The table of step records. Whoever writes to it has locked the message, or will before commit."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..db import Table, app_models
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import InvalidArgument, StepError

# The sorts of record. They are stored, so they must not change.
STEP, SLEEP, RECEIVE, GATHER, EVENT = "step", "sleep", "receive", "gather", "event"

# A step that did not return has one of these sorts instead of STEP.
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


class Record(NamedTuple):
    """A row of `Step`, less the address of its message. `result` is JSON text."""

    id: str
    sort: str
    name: str
    occurrence: int
    position: int = NO_POSITION
    startedAt: int = 0
    finishedAt: int | None = None
    until: int | None = None
    gather: str | None = None
    result: str | None = None

    @property
    def value(self) -> Any:
        return None if self.result is None else json.loads(self.result)

    @property
    def has_event(self) -> bool:
        """Whether it is a wait that has received one."""
        return self.sort == RECEIVE and self.result is not None

    def __str__(self) -> str:
        return repr(self.name) + (f" (call {self.occurrence})" if self.occurrence > 1 else "")


def call_of(sort: str) -> str:
    """The call that makes a record of this sort."""
    return STEP if sort in (*FAILURES, CANCELLED) else sort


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


def table(store: Store) -> Table:
    return store.related_sql(app_models.Step)


def read(store: Store, workflow: str, **same: Any) -> list[Record]:
    return list(
        map(Record._make, table(store).find(Record._fields, "workflow", [workflow], **same))
    )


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
