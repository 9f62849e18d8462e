"""The chart of the coming day."""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from django.utils.translation import gettext

from ...core import clock
from ...status import Count, Overview
from ...status.counting import count_up_to, falling_due
from ...storage.store import Store, by_table
from .. import display
from ..lists.filters import HOUR, FallingDueFilter
from . import wording
from .charts import Bar, Block, Chart
from .links import Lists

HOURS = 24
MOST_PARTS = 10


def chart(
    overview: Overview, queue: str | None, cap: int | None, lists: Lists
) -> tuple[Chart, bool]:
    """For one queue or for all, and whether counting stopped at `cap` in some hour."""
    now = clock.now_ms()
    starts = range(now - now % HOUR, now - now % HOUR + HOURS * HOUR, HOUR)
    stores = overview.whereabouts(queue).stores.values() if queue else overview.stores
    tables = {same[0].place: _parts(overview, same, starts.stop, cap) for same in by_table(stores)}
    bars, total = [], Count()
    for start in starts:
        during = falling_due(start, start + HOUR, now)
        counts = {
            place: _count([rows.filter(during) for rows in parts], cap)
            for place, parts in tables.items()
        }
        number = lists.number(counts, queue=queue, falling_due=FallingDueFilter.value_for(start))
        blocks = [Block(part.count.value, url=part.url, text=str(part)) for part in number.parts]
        count = sum(counts.values(), Count())
        bars.append(Bar(start, display.number(count), blocks))
        total += count
    summary = gettext("%s in the coming day") % display.number(total)
    return Chart("scheduled", gettext("Falling due"), summary, bars, wording.whole), total.capped


def _parts(
    overview: Overview, stores: Sequence[Store], end: int, cap: int | None
) -> list[QuerySet[Any]]:
    """The rows of stores that share a table, as querysets that use the poll index."""
    fronts = [(s.kind, f.priority) for s in stores for f in overview.fronts(s) if f.due_at < end]
    if not fronts:
        return []
    kinds, levels = sorted({kind for kind, _ in fronts}), sorted({level for _, level in fronts})
    model, using = stores[0].place
    # The order keeps PostgreSQL from scanning the table in the hope of early matches.
    rows = model._base_manager.using(using).order_by("priority", "scheduledAt")
    if stores[0].shape.has_keys:
        rows = rows.filter(pKind__in=kinds)
    if stores[0].shape.has_keys and len(kinds) > 1:  # to order by a single kind, MariaDB sorts all
        rows = rows.order_by("pKind", "priority", "scheduledAt")
    # Given several priorities, it reads every match before it stops at a limit.
    if cap and 1 < len(levels) <= MOST_PARTS and rows.values("priority")[HOURS * cap :][:1]:
        return [rows.filter(priority=level) for level in levels]
    return [rows.filter(priority__in=levels)]


def _count(parts: list[QuerySet[Any]], cap: int | None) -> Count:
    total = Count()
    for rows in parts:
        if cap is None:
            total += Count(rows.count())
        elif not total.capped:
            total += count_up_to(rows, "scheduledAt", cap - total.value)
    return total
