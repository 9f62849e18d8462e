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


def failed(trail: Any, claim: Lease) -> Trail:
    assert isinstance(claim.ending, Failed)
    error_type = type(claim.ending.error)
    return extended(
        trail,
        "failed",
        attempt=claim.attempt,
        owner=claim.owner,
        error=storable(f"{error_type.__module__}.{error_type.__qualname__}", 200),
        traceback=storable(claim.ending.text, MAX_TRACEBACK_LENGTH),
    )
