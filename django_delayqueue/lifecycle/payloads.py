"""Reading the payloads that were too large to come with their claim."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ..db import RowRef
from ..db.columns import Id, chunks
from ..db.queries import payload_sizes
from ..db.store import Store


class LargePayloads:
    """Those of one claim. The first to be wanted brings its neighbours, up to a few megabytes.

    So they cost few queries, and a claim fits in memory whatever it holds.
    """

    def __init__(self, store: Store, rows: Iterable[RowRef]) -> None:
        self._store, self._lock = store, threading.Lock()
        # Copies, or leases and this would refer to each other, and wait for the garbage collector.
        self._rows = [RowRef(row.id, row.key, row.token) for row in rows]
        self._parts: dict[Id, Sequence[RowRef]] | None = None
        """For each row that has not been read, the rows that are to be read with it."""
        self.ready: dict[Id, Any] = {}
        """Those that have been read, and not yet taken."""

    def take(self, row: RowRef) -> Any:
        """Hand over a payload, as the driver gives it. None if the row had lost its token."""
        if row.id not in self.ready:
            with self._lock:
                if row.id not in self.ready:  # another thread may have read it meanwhile
                    self._store.run(partial(self._read, row))
        return self.ready.pop(row.id, None)

    def _read(self, row: RowRef) -> None:
        table, kind = self._store.table, self._store.kind
        if self._parts is None:
            sizes = payload_sizes(table, kind, self._rows) if len(self._rows) > 1 else {}
            parts = chunks(self._rows, table.rows_per_write, lambda each: sizes.get(each.id, 0))
            self._parts = {each.id: part for part in parts for each in part}
        part = self._parts.get(row.id, [row])
        self.ready |= table.read(kind, part, "payload")
        for each in part:
            self._parts.pop(each.id, None)
