"""What a message's exit does to its group.

Its place ends, and the line advances. If it is a dead letter, it stops its ordered group until it
is requeued, skipped or deleted.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from django.apps import apps
from django.db import transaction
from django.db.models import Max, QuerySet

from ..core import clock
from ..core.utils import grouped
from ..db import NewRow, RowRef, app_models, in_callers_transaction
from ..db.columns import chunks
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..lifecycle.exits import Exits, Finish, Released, Removal, is_dead_letter
from ..lifecycle.lease import Lease
from . import debounce, line, permits

if TYPE_CHECKING:
    from ..models import ArchivedMessage

Archived = TypeVar("Archived", bound="QuerySet[ArchivedMessage]")

KEYS_PER_QUERY = 500


def applies_to(store: Store, rows: Iterable[RowRef | NewRow]) -> bool:
    """Whether the exits of these rows may concern a group."""
    # A consumer knows its queue's options. A producer or an operator's script may not.
    in_groups = filter(line.group_of, rows)
    return store.spec.groups is not None or any(not isinstance(r, Lease) for r in in_groups)


def react(store: Store, exits: Exits, finish: Finish) -> None:
    """Do what has to commit with a batch of exits. `finish` calls it after their write."""
    options = store.spec.groups
    exits = {row: exit for row, exit in exits.items() if row.group is not None}
    if options is not None and options.stops_on_failure:
        _stop(store, [row for row, exit in exits.items() if is_dead_letter(exit)])
    if options is not None and options.debounce is not None:
        debounce.finish_merged(store, exits, finish)
    if options is not None:
        given_back = [row for row, exit in exits.items() if isinstance(exit, Released)]
        _return_starts(store, cast(list[Lease], given_back))
    if unleased := {row: exit for row, exit in exits.items() if row.token is None}:
        _after_change(store, unleased)


def _return_starts(store: Store, given_back: Sequence[Lease]) -> None:
    """A message that never started uses none of its group's `rate`."""
    unstarted = [lease for lease in given_back if lease.started_at is None]
    unused = [(line.group_of(each), each.counts_until) for each in unstarted if each.counts_until]
    permits.return_starts(store, unused)


def _after_change(store: Store, exits: Exits) -> None:
    """Advance the groups of rows that an offer or an operator has changed."""
    lines = line.read(store, {row.group for row in exits}, 2)
    # Two such transactions may each see the other's row at the front, and unblock nothing. So a
    # claim looks again after the commit. A queue whose groups are only labels has no such claims.
    in_doubt = [
        group
        for group, rows in lines.items()
        if store.spec.groups is not None or any(row.scheduledAt == clock.BLOCKED for row in rows)
    ]
    permits.look_again(store, dict.fromkeys(in_doubt, 0))
    # An offer or a view leaves it all to that claim, so as to lock no row but its own.
    if not (Removal.REPLACED in exits.values() or in_callers_transaction(store.connection)):
        line.unblock(store, line.waiting_fronts(lines))


# Places


def free_places(store: Store, holders: Sequence[RowRef]) -> None:
    """End these messages' places, and unblock what is next in their groups."""
    if places := permits.places_of(store, holders):
        permits.end(store, places)
        line.advance_on_commit(store, set(map(line.group_of, places.values())))


def keep_places(store: Store, holders: Sequence[RowRef]) -> None:
    """Make sure that the groups of rows that leave ahead of their handlers will go on.

    They do when their places end. But a lease that lapsed and was then renewed has lost its place,
    so a timer has to stand in.
    """
    places = permits.places_of(store, [each for each in holders if each.token is not None])
    lost = places.keys() - permits.lock(store, places)
    permits.look_again_soon(store, [line.group_of(places[place]) for place in lost])


# Stops


def _stop(store: Store, dead: Sequence[RowRef]) -> None:
    """Stop the groups of these dead letters, in the transaction that archived them."""
    archive = store.related_table(app_models.ArchivedMessage).filter(pKind=store.kind).order_by()
    for part in chunks(dead, KEYS_PER_QUERY):
        rows = archive.filter(pKey__in=[row.key for row in part])
        newest = dict(rows.values_list("pKey").annotate(Max("id")))
        store.related_table(app_models.GroupPermit).bulk_create(
            app_models.GroupPermit(
                holder=permits.stop_of(newest[row.key]),
                queue=store.queue.name,
                group=cast(str, row.group),
                expiresAt=permits.NEVER,
                deadLetter=newest[row.key],
            )
            for row in part
        )


def stopping(archived: Archived) -> Archived:
    """Filter archived messages to the dead letters that have stopped their groups."""
    stops = app_models.GroupPermit.objects.filter(deadLetter__isnull=False)
    return archived.filter(pk__in=stops.values("deadLetter"))


def lift(archived: "QuerySet[ArchivedMessage]") -> int:
    """Let the groups that these dead letters have stopped go on, and count the stops."""
    if archived.query.is_sliced:
        raise InvalidArgument("An action cannot be used on a slice: filter by pk instead.")
    found = _find(archived)
    for store, stops in found:
        store.run(partial(_lift, store, stops))
    return sum(len(stops) for _, stops in found)


def lift_at_next_claim(store: Store, requeued: Iterable[int]) -> None:
    """End the stops of dead letters that are live again, given their ids in the archive.

    Not at once: a claim that has not seen the row must not see its group free either.
    """
    permits.end_at_next_claim(store, [permits.stop_of(id) for id in requeued])


@contextmanager
def discarding(archived: "QuerySet[ArchivedMessage]") -> Iterator[None]:
    """Lift the stops of these rows, in one transaction with the block that deletes them."""
    found = [] if archived.query.is_sliced else _find(archived)
    if not found:
        yield
        return
    with transaction.atomic(archived.db):
        for store, stops in found:
            _lift(store, stops)
        yield


def _find(archived: "QuerySet[ArchivedMessage]") -> list[tuple[Store, dict[str, str]]]:
    """Find the stops of these rows: each queue, with the group of each of its stops."""
    rows = stopping(archived).order_by().values_list("pKind", "source", "pk", "group")
    standard = app_models.DelayedMessage
    by_queue = grouped(rows, lambda row: (row[0], row[1] and row[1]["model"]))
    return [
        (
            Store.of_kind(kind, apps.get_model(label) if label else standard, archived.db),
            {permits.stop_of(pk): group for _, _, pk, group in same},
        )
        for (kind, label), same in by_queue.items()
    ]


def _lift(store: Store, stops: dict[str, str]) -> None:
    with store.table.transaction():
        permits.end(store, stops)
        line.advance_on_commit(store, set(stops.values()))
