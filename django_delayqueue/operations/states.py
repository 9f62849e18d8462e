"""What puts a live row in each state. At any moment it is in exactly one."""

from django.db.models import Q


def states_at(now_ms: int) -> dict[str, Q]:
    waiting = Q(scheduledAt__gt=now_ms, lockUuid__isnull=True)
    return {
        "due": Q(scheduledAt__lte=now_ms),
        "scheduled": waiting & Q(failureCount=0),
        "running": Q(scheduledAt__gt=now_ms, lockUuid__isnull=False),
        "retrying": waiting & Q(failureCount__gt=0),
        "held": Q(scheduledAt__held=True),
    }
