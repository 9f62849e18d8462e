"""The `trail` column: the latest notable events in a message's life, oldest first."""

from collections.abc import Callable
from typing import Any

from django.db.models import Q

from ..core import clock
from .exits import Failed, storable
from .lease import Lease

DECLINED = "declined"
"""The event of a message that a worker had no code for. Its `at` is when the wait began."""

MAX_ENTRIES = 25
MAX_TRACEBACK_LENGTH = 2000

HELD, CANCELLED = "held", "cancelled"
"""Entries that keep a due time which the row no longer has. They go when it gets one again."""

REPLACED = "replaced"
"""Marks the archived copy of a task's call. Its `lease` is the token of a run then under way."""
IS_REPLACED_CALL = Q(outcome="cancelled", isOutdated=True, trail__icontains=f'"{REPLACED}"')
"""Matches those copies that have no other outcome. They are pruned like successes."""

Trail = list[dict[str, Any]]


def extended(trail: object, event: str, **details: object) -> Trail:
    """Add an entry, and drop the oldest if there are too many."""
    earlier = trail if isinstance(trail, list) else []
    return [*earlier, {"event": event, "at": clock.now_ms(), **details}][-MAX_ENTRIES:]


def failed(trail: object, lease: Lease, result: Failed) -> Trail:
    """Add the entry for a failed attempt."""
    error_type = type(result.error)
    return extended(
        trail,
        "failed",
        attempt=lease.attempt,
        started=lease.started_at,
        owner=lease.owner,
        error=storable(f"{error_type.__module__}.{error_type.__qualname__}", 200),
        traceback=lease.stored(storable(result.text, MAX_TRACEBACK_LENGTH)),
    )


def with_texts(trail: Any, convert: Callable[[str], str]) -> Any:
    """Encrypt or decrypt the texts of errors. The rest of a trail is never encrypted."""

    def converted(entry: dict[str, Any]) -> dict[str, Any]:
        texts = [name for name in ("traceback", "reason") if isinstance(entry.get(name), str)]
        return entry | {name: convert(entry[name]) for name in texts}

    if not isinstance(trail, list):
        return trail
    return [converted(entry) if isinstance(entry, dict) else entry for entry in trail]


def with_due_time(trail: object, event: str, due_at: int) -> Trail:
    """Add an entry that keeps a due time. It may pass `MAX_ENTRIES`, so as to push out no other."""
    return [*without_due_time(trail), {"event": event, "at": clock.now_ms(), "due": due_at}]


def without_due_time(trail: object) -> Trail:
    entries = trail if isinstance(trail, list) else []
    return [entry for entry in entries if not _keeps_due_time(entry)]


def due_time_entry(trail: object) -> dict[str, Any] | None:
    """The entry that keeps a due time, if it is the last. After any other, that time is stale."""
    last = trail[-1] if trail and isinstance(trail, list) else None
    return last if _keeps_due_time(last) else None


def _keeps_due_time(entry: object) -> bool:
    """Whether it is a well-formed entry of that sort. Another program may have written anything."""
    return (
        isinstance(entry, dict)
        and entry.get("event") in (HELD, CANCELLED)
        and all(isinstance(entry.get(name), int) for name in ("at", "due"))
    )


def last_declined(events: object) -> dict[str, Any] | None:
    """Return the last entry of a trail, if it says that the message was declined."""
    last = events[-1] if events and isinstance(events, list) else None
    if isinstance(last, dict) and last.get("event") == DECLINED and isinstance(last.get("at"), int):
        return last
    return None
