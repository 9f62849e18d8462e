"""Holding, rescheduling and cancelling messages, without losing their due times.

A held row has no `scheduledAt`, so its time is an entry in the trail. Each action takes locked rows
and returns their exits, for `bulk.act` to store.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, ExpressionWrapper, QuerySet
from django.db.models.expressions import Combinable
from django.db.models.lookups import GreaterThanOrEqual

from ..core import clock
from ..core.kinds import is_celery
from ..db import PerRow, RowRef
from ..db.store import Store, bigint
from ..exceptions import InvalidArgument
from ..groups import line
from ..steps import exits as step_exits
from . import trail
from .exits import Changed, Exits, Removal


class _Row(NamedTuple):
    id: Any
    scheduledAt: int | None
    scheduledAtInitially: int
    lockUuid: str | None
    expiresAt: int | None

    def due_at(self, trail_: object, now: int) -> int:
        """The time to restore later. A leased or blocked row goes back among those that are due.

        A blocked row must not be restored as blocked: what it waits for may end meanwhile.
        """
        if self.scheduledAt is None:  # a hold by a plain UPDATE has no entry
            entry = trail.due_time_entry(trail_)
            return entry["due"] if entry else self.scheduledAtInitially
        if self.scheduledAt == clock.BLOCKED or self.lockUuid:
            return min(self.scheduledAtInitially, now)
        return self.scheduledAt


def hold(store: Store, refs: Sequence[RowRef]) -> Exits:
    """Take away the due times, and note them in the trails."""
    trails, now = _trails(store, refs), clock.now_ms()
    due_times = {row.id: row.due_at(None, now) for row in _rows(store, refs)}
    noted = _noted(trails, trail.HELD, due_times)
    return dict.fromkeys(refs, Changed({"scheduledAt": None, "trail": noted}))


def unhold(store: Store, refs: Sequence[RowRef]) -> Exits:
    """Give each row its time back, even one that has passed, since that orders it among the due."""
    trails, now = _trails(store, refs), clock.now_ms()
    entries = {id: entry for id, each in trails.items() if (entry := trail.due_time_entry(each))}
    due_times = {row.id: row.due_at(trails[row.id], now) for row in _rows(store, refs)}
    held_at = {ref: entries[ref.id].get("at", 0) for ref in refs if ref.id in entries}
    for ref in step_exits.woken_while_held(store, held_at):
        due_times[ref.id] = min(due_times[ref.id], now)
    return _ending_holds(refs, trails, {"scheduledAt": PerRow(due_times)})


def refuse_past_expiry(rows: QuerySet[Any], due_at: Combinable) -> None:
    """Raise if a new due time, which is an expression, would keep any of them from ever running."""
    is_too_late = GreaterThanOrEqual(
        ExpressionWrapper(due_at, BigIntegerField()), bigint("expiresAt")
    )
    doomed = rows.filter(is_too_late, expiresAt__gt=clock.now_ms()).order_by()
    for key, expires_at in doomed.values_list("pKey", "expiresAt")[:1]:
        raise InvalidArgument(
            f"The message {key!r} expires at {expires_at}, so at its new time it would never run. "
            "Choose an earlier time, cancel it, or offer it again with a longer `expires`."
        )


def reschedule(store: Store, refs: Sequence[RowRef], due_at: Combinable) -> Exits:
    """Set the due times to an expression. That ends the hold of any row that is held."""
    # The position comes first because MySQL assigns from left to right.
    changes = {"groupPosition": line.rescheduled(due_at), "scheduledAt": due_at}
    rows = _rows(store, refs)
    if expiring := [row.id for row in rows if row.expiresAt is not None]:
        refuse_past_expiry(store.rows.filter(pk__in=expiring), due_at)
    held = {row.id for row in rows if row.scheduledAt is None}
    return _ending_holds(refs, _trails(store, [ref for ref in refs if ref.id in held]), changes)


def cancel(store: Store, refs: Sequence[RowRef]) -> Exits:
    """Cancel the rows, and note in its trail any due time that a row's archived copy would lose.

    The archive keeps only the first due time. No note is needed if both times have passed.
    """
    if is_celery(store.kind):
        return _revoke(store, refs)
    rows, now = _rows(store, refs), clock.now_ms()
    held = {row.id for row in rows if row.scheduledAt is None}
    trails = _trails(store, [ref for ref in refs if ref.id in held])
    moved = {
        row.id: due_at
        for row in rows
        if (due_at := row.due_at(trails.get(row.id), now)) != row.scheduledAtInitially
        and max(due_at, row.scheduledAtInitially) > now
    }
    if some := [ref for ref in refs if ref.id in moved]:
        noted = _noted(_trails(store, some), trail.CANCELLED, moved)
        store.table.update(store.kind, some, {"trail": noted})
    return dict.fromkeys(refs, Removal.CANCELLED)


def _revoke(store: Store, refs: Sequence[RowRef]) -> Exits:
    """Mark Celery's tasks and make them due. Only its worker can settle their results and chords.

    A task that a worker holds keeps its lease, or it could both run and be discarded.
    """
    marks = PerRow({ref.id: json.dumps({"revoked": ref.id}) for ref in refs})
    leased = {row.id for row in _rows(store, refs) if row.lockUuid}
    store.table.update(store.kind, [ref for ref in refs if ref.id in leased], {"headers": marks})
    waiting = [ref for ref in refs if ref.id not in leased]
    return dict.fromkeys(waiting, Changed({"headers": marks, "scheduledAt": clock.now_ms()}))


def is_revoked(id: int, headers: str | None) -> bool:
    """A mark names its row, so it does not apply to the new row that a retry makes."""
    return headers is not None and json.loads(headers).get("revoked") == id


def _rows(store: Store, refs: Sequence[RowRef]) -> list[_Row]:
    found = store.table.select(store.kind, refs, store.table.listed(_Row._fields))
    return list(map(_Row._make, found))


def _trails(store: Store, refs: Sequence[RowRef]) -> dict[Any, object]:
    stored = store.table.read(store.kind, refs, "trail") if refs else {}
    return {id: json.loads(text or "null") for id, text in stored.items()}


def _noted(trails: Mapping[Any, object], event: str, due_times: Mapping[Any, int]) -> PerRow:
    noted = {id: trail.with_due_time(trails[id], event, due_at) for id, due_at in due_times.items()}
    return PerRow({id: json.dumps(each) for id, each in noted.items()})


def _ending_holds(
    refs: Sequence[RowRef], trails: Mapping[Any, object], changes: Mapping[str, object]
) -> Exits:
    """Leave each trail as it was before the hold."""
    noted = {id: each for id, each in trails.items() if trail.due_time_entry(each)}
    rest = {id: trail.without_due_time(each) for id, each in noted.items()}
    earlier = PerRow({id: json.dumps(each) for id, each in rest.items() if each})
    unnoted, emptied = Changed(changes), Changed({**changes, "trail": None})
    shortened = Changed({**changes, "trail": earlier})
    exits = {id: shortened if each else emptied for id, each in rest.items()}
    return {ref: exits.get(ref.id, unnoted) for ref in refs}
