"""Running a transaction again after a deadlock or a lost connection, and acting on its commit.

Only a transaction of our own is repeated: the caller's has lost its earlier work too.
"""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import db
from .._compat import blocks_from_testcase
from ..core import clock, conf
from . import in_transaction

logger = logging.getLogger("django_delayqueue")

R = TypeVar("R")

# Notifications are rate-limited so that they take about 3% of a producer's time at most: each adds
# this many times its own duration to a debt, which passing time pays off. Workers poll often after
# a notification, and so find the offers that sent none.
PRICE_FACTOR = 30
HIGHEST_PRICE = 0.05
# Every offer notifies until the debt passes this many seconds.
CREDIT = 0.25

_paid_off_at: dict[tuple[str, str], float] = {}


def run(
    connection: BaseDatabaseWrapper, operation: Callable[[], R], *, may_repeat: bool = True
) -> R:
    """Run an operation that is atomic in itself, and again if it fails for a passing reason.

    Without `may_repeat`, it is not run again once it may have committed.
    """
    failures = 0
    while True:
        ours, line = not in_transaction(connection), connection.connection
        try:
            if line is None:
                connection.ensure_connection()
                line = connection.connection
            return operation()
        except Error as error:
            if not ours:
                # An InnoDB deadlock has rolled back all the caller's work, savepoints or not.
                connection.needs_rollback = connection.in_atomic_block
                raise
            server, failures = db.server(connection), failures + 1
            close_if_broken(connection)
            in_doubt = line is not None and connection.connection is not line
            if server.is_read_only(error):
                discard(connection)
            may_retry = failures <= conf.options().DB_RETRIES and (may_repeat or not in_doubt)
            if not (may_retry and server.is_transient(error)):
                raise
            logger.debug("Trying again on %r after: %s", connection.alias, error)
        time.sleep(backoff(failures))


def after_commit(connection: BaseDatabaseWrapper, callback: Callable[[], None]) -> None:
    """Like `on_commit`, but at once under a test case's transaction, which never commits."""
    if connection.in_atomic_block and not any(blocks_from_testcase(connection)):
        connection.on_commit(callback)
    else:
        callback()


def backoff(failures: int) -> float:
    """How many seconds to wait after so many failures in a row."""
    options = conf.options()
    delay = options.DB_RETRY_DELAY * 2.0 ** min(failures - 1, 64)
    return min(delay, options.DB_RETRY_MAX_DELAY) * random.uniform(0.5, 1)


def close_if_broken(connection: BaseDatabaseWrapper) -> None:
    if connection.connection is not None and not connection.is_usable():
        discard(connection)


def discard(connection: BaseDatabaseWrapper) -> None:
    """Close a connection for good, even if it is pooled. Django opens another when needed."""
    if connection.connection is not None and db.server(connection).is_pooled:
        connection.connection.close()
    with suppress(Error):
        connection.close()


def wake_workers(connection: BaseDatabaseWrapper, kind: str, due_at: int) -> None:
    """Tell workers of new work, once it has committed. It is only a hint: they also poll."""
    options = conf.options()
    if not (options.NOTIFY and db.server(connection).can_notify):
        return
    hint = partial(_hint, connection, kind, due_at)
    if connection.in_atomic_block:
        # NOTIFY inside a transaction takes a server-wide lock, and so queues up the site's commits.
        connection.on_commit(hint)
    elif not in_transaction(connection):
        hint()


def _hint(connection: BaseDatabaseWrapper, kind: str, due_at: int) -> None:
    if due_at > clock.now_ms() + 2000 * conf.options().NOTIFIED_POLL_INTERVAL:
        return  # a routine poll will see it in good time
    started = time.monotonic()
    owed = max(_paid_off_at.get((connection.alias, kind), 0) - started, 0)
    if CREDIT < owed <= CREDIT + HIGHEST_PRICE:  # any more, and a test has moved the clock
        return
    try:
        db.server(connection).notify(kind)
    except Error as error:
        logger.debug("Could not wake the workers of %r: %s", kind, error)
    if len(_paid_off_at) > 1000:
        _paid_off_at.clear()
    price = min((time.monotonic() - started) * PRICE_FACTOR, HIGHEST_PRICE)
    _paid_off_at[connection.alias, kind] = started + min(owed, CREDIT) + price
