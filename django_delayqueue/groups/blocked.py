"""What blocked messages wait for, and since when."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..core import clock
from ..db import InLine, Positions
from ..db.bounded import POLL_INDEX, along
from ..db.store import Store
from ..models import AbstractDelayedMessage
from ..status.counting import BLOCKED_RANGE
from . import debounce, line, permits
from .options import Groups
from .permits import Permit

EXPIRED_TO_READ = 200
LINE_TO_READ = 20
GROUPS_TO_READ = 200


@dataclass
class Causes:
    """Why its group blocks one message, other than a dead letter. Several may hold at once."""

    merged_into: int | None = None
    """The id of the message that a debounce delivers in its place."""
    running: list[int] = field(default_factory=list)
    """The ids of the running messages that fill its group."""
    orphan_until: int | None = None
    """When the lease ends of a handler that fills its group, but whose message has gone."""
    front: int | None = None
    """The id of the message that goes first."""
    rate_until: int | None = None
    debounce_until: int | None = None
    paused_until: int | None = None


def causes(store: Store, row: AbstractDelayedMessage) -> Causes:
    """Work out why its group blocks a message."""
    group, position = row.group or "", row.groupPosition or 0
    if line.ALL_MERGED.covers(position):
        return Causes(merged_into=position - line.MERGED)
    options, now, found = store.spec.groups, clock.now_ms(), Causes()
    held = permits.unexpired(permits.of_groups(store, [group]).get(group, ()), now)
    places = permits.of_sort(permits.PLACE, held)
    options = options and permits.in_force(options, held)
    found.paused_until = permits.paused_until(held)
    # This program may not declare the queue's groups. Then any permit may be the cause.
    if options is None or len(places) >= (options.concurrency or 1):
        found.running, found.orphan_until = _holders(store, places)
    found.rate_until = _rate_until(options, permits.of_sort(permits.START, held))
    front = _front(store, group, now)
    if front is not None and front.id != row.pk and not found.running:
        found.front = front.id
    if options is None:
        timers = permits.of_sort(permits.TIMER, held)
        found.debounce_until = max((timer.expiresAt for timer in timers), default=None)
    elif options.debounce is not None and front is not None:
        ready_at = debounce.ready_times(store, options, {group: front}).get(group, 0)
        found.debounce_until = ready_at if ready_at > now else None
    if found.debounce_until is not None:
        found.front = None  # they will all go together
    return found


def _holders(store: Store, places: Sequence[Permit]) -> tuple[list[int], int | None]:
    """The ids of the messages in these places, and when the first place with none ends."""
    running = _occupants(store, {place.holder: place.group for place in places})
    ends = [place.expiresAt for place in places if place.holder not in running]
    return sorted(running.values()), min(ends, default=None)


def _occupants(store: Store, groups: Mapping[str, str]) -> dict[str, int]:
    """Given places with their groups, find the id of the message that runs in each."""
    rows = store.by_id([permits.message_in(place) for place in groups], "lockUuid").values()
    leased = {permits.place_of(row.lockUuid, row.pk): row.pk for row in rows}
    found = {place: leased[place] for place in groups if place in leased}
    # The message after which a place is named may have passed it on to a follower in its lane.
    others = [place for place in groups if place not in found]
    lines = line.read_ranges(
        store, {groups[place] for place in others}, [line.ALL_WITH_THE_TURN], LINE_TO_READ
    )
    for place in others:
        for row in lines.get(groups[place], ()):
            is_same_claim = place == permits.place_of(row.lockUuid, permits.message_in(place))
            if is_same_claim and row.id not in found.values():
                found.setdefault(place, row.id)
    return found


def _rate_until(options: Groups | None, starts: Sequence[Permit]) -> int | None:
    """When enough of these starts have stopped counting for there to be one more."""
    if options is None or options.rate_limit is None:
        return min((start.expiresAt for start in starts), default=None)
    counted = 0
    for start in sorted(starts, key=lambda start: (-start.expiresAt, start.amount)):
        counted += start.amount
        if counted >= options.rate_limit.starts:
            return start.expiresAt
    return None


def _front(store: Store, group: str, now: int) -> InLine | None:
    if store.spec.groups is not None and not store.spec.groups.is_serial:
        # The line of such a group has only those that had to wait, and a due one goes before them.
        lines = line.read_ranges(store, [group], line.in_line(now), LINE_TO_READ)
        if due := [row for row in lines.get(group, ()) if row.scheduledAt <= now]:
            return min(due, key=lambda row: (row.scheduledAt, row.id))
    return next(iter(line.read(store, [group], 1).get(group, ())), None)


def waiting_since(store: Store, now: int) -> int | None:
    """When the longest wait of a message that its group blocks began. It reads a bounded number.

    A wait that the program asked for does not count: a debounce, a group's pause or rate, a
    workflow's sleep, event or children, or a turn behind such a workflow in an ordered group.
    """
    times = [_overdue_since(store, now), *_behind_others_since(store, now)]
    return min((time for time in times if time is not None), default=None)


def _behind_others_since(store: Store, now: int) -> Iterator[int]:
    """For each group, since when a message has waited for those ahead of it."""
    options, last_starts = store.spec.groups, _last_starts(store, now)
    groups = last_starts.keys() | _groups_of_oldest(store)
    held = permits.of_groups(store, groups)
    groups -= {group for group in held if permits.paused_until(held[group])}
    # A batch that has started may be long, so it is read apart from the rows behind it.
    positioned = Positions(line.ALL_WAITING.low, line.DELAYED + now)
    ranges = [line.ALL_WITH_THE_TURN, positioned, line.ALL_BY_ID, line.ALL_RANKED]
    lines = line.read_ranges(store, groups, ranges, 2)
    rows = [row for each in lines.values() for row in each]
    in_front = [row for row in rows if line.ALL_WITH_THE_TURN.covers(row.groupPosition)]
    behind_a_wait = {row.group for row in in_front if row.waitsFor and line.may_be_serial(store)}
    blocked = [row for row in rows if line.is_blocked(row)]
    # A row that has run before does not say when it fell due again.
    attempts = store.by_id([row.id for row in blocked], "lastAttemptAt")
    never_run = {id for id, row in attempts.items() if row.lastAttemptAt is None}
    for row in blocked:
        # Without the declaration, there is no telling whether a wait was asked for.
        is_paced = options is None or permits.in_force(options, held.get(row.group, ())).is_paced
        if row.id in never_run and not (is_paced or row.group in behind_a_wait):
            yield min(line.joined_at(row), now)
        elif row.group in last_starts:  # only the run that it is behind counts
            yield min(max(line.joined_at(row), last_starts[row.group]), now)


def _last_starts(store: Store, now: int) -> dict[str, int]:
    """By group, when the latest of its running messages started."""
    # By a range of the primary key, since the index of expiries has every timer and start too.
    places = permits.of_queue(store).filter(permits.is_of_sort(permits.PLACE)).order_by("holder")
    found = places.values_list("holder", "group", "expiresAt")[:GROUPS_TO_READ]
    by_place = {holder: group for holder, group, until in found if clock.to_ms(until) > now}
    groups = {id: by_place[place] for place, id in _occupants(store, by_place).items()}
    rows = store.by_id(groups, "lastAttemptAt").values()
    starts = [(clock.to_ms(row.lastAttemptAt), groups[row.pk]) for row in rows if row.lastAttemptAt]
    return {group: at for at, group in sorted(starts)}


def _groups_of_oldest(store: Store) -> set[str]:
    """The groups of the first blocked messages of each priority."""
    blocked = along(store.messages, POLL_INDEX).filter(BLOCKED_RANGE).order_by("scheduledAt", "pk")
    groups = blocked.values_list("group", flat=True)
    return {
        group
        for priority in store.dialect.due_index.levels(store.kind)
        for group in groups.filter(priority=priority)[:GROUPS_TO_READ]
        if group is not None
    }


def _overdue_since(store: Store, now: int) -> int | None:
    """The earliest time at which a claim could have started a message that is still blocked.

    When a debounce or a rate runs out, no row falls due: only a permit expires.
    """
    expired = permits.of_queue(store).filter(expiresAt__lte=now).order_by("expiresAt")
    oldest = expired.values_list("group", "expiresAt")[:EXPIRED_TO_READ]
    rows = [(group, clock.to_ms(at)) for group, at in oldest]
    if not rows:
        return None
    groups, options = {group for group, _ in rows}, store.spec.groups
    lines, held = line.read(store, groups, 1), permits.of_groups(store, groups)
    times = []
    for group, expired_at in rows:
        front = lines[group][0] if group in lines else None
        # No claim could start one that its own handler has blocked, for an event or its children.
        if front is not None and line.is_blocked(front):
            binding = permits.unexpired(held.get(group, ()), now)
            if not binding if options is None else permits.room(options, binding):
                # A permit that asks for a claim at once has the time 0.
                times.append(max(expired_at, min(line.joined_at(front), now)))
    if not times and len(rows) == EXPIRED_TO_READ:
        # Any claim would have deleted these, so nothing has claimed since the last of them.
        return rows[-1][1] or None
    return min(times, default=None)
