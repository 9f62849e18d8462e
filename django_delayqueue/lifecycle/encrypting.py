"""Encrypting rows that are stored already, or encrypting them again under the first key."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from django.db.models import BinaryField, Model, Q, Value
from django.db.models.functions import Length, Substr
from django.db.models.lookups import Exact

from ..core import encryption, registry
from ..db import PerRow, RowRef, Table, app_models
from ..db.columns import chunks
from ..db.store import Store
from ..exceptions import CannotDecrypt
from . import trail
from .exits import RESULT_NOT_STORED, class_in

Row = dict[str, Any]
"""Some columns as the driver gives them, with JSON as text."""

Renew = Callable[[Row], Row]
Counts = Counter[str]

REWRITTEN, UNREADABLE = "rewritten", "unreadable"


def rewrite(
    table: Table,
    kind: str,
    columns: Sequence[str],
    renew: Renew,
    refs: Sequence[RowRef],
    *,
    wait: bool,
) -> tuple[Counts, list[RowRef]]:
    """Lock rows, and store what `renew` makes of their columns. It voids no lease.

    Returns the counts, and the rows that were locked or gone.
    """
    listed = [
        table.json_as_text.format(table.column[name]) if name == "trail" else table.column[name]
        for name in columns
    ]
    counts = Counts()
    changes: defaultdict[str, PerRow] = defaultdict(PerRow)
    with table.transaction():
        found = table.select(
            kind, refs, ", ".join([table.pk, *listed]), lock="wait" if wait else "skip"
        )
        for id, *values in found:
            old = dict(zip(columns, map(_as_bytes, values), strict=True))
            try:
                new = {name: value for name, value in renew(old).items() if value != old[name]}
            except CannotDecrypt:
                counts[UNREADABLE] += 1
                continue
            counts[REWRITTEN] += bool(new)
            for name, value in new.items():
                changes[name][id] = value
        for name, by_id in changes.items():
            table.update(kind, [ref for ref in refs if ref.id in by_id], {name: by_id})
    ids = {row[0] for row in found}
    return counts, [ref for ref in refs if ref.id not in ids]


def encrypt_in_clear(store: Store, rows: Sequence[RowRef], *, wait: bool) -> None:
    """Encrypt those of these live messages that were offered in clear."""
    in_clear = store.all_messages.exclude(payload_starts(encryption.MARK_BYTES))
    most, sizes = store.table.rows_per_write, dict[int, int]()
    for part in chunks(rows, most):
        found = in_clear.filter(pk__in=[row.id for row in part])
        sizes |= dict(found.values_list("pk", Length("payload")))
    for some in chunks([row for row in rows if row.id in sizes], most, lambda row: sizes[row.id]):
        rewrite(store.table, store.kind, columns_of(store.model), renewed_message, some, wait=wait)


def is_encrypted(store: Store, key: str) -> bool:
    """Whether the live message with this key is, whatever this process has declared."""
    return store.with_key(key).filter(payload_starts(encryption.MARK_BYTES)).exists()


def payload_head(length: int = encryption.HEAD_LENGTH) -> Substr:
    return Substr("payload", 1, length, output_field=BinaryField())  # type: ignore[arg-type]


def payload_starts(head: bytes) -> Q:
    return Q(Exact(payload_head(len(head)), Value(head, BinaryField())))


def columns_of(model: type[Model]) -> list[str]:
    """The columns that `renewed_message` needs, from a table of messages or the archive."""
    names = ["pKind", "payload", "payloadIsJson", "lastError", "trail"]
    is_archive = model is app_models.ArchivedMessage
    return [*names, "result", "errorSummary", "outcome"] if is_archive else names


def renewed_message(row: Row) -> Row:
    """A message's columns, with all that is encrypted or ought to be under the first key."""
    payload = row["payload"].encode() if isinstance(row["payload"], str) else row["payload"]
    is_secret = registry.is_encrypted(row["pKind"]) or encryption.is_encrypted(payload)

    def renewed(value: Any) -> Any:
        return encryption.renewed(value, is_secret=is_secret)

    new: Row = {name: renewed(row[name]) for name in ("lastError", "result") if name in row}
    if is_secret:
        new |= {"payload": renewed(payload), "payloadIsJson": False}
    if is_secret and row.get("errorSummary"):
        is_success = row["outcome"] == "succeeded"
        new["errorSummary"] = RESULT_NOT_STORED if is_success else class_in(row["errorSummary"])
    entries = json.loads(row["trail"] or "null")
    if (changed := trail.with_texts(entries, renewed)) != entries:
        new["trail"] = json.dumps(changed)
    return new


def renewed_texts(row: Row) -> Row:
    """Columns that are all secret, under the first key."""
    return {name: encryption.renewed(text, is_secret=True) for name, text in row.items()}


def _as_bytes(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value
