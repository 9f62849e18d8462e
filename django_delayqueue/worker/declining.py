"""Leaving a message for another worker, because this one lacks the code for it.

During a deploy, new code offers messages that old workers cannot handle. Such a message is put off
before anything has started, so it uses no attempt, and an at-most-once one can still run.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial

from django.db import Error
from django.db.models import F

from ..core import clock
from ..db import app_models
from ..db.queries import STARTS
from ..db.store import Store
from ..lifecycle import exits, trail
from ..lifecycle.lease import Lease
from ..lifecycle.tracebacks import text_of
from .log import logger
from .run import Run

# After this long with no worker that has the code, the message is run, and fails.
PATIENCE_MS = 24 * 3600 * 1000
# It is put off by a tenth of the time that it has waited, within these bounds.
SHORTEST_DELAY_MS, LONGEST_DELAY_MS = 5_000, 300_000
LOG_EVERY_MS = 60_000
Obstacles = dict[Lease, Exception]


class Declining:
    """Puts off the messages for which a handler's `obstacle` gives a reason."""

    def __init__(self, store: Store, obstacle_of: Callable[[object], Exception | None]) -> None:
        self._store, self._obstacle_of = store, obstacle_of
        self._logged: set[str] = set()
        self._logged_since = 0

    def obstacles(self, leases: Sequence[Lease]) -> Obstacles:
        """Find the messages that cannot be handled here. This needs no database."""
        return {lease: error for lease in leases if (error := self._obstacle_of(lease.payload))}

    def put_off(self, run: Run, leases: list[Lease], obstacles: Obstacles) -> list[Lease]:
        """Put these off, and return the rest, with any that has waited a day and now fails."""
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
            trail.DECLINED,
            at=since,
            due=due_at,
            attempt=lease.attempt,
            by=lease.owner,
            reason=lease.stored(exits.summary_of(error)),
            traceback=lease.stored(exits.storable(text_of(error), trail.MAX_TRACEBACK_LENGTH)),
        )
        changes = {"trail": json.dumps(noted), "attemptCount": lease.attempt - 1}
        with table.transaction():
            if table.update(kind, [lease], changes):
                self._refund_start(lease)
        return due_at

    def _refund_start(self, lease: Lease) -> None:
        """Take back what its claim counted against the queue's rate, for others to use."""
        store, rate = self._store, lease.store.spec.rate_limit
        if rate is None:
            return
        ends = rate.counts_until(store.table.read(store.kind, [lease], "lastAttemptAt")[lease.id])
        permits = store.related_table(app_models.Permit).filter(queue=store.queue.name)
        # The first of these is the claim's own, or one that ends sooner, so the rate still holds.
        counted = permits.filter(holder=STARTS, expiresAt__gte=ends, amount__gt=0)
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


def _is_still_waiting(lease: Lease, events: object) -> bool:
    """Whether no worker has run the message since it was last declined."""
    entry = trail.last_declined(events)
    if entry is None or entry.get("attempt") != lease.attempt:
        return False
    # A workflow counts its attempts afresh after each wait, so that number alone does not tell.
    return lease.workflow is None or entry.get("due") == lease.row.scheduledAt
