"""How the claiming thread sleeps, and what wakes it."""

import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from django.db import Error, connections

from .. import db
from ..core import conf
from .deadlines import Deadlines
from .log import logger
from .poller import QueuePoller

# After LISTEN has failed, it is tried again in this many seconds.
LISTEN_RETRY = 2.0


class Wakeup:
    """A sleep that ends at a timeout, a NOTIFY, or a `ring` from any thread or signal handler."""

    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._listening_since: dict[str, float] = {}
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._pollers: dict[str, dict[str, QueuePoller]] = {}
        self._listeners: dict[str, db.Listener] = {}
        self._listen_at: dict[str, float] = {}

    def watch(self, pollers: Sequence[QueuePoller]) -> None:
        """Have notifications wake these queues, from the next `listen` on."""
        for poller in pollers:
            self._pollers.setdefault(poller.store.using, {})[poller.store.kind] = poller
        if conf.options().NOTIFY:
            self._listen_at = dict.fromkeys(self._pollers, 0.0)

    def poll_interval(self, poller: QueuePoller) -> float:
        """Return the longest that a queue may rest, in seconds. It is longer with NOTIFY."""
        # Nothing tells us when another worker frees a place in a limited queue.
        notified = poller.store.using in self._listeners and not (
            poller.is_limited and poller.is_due()
        )
        return conf.options().NOTIFIED_POLL_INTERVAL if notified else conf.options().POLL_INTERVAL

    def ring(self) -> None:
        with suppress(OSError):  # it is full, and so has rung, or else the worker has gone
            self._rope.send(b"!")

    def wait(self, timeout: float) -> None:
        for key, _ in self._selector.select(max(timeout, 0)):
            if key.data is None:
                self._bell.recv(4096)
            else:
                self._hear(key.data)

    def listen(self) -> None:
        """Open the listening connections that are missing, and replace those that may be dead."""
        for alias in list(self._listeners):
            # A listener sends nothing, so it cannot find out for itself that it hears nothing.
            if self._listening_since[alias] < self._deadlines.failed_at(alias):
                self._stop_listening(alias)
        for alias, due in list(self._listen_at.items()):
            if due > time.monotonic():
                continue
            try:
                listener = db.server(connections[alias]).listen()
            except Error as error:
                logger.debug("Could not listen on %r: %s", alias, error)
                self._listen_at[alias] = time.monotonic() + LISTEN_RETRY
                continue
            del self._listen_at[alias]
            if listener is not None:
                self._listeners[alias] = listener
                self._listening_since[alias] = time.monotonic()
                self._selector.register(listener.fileno(), selectors.EVENT_READ, alias)

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._rope.close()
        for listener in self._listeners.values():
            listener.close()

    def _hear(self, alias: str) -> None:
        pollers = self._pollers[alias]
        try:
            kinds = self._listeners[alias].heard()
        except Error as error:
            logger.debug("Stopped listening on %r: %s", alias, error)
            self._stop_listening(alias)
            kinds = set(pollers)
        for kind in kinds & pollers.keys():
            pollers[kind].wake()

    def _stop_listening(self, alias: str) -> None:
        # By its number, since a connection that has been lost no longer tells it.
        (fd,) = [key.fd for key in self._selector.get_map().values() if key.data == alias]
        self._selector.unregister(fd)
        self._listeners.pop(alias).close()
        self._listen_at[alias] = 0.0
