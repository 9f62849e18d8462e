"""Looking after one thread's database connections, as the end of a request would."""

import time
from contextlib import suppress

from django.db import Error, connections

from .. import dialects
from ..operations.transactions import close_if_broken
from .log import logger

CHECK_EVERY = 1.0


class ThreadConnections:
    """Connections stay open between messages, even under CONN_MAX_AGE=0, unless they are pooled."""

    def __init__(self) -> None:
        self.all = connections.all()
        self._pooled = [each for each in self.all if dialects.server(each).is_pooled]
        self._check_at = 0.0

    def before_work(self, now: float) -> None:
        if now >= self._check_at:
            self.check()
            self._check_at = now + CHECK_EVERY

    def after_work(self) -> None:
        for each in self.all:
            if each.connection is None:
                continue
            if each.autocommit != each.settings_dict["AUTOCOMMIT"]:
                # Or the writes of every later handler would go into it, and never be committed.
                logger.error("Rolled back a transaction that a handler left open.")
                self._discard(each.alias)
            elif each.errors_occurred:
                self._check_at = 0
        for each in self._pooled:
            self._close(each.alias)

    def check(self) -> None:
        for each in self.all:
            each.queries_log.clear()  # it grows under DEBUG
            too_old = each.close_at is not None and time.monotonic() >= each.close_at
            if too_old and each.settings_dict["CONN_MAX_AGE"]:
                self._close(each.alias)
            close_if_broken(each)
            each.errors_occurred = False

    def after_queries(self, *, keep_pooled: bool = False) -> None:
        """For the worker's own threads, which find a broken connection by using it."""
        for each in self.all:
            each.queries_log.clear()
            if each.errors_occurred:
                close_if_broken(each)
                each.errors_occurred = False
        for each in [] if keep_pooled else self._pooled:
            self._close(each.alias)

    def close(self) -> None:
        for each in self.all:
            self._close(each.alias)

    def _close(self, alias: str) -> None:
        with suppress(Error):
            connections[alias].close()

    def _discard(self, alias: str) -> None:
        connections[alias].in_atomic_block = False
        self._close(alias)
