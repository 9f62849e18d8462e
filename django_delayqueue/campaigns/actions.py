"""What a bulk write does with each key: offer, cancel or reschedule it.

Each function works in the transaction that publishes the rows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from django.db.models import QuerySet

from ..core import clock
from ..db import NewRow, app_models
from ..db.queries import ByKey
from ..db.store import Store, states_at
from ..lifecycle import bulk, holds
from ..lifecycle.exits import Exits
from ..lifecycle.keys import LockedRow
from ..lifecycle.offer import write_rows
from ..offers import Outcome
from . import memory
from .memory import Memory, Terms

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage
    from ..models.pipeline import BulkWrite

_COUNTED = {Outcome.CREATED: "new", Outcome.UPDATED: "replaced", Outcome.IGNORED: "unchanged"}


class TryAgain(Exception):
    """Somebody else has locked or offered one of the keys, or has steered the write meanwhile."""


def offer(store: Store, write: "BulkWrite", rows: Sequence[NewRow]) -> Counter[str]:
    """Offer rows with distinct keys, and count what became of them.

    They come marked `key_is_new`. If the queue has none of their keys, they stay so, and get a
    plain insert, which is the quickest. That fails if a key has been offered since the survey.
    """
    terms = Terms(**write.terms)
    if write.steering == "cancel":  # what will never be sent must not replace anything
        terms = terms._replace(can_update=False)
    found = memory.survey(store, [row.pKey for row in rows], terms, lock=True)
    skipped: dict[str, str] = {
        key: why for key, why in found.standings.items() if why not in ("held", "waiting")
    }
    for key in found.superseded(terms, clock.to_ms(write.createdAt)):
        skipped.setdefault(key, "superseded")
    if terms.remember:
        # A key that is left out, or stays another campaign's, has not been offered by this one.
        others = {key for key, why in skipped.items() if why in ("left_out", "superseded")}
        if not terms.can_update:
            others.update(key for key, its in found.campaigns.items() if its != terms.campaign)
        due_times = {row.pKey: row.scheduledAt for row in rows if row.pKey not in others}
        Memory.create(store, terms.campaign).note_offers(due_times, found.known)

    rows = [row for row in rows if row.pKey not in skipped]
    if found.campaigns:
        rows = [row._replace(key_is_new=False, can_update=terms.can_update) for row in rows]
    elif all(row.group is None for row in rows):  # a group's order is that of its ids
        rows.sort(key=attrgetter("pKey"))  # the order in which every offer takes its locks
    outcomes = write_rows(store, rows)
    if len(outcomes) - outcomes.count(Outcome.CREATED) > len(found.campaigns.keys() - skipped):
        raise TryAgain  # the upsert has met a message that the survey did not see
    counts = Counter(skipped.values())
    counts.update({name: outcomes.count(outcome) for outcome, name in _COUNTED.items()})

    was_held = {key for key, its in found.standings.items() if its == "held"} - skipped.keys()
    is_on_hold = write.steering == "hold" or found.is_on_hold
    if write.steering or is_on_hold or was_held:
        pairs = zip(rows, outcomes, strict=True)
        written = {row.pKey for row, outcome in pairs if outcome is not Outcome.IGNORED}
        if write.steering == "cancel":
            counts["cancelled"] = bulk.act_on_keys(store, written, _all(store), holds.cancel)
        else:
            to_hold = written if is_on_hold else written & was_held
            bulk.act_on_keys(store, to_hold, _all(store), holds.hold)
            counts["held"] = len(to_hold | was_held)
    return counts


def cancel(store: Store, write: "BulkWrite", keys: Sequence[str]) -> int:
    """Cancel as a queryset does, or with `remember`, whatever has a key of the cancel list."""
    if not write.terms["remember"]:
        return bulk.act_on_keys(store, keys, _in_reach(store, write), holds.cancel)

    def decide(store: Store, refs: Sequence[LockedRow]) -> Exits:
        memory.forget_unsent(store, refs)
        return holds.cancel(store, refs)

    # A requeue that is still open may have looked before the keys were listed. This waits for it.
    archive = store.related_sql(app_models.ArchivedMessage)
    archive.find(("id",), "pKey", keys, lock=True, pKind=store.kind)
    # Even a running one, which might otherwise be retried.
    return bulk.act_on_keys(store, keys, _all(store, write.campaign), decide)


def reschedule(store: Store, write: "BulkWrite", due_times: Mapping[str, int]) -> int:
    """Give each key its own due time."""

    def decide(store: Store, refs: Sequence[LockedRow]) -> Exits:
        return holds.reschedule(store, refs, ByKey({ref.key: due_times[ref.key] for ref in refs}))

    return bulk.act_on_keys(store, due_times, _in_reach(store, write), decide)


def _in_reach(store: Store, write: "BulkWrite") -> "QuerySet[AbstractDelayedMessage]":
    """The messages that are not running, and were not offered after the write was committed."""
    since = (clock.to_ms(write.createdAt) + 1, clock.now_ms())
    rows = _all(store, write.campaign).exclude(states_at(clock.now_ms())["running"])
    return rows.exclude(createdAt__range=since)


def _all(store: Store, campaign: str | None = None) -> "QuerySet[AbstractDelayedMessage]":
    rows = store.all_messages  # naming the kind would let a planner look in the poll index
    return rows if campaign is None else rows.filter(campaign=campaign)
