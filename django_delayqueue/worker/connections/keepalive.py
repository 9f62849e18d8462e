"""Renewing the transactions of exactly-once handlers, as their leases are renewed.

The server ends such a transaction once it has been idle for a lease, which frees the locks of a
worker that has frozen or vanished. A live worker pings it, however slow the handler is.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db.transaction import atomic

from ... import dialects
from ...core.spec import QueueSpec
from ...dialects.base.sql import SHORTEST_IDLE_MS
from ...storage.store import Store
from ..log import logger
from .watched import has_call_under_way


class _Transaction:
    def __init__(self, store: Store, session: dialects.Session) -> None:
        self.store, self.session = store, session
        self.interval = max(store.spec.worker_lease_ms, SHORTEST_IDLE_MS) / 4000
        self.ping_at = time.monotonic() + self.interval
        self.lock = threading.Lock()
        """Taken during a ping, and for good once the transaction is about to end."""
        self.misses = 0
        """Pings in a row that found the connection in use, though not for a statement."""


class KeepAlive:
    def __init__(self) -> None:
        self._open: set[_Transaction] = set()
        self._closing = threading.Event()
        self._unlimited: set[str] = set()
        """The kinds whose handlers keep pings from getting through."""

    def start(self, specs: Sequence[QueueSpec]) -> None:
        if leases_ms := [spec.worker_lease_ms for spec in specs if spec.delivery == "exactly-once"]:
            tick = min(max(min(leases_ms), SHORTEST_IDLE_MS) / 8000, 1.0)
            name = "delayqueue-keepalive"
            threading.Thread(target=self._run, args=[tick], name=name, daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    @contextmanager
    def transaction(self, store: Store) -> Iterator[None]:
        lease_ms = store.spec.worker_lease_ms
        can_ping = store.table.server.session_class and store.kind not in self._unlimited
        with store.table.transaction(idle_ms=lease_ms) if can_ping else atomic(store.using):
            session = store.table.server.session() if can_ping else None
            if session is None:
                yield
                return
            session.allow_pings()
            self._open.add(opened := _Transaction(store, session))
            try:
                yield
            finally:
                self._open.discard(opened)
                if not opened.lock.acquire(timeout=4 * opened.interval):
                    session.cut()  # a ping has had no answer for a whole lease
                    opened.lock.acquire()

    def _run(self, tick: float) -> None:
        while not self._closing.wait(tick):
            now = time.monotonic()
            for opened in self._open.copy():
                if now >= opened.ping_at and opened.lock.acquire(blocking=False):
                    opened.ping_at = now + opened.interval
                    # A thread for each, so that one silent connection holds up no other.
                    threading.Thread(target=self._ping, args=[opened], daemon=True).start()

    def _ping(self, opened: _Transaction) -> None:
        connection, store = opened.session.connection, opened.store
        try:
            is_fine = connection.closed_in_transaction or opened.session.ping()
        finally:
            opened.lock.release()
        opened.misses = 0 if is_fine or has_call_under_way(connection) else opened.misses + 1
        if opened.misses > 1 and store.kind not in self._unlimited:
            self._unlimited.add(store.kind)
            logger.warning(
                "The handler of %r reads results as it goes, as with COPY, so its transaction "
                "cannot be pinged. This run may be cut off. Later ones get no idle limit.",
                store.queue.name,
            )
