"""Trying again after a deadlock or a lost connection, but only in a transaction of our own."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import conf, dialects

logger = logging.getLogger("django_delayqueue")

R = TypeVar("R")


def run(
    connection: BaseDatabaseWrapper, operation: Callable[[], R], *, may_repeat: bool = True
) -> R:
    """Run an operation that is atomic in itself.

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
            close_if_broken(connection)
            failures += 1
            in_doubt = line is not None and connection.connection is not line
            may_retry = failures <= conf.options().DB_RETRIES and (may_repeat or not in_doubt)
            if not (may_retry and dialects.server(connection).is_transient(error)):
                raise
            logger.debug("Trying again on %r after: %s", connection.alias, error)
        time.sleep(backoff(failures))


def backoff(failures: int) -> float:
    options = conf.options()
    delay = options.DB_RETRY_DELAY * 2.0 ** min(failures - 1, 64)
    return min(delay, options.DB_RETRY_MAX_DELAY) * random.uniform(0.5, 1)


def in_transaction(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]
    return not connection.autocommit


def close_if_broken(connection: BaseDatabaseWrapper) -> None:
    """Django opens a new one at the next query."""
    if connection.connection is not None and not connection.is_usable():
        with suppress(Error):
            connection.close()
