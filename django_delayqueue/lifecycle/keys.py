"""The rules for a key that is offered more than once.

Its runs never overlap. A worker's lease is stored on the message's row, so it would be lost when
the message is replaced, dropped or cancelled while its handler runs. Whoever does that copies the
lease to a `KeyLease` first. The worker renews the copy, and deletes it when the handler returns. A
claim that meets such a lease puts the new message off until then.

Its dead letters go out of date. They are marked when a later message with the same key is claimed
or removed, so that a retry does not bring old data back after new.
"""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from django.db.models import Case, Q, When

from ..core import clock
from ..core.validation import MAX_KEY_LENGTH
from ..db import RowRef, app_models
from ..db.columns import WORKER_TOKEN, RawRow, text_refs
from ..db.queries import earlier_versions
from ..db.store import Store, bigint
from ..db.transactions import wake_workers
from .lease import Lease

EARLIER_RUN = "an earlier run of its key"
"""The `lockOwner` of a message that has been put off. Any other write to the row clears it."""

LOCKED_RETRY_MS = 100


def worker_token() -> str:
    """Make a token that marks a worker's claim.

    Only such leases are copied, since a person may hold one from `poll` for hours.
    """
    return WORKER_TOKEN + secrets.token_hex(14)


def is_workers(token: str | None) -> bool:
    return token is not None and token.startswith(WORKER_TOKEN)


# Taking a row away from its handler


_TIMES = ("scheduledAt", "scheduledAtInitially", "expiresAt")
_LOCKED = ("pKey", "group", "workflow", "lockUuid", "lockOwner", *_TIMES)


@dataclass(eq=False)
class LockedRow(RowRef):
    """A row that this transaction has locked, with the lease and the times that it had then."""

    lease_token: str | None
    owner: str | None
    scheduled_at: int | None
    first_due_at: int
    expires_at: int | None


def lock(store: Store, refs: Sequence[RowRef], *, wait: bool = True) -> list[LockedRow]:
    """Lock the rows, and return those that were locked as they are now."""
    table = store.table
    columns = ", ".join([f"{table.name}.{table.pk}", *map(table.qualified, _LOCKED)])
    return _locked(store, table.select(store.kind, refs, columns, lock="wait" if wait else "skip"))


def lock_keys(store: Store, keys: Collection[str]) -> list[LockedRow]:
    """Lock the live rows that have these keys."""
    found = store.table.find(("id", *_LOCKED), "pKey", sorted(keys), lock=True, pKind=store.kind)
    locked = _locked(store, found)
    # A row that was deleted while we waited for it may have been inserted anew.
    anew = find(store, set(keys) - {row.key for row in locked})
    return locked + lock_keys(store, anew) if anew else locked


def _locked(store: Store, found: Iterable[RawRow]) -> list[LockedRow]:
    key_of = store.table.key_of
    return [
        LockedRow(id, key or key_of(id), None, *rest, group=group, workflow=workflow)
        for id, key, group, workflow, *rest in found
    ]


def find(store: Store, keys: Iterable[str]) -> dict[str, RowRef]:
    """The live rows that have these keys, by key. Nothing is locked."""
    columns = ("id", "pKey", "group", "workflow")
    return {
        key: RowRef(id, key, None, group=group, workflow=workflow)
        for id, key, group, workflow in store.table.find(
            columns, "pKey", list(keys), pKind=store.kind
        )
    }


def copy_leases(store: Store, rows: Iterable[LockedRow]) -> None:
    """Keep the keys of those that a worker has claimed. Call it as they lose their leases."""
    running = [row for row in rows if is_workers(row.lease_token)]
    _insert(store, [(row.key, row.lease_token, row.scheduled_at) for row in running])


# The worker's side


def renew(store: Store, leases: Sequence[Lease], until: int) -> None:
    """Keep the keys of leases that could not be renewed on their rows.

    An open transaction may be replacing the row, and its copy of the lease may run out before it
    commits. So the worker stores a copy of its own if it sees none.
    """
    if not leases:
        return
    copies = _copies(store, leases)
    table = store.related_sql(app_models.KeyLease)
    renewed = table.update(store.kind, text_refs(copies), {"expiresAt": until}, wait=False)
    for lease in leases:
        lease.may_have_copy = True
    unkept = set(leases) - {copies[id] for id in renewed}
    _insert(store, [(lease.key, lease.token, until) for lease in unkept])


def release(store: Store, leases: Sequence[Lease], *, at: int | None = None) -> list[Lease]:
    """Give up the keys of runs that have ended, and make the messages that waited for them due.

    With `at`, the runs will have ended by that time, and keep their keys until then.
    Returns those that have to be tried again, because a row was locked.
    """
    if not (copies := _copies(store, [each for each in leases if is_workers(each.token)])):
        return []
    table = store.related_sql(app_models.KeyLease)
    with table.transaction():
        # Locked first, so that a claim which is putting a message off has committed by then.
        locked = table.lock(store.kind, text_refs(copies), wait=False)
        unwoken = _wake(store, [copies[id] for id in locked])
        ended = [id for id in locked if copies[id].key not in unwoken]
        if at is None:
            released = table.delete(store.kind, text_refs(ended))
        else:
            released = table.update(store.kind, text_refs(ended), {"expiresAt": at})
    return [lease for id, lease in copies.items() if id not in released]


def _wake(store: Store, ended: Sequence[Lease]) -> set[str]:
    """Make the messages due that wait for these runs. Returns the keys of those that are locked."""
    rows = {lease.key: RowRef(lease.id, lease.key, None) for lease in ended}
    if store.shape.has_keys:  # the key may have a new row by now
        rows = find(store, rows)
    return {row.key for row in make_due(store, list(rows.values()))}


def make_due(store: Store, rows: Sequence[RowRef]) -> list[RowRef]:
    """End the wait of those that a claim has put off. Return those of them that were locked."""
    owners = store.table.read(store.kind, rows, "lockOwner")
    if not (waiting := [row for row in rows if owners.get(row.id) == EARLIER_RUN]):
        return []
    now, still_waits = clock.now_ms(), Q(lockOwner=EARLIER_RUN, lockUuid__isnull=True)
    due_at = Case(When(still_waits, then=bigint(now)), default=bigint("scheduledAt"))
    woken = store.table.update(store.kind, waiting, {"scheduledAt": due_at}, wait=False)
    wake_workers(store.connection, store.kind, now)
    return [row for row in waiting if row.id not in woken]


def _copies(store: Store, leases: Sequence[Lease]) -> dict[str, Lease]:
    """Find the key leases of these runs. Returns each `Lease` by the ids of its copies."""
    wanted = {(_stored(lease.key), lease.token): lease for lease in leases}
    table, keys = store.related_sql(app_models.KeyLease), [key for key, _ in wanted]
    found = table.find(("id", "pKey", "token"), "pKey", keys, pKind=store.kind)
    return {id: wanted[key, token] for id, key, token in found if (key, token) in wanted}


def _insert(store: Store, leases: Sequence[tuple[str, str | None, int | None]]) -> None:
    """Store key leases, each given as a key, a token and the time at which it lapses."""
    rows = [(secrets.token_hex(16), store.kind, _stored(key), *rest) for key, *rest in leases]
    if rows:
        store.related_sql(app_models.KeyLease).insert(
            ("id", "pKind", "pKey", "token", "expiresAt"), rows
        )


def _stored(key: str) -> str:
    """Cut a key to fit its column. The pk that stands in for one on a `Queued` row may not."""
    return key[:MAX_KEY_LENGTH]


# A claim's side


def screen(store: Store, leases: Sequence[Lease], lapsed_before: int) -> dict[Lease, list[str]]:
    """Mark the dead letters that these outdate, and return those that may not start yet.

    Each comes with the ids of the key leases that it waits for. It has none if it only waits for a
    dead letter that was locked.

    Only PostgreSQL's claim can tell by itself that there is nothing to find.
    """
    keys = [_stored(lease.key) for lease in leases if not lease.row.isScreened]
    if not keys:
        return {}
    since = min(lapsed_before, clock.now_ms())
    tables = store.related_sql(app_models.KeyLease), store.related_sql(app_models.ArchivedMessage)
    running, archived = earlier_versions(*tables, store.kind, keys, since)
    if not (running or archived):
        return {}
    waits: dict[str, list[str]] = {key: [] for key in _mark_outdated(store, archived)}
    waits |= running
    return {lease: waits[key] for lease in leases if (key := _stored(lease.key)) in waits}


def next_tries(store: Store, waiting: dict[Lease, list[str]]) -> dict[Lease, int]:
    """When each should be claimed again. Put them off in the same transaction.

    The leases that they wait for stay locked until then, so that none can end unseen.
    """
    table, soon = store.related_sql(app_models.KeyLease), clock.after(LOCKED_RETRY_MS)
    awaited = text_refs(id for ids in waiting.values() for id in ids)
    ends = dict(table.select(store.kind, awaited, table.listed(("id", "expiresAt")), lock="skip"))
    return {lease: max([soon, *[ends.get(id, 0) for id in ids]]) for lease, ids in waiting.items()}


# Dead letters


def outdate(store: Store, keys: Sequence[str]) -> None:
    """Mark the dead letters of messages that are being removed without a claim.

    One that is locked is passed over. A retry locks it and then waits for the message's row, so to
    wait here would deadlock. That retry undoes nothing, since the message never ran.
    """
    if keys and store.shape.has_keys:
        archive = store.related_sql(app_models.ArchivedMessage)
        found = archive.find(("id", "pKey"), "pKey", keys, pKind=store.kind, isOutdated=False)
        _mark_outdated(store, dict(found))


def _mark_outdated(store: Store, archived: dict[int, str]) -> Collection[str]:
    """Mark archived rows, given as keys by id. Returns the keys of those locked or gone."""
    rows = [RowRef(id, key, None) for id, key in archived.items()]
    archive = store.related_sql(app_models.ArchivedMessage)
    marked = archive.update(store.kind, rows, {"isOutdated": True}, wait=False)
    return {key for id, key in archived.items() if id not in marked}
