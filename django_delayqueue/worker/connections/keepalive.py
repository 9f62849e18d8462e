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


class _Transaction:
    def __init__(self, session: dialects.Session, lease_ms: int) -> None:
        self.session = session
        self.interval = max(lease_ms, SHORTEST_IDLE_MS) / 4000
        self.ping_at = time.monotonic() + self.interval
        self.lock = threading.Lock()
        """Held during a ping, and for good once the transaction is about to end."""

    def ping(self) -> None:
        try:
            if not self.session.connection.closed_in_transaction:
                self.session.ping()
        finally:
            self.lock.release()


class KeepAlive:
    def __init__(self) -> None:
        self._open: set[_Transaction] = set()
        self._closing = threading.Event()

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
        can_ping = store.table.server.session_class is not None
        with store.table.transaction(idle_ms=lease_ms) if can_ping else atomic(store.using):
            session = store.table.server.session()
            if session is None:
                yield
                return
            session.allow_pings()
            self._open.add(opened := _Transaction(session, lease_ms))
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
                    threading.Thread(target=opened.ping, daemon=True).start()
