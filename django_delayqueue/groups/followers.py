"""Adding to a claim the messages that are next in their groups, to run in the same places."""

from collections.abc import Sequence
from itertools import chain, takewhile

from ..core import clock
from ..core.utils import grouped
from ..db import InLine, PerRow
from ..db.base.table import Changes
from ..db.columns import ClaimedRow
from ..db.store import Store
from ..lifecycle import keys
from ..lifecycle.lease import Lease, read_together
from . import line

# So many groups share the cost of a claim as it is, and reading further into each would add to it.
MANY_GROUPS = 100


def take(
    store: Store, leaders: Sequence[Lease], each: int, stamp: Changes, lapsed_before: int
) -> dict[Lease, list[Lease]]:
    """Stamp up to `each` followers for every leader. Call it in the transaction of their claim.

    A group's followers end before any message that needs a claim's attention, such as one that has
    lapsed or expired, or whose key is in use.
    """
    by_group = grouped(leaders, line.group_of)
    by_group.pop(None, None)
    if not 0 < len(by_group) < MANY_GROUPS:
        return {}
    depth = each * max(map(len, by_group.values()), default=0)
    wanted = [
        _next_in_line(store, rows, by_group[group])[: each * len(by_group[group])]
        for group, rows in line.read(store, by_group, depth + 1).items()
    ]
    leases = _lock(store, list(chain.from_iterable(wanted)), leaders[0])
    read_together(list(leases.values()))
    for lease in keys.screen(store, list(leases.values()), lapsed_before):
        del leases[lease.id]

    followers, positions = {}, PerRow()
    for rows in wanted:
        if taken := list(takewhile(lambda row: row.id in leases, rows)):
            for index, row in enumerate(taken, 1):
                positions[row.id] = min(row.groupPosition, line.STARTED + index)
            ahead = by_group[taken[0].group]
            for index, leader in enumerate(ahead):
                followers[leader] = [leases[row.id] for row in taken[index :: len(ahead)]]
    stamped = [leases[id] for id in positions]
    store.dialect.claimer.stamp(store.kind, stamped, {**stamp, "groupPosition": positions})
    return followers


def _next_in_line(store: Store, rows: list[InLine], leaders: list[Lease]) -> list[InLine]:
    """Return the rows of a line that may run straight after its leaders."""
    now, first = clock.now_ms(), leaders[0]

    def may_follow(row: InLine) -> bool:
        # One of a lower priority would overtake other groups.
        is_alike = row.pKind == store.kind and row.priority >= first.row.priority
        is_ready = row.scheduledAt <= now or line.is_waiting(row, now)
        return is_alike and is_ready and row.lockUuid is None

    if store.spec.is_ordered(first.group):
        return list(takewhile(may_follow, rows[1:])) if rows[0].id == first.id else []
    # A row that is due stays, to bring the group to another claim while it has room.
    return [row for row in rows if line.is_blocked(row) and may_follow(row)]


def _lock(store: Store, rows: list[InLine], like: Lease) -> dict[int, Lease]:
    """Lock the rows, and return by id a lease for each that has neither lapsed nor expired."""
    locked, now = line.lock_unchanged(store, rows), clock.now_ms()
    refs = line.refs([row for row in rows if row.id in locked])
    columns = store.dialect.claimer.claimed_columns(stamped=False)
    # A row that is given back becomes due at this time again.
    leases = [
        Lease(store, like.token, like.owner, row._replace(scheduledAt=min(row.scheduledAt, now)))
        for row in map(ClaimedRow._make, store.table.select(store.kind, refs, columns))
    ]
    return {each.id: each for each in leases if not (each.row.lapseCount or each.has_expired())}
