"""When a debounced group is quiet, which message it delivers, and what becomes of the others."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..core import clock, middleware
from ..db import InLine, Positions
from ..db.columns import chunks
from ..db.store import Store
from ..lifecycle.exits import (
    SUCCEEDED,
    Exit,
    Exits,
    Failed,
    Finish,
    Removal,
    Succeeded,
    is_dead_letter,
)
from ..lifecycle.lease import Lease
from ..lifecycle.writes import archive_copies
from . import line
from .options import Groups

MOST_MERGED = 10_000
PAYLOADS_PER_QUERY = 100


def ready_times(store: Store, options: Groups, fronts: Mapping[str, InLine]) -> dict[str, int]:
    """When each group may run, given its front. One that only waits for a retry is left out."""
    fresh = {group: row for group, row in fronts.items() if row.groupPosition >= line.DELAYED}
    delayed = Positions(line.DELAYED, line.DELAYED + clock.now_ms())
    ranges = [delayed, line.ALL_BY_ID, line.ALL_RANKED]
    times = {}
    for group, backs in line.read_ranges(store, fresh, ranges, 1, from_back=True).items():
        times[group] = max(map(line.joined_at, backs)) + (options.debounce_ms or 0)
        if options.max_wait_ms is not None:
            oldest = min(map(_waiting_since, [fresh[group], *backs]))
            times[group] = min(times[group], oldest + options.max_wait_ms)
    return times


def _waiting_since(row: InLine) -> int:
    return line.joined_at(row) if line.is_delayed(row.groupPosition) else row.createdAt


def merge(store: Store, rows: Sequence[InLine]) -> tuple[InLine, list[InLine]]:
    """Choose the newest message that can be merged with the first. Return it, and the rest."""
    if len(rows) > 1 and (key_of := type(store.queue)._merge_key) is not None:
        keys: dict[int, Hashable] = {}
        for part in chunks(line.refs(rows), PAYLOADS_PER_QUERY):
            payloads = store.table.read(store.kind, part, "payload")
            keys |= {id: key_of(payload) for id, payload in payloads.items()}
        rows = [row for row in rows if keys[row.id] == keys[rows[0].id]]
    if len(rows) > 1 and middleware.installed():
        rows = _sharing_a_run(store, rows)
    # Rows that an earlier attempt merged come after the one that it delivered, but are older.
    newest = ([row for row in rows if not line.ALL_MERGED.covers(row.groupPosition)] or rows)[-1]
    return newest, [row for row in rows if row is not newest]


def _sharing_a_run(store: Store, rows: Sequence[InLine]) -> Sequence[InLine]:
    """Keep the rows up to the first that middleware sets apart, which none may overtake."""
    keys: list[object] = []
    for part in chunks(line.refs(rows), PAYLOADS_PER_QUERY):
        contexts = store.table.read(store.kind, part, "context")
        for ref in part:
            keys.append(middleware.batch_key(store.queue, contexts.get(ref.id)))
            if len(keys) > 1 and keys[-1] != keys[0]:
                return rows[: len(keys) - 1]
    return rows


def finish_merged(store: Store, exits: Exits, finish: Finish) -> None:
    """Give each merged message the final outcome of the one that was delivered."""
    ended = {row: exit for row, exit in exits.items() if row.token is not None and _is_final(exit)}
    merged: dict[Lease, Exit] = {}
    for lease, followers in _merged_into(store, list(ended)).items():
        exit = SUCCEEDED if ended[lease] is Removal.MOVED else ended[lease]
        merged |= dict.fromkeys(followers, exit)
        if exit is Removal.STARTED:  # they leave with it now, and are archived with it later
            lease.merged_rows = list(store.by_id([each.id for each in followers]).values())
    if merged:
        finish(store, merged, emit=None)
    for lease, exit in ended.items():
        if isinstance(exit, Failed) or (isinstance(exit, Succeeded) and store.spec.keep_ms != 0):
            archive_copies(store, [(lease, exit, row) for row in lease.merged_rows])


def _is_final(exit: Exit) -> bool:
    is_done = isinstance(exit, Succeeded) or exit in (Removal.STARTED, Removal.MOVED)
    return is_done or is_dead_letter(exit)


def _merged_into(store: Store, leases: Sequence[Any]) -> dict[Lease, list[Lease]]:
    """Lock the rows merged into each lease. They become leases too, since `finish` needs those."""
    by_position = {line.MERGED + lease.id: lease for lease in leases}
    groups = {lease.group for lease in leases}
    lines = line.read_ranges(store, groups, [line.ALL_MERGED], 2 * MOST_MERGED)
    rows = [row for each in lines.values() for row in each if row.groupPosition in by_position]
    columns = store.dialect.claimer.claimed_columns(stamped=True, payloads=False)
    found: dict[Lease, list[Lease]] = {}
    for row in store.table.select(store.kind, line.refs(rows), columns, lock="skip"):
        follower = Lease(store, None, None, row)
        if (lease := by_position.get(follower.row.groupPosition)) is not None:
            follower.owner, follower.attempt = lease.owner, lease.attempt
            follower.started_at = lease.started_at
            found.setdefault(lease, []).append(follower)
    return found
