"""Telling workers that there is new work. It is only a hint: they also poll."""

import logging
import time
from functools import partial

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import dialects
from ..core import clock, conf
from ..dialects import in_transaction

logger = logging.getLogger("django_delayqueue")

# Notifications are rate-limited so that they take about 3% of a producer's time at most: each adds
# this many times its own duration to a debt, which passing time pays off. Workers poll often after
# a notification, and so find the offers that sent none.
PRICE_FACTOR = 30
HIGHEST_PRICE = 0.05
# Every offer notifies until the debt passes this many seconds.
CREDIT = 0.25

_paid_off_at: dict[tuple[str, str], float] = {}


def wake_workers(connection: BaseDatabaseWrapper, kind: str, due_at: int) -> None:
    options = conf.options()
    if not (options.NOTIFY and dialects.server(connection).can_notify):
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
        dialects.server(connection).notify(kind)
    except Error as error:
        logger.debug("Could not wake the workers of %r: %s", kind, error)
    if len(_paid_off_at) > 1000:
        _paid_off_at.clear()
    price = min((time.monotonic() - started) * PRICE_FACTOR, HIGHEST_PRICE)
    _paid_off_at[connection.alias, kind] = started + min(owed, CREDIT) + price
