"""Holding, rescheduling and cancelling messages, without losing their due times.

A held row has no `scheduledAt`, so its time is an entry in the trail. Each action takes locked rows
and returns their exits, for `bulk.act` to store.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from django.db.models import BigIntegerField, ExpressionWrapper, QuerySet
from django.db.models.expressions import Combinable
from django.db.models.lookups import GreaterThanOrEqual

from ..core import clock
from ..core.kinds import is_celery
from ..db import PerRow, RowRef
from ..db.store import Store, bigint
from ..exceptions import InvalidArgument
from ..groups import line
from ..steps import waits
from . import trail
from .exits import Changed, Exits, Removal
from .keys import LockedRow


def hold(store: Store, rows: Sequence[LockedRow]) -> Exits:
    """Take away the due times, and note them in the trails."""
    trails, now = _trails(store, rows), clock.now_ms()
    due_times = {row.id: _due_at(row, None, now) for row in rows}
    noted = _noted(trails, trail.HELD, due_times)
    return dict.fromkeys(rows, Changed({"scheduledAt": None, "trail": noted}))


def unhold(store: Store, rows: Sequence[LockedRow]) -> Exits:
    """Give each row its time back, even one that has passed, since that orders it among the due."""
    trails, now = _trails(store, rows), clock.now_ms()
    entries = {id: entry for id, each in trails.items() if (entry := trail.due_time_entry(each))}
    due_times = {row.id: _due_at(row, trails[row.id], now) for row in rows}
    held_at: dict[RowRef, int] = {r: entries[r.id].get("at", 0) for r in rows if r.id in entries}
    for row in waits.ended_while_held(store, held_at):
        due_times[row.id] = min(due_times[row.id], now)
    return _ending_holds(rows, trails, {"scheduledAt": PerRow(due_times)})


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


def reschedule(store: Store, rows: Sequence[LockedRow], due_at: Combinable) -> Exits:
    """Set the due times to an expression. That ends the hold of any row that is held."""
    # The position comes first because MySQL assigns from left to right.
    changes = {"groupPosition": line.rescheduled(due_at), "scheduledAt": due_at}
    if expiring := [row.id for row in rows if row.expires_at is not None]:
        refuse_past_expiry(store.rows.filter(pk__in=expiring), due_at)
    return _ending_holds(rows, _trails(store, _held(rows)), changes)


def cancel(store: Store, rows: Sequence[LockedRow]) -> Exits:
    """Cancel the rows, and note in its trail any due time that a row's archived copy would lose.

    The archive keeps only the first due time. No note is needed if both times have passed.
    """
    if is_celery(store.kind):
        return _revoke(store, rows)
    trails, now = _trails(store, _held(rows)), clock.now_ms()
    moved = {
        row.id: due_at
        for row in rows
        if (due_at := _due_at(row, trails.get(row.id), now)) != row.first_due_at
        and max(due_at, row.first_due_at) > now
    }
    if some := [row for row in rows if row.id in moved]:
        noted = _noted(_trails(store, some), trail.CANCELLED, moved)
        store.table.update(store.kind, some, {"trail": noted})
    return dict.fromkeys(rows, Removal.CANCELLED)


def _revoke(store: Store, rows: Sequence[LockedRow]) -> Exits:
    """Mark Celery's tasks and make them due. Only its worker can settle their results and chords.

    A task that a worker holds keeps its lease, or it could both run and be discarded.
    """
    marks = PerRow({row.id: json.dumps({"revoked": row.id}) for row in rows})
    store.table.update(store.kind, [row for row in rows if row.lease_token], {"headers": marks})
    waiting = [row for row in rows if not row.lease_token]
    return dict.fromkeys(waiting, Changed({"headers": marks, "scheduledAt": clock.now_ms()}))


def is_revoked(id: int, headers: str | None) -> bool:
    """A mark names its row, so it does not apply to the new row that a retry makes."""
    return headers is not None and json.loads(headers).get("revoked") == id


def _held(rows: Sequence[LockedRow]) -> list[LockedRow]:
    return [row for row in rows if row.scheduled_at is None]


def _due_at(row: LockedRow, trail_: object, now: int) -> int:
    """The time to restore later. A leased or blocked row goes back among those that are due.

    A blocked row must not be restored as blocked: what it waits for may end meanwhile.
    """
    if row.scheduled_at is None:  # a hold by a plain UPDATE has no entry
        entry = trail.due_time_entry(trail_)
        return entry["due"] if entry else row.first_due_at
    if row.scheduled_at == clock.BLOCKED or row.lease_token:
        return min(row.first_due_at, now)
    return row.scheduled_at


def _trails(store: Store, rows: Sequence[LockedRow]) -> dict[Any, object]:
    stored = store.table.read(store.kind, rows, "trail") if rows else {}
    return {id: json.loads(text or "null") for id, text in stored.items()}


def _noted(trails: Mapping[Any, object], event: str, due_times: Mapping[Any, int]) -> PerRow:
    noted = {id: trail.with_due_time(trails[id], event, due_at) for id, due_at in due_times.items()}
    return PerRow({id: json.dumps(each) for id, each in noted.items()})


def _ending_holds(
    rows: Sequence[LockedRow], trails: Mapping[Any, object], changes: Mapping[str, object]
) -> Exits:
    """Leave each trail as it was before the hold."""
    noted = {id: each for id, each in trails.items() if trail.due_time_entry(each)}
    rest = {id: trail.without_due_time(each) for id, each in noted.items()}
    earlier = PerRow({id: json.dumps(each) for id, each in rest.items() if each})
    unnoted, emptied = Changed(changes), Changed({**changes, "trail": None})
    shortened = Changed({**changes, "trail": earlier})
    exits = {id: shortened if each else emptied for id, each in rest.items()}
    return {row: exits.get(row.id, unnoted) for row in rows}
