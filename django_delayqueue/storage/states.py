"""What puts a live row in each state. At any moment it is in exactly one."""

from django.db.models import BigIntegerField, Expression, Q, Value
from django.db.models.functions import Cast

from ..core.clock import BLOCKED


def states_at(now_ms: int) -> dict[str, Q]:
    waiting = Q(scheduledAt__gt=now_ms, lockUuid__isnull=True) & ~Q(scheduledAt=BLOCKED)
    return {
        "due": Q(scheduledAt__lte=now_ms),
        "scheduled": waiting & Q(failureCount=0),
        "running": Q(scheduledAt__gt=now_ms, lockUuid__isnull=False),
        "retrying": waiting & Q(failureCount__gt=0),
        "blocked": Q(scheduledAt=BLOCKED),
        "held": Q(scheduledAt__held=True),
    }


def bigint(ms: int | str) -> Expression:
    """Milliseconds, or a column of them, to compute with. A bare int may be bound as 32 bits."""
    return Cast(ms, BigIntegerField()) if isinstance(ms, str) else Value(ms, BigIntegerField())
