"""Taking due messages, and keeping the leases on them. Every consumer claims through here.

A claim is one statement, unless the queue has limits or groups: then it runs under the queue's
lock. Afterwards, the messages that must not be delivered are sorted out.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import Q
from django.db.models.functions import Greatest

from ..core import clock, conf, tokens
from ..core.spec import QueueSpec
from ..db import ClaimQuery, NextDue, Peek, app_models
from ..db.columns import NO_CONTROLS
from ..db.store import Store, bigint
from ..exceptions import Cause, TooManyLapses
from ..groups import followers as group_followers
from ..groups.claiming import GroupClaim, has_permits, with_expiry
from ..groups.turns import Demand
from . import announce, keys, limits, trail
from .exits import EXPIRED, RELEASED, Deferred, Exit, Exits, fatal
from .finish import Emit, emit_on_commit, finish
from .lease import Lease, read_together


class LaneSize(NamedTuple):
    """How many messages a worker can run one after another in each place, and how many in all."""

    each: int = 1
    total: int = 0

    def followers(self, leaders: int) -> int:
        """How many may come after each of so many leaders."""
        return max(min(self.each, self.total // leaders) - 1, 0) if leaders else 0


NO_LANES = LaneSize()


@dataclass
class Claimed:
    """What one claim came to."""

    leases: list[Lease]
    """To be delivered, in order."""
    followers: dict[Lease, list[Lease]] = field(default_factory=dict)
    """For some of those, the messages that are to run after it, in its place."""
    discarded: Exits = field(default_factory=dict)
    """Expired, made dead letters, or put off behind an earlier run of their keys."""
    unwanted: list[Lease] = field(default_factory=list)
    """Not to be delivered either, but their rows were locked or had changed. A worker has to
    complete them as released, or their keys would stay taken for a whole lease."""
    met_suspect: bool = False
    """Whether a suspect was first in line. Only suspects were taken, or it was given back."""
    was_limited: bool = False
    """Whether `concurrency` or `rate` may have kept some back."""
    was_locked_out: bool = False
    """Whether another consumer had the lock on the queue's limits."""
    has_changed: bool = False
    """Whether messages of groups were blocked or unblocked, so that another claim may find more."""
    counted_at: int | None = None
    """When their starts were counted against the limits."""
    start_by: int | None = None
    """A message that starts later would break the `rate`, and has to be given back."""


class Look(NamedTuple):
    """What a consumer has to know before it claims."""

    store: Store
    """With the limits that are in force."""
    fronts: list[NextDue]
    """The front of each of the queue's priorities. A paused queue shows none."""


def look(store: Store) -> Look:
    return seen_in(store.dialect.due_index.peek([store.kind]), store)


def seen_in(peek: Peek, store: Store) -> Look:
    """What a peek at several queues says of one."""
    controls = peek.controls.get(store.queue.name, NO_CONTROLS)
    fronts = [] if controls.is_paused else with_expiry(store, peek.next_due[store.kind])
    return Look(limits.under(store, controls), fronts)


def claim_due(
    store: Store,
    fronts: Sequence[NextDue],
    limit: int,
    *,
    lease_ms: int,
    owner: str | None = None,
    by_worker: bool = False,
    where: Q | None = None,
    batch: int | None = None,
    ahead: int = 0,
    lanes: LaneSize = NO_LANES,
    wait: bool = True,
    payloads: bool = True,
    alone: bool = True,
    lapsed_before: int = clock.LATEST,
    emit: Emit = announce.emit,
) -> Claimed:
    """Claim up to `limit` due messages. The `store` and its `fronts` are those of a `look`.

    batch          The handler's batch size. It then gets runs of an ordered or debounced group's
                   messages, where any other consumer gets one message of the group.
    ahead          How many of the `limit` will have to wait for a thread.
    lanes          Allows for followers, beyond the `limit`. Not for a batch, a debounce or a rate.
    wait           If False, wait neither for a locked row nor for another consumer's claim.
    payloads       If False, payloads are not read with the claim.
    alone          If False, the consumer has other work, which a suspect must not crash.
    lapsed_before  A lease that ended later than this is left to its holder.
    """
    if store.spec.groups is not None:
        store.require_keys()
    now = clock.now_ms()
    due = [front for front in fronts if front.due_at <= now]
    if not due:
        return Claimed([])

    token, spec = keys.worker_token() if by_worker else str(uuid.uuid4()), store.spec
    if spec.concurrency is not None and store.queue.spec.concurrency is None:
        token = tokens.with_queue_place(token)
    query = ClaimQuery(store.kind, 0, 0, now, limit, where, payloads, lapsed_before)

    def stamp() -> dict[str, object]:
        return {
            "scheduledAt": clock.after(lease_ms),
            "lockUuid": token,
            "lockOwner": owner,
            "lastAttemptAt": clock.now_ms(),
        }

    if not spec.is_limited and spec.groups is None:
        query = query._replace(limit=limit * (1 + lanes.followers(limit)))
        with store.table.atomic_if(len(due) > 1):
            rows = _take(store, due, query, stamp())
        leases = [Lease(store, token, owner, row) for row in rows]
        return _deal(_sort_out(store, leases, alone, lapsed_before, wait, emit), limit)
    with store.table.transaction(idle_ms=min(lease_ms, store.table.idle_ms)):
        if not limits.lock(store, wait=wait):
            return Claimed([], was_limited=True, was_locked_out=True)
        allowed = limits.available(store, limit, ahead=ahead, lapsed_before=lapsed_before)
        # A group's place can only be passed on within the group.
        has_group_lanes = spec.groups is not None and spec.groups.has_places
        more = 0 if has_group_lanes else allowed * lanes.followers(allowed)
        by_group, own_rates, changes = None, {}, stamp()
        if spec.groups is None:
            rows = _take(store, due, query._replace(limit=allowed + more), changes)
        else:
            most = max(limit - ahead, conf.options().MAX_BATCH_SIZE)
            demand = Demand(batch, limit + more, allowed + more, most + more, has_permits(fronts))
            by_group = GroupClaim(store, spec.groups, demand, changes)
            by_group.take(fronts, query)
            rows, token, own_rates = by_group.rows, by_group.token, by_group.own_rates
        leases = [Lease(store, token, owner, row) for row in rows]
        claimed = _sort_out(store, leases, alone, lapsed_before, wait, None)
        if tokens.has_group_place(token):  # each has a place of its own, so none can follow
            claimed.unwanted += claimed.leases[allowed:]
            del claimed.leases[allowed:]
        delivered = claimed.leases
        if not has_group_lanes:
            _deal(claimed, allowed)
        elif not claimed.met_suspect and (each := lanes.followers(len(claimed.leases))):
            unpaced = [lease for lease in delivered if lease.group not in own_rates]
            claimed.followers = group_followers.take(store, unpaced, each, changes, lapsed_before)
        claimed.counted_at = clock.now_ms()
        untaken = limit - len(claimed.leases) if by_group is None else by_group.demand.slots
        waits = [rate.ahead_ms for rate in own_rates.values()] + [spec.ahead_ms]
        if any(waits) and (max(untaken, 0) < ahead or len(delivered) > len(claimed.leases)):
            claimed.start_by = claimed.counted_at + min(filter(None, waits))
        start_by = claimed.start_by or claimed.counted_at
        if by_group is not None:
            by_group.count_starts(delivered, start_by)
            claimed.has_changed = by_group.has_changed
        limits.take(store, claimed.leases, clock.after(lease_ms), start_by=start_by)
    emit_on_commit(store, claimed.discarded, emit)
    claimed.was_limited = len(rows) >= allowed < limit and (
        where is None or store.rows.filter(where, scheduledAt__lte=now).exists()
    )
    return claimed


def _take(
    store: Store, due: Sequence[NextDue], query: ClaimQuery, stamp: dict[str, object]
) -> list[Any]:
    """Stamp due rows, from the highest priority down, and return their columns."""
    rows: list[Any] = []
    for priority, since in due:
        if left := query.limit - len(rows):
            # The time is read anew, or a key that is offered over and over is never due.
            asked = query._replace(priority=priority, since=since, now=clock.now_ms(), limit=left)
            rows += store.dialect.claimer.claim(asked, stamp)
    return rows


def _deal(claimed: Claimed, places: int) -> Claimed:
    """Deal out the messages for which there is no place, as followers of those that have one."""
    if rest := claimed.leases[places:]:
        claimed.leases = claimed.leases[:places]
        claimed.followers = {lease: rest[n::places] for n, lease in enumerate(claimed.leases)}
    return claimed


def _sort_out(
    store: Store, leases: list[Lease], alone: bool, lapsed_before: int, wait: bool, emit: Emit
) -> Claimed:
    """Finish what must not be delivered, and separate a suspect from the other messages."""
    read_together(leases)
    waiting = keys.screen(store, leases, lapsed_before)
    unusual = [each for each in leases if each.row.lapseCount or each.row.expiresAt is not None]
    if not (unusual or waiting) and store.spec.max_lapses > 1:
        return Claimed(leases)
    with store.table.atomic_if(bool(waiting)):
        claimed, exits = _choose(store.spec, leases, keys.next_tries(store, waiting), alone)
        stored = finish(store, exits, wait=wait, runs_are_over=True, emit=emit)
    claimed.unwanted = [lease for lease in exits if lease not in stored]
    claimed.discarded = {row: exit for row, exit in stored.items() if exit is not RELEASED}
    return claimed


def _choose(
    spec: QueueSpec, leases: list[Lease], put_off: dict[Lease, int], alone: bool
) -> tuple[Claimed, Exits]:
    """Decide which leases to deliver. Returns those, and the exits of the others."""
    good: list[Lease] = []
    results: dict[Lease, Exit] = {}
    met_suspect = False
    room: int | None = None  # for more suspects, once one has been met
    stopped: set[str | None] = set()  # groups whose later messages must not overtake
    for lease in leases:
        if lease.has_expired():
            results[lease] = EXPIRED
        elif lease.group in stopped:
            results[lease] = RELEASED
        elif lease in put_off:
            results[lease] = Deferred(put_off[lease])
            if spec.is_ordered(lease.group):
                stopped.add(lease.group)
        elif (lapses := lease.row.lapseCount) >= spec.max_lapses:
            lease.attempt -= 1
            results[lease] = fatal(TooManyLapses(lapses))
            if spec.is_ordered(lease.group):
                stopped.add(lease.group)
        else:
            is_suspect = spec.is_suspect(lapses)
            met_suspect |= is_suspect and not good
            if room is None and is_suspect:
                together = spec.suspects_at_once(lapses) if keys.is_workers(lease.token) else 1
                room = together if alone and not good else 0
            if room is None:
                good.append(lease)
                continue
            if room and (not good or lapses == good[0].row.lapseCount):
                good.append(lease)
                room -= 1
            else:
                results[lease] = RELEASED
            if lease.group is not None:  # each suspect is a run of its own, and must not overtake
                stopped.add(lease.group)
    return Claimed(good, met_suspect=met_suspect), results


# Keeping a lease, and finding that it has been lost


def extend(store: Store, leases: Sequence[Lease], until: int) -> set[Any]:
    """Make leases, and their places, end at `until`. Returns the ids of those not yet lost."""
    limits.extend(store, leases, until)
    return store.table.update(store.kind, leases, {"scheduledAt": until})


def renew(store: Store, leases: Sequence[Lease], until: int) -> set[Any]:
    """Like `extend`, but it neither waits for a locked row nor shortens a lease."""
    missed = limits.extend(store, leases, until, wait=False)
    later = Greatest(bigint("scheduledAt"), bigint(until))
    renewed = store.table.update(store.kind, leases, {"scheduledAt": later}, wait=False)
    keys.renew(store, [lease for lease in leases if lease.id not in renewed], until)
    return renewed - missed


def let_lapse(store: Store, leases: Sequence[Lease], at: int) -> None:
    """Free the keys and places of runs at a time by which their process will have gone."""
    limits.extend(store, leases, at, wait=False)
    keys.release(store, leases, at=at)


def still_leased(store: Store, leases: Sequence[Lease]) -> list[Lease]:
    """The leases whose rows still have their tokens."""
    tokens = store.table.read(store.kind, leases, "lockUuid")
    return [lease for lease in leases if tokens.get(lease.id) == lease.token]


def interrupt_lost(store: Store, leases: Sequence[Lease]) -> None:
    """Tell the handlers of those that have been cancelled, replaced or taken over."""
    kept = set(still_leased(store, leases))
    # Read afterwards, since a handler notes a change to its own message before it makes it.
    lost = [lease for lease in leases if lease not in kept and lease.own_change is None]
    for lease, cause in zip(lost, causes_of_loss(store, lost), strict=True):
        lease.interruption = cause


def causes_of_loss(store: Store, leases: Sequence[Lease]) -> list[Cause]:
    """Tell for each lost lease whether its message was cancelled.

    One that was cancelled as it ran is in the archive, with the marks of this claim. So is a task's
    call that was only replaced.
    """
    archive = app_models.ArchivedMessage
    columns = ("id", "outcome", "pKey", "lockOwner", "createdAt")
    rows = store.related_sql(archive).find(
        columns, "pKey", [each.key for each in leases], pKind=store.kind
    )
    ids = {tuple(marks): pk for pk, *marks in rows}
    own = [ids.get(("cancelled", each.key, each.owner, each.row.createdAt)) for each in leases]
    cancelled = set(filter(None, own))
    copies = store.related_table(archive).filter(trail.IS_REPLACED_CALL, pk__in=cancelled)
    cancelled -= set(copies.values_list("pk", flat=True))
    return ["cancelled" if pk in cancelled else "lost" for pk in own]
