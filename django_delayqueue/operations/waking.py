"""Telling workers that there is new work. It is only a hint: they also poll."""

import logging
import time
from functools import partial

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import clock, conf, dialects
from .transactions import in_transaction

logger = logging.getLogger("django_delayqueue")

# After a hint, keep quiet for this many times as long as it took, but no longer than the most.
# Workers poll closely after a hint, so they find what is offered in the meantime.
QUIET_FACTOR = 30
QUIET_MOST = 0.05

_quiet_until: dict[tuple[str, str], float] = {}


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
    if started < _quiet_until.get((connection.alias, kind), 0) <= started + QUIET_MOST:
        return
    try:
        dialects.server(connection).notify(kind)
    except Error as error:
        logger.debug("Could not wake the workers of %r: %s", kind, error)
    if len(_quiet_until) > 1000:
        _quiet_until.clear()
    now = time.monotonic()
    _quiet_until[connection.alias, kind] = now + min((now - started) * QUIET_FACTOR, QUIET_MOST)
