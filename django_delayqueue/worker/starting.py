"""At most once: that a message has started is stored before its handler is called."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from django.db import Error
from django.db.models import F

from ..core import clock
from ..core.registry import Handler
from ..db.queries import STARTS
from ..db.store import Store
from ..lifecycle import exits, handler_context, trail
from ..lifecycle.exits import Removal, Results
from ..lifecycle.finish import finish
from ..lifecycle.lease import Lease
from ..retry import Fail, Retry
from ..steps.gathers import gather_id_of
from .run import Run

logger = logging.getLogger("django_delayqueue.worker")

_HAS_STARTED = "This at-most-once task was interrupted or raised Retry, and may not run again."


class AtMostOnce:
    """An at-most-once queue deletes the row. Elsewhere it stays readable, and its trail says so."""

    def __init__(self, store: Store, handler: Handler) -> None:
        self._is_whole_queue = store.spec.delivery == "at-most-once"
        self._store = store.require_keys() if self._is_whole_queue else store
        self._picks = handler.is_at_most_once

    def applies_to(self, lease: Lease) -> bool:
        return self._is_whole_queue or (self._picks is not None and self._picks(lease.payload))

    def applies_to_any(self, leases: Sequence[Lease]) -> bool:
        return any(map(self.applies_to, leases))

    def failure(self, error: BaseException) -> exits.Failed:
        asks_again = isinstance(error, Retry) and not self._is_whole_queue
        return exits.fatal(Fail(_HAS_STARTED) if asks_again else error)

    def start(self, run: Run, leases: list[Lease]) -> list[Lease]:
        """Return those that may be handled. The others get their results."""
        ours = list(filter(self.applies_to, leases))
        # A child's row stays too, or after a crash nothing would tell its parent.
        staying = [each for each in ours if not self._is_whole_queue or gather_id_of(each.key)]
        leaving = [each for each in ours if each not in staying]
        try:
            refused = self._note(staying) | self._delete(leaving)
        except Error as error:
            logger.warning("Could not finish %r ahead of their handler: %s", ours, error)
            refused = dict.fromkeys(ours, exits.RELEASED)
        run.results |= refused
        return [lease for lease in leases if lease not in refused]

    def _delete(self, leases: list[Lease]) -> Results:
        store = self._store
        rows = store.run(lambda: store.by_id([lease.id for lease in leases]))
        deleted = store.run(lambda: finish(store, dict.fromkeys(leases, Removal.STARTED)))
        for lease in deleted:
            handler_context.OwnChange(lease, row=rows[lease.id])  # its history is written from this
        return {lease: exits.RELEASED for lease in leases if lease not in deleted}

    def _note(self, leases: list[Lease]) -> Results:
        store, refused = self._store, Results()
        trails = store.run(lambda: store.table.read(store.kind, leases, "trail"))
        for lease in leases:
            events = json.loads(trails.get(lease.id) or "[]")
            noted = trail.extended(events, "started", attempt=lease.attempt, owner=lease.owner)
            note = partial(store.table.update, store.kind, [lease], {"trail": json.dumps(noted)})
            if any(entry["event"] == "started" for entry in events):
                refused[lease] = exits.fatal(Fail(_HAS_STARTED))
            elif not store.run(note):
                refused[lease] = exits.RELEASED
        return refused


# JOINED Leaving a message for another worker, because this one lacks the code for it.  During a
# JOINED deploy, new code offers messages that old workers cannot handle. Such a message is put
# JOINED off before anything has started, so it uses no attempt, and an at-most-once one can
# JOINED still run.

DECLINED = "declined"
"""The event in the trail. Its `at` is when the wait began."""

PATIENCE_MS = 24 * 3600 * 1000
SHORTEST_DELAY_MS, LONGEST_DELAY_MS = 5_000, 300_000
LOG_EVERY_MS = 60_000

Obstacles = dict[Lease, Exception]


class Declining:
    def __init__(self, store: Store, obstacle_of: Callable[[Any], Exception | None]) -> None:
        self._store, self._obstacle_of = store, obstacle_of
        self._logged: set[str] = set()
        self._logged_since = 0

    def obstacles(self, leases: Sequence[Lease]) -> Obstacles:
        """Find the messages that cannot be handled here. This needs no database."""
        return {lease: error for lease in leases if (error := self._obstacle_of(lease.payload))}

    def put_off(self, run: Run, leases: list[Lease], obstacles: Obstacles) -> list[Lease]:
        """Return those to be handled. That includes any that has waited a day, and now fails."""
        for lease, error in obstacles.items():
            try:
                if due_at := self._store.run(partial(self._note, lease, error)):
                    run.results[lease] = exits.Snoozed(due_at)
                    self._log(lease, error)
            except Error as failure:
                logger.warning("Could not put off %r: %s", lease, failure)
                run.results[lease] = exits.RELEASED
        return [lease for lease in leases if lease not in run.results]

    def _note(self, lease: Lease, error: Exception) -> int | None:
        """Give back its attempt and say why in its trail. Return its next due time, if any."""
        table, kind, now = self._store.table, self._store.kind, clock.now_ms()
        events = json.loads(table.read(kind, [lease], "trail").get(lease.id) or "null")
        since = events.pop()["at"] if _is_still_waiting(lease, events) else now
        if now - since >= PATIENCE_MS:
            return None
        due_at = now + min(max((now - since) // 10, SHORTEST_DELAY_MS), LONGEST_DELAY_MS)
        noted = trail.extended(
            events,
            DECLINED,
            at=since,
            due=due_at,
            attempt=lease.attempt,
            by=lease.owner,
            reason=exits.summary_of(error),
            traceback=exits.storable(exits.text_of(error), trail.MAX_TRACEBACK_LENGTH),
        )
        changes = {"trail": json.dumps(noted), "attemptCount": lease.attempt - 1}
        with table.transaction():
            if table.update(kind, [lease], changes):
                self._refund_start(lease)
        return due_at

    def _refund_start(self, lease: Lease) -> None:
        """Take back what its claim counted against the queue's rate, for others to use."""
        store, rate = self._store, self._store.spec.rate_limit
        if rate is None:
            return
        ends = rate.counts_until(store.table.read(store.kind, [lease], "lastAttemptAt")[lease.id])
        permits = store.related_table("Permit").filter(queue=store.queue.name, holder=STARTS)
        # The first of these is the claim's own, or one that ends sooner, so the rate still holds.
        counted = permits.filter(expiresAt__gte=ends, amount__gt=0)
        if ends > clock.now_ms() and (first := counted.order_by("expiresAt").first()):
            counted.filter(pk=first.pk).update(amount=F("amount") - 1)

    def _log(self, lease: Lease, error: Exception) -> None:
        """Log each reason once a minute, however many messages it applies to."""
        if (now := clock.now_ms()) - self._logged_since >= LOG_EVERY_MS:
            self._logged, self._logged_since = set(), now
        if (reason := exits.summary_of(error)) not in self._logged:
            self._logged.add(reason)
            text = "Message %r waits up to a day for a worker that has the code for it. %s"
            logger.warning(text, lease, reason, exc_info=error.__cause__)


def last_entry(events: Any) -> dict[str, Any] | None:
    """The last entry of a trail, if it says that the message was declined."""
    last = events[-1] if events and isinstance(events, list) else None
    if isinstance(last, dict) and last.get("event") == DECLINED and isinstance(last.get("at"), int):
        return last
    return None


def _is_still_waiting(lease: Lease, events: Any) -> bool:
    """Whether no worker has run the message since it was last declined."""
    entry = last_entry(events)
    if entry is None or entry.get("attempt") != lease.attempt:
        return False
    # A workflow counts its attempts afresh after each wait, so that number alone does not tell.
    return lease.workflow is None or entry.get("due") == lease.row.scheduledAt
