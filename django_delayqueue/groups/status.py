"""Finding the groups that are stopped, held up by a retry, or large."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from django.db import models
from django.db.models import Exists, OuterRef, Q, QuerySet

from ..core import clock
from ..core.kinds import queue_name_of
from ..core.utils import grouped
from ..db.store import Store
from ..models import AbstractDelayedMessage, ArchivedMessage, GroupPermit
from ..status.counting import Count, ahead_of, count_up_to
from . import line, permits

M = TypeVar("M", bound=models.Model)

SAMPLE_PARTS = 50
_BULKY = ("payload", "headers", "lastError", "trail", "result", "source")
_GROUP_INDEX = ("pKind", "group", "groupPosition", "pk")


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


def _stops(queues: Iterable[str], using: str) -> QuerySet[GroupPermit]:
    # A stop outlives its dead letter until the next claim, once that letter has been requeued.
    letter = ArchivedMessage.objects.filter(pk=OuterRef("deadLetter"))
    rows = GroupPermit.objects.using(using).filter(queue__in=queues, expiresAt=permits.NEVER)
    return rows.filter(Exists(letter))


def with_stops(queues: Iterable[str], using: str) -> list[str]:
    """The names, among these, of the queues that have a stopped group."""
    return list(_stops(queues, using).values_list("queue", flat=True).distinct())


def count_stopped(queue: str, using: str, cap: int | None) -> Count:
    rows = _stops([queue], using).values("group")
    found = (rows if cap is None else rows[: cap + 1]).aggregate(
        stops=models.Count("group"), groups=models.Count("group", distinct=True)
    )
    if cap is not None and found["stops"] > cap:
        return Count(min(found["groups"], cap), capped=True)
    return Count(found["groups"])


def longest_stopped(queue: str, using: str, most: int) -> list[Stopped]:
    """The groups of the `most` oldest dead letters that stop one, in that order."""
    oldest = _stops([queue], using).order_by("deadLetter").values_list("group", flat=True)[:most]
    letters = grouped(stopping(queue, using, set(oldest)), lambda letter: letter.group)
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


# Groups whose first message waits for its next attempt


def retrying(store: Store, cap: int | None) -> tuple[list[AbstractDelayedMessage], bool]:
    """Find the messages whose retries hold up their groups, and say if there may be more.

    Most failures come first. No index holds them, so with a `cap`, only that many due times of each
    priority are read.
    """
    has_the_turn = Q(lockUuid__isnull=True, groupPosition__lt=line.MERGED)
    # A workflow keeps the turn while it waits. `waitsFor` stays if it fails as it resumes.
    has_the_turn &= Q(waitsFor__isnull=True) | Q(failureCount__gt=0)
    found: list[AbstractDelayedMessage] = []
    is_partial = False
    for priority in store.dialect.due_index.levels(store.kind):
        ahead = store.messages.filter(ahead_of(clock.now_ms()), priority=priority)
        ahead = ahead.order_by("scheduledAt")
        if cap is not None:
            ids = list(ahead.values_list("pk", flat=True)[: cap + 1])
            is_partial |= len(ids) > cap
            ahead = store.all_messages.filter(pk__in=ids[:cap])
        columns = ("pKind", "pKey", "group", "failureCount", "scheduledAt", "lockUuid")
        found += ahead.filter(has_the_turn, group__isnull=False).only(*columns)
    found.sort(key=lambda row: (-row.failureCount, row.pk))
    return [same[0] for same in grouped(found, lambda row: row.group).values()], is_partial


# Sizes


def size(stores: Iterable[Store], group: str, cap: int | None) -> Count:
    """How many live messages a group has in these stores."""
    total = Count()
    for store in stores:
        rows = in_index_order(store.messages).filter(group=group)
        total += Count(rows.count()) if cap is None else count_up_to(rows, "groupPosition", cap)
    return total


def largest(stores: Sequence[Store], most: int, cap: int | None) -> tuple[list[Large], bool]:
    """The largest groups of stores that share a table, and whether a sample chose them.

    With a `cap`, a sample is used if a store has more messages in groups than that.
    """
    parts, is_sampled = [], False
    for store in stores:
        rows = in_index_order(store.messages).filter(group__isnull=False)
        if cap is None:
            sizes = rows.values_list("group").annotate(n=models.Count("pk")).order_by("-n", "group")
            parts.append(Counter({(store.queue.name, group): n for group, n in sizes[:most]}))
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
    found = []
    for queue, group in sorted(hits, key=lambda name: (-spread[name], -hits[name]))[:most]:
        own = [store for store in stores if store.queue.name == queue]
        if (first := _first_id(own, group)) is not None:
            found.append(Large(queue, group, size(own, group, cap), first))
    return sorted(found, key=lambda large: -large.size.value), is_sampled


def _sample(stores: Sequence[Store], rows_in_all: int) -> Iterator[Counter[tuple[str, str]]]:
    """Count the groups in runs of rows that are spread evenly over the table's ids."""
    table, kinds = stores[0].all_messages.order_by("pk"), {store.kind for store in stores}
    ids = table.values_list("pk", flat=True)
    start, last = ids.first() or 0, ids.last() or 0
    for left in range(SAMPLE_PARTS - 1, -1, -1):
        run = table.filter(pk__gte=start).values_list("pk", "pKind", "group")
        rows = list(run[: max(rows_in_all // SAMPLE_PARTS, 1)])
        if not rows:
            return
        yield Counter((queue_name_of(k), group) for _, k, group in rows if group and k in kinds)
        # From where this run ended, so that a gap in the ids wastes only one step.
        start = rows[-1][0] + max((last - rows[-1][0] - len(rows)) // max(left, 1), 1)


def _first_id(stores: Iterable[Store], group: str) -> int | None:
    lines = (in_index_order(store.messages).filter(group=group) for store in stores)
    return next((pk for rows in lines for pk in rows.values_list("pk", flat=True)[:1]), None)


def has_any(store: Store) -> bool:
    """Whether any of the queue's live messages is in a group."""
    rows = in_index_order(store.messages).filter(group__isnull=False)
    return bool(rows.values_list("group")[:1])


def in_index_order(rows: QuerySet[M]) -> QuerySet[M]:
    """Order rows as the group index does, so that no planner scans the table for matches."""
    return rows.order_by(*_GROUP_INDEX)
