"""Sampling how many messages are waiting to run."""

import time
from collections import Counter
from collections.abc import Sequence

from django.db.models import Q

from ...core import clock
from ...dialects import NextDue
from ...storage.store import Store, by_table

# Counting stops here, for each priority of each kind.
MOST_COUNTED = 1_000_000
# After a sample, this many times as long as it took has to pass before the next.
REST_FACTOR = 200
# But counting a short queue is no reason to skip a sample.
FREE_SECONDS = 0.05


class BacklogSampler:
    """For the queues of one database. Empty queues cost one query for each table."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._tables = by_table(stores)
        self._rest_until = 0.0

    def sample(self, *, is_last: bool = False) -> dict[str, int]:
        """By queue name. It is empty while the sampler rests."""
        if time.monotonic() < self._rest_until and not is_last:
            return {}
        backlogs = Counter[str]()
        for stores in self._tables:
            stores[0].connection.ensure_connection()
            peek = stores[0].dialect.due_index.peek([store.kind for store in stores])
            began = time.monotonic()
            for store in stores:
                for front in peek.next_due[store.kind]:
                    backlogs[store.queue.name] += _count(store, front)
            took = time.monotonic() - began - FREE_SECONDS
            self._rest_until = max(self._rest_until, began + REST_FACTOR * took)
        return {each.queue.name: backlogs[each.queue.name] for t in self._tables for each in t}


def _count(store: Store, front: NextDue) -> int:
    now = clock.now_ms()
    ranges = [Q(scheduledAt__range=(front.due_at, now))] if front.due_at <= now else []
    # Messages that wait for their group's turn are behind too. A debounce means them to wait.
    if store.spec.groups is not None and store.spec.groups.debounce is None:
        ranges.append(Q(scheduledAt=clock.BLOCKED, waitsFor__isnull=True))
    level = store.rows.filter(priority=front.priority).order_by("scheduledAt").values("scheduledAt")
    return sum(level.filter(each)[:MOST_COUNTED].count() for each in ranges)
