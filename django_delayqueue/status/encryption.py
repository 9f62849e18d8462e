"""The messages that their queue's encryption has a problem with, for `delayqueue health`."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet

from ..core import clock, encryption
from ..db.bounded import POLL_INDEX, along, read_each
from ..db.store import Store
from ..lifecycle.encrypting import payload_starts
from ..lifecycle.exits import KEY_WAIT_MS
from ..lifecycle.writes import MISSING_KEY

MOST_NAMED = 3
NEAR_TO_READ = 1000

_IS_ENCRYPTED = payload_starts(encryption.MARK_BYTES)


def problems(stores: Iterable[Store]) -> Iterator[str]:
    """Name the live messages that no key opens, and those that ought to be encrypted."""
    for store in stores:
        if store.shape.has_keys and (keys := _named(_unreadable(store))):
            yield (
                f"no key opens {keys}, which will wait. Put the old secret back in "
                'SECRET_KEY_FALLBACKS, or in DELAYQUEUE["ENCRYPTION_KEYS"] if that is set.'
            )
        if store.spec.encrypted and (keys := _named(store.rows.exclude(_IS_ENCRYPTED))):
            yield (
                f"it is encrypted, but holds {keys} in clear. Declare it as encrypted in every "
                "program that offers to it, and run `delayqueue encrypt`."
            )


def _unreadable(store: Store) -> QuerySet[Any]:
    """Those that a consumer has put off, and in an encrypted queue those that it would."""
    if store.spec.encrypted:
        known = reduce(or_, [payload_starts(key.head) for key in encryption.keyring()])
        return store.rows.filter(Q(lockOwner=MISSING_KEY) | (_IS_ENCRYPTED & ~known))
    # A plain queue may still have some. They are never due far from now, so the index finds them.
    now, polled = clock.now_ms(), along(store.rows, POLL_INDEX).order_by("scheduledAt")
    near = [
        polled.filter(priority=priority, scheduledAt__range=times).values_list("pk", "lockOwner")
        for priority in store.dialect.due_index.levels(store.kind)
        for times in ((now - KEY_WAIT_MS, now), (now + 1, now + KEY_WAIT_MS))
    ]
    parts = read_each([rows[:NEAR_TO_READ] for rows in near])
    ids = [id for part in parts for id, owner in part if owner == MISSING_KEY]
    return store.all_messages.filter(pk__in=ids[: MOST_NAMED + 1])


def _named(rows: QuerySet[Any]) -> str:
    keys = sorted(rows.values_list("pKey", flat=True)[: MOST_NAMED + 1])
    listed = ", ".join(map(repr, keys[:MOST_NAMED])) + " and more" * (len(keys) > MOST_NAMED)
    return listed and f"the message{'s' * (len(keys) > 1)} {listed}"
