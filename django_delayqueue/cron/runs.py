"""Recording each schedule's last run. Most queues keep no history in which to look that up."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from django.db import Error

from ..core import clock
from ..db import app_models
from ..db.columns import chunks
from ..db.store import Store
from ..db.upserts import upsert
from ..lifecycle.exits import Exits, Failed, Succeeded
from ..lifecycle.lease import Lease
from .rules import parse_tick_key

if TYPE_CHECKING:
    from ..models.schedules import ScheduleRun

logger = logging.getLogger("django_delayqueue")

NAMES_PER_QUERY = 400


def record(store: Store, exits: Exits) -> None:
    """Note the attempts of ticks among exits that have committed. Other messages cost no query."""
    runs = {}
    for lease in [row for row in exits if "/" in row.key]:
        if isinstance(exits[lease], Succeeded | Failed) and (name := _schedule_of(lease)):
            runs[name] = app_models.ScheduleRun(
                queue=store.queue.name,
                name=name,
                startedAt=lease.started_at or clock.now_ms(),
                outcome="failed" if isinstance(exits[lease], Failed) else "succeeded",
            )
    if not runs:
        return
    table = store.related_table(app_models.ScheduleRun)
    rows = [runs[name] for name in sorted(runs)]
    try:
        store.run(lambda: upsert(table, rows, ["name", "queue"]))
    except Error as error:  # the outcomes themselves are stored, and have yet to be announced
        logger.warning("Could not note the last run of a schedule of %s: %s", store.queue, error)


def last_runs(using: str, named: Iterable[tuple[str, str]]) -> dict[tuple[str, str], ScheduleRun]:
    """The last runs of schedules in one database, by queue and name."""
    rows = app_models.ScheduleRun.objects.using(using)
    found: dict[tuple[str, str], ScheduleRun] = {}
    for part in chunks(list(named), NAMES_PER_QUERY):
        queues, names = map(set, zip(*part, strict=True))
        found |= {(r.queue, r.name): r for r in rows.filter(queue__in=queues, name__in=names)}
    return found


def _schedule_of(lease: Lease) -> str | None:
    """The name in a tick's key. That ends with the message's own time, as other keys do not."""
    parts = parse_tick_key(lease.key)
    return parts.name if parts and parts.at == lease.row.scheduledAtInitially else None
