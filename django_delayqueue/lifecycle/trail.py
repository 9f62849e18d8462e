"""The `trail` column: the latest notable events in a message's life, oldest first."""

from typing import Any

from ..core import clock
from .attempts import Failed, storable
from .lease import Lease

MAX_ENTRIES = 25
MAX_TRACEBACK_LENGTH = 2000

Trail = list[dict[str, Any]]


def extended(trail: Any, event: str, **details: Any) -> Trail:
    earlier = trail if isinstance(trail, list) else []
    return [*earlier, {"event": event, "at": clock.now_ms(), **details}][-MAX_ENTRIES:]


def failed(trail: Any, lease: Lease, result: Failed) -> Trail:
    error_type = type(result.error)
    return extended(
        trail,
        "failed",
        attempt=lease.attempt,
        owner=lease.owner,
        error=storable(f"{error_type.__module__}.{error_type.__qualname__}", 200),
        traceback=storable(result.text, MAX_TRACEBACK_LENGTH),
    )
