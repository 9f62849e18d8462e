"""Counting against a new `concurrency` the messages that were claimed while there was none.

They have no places, and their acks will free none. So one permit stands in for them all. It expires
soon, and a claim then counts them again, until they have all ended.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from django.db.models import Q, QuerySet

from ..core import clock, tokens
from ..db import app_models
from ..db.store import Store
from ..groups import line, permits
from ..groups.permits import EARLIER
from . import scope

if TYPE_CHECKING:
    from ..models import Permit

# They are counted this often, or after this many times as long as the count took.
RECOUNT_MS, REST_FACTOR = 200, 10
# A consumer may claim without a place until it has heard of the limit. So even if no such message
# is found, the counting goes on for this long.
WATCH_MS = 1000
_NOT_YET_COUNTED = 0


def expect_in_queue(store: Store) -> None:
    """Have the next claim count the queue's running messages."""
    _add_to_queue(store, 0, clock.now_ms(), _NOT_YET_COUNTED)


def expect_in_group(store: Store, group: str, concurrency: int) -> None:
    """Have a claim count a group's running messages, and take it to be full until then."""
    full = permits.Permit(_holder(_NOT_YET_COUNTED), group, concurrency, clock.now_ms())
    permits.add(store, [full])


def forget_in_queue(store: Store) -> None:
    _of_queue(store).delete()


def recount_in_queue(store: Store) -> None:
    """Renew or delete the queue's permit, if it has expired. The caller has the queue's lock."""
    expired = _of_queue(store).filter(expiresAt__lte=clock.now_ms())
    if not (holders := list(expired.values_list("holder", flat=True))):
        return
    forget_in_queue(store)
    if store.queue.spec.concurrency is None:  # or else they all have places
        began, watch_until = time.monotonic(), _watch_until(holders)
        if (count := _running_in_queue(store)) or watch_until > clock.now_ms():
            _add_to_queue(store, count, _next_count(began), watch_until)


def recount_in_groups(store: Store, expired: Mapping[str, str]) -> None:
    """Renew those that are still needed of the permits that a claim has just deleted.

    `expired` gives each one's group, by its holder.
    """
    holders = {group: holder for holder, group in expired.items() if holder.startswith(EARLIER)}
    held = permits.of_groups(store, holders)
    limited = [group for group in held if permits.overrides(held[group]).concurrency]
    if not limited:
        return
    began, counts = time.monotonic(), _running_in_groups(store, limited)
    next_count, renewed = _next_count(began), []
    for group in limited:
        watch_until = _watch_until([holders[group]])
        if counts[group] or watch_until > clock.now_ms():
            renewed.append(permits.Permit(_holder(watch_until), group, counts[group], next_count))
    permits.add(store, renewed)


def _running_in_queue(store: Store) -> int:
    """It reads every message that is not yet due, since no index tells which are running."""
    now, found = clock.now_ms(), list[str | None]()
    kinds = sorted(scope.kinds(store)) if store.shape.has_keys else [store.kind]
    for each in map(store.with_kind, kinds):
        for priority in each.dialect.due_index.levels(each.kind):
            running = each.rows.filter(_is_running(now), priority=priority)
            found += running.values_list("lockUuid", flat=True)
    # These have been replaced or removed, and their handlers go on.
    rowless = store.related_table(app_models.KeyLease).filter(pKind__in=kinds, expiresAt__gt=now)
    found += rowless.values_list("token", flat=True)
    return sum(not tokens.has_queue_place(token) for token in found)


def _running_in_groups(store: Store, groups: list[str]) -> Counter[str]:
    running = store.all_messages.filter(
        _is_running(clock.now_ms()),
        pKind__in=scope.kinds(store),
        group__in=groups,
        groupPosition=line.BY_ID,  # which leaves out the blocked ones, in the index
    )
    found = running.values_list("group", "lockUuid")
    return Counter(str(group) for group, token in found if not tokens.has_group_place(token))


def _is_running(now: int) -> Q:
    return Q(scheduledAt__gt=now, scheduledAt__lt=clock.BLOCKED, lockUuid__isnull=False)


def _of_queue(store: Store) -> "QuerySet[Permit]":
    rows = store.related_table(app_models.Permit)
    return rows.filter(queue=store.queue.name, holder__startswith=EARLIER)


def _add_to_queue(store: Store, count: int, until: int, watch_until: int) -> None:
    store.related_table(app_models.Permit).create(
        queue=store.queue.name, holder=_holder(watch_until), amount=count, expiresAt=until
    )


def _next_count(began: float) -> int:
    return clock.after(max(RECOUNT_MS, round(1000 * REST_FACTOR * (time.monotonic() - began))))


def _holder(watch_until: int) -> str:
    return f"{EARLIER}{watch_until}/{secrets.token_hex(8)}"


def _watch_until(holders: Iterable[str]) -> int:
    """The watch begins with the first count, since a limit may commit long after it is set."""
    return max(int(holder.split("/")[1]) or clock.after(WATCH_MS) for holder in holders)
