"""The table of gathers, and the keys that tie children to them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When
from django.db.models.functions import Substr

from ..db import RowRef, Table, app_models
from ..db.base.table import Lock
from ..db.columns import chunks, text_refs
from ..db.store import Store
from ..lifecycle.exits import Exits, is_archived
from . import records

if TYPE_CHECKING:
    from ..models import ChildResult


KEY_START = "gather~"
_child_key = re.compile(KEY_START + r"([0-9a-f]{32})/(\d{6})").fullmatch
KEYS_PER_QUERY = 500
_COPIED = {"parentKind": "pKind", "parentKey": "pKey", "parentWorkflow": "workflow"}


class Gather(NamedTuple):
    """A row of `models.Gather`."""

    workflow: str
    table: str
    pKind: str
    pKey: str
    id: str
    depth: int
    total: int
    pending: int
    isFatal: bool
    queues: str

    def parent_store(self, store: Store) -> Store:
        return store.beside(self.table, self.pKind)

    def child_keys(self) -> list[str]:
        return [child_key(self.id, index) for index in range(self.total)]

    def child_stores(self, store: Store) -> list[Store]:
        return [store.beside(label, kind) for label, kind in json.loads(self.queues)]


def child_key(gather_id: str, index: int) -> str:
    return f"{KEY_START}{gather_id}/{index:06d}"


def has_child(rows: Iterable[RowRef]) -> bool:
    """Whether any of these messages is a child. Every ack asks, so it has no loop in Python."""
    return any(map(str.startswith, map(attrgetter("key"), rows), repeat(KEY_START)))


def gather_id_of(key: str) -> str | None:
    """The id of a child's gather, or None if this is not the key of a child."""
    found = _child_key(key)
    return found[1] if found else None


def index_of(key: str) -> int:
    return int(key[-6:])


def keys_of(gather_id: str, column: str = "pKey") -> Q:
    """Match the keys of a gather's children.

    It is a range, because `startswith` ignores case on SQLite. "0" follows "/".
    """
    start = KEY_START + gather_id
    return Q((f"{column}__gt", f"{start}/"), (f"{column}__lt", f"{start}0"))


def results_of(store: Store, gather_id: str) -> QuerySet[ChildResult]:
    return store.related_table(app_models.ChildResult).filter(keys_of(gather_id, "key"))


def table(store: Store) -> Table:
    return store.related_sql(app_models.Gather)


def read(store: Store, ids: Iterable[str], *, lock: Lock = None) -> dict[str, Gather]:
    sql = table(store)
    rows = sql.select(store.kind, text_refs(ids), sql.listed(Gather._fields), lock=lock)
    return {gather.id: gather for gather in map(Gather._make, rows)}


def of_workflows(store: Store, workflows: Collection[str]) -> list[Gather]:
    ids = records.find(store, ("gather",), workflows, sort=records.GATHER)
    return list(read(store, [id for (id,) in ids if id is not None]).values())


def update(store: Store, ids: Iterable[str], **changes: object) -> None:
    table(store).update(store.kind, text_refs(ids), changes)


def lookups() -> dict[str, Case]:
    """An expression for each of the archive's parent fields, for any table of messages."""
    gather_id = Substr(OuterRef("pKey"), len(KEY_START) + 1, 32)
    gather = app_models.Gather.objects.filter(pk=gather_id)
    return {
        name: Case(When(pKey__startswith=KEY_START, then=Subquery(gather.values(source))))
        for name, source in _COPIED.items()
    }


def copy_parents(store: Store, exits: Exits) -> None:
    """Name the parent in the row of each child that these exits have archived.

    A live child's key leads to its `Gather`, which names the parent. That row is deleted with the
    parent, so an archived child is given a copy.
    """
    children = [row for row in exits if row.key.startswith(KEY_START)]
    keys = [row.key for row in children if is_archived(exits[row], store.spec.keep_ms)]
    archive = store.related_table(app_models.ArchivedMessage)
    for part in chunks(keys, KEYS_PER_QUERY):
        # Updated by id, so that InnoDB does not wait for the keys' earlier rows.
        new = archive.filter(pKind=store.kind, pKey__in=part, parentKey=None)
        archive.filter(pk__in=list(new.values_list("pk", flat=True))).update(**lookups())
