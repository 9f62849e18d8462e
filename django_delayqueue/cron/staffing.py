"""Whether any worker is there to run a schedule."""

from typing import Any

from ..core import clock
from ..schedules import Schedule
from ..schedules.downtime import MOST_GRACE_MS
from ..storage.store import Store


class Staffing:
    """The live workers, read once for each database."""

    def __init__(self) -> None:
        self._workers: dict[str, list[Any]] = {}

    def runs(self, store: Store, next_run: int | None, declared: Schedule | None = None) -> bool:
        """`next_run` is what workers last stored. It stays behind if all have --no-cron."""
        if next_run is not None and next_run < clock.after(-MOST_GRACE_MS):
            return False
        workers = self._alive(store)
        if store.queue.handlers:
            return any(store.kind in worker.kinds for worker in workers)
        # Its messages are polled, so a worker only has to offer them.
        if declared is not None:
            return any(
                declared.name in each.schedules.get(store.queue.name, ()) for each in workers
            )
        return bool(workers)

    def _alive(self, store: Store) -> list[Any]:
        if store.using not in self._workers:
            records: Any = store.related_table("WorkerRecord")
            self._workers[store.using] = list(records.alive())
        return self._workers[store.using]
