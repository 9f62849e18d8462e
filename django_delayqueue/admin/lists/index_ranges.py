"""Reading the front of a large table in order of time, with no index on time alone.

Such an index would slow every claim. But the rows of one kind and priority (in the archive, of one
outcome and kind) lie in order of time in an index that exists. Each such run is a lane, and a page
is the merged fronts of all the lanes.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from django.db import connections
from django.db.models import Q, QuerySet

from ... import dialects
from ...core import clock
from ...core.kinds import queue_name_of
from ...status.counting import distinct

MAX_LANES = 200
"""Beyond this, a query for each lane would cost more than letting the database sort."""
LOOKAHEAD = 1000
EVERYTHING = [Q()]


def whole_table(rows: QuerySet[Any]) -> QuerySet[Any]:
    table: QuerySet[Any] = rows.model._base_manager.using(rows.db)
    return table


def kinds(rows: QuerySet[Any], queue: str | None = None) -> list[str]:
    """The kinds in the table that these rows are from: all, or those of one queue."""
    found = dialects.of(connections[rows.db], rows.model).due_index.kinds()
    return [kind for kind in found if queue in (None, queue_name_of(kind))]


def of_messages(rows: QuerySet[Any], kinds: Sequence[str] | None) -> list[Q]:
    """`kinds` is None for queue state on a table of the project's own, which has no such column."""
    return _unless_too_many(
        kind & Q(priority=priority)
        for kind in ([Q()] if kinds is None else [Q(pKind=kind) for kind in kinds])
        for priority in distinct(whole_table(rows).filter(kind), "priority")
    )


def of_archive(rows: QuerySet[Any], kinds: Sequence[str], outcomes: Sequence[str]) -> list[Q]:
    wanted = set(kinds)
    return _unless_too_many(
        Q(outcome=outcome, pKind=kind)
        for outcome in outcomes
        for kind in distinct(whole_table(rows).filter(outcome=outcome), "pKind")
        if kind in wanted
    )


def _unless_too_many(lanes: Iterator[Q]) -> list[Q]:
    found = list(islice(lanes, MAX_LANES + 1))
    return found if len(found) <= MAX_LANES else EVERYTHING


def priorities(lanes: Sequence[Q]) -> list[int]:
    """Those that these lanes of messages have. None are known if there were too many lanes."""
    conditions: list[Any] = [condition for lane in lanes for condition in lane.children]
    return sorted({value for column, value in conditions if column == "priority"})


def near_future(rows: QuerySet[Any], lanes: Sequence[Q]) -> tuple[list[Q], datetime | None]:
    """Cut each lane off after the next `LOOKAHEAD` rows, and give the time of the earliest cut.

    No index tells running and retrying messages from the scheduled ones, of which there may be
    millions. But leases and retry delays are short, so they are usually among the next few.
    """
    future = whole_table(rows).filter(scheduledAt__gt=clock.now_ms()).order_by("scheduledAt")
    times = future.values_list("scheduledAt", flat=True)
    ends = [next(iter(times.filter(lane)[LOOKAHEAD : LOOKAHEAD + 1]), None) for lane in lanes]
    cut = [
        lane & Q(scheduledAt__lt=end) if end else lane
        for lane, end in zip(lanes, ends, strict=True)
    ]
    return cut, min(filter(None, ends), default=None)


def front(rows: QuerySet[Any], lanes: Sequence[Q], exact: int, most: int) -> list[Any]:
    """The ids of `most` rows, or all if there are fewer. The first `exact` are the true first.

    For more than one lane, `rows` must be ordered by a time, and then by id in the same direction.
    """
    if len(lanes) == 1:
        return list(rows.filter(lanes[0]).values_list("pk", flat=True)[:most])
    order = str(rows.query.order_by[0])
    found: list[tuple[datetime | None, int]] = []
    for lane in lanes:
        wanted = max(exact, most - len(found))
        found += rows.filter(lane).values_list(order.lstrip("-"), "pk")[:wanted]
    # Held messages have no time, and must come where the database has put them in each lane.
    held = clock.LATEST + 1 if connections[rows.db].features.nulls_order_largest else -1
    found.sort(
        key=lambda row: (held if row[0] is None else clock.to_ms(row[0]), row[1]),
        reverse=order.startswith("-"),
    )
    return [pk for _, pk in found[:most]]
