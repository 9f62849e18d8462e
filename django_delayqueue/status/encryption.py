"""The messages that their queue's encryption has a problem with, for `delayqueue health`."""

from collections.abc import Iterable, Iterator

from ..core import clock, encryption
from ..db.bounded import POLL_INDEX, along, read_each
from ..db.columns import RawRow
from ..db.store import Store
from ..lifecycle.encrypting import payload_head
from ..lifecycle.exits import KEY_WAIT_MS
from ..lifecycle.writes import MISSING_KEY

MOST_NAMED = 3
MOST_READ = 1000


def problems(stores: Iterable[Store]) -> Iterator[str]:
    """Name the live messages that no key opens, and those that ought to be encrypted."""
    for store in [each for each in stores if each.shape.has_keys]:
        unreadable, in_clear = [], []
        for key, owner, head in _next_in_line(store):
            if owner == MISSING_KEY or encryption.lacks_key(head):
                unreadable.append(key)
            elif store.spec.encrypted and not encryption.is_encrypted(head):
                in_clear.append(key)
        if unreadable:
            yield (
                f"no key opens {_named(unreadable)}, which will wait. Put the old secret back in "
                'SECRET_KEY_FALLBACKS, or in DELAYQUEUE["ENCRYPTION_KEYS"] if that is set.'
            )
        if in_clear:
            yield (
                f"it is encrypted, but holds {_named(in_clear)} in clear. Declare it as encrypted "
                "in every program that offers to it, and run `delayqueue encrypt`."
            )


def _next_in_line(store: Store) -> list[RawRow]:
    """The messages that are due around now, where any that a consumer has put off is found.

    In an encrypted queue it looks further, to warn of a missing key before that is needed.
    """
    now, polled = clock.now_ms(), along(store.rows, POLL_INDEX).order_by("scheduledAt")
    is_secret = store.spec.encrypted
    first, last = (0, clock.BLOCKED) if is_secret else (now - KEY_WAIT_MS, now + KEY_WAIT_MS)
    polled = polled.annotate(delayqueue_head=payload_head())
    parts = [
        polled.filter(priority=priority, scheduledAt__range=times)
        for priority in store.dialect.due_index.levels(store.kind)
        for times in ((first, now), (now + 1, last))
    ]
    columns = ("pKey", "lockOwner", "delayqueue_head")
    found = read_each([rows.values_list(*columns)[:MOST_READ] for rows in parts])
    return [row for part in found for row in part]


def _named(keys: list[str]) -> str:
    listed = ", ".join(map(repr, sorted(keys)[:MOST_NAMED]))
    return f"the message{'s' * (len(keys) > 1)} {listed}{' and more' * (len(keys) > MOST_NAMED)}"
