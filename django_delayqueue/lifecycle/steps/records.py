"""The table of step records. Whoever writes to it has locked the message, or will before commit."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...dialects import Table
from ...dialects.rows import text_refs
from ...storage.store import Store

# The sorts of record. They are stored, so they must not change.
STEP, SLEEP, RECEIVE, GATHER, EVENT = "step", "sleep", "receive", "gather", "event"


class Record(NamedTuple):
    """A row of `Step`, less the address of its message. `result` is JSON text."""

    id: str
    sort: str
    name: str
    occurrence: int
    position: int = 0
    startedAt: int = 0
    finishedAt: int | None = None
    until: int | None = None
    gather: str | None = None
    result: str | None = None

    @property
    def value(self) -> Any:
        return None if self.result is None else json.loads(self.result)

    def __str__(self) -> str:
        return repr(self.name) + (f" (call {self.occurrence})" if self.occurrence > 1 else "")


def digest(*parts: object) -> str:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=16).hexdigest()


def first_workflow_id(token: str, row_id: Any) -> str:
    """Made from the lease, so that a handler and a sender of an event arrive at the same one."""
    return digest(token, row_id)


def address(store: Store, key: str, workflow: str) -> dict[str, str]:
    """The columns that say whose a record is."""
    label = store.model._meta.label_lower
    return {"workflow": workflow, "table": label, "pKind": store.kind, "pKey": key}


def table(store: Store) -> Table:
    return store.related_sql("Step")


def read(store: Store, workflow: str, **same: Any) -> list[Record]:
    return list(
        map(Record._make, table(store).find(Record._fields, "workflow", [workflow], **same))
    )


def find(store: Store, columns: Sequence[str], workflows: Iterable[str], **same: Any) -> list[Any]:
    return table(store).find(columns, "workflow", list(workflows), **same)


def update(store: Store, id: str, **changes: Any) -> None:
    table(store).update(store.kind, text_refs([id]), changes)
