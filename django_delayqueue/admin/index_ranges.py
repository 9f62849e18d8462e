"""Paging through a large table in order of time, although no index starts with the time.

Such an index would slow every claim. But an existing index has the rows of one kind and priority
(in the archive, of one outcome and kind) in order of time. Each such range of the index is given
as a `Q`, and a page is made by merging the first rows of every range.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from django.db import connections
from django.db.models import Model, Q, QuerySet

from .. import db
from ..core import clock
from ..core.kinds import queue_name_of
from ..db.bounded import GROUP_INDEX, OUTCOME_INDEX, POLL_INDEX, along
from ..status.counting import ahead_of, distinct

MAX_RANGES = 200
"""Beyond this, a query for each range would cost more than letting the database sort."""
LOOKAHEAD = 1000
EVERYTHING = [Q()]


def whole_table(rows: QuerySet[Model]) -> QuerySet[Model]:
    """All the rows of the table and database that these are from."""
    return rows.model._base_manager.using(rows.db)


def kinds(rows: QuerySet[Model], queue: str | None = None) -> list[str]:
    """The kinds in the table that these rows are from: all, or those of one queue."""
    found = db.of(connections[rows.db], rows.model).due_index.kinds()
    return [kind for kind in found if queue in (None, queue_name_of(kind))]


def of_messages(rows: QuerySet[Model], kinds: Sequence[str]) -> list[Q]:
    """A range of the poll index for each priority that each of these kinds has."""
    return _unless_too_many(
        Q(pKind=kind, priority=priority)
        for kind in kinds
        for priority in distinct(in_order(whole_table(rows)).filter(pKind=kind), "priority")
    )


def of_archive(rows: QuerySet[Model], kinds: Sequence[str], outcomes: Sequence[str]) -> list[Q]:
    """A range of the archive's index for each of these outcomes and kinds that has rows."""
    wanted = set(kinds)
    return _unless_too_many(
        Q(outcome=outcome, pKind=kind)
        for outcome in outcomes
        for kind in kinds_with_outcome(rows, outcome)
        if kind in wanted
    )


def kinds_with_outcome(rows: QuerySet[Model], outcome: str) -> Iterator[str]:
    return distinct(in_order(whole_table(rows)).filter(outcome=outcome), "pKind", "finishedAt")


def in_order(rows: QuerySet[Model]) -> QuerySet[Model]:
    """Keep a read to the index that has the ranges. A table has only one of the two."""
    return along(along(rows, POLL_INDEX), OUTCOME_INDEX)


def _unless_too_many(ranges: Iterator[Q]) -> list[Q]:
    found = list(islice(ranges, MAX_RANGES + 1))
    return found if len(found) <= MAX_RANGES else EVERYTHING


def near_future(rows: QuerySet[Model], ranges: Sequence[Q]) -> tuple[list[Q], datetime | None]:
    """Cut each range off after the next `LOOKAHEAD` rows, and give the time of the earliest cut.

    No index tells running and retrying messages from the scheduled ones, of which there may be
    millions. But leases and retry delays are short, so they are usually among the next few.
    """
    future = in_order(whole_table(rows)).filter(ahead_of(clock.now_ms())).order_by("scheduledAt")
    times = future.values_list("scheduledAt", flat=True)
    ends = [next(iter(times.filter(each)[LOOKAHEAD : LOOKAHEAD + 1]), None) for each in ranges]
    cut = [
        each & Q(scheduledAt__lt=end or clock.BLOCKED)
        for each, end in zip(ranges, ends, strict=True)
    ]
    return cut, min(filter(None, ends), default=None)


def first_in_groups(rows: QuerySet[Model], most: int) -> list[int]:
    """The ids of up to `most` live rows of one group, in its order and queue by queue."""
    ids = along(rows, GROUP_INDEX).order_by("groupPosition", "pk").values_list("pk", flat=True)
    found: list[int] = []
    for each in _unless_too_many(Q(pKind=kind) for kind in kinds(rows)):
        found += ids.filter(each)[: most - len(found)]  # given several, MariaDB sorts the group
    return found


def first_ids(rows: QuerySet[Model], ranges: Sequence[Q], exact: int, most: int) -> list[int]:
    """The ids of up to `most` rows. The first `exact` are in order, and the rest only count.

    For more than one range, `rows` must be ordered by a time, and then by id in the same direction.
    """
    if len(ranges) == 1:
        return list(rows.filter(ranges[0]).values_list("pk", flat=True)[:most])
    order = str(rows.query.order_by[0])
    found: list[tuple[datetime | None, int]] = []
    for each in ranges:
        wanted = max(exact, most - len(found))
        found += rows.filter(each).values_list(order.lstrip("-"), "pk")[:wanted]
    # Held messages have no time, and must come where the database has put them in each range.
    held = clock.BLOCKED + 1 if connections[rows.db].features.nulls_order_largest else -1
    found.sort(
        key=lambda row: (held if row[0] is None else clock.to_ms(row[0]), row[1]),
        reverse=order.startswith("-"),
    )
    return [pk for _, pk in found[:most]]
