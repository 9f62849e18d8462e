"""Finding the groups that are stopped, held up by their first message, or large."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from django.db import models
from django.db.models import OuterRef, QuerySet, Subquery

from ..core import clock
from ..core.kinds import queue_name_of
from ..core.utils import grouped
from ..db.bounded import GROUP_INDEX, POLL_INDEX, along, by_id, read_each
from ..db.store import Store
from ..models import AbstractDelayedMessage, ArchivedMessage, GroupPermit
from ..models.columns import state_of
from ..status.counting import BLOCKED_RANGE, Count, ahead_of, count_each_up_to
from . import line, permits

SAMPLE_PARTS, SAMPLE_ROUNDS = 50, 6
_BULKY = ("payload", "headers", "lastError", "trail", "result", "source")


class Stopped(NamedTuple):
    """A group that dead letters have stopped."""

    using: str
    queue: str
    group: str
    letters: list[ArchivedMessage]
    """Oldest first. A batch that fails leaves several."""


class Large(NamedTuple):
    """One of the largest groups."""

    queue: str
    group: str
    size: Count
    first: int
    """The id of one of its messages."""


# Stopped groups


def _stops(queue: str, using: str) -> QuerySet[GroupPermit]:
    # A stop outlives its dead letter until the next claim, once that letter has been requeued.
    # Given an EXISTS, a planner may start from the archive, and read all of it.
    letter = Subquery(ArchivedMessage.objects.filter(pk=OuterRef("deadLetter")).values("pk"))
    rows = GroupPermit.objects.using(using).filter(queue=queue, expiresAt__gte=permits.NEVER)
    rows = along(rows, ("queue", "expiresAt")).order_by("expiresAt")
    return rows.alias(letter=letter).filter(letter__isnull=False)


def count_stopped(queue: str, using: str, cap: int | None) -> Count:
    rows = _stops(queue, using).values("group")
    found = (rows if cap is None else rows[: cap + 1]).aggregate(
        stops=models.Count("group"), groups=models.Count("group", distinct=True)
    )
    if cap is not None and found["stops"] > cap:
        return Count(min(found["groups"], cap), capped=True)
    return Count(found["groups"])


def has_paused(store: Store) -> bool:
    """Whether any group of the queue is paused."""
    pauses = permits.of_queue(store).filter(permits.is_of_sort(permits.PAUSE))
    return pauses.filter(expiresAt__gt=clock.now_ms()).order_by("holder").exists()


def longest_stopped(queue: str, using: str, most: int, cap: int | None) -> list[Stopped]:
    """The groups of the `most` oldest dead letters that stop one, among the first `cap` found."""
    oldest = sorted(_stops(queue, using).values_list("deadLetter", "group")[:cap])[:most]
    found = stopping(queue, using, {group for _, group in oldest})
    letters = grouped(found, lambda letter: letter.group)
    return [Stopped(using, queue, group, same) for group, same in letters.items()]


def stopping(queue: str, using: str, groups: Iterable[str]) -> list[ArchivedMessage]:
    """The dead letters that stop these groups, oldest first."""
    held = GroupPermit.objects.using(using).filter(queue=queue, group__in=list(groups))
    ids = list(held.filter(deadLetter__isnull=False).values_list("deadLetter", flat=True))
    found = ArchivedMessage.objects.using(using).defer(*_BULKY).in_bulk(ids)
    return [found[pk] for pk in sorted(found)]


def is_stopping(letter: ArchivedMessage) -> bool:
    stop = GroupPermit.objects.using(letter._state.db).filter(pk=permits.stop_of(letter.pk))
    return letter.group is not None and stop.exists()


# Groups whose first message waits


def waiting_fronts(
    store: Store, cap: int | None, groups: Collection[str] = ()
) -> tuple[list[AbstractDelayedMessage], bool]:
    """Find the messages that keep their groups' turns as they wait, and say if there may be more.

    They wait for a retry, or in a workflow. Most failures come first. No index holds them, so with
    a `cap`, it reads that many future and blocked rows of a priority, and the fronts of `groups`.
    """
    now, polled = clock.now_ms(), along(store.messages, POLL_INDEX).order_by("scheduledAt", "pk")
    if cap is None:
        polled = polled.filter(groupPosition__range=line.ALL_WITH_THE_TURN)
    parts = read_each(
        [
            polled.filter(times, priority=priority).values_list("pk", "groupPosition")[:cap]
            for priority in store.dialect.due_index.levels(store.kind)
            for times in (ahead_of(now), BLOCKED_RANGE)
        ]
    )
    ids = {
        id
        for part in parts
        for id, position in part
        if line.ALL_WITH_THE_TURN.covers(position or 0)
    }
    ids |= {
        rows[0].id for rows in line.read_ranges(store, groups, [line.ALL_WITH_THE_TURN], 1).values()
    }
    columns = "pKind", "pKey", "group", "failureCount", "scheduledAt", "lockUuid", "waitsFor"
    found = [row for row in store.by_id(ids, *columns).values() if _waits_by_itself(row, store)]
    found.sort(key=lambda row: (-row.failureCount, row.pk))
    fronts = [same[0] for same in grouped(found, lambda row: row.group).values()]
    return fronts, any(len(part) == cap for part in parts)


def _waits_by_itself(row: AbstractDelayedMessage, store: Store) -> bool:
    state = state_of(row)
    waits = state in ("scheduled", "retrying") or (state == "blocked" and row.waitsFor is not None)
    return waits and row.group is not None and row.pKind == store.kind


# Sizes


def sizes(lines: Sequence[tuple[Store, str]], cap: int | None) -> list[Count]:
    """How many live messages each of these groups has in its store. All are in one database."""
    return count_each_up_to([_members(*each).values_list("pk") for each in lines], cap)


def largest(stores: Sequence[Store], most: int, cap: int | None) -> tuple[list[Large], bool]:
    """The largest groups of stores that share a table, and whether a sample chose them.

    With a `cap`, a sample is used if a store has more messages in groups than that.
    """
    parts, is_sampled = [], False
    for store in stores:
        rows = _in_any_group(store)
        if cap is None:
            counted = (
                rows.values_list("group").annotate(n=models.Count("pk")).order_by("-n", "group")
            )
            parts.append(Counter({(store.queue.name, group): n for group, n in counted[:most]}))
        else:
            names = list(rows.values_list("group", flat=True)[: cap + 1])
            parts.append(Counter((store.queue.name, group) for group in names))
            is_sampled |= len(names) > cap
    if cap is not None and is_sampled:
        parts += _sample(stores, cap)
    hits: Counter[tuple[str, str]] = Counter()
    for part in parts:
        hits.update(part)
    # A small group that was offered in one batch can fill one part, but not several.
    spread = Counter(name for part in parts for name in part) if is_sampled else Counter()
    chosen = sorted(hits, key=lambda name: (-spread[name], -hits[name]))[:most]
    lines = [
        (each, group) for queue, group in chosen for each in stores if each.queue.name == queue
    ]
    firsts = read_each([_members(*each).values_list("pk")[:1] for each in lines])
    found: dict[tuple[str, str], Large] = {}
    for (store, group), size, first in zip(lines, sizes(lines, cap), firsts, strict=True):
        if first:
            name = store.queue.name, group
            size += found[name].size if name in found else Count()
            found[name] = Large(*name, size, first[0][0])
    return sorted(found.values(), key=lambda large: -large.size.value), is_sampled


def _sample(stores: Sequence[Store], rows_in_all: int) -> Iterator[Counter[tuple[str, str]]]:
    """Count the groups in runs of rows that are spread evenly over the table's ids.

    Where gaps in the ids leave most runs short, another round spreads them over what is left.
    """
    table, kinds = by_id(stores[0].all_messages).order_by("pk"), {store.kind for store in stores}
    ids, length = table.values_list("pk", flat=True), max(rows_in_all // SAMPLE_PARTS, 1)
    columns = table.values_list("pk", "pKind", "group")
    unread = [range(ids.first() or 0, (ids.last() or 0) + 1)]
    for _ in range(SAMPLE_ROUNDS):
        width = math.ceil(sum(map(len, unread)) / SAMPLE_PARTS) or 1
        parts = [each[at : at + width] for each in unread for at in range(0, len(each), width)]
        runs = read_each([columns.filter(pk__range=(p[0], p[-1]))[:length] for p in parts])
        for run in runs:
            yield Counter((queue_name_of(k), group) for _, k, group in run if group and k in kinds)
        full = [(part, run) for part, run in zip(parts, runs, strict=True) if len(run) == length]
        if not 0 < len(full) < SAMPLE_PARTS / 2:
            return
        unread = [range(max(run)[0] + 1, part.stop) for part, run in full]


def with_groups(stores: Sequence[Store]) -> list[Store]:
    """Those of these stores in which a live message has a group."""
    found = []
    for same in grouped(stores, lambda store: store.using).values():
        firsts = read_each([_in_any_group(store).values_list("group")[:1] for store in same])
        found += [store for store, first in zip(same, firsts, strict=True) if first]
    return found


def _in_any_group(store: Store) -> QuerySet[AbstractDelayedMessage]:
    return _by_group(store).filter(group__isnull=False).order_by(*GROUP_INDEX, "pk")


def _members(store: Store, group: str) -> QuerySet[AbstractDelayedMessage]:
    return _by_group(store).filter(group=group).order_by("groupPosition", "pk")


def _by_group(store: Store) -> QuerySet[AbstractDelayedMessage]:
    """The rows, along the group index. Order them by no column that is fixed, or MariaDB sorts."""
    return along(store.messages, GROUP_INDEX)
