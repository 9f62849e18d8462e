"""What the numbers in `groupPosition` mean. One index on it holds every group's line.

The numbers are stored, so their meaning must not change. Equal positions go by id.
"""

from typing import Any

from django.db.models import BigIntegerField, Case, ExpressionWrapper, F, Q, When
from django.db.models.functions import Least
from django.db.models.lookups import GreaterThan

from ...core import clock
from ...dialects import Positions
from ...storage.states import bigint

_SPAN = 2**58
_PRIORITY_STEP = 2**48  # more than any time in milliseconds

REQUEUED = -6 * _SPAN
"""Plus its id in the archive: a dead letter that had stopped its group, and so goes first."""
STARTED = -5 * _SPAN
"""Plus its index in its run: it keeps the turn of an ordered or debounced group."""
MERGED = -4 * _SPAN
"""Plus the id of the message that a debounce delivers in its place."""
WAITING = -2 * _SPAN
"""Adjusted by `waiting`: blocked in a group that is neither ordered nor debounced."""
DELAYED = -_SPAN
"""Plus its due time."""
BY_ID = 0
"""Undelayed, and its id shows the order of offering. This is the column's default."""

ALL_MERGED = Positions(MERGED, MERGED + _SPAN - 1)
ALL_WAITING = Positions(WAITING - _SPAN, DELAYED - 1)
ALL_BY_ID = Positions(BY_ID, BY_ID)
ALL_RANKED = Positions(1, 2**63 - 1)
"""Undelayed too, but offered with a key. Such a row may have an old id, so it stores its `rank`."""


def in_line(now: int) -> list[Positions]:
    """All positions but those delayed beyond `now`. Read each range alone, and merge the rows."""
    return [Positions(REQUEUED, DELAYED + now), ALL_BY_ID, ALL_RANKED]


def rank(row: Any) -> int:
    """The order of undelayed rows. There is room for a million keyed offers between two ids."""
    return int(row.groupPosition or row.id << 20)


def is_delayed(position: int) -> bool:
    return DELAYED <= position < BY_ID


def waiting(row: Any) -> int:
    """By priority and then by due time, as in the queue itself."""
    due_at = min(row.scheduledAtInitially, row.scheduledAt)
    return int(WAITING - row.priority * _PRIORITY_STEP + due_at)


def waiting_in_sql() -> Any:
    due_at = Least(bigint("scheduledAtInitially"), bigint("scheduledAt"))
    return bigint(WAITING) - bigint("priority") * bigint(_PRIORITY_STEP) + due_at


def delayed_in_sql(due_at: Any) -> Any:
    return bigint(DELAYED) + due_at


def rescheduled(due_at: Any) -> Any:
    """A message that is put off leaves the line until then. One that is to run now stays in it."""
    was_delayed = Q(groupPosition__gte=DELAYED, groupPosition__lt=BY_ID)
    is_put_off = Q(
        GreaterThan(ExpressionWrapper(due_at, BigIntegerField()), bigint(clock.now_ms()))
    )
    moves = Q(group__isnull=False) & (was_delayed | is_put_off)
    return Case(
        When(moves, then=delayed_in_sql(due_at)),
        default=F("groupPosition"),
        output_field=BigIntegerField(),
    )
