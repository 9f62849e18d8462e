"""Turning ticks into messages, for every sort of schedule, and skipping those that would overlap.

A schedule with `overlap="skip"` has no ticks ahead of time. Each is offered as it falls due, while
the schedule's own row is locked, and only if no earlier one is left. So claims need not know of it.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core import clock, registry, validation
from ..core.utils import grouped
from ..db import NewRow, app_models
from ..db.key_ranges import KeyRange, last_in_ranges
from ..db.store import Store
from ..groups import line
from ..lifecycle.rows import build_rows
from ..offers import Offer
from .options import Options
from .rules import Tick, tick_key

if TYPE_CHECKING:
    from ..models.schedules import CountsSkips

logger = logging.getLogger("django_delayqueue")

# What stands for the configuration hash in a key: of a stored schedule's tick, which never has to
# be replaced, and of a run that somebody has asked for.
STORED, EXTRA = "stored", "now"

SKEW_MS = 1000
"""Another machine, whose clock is ahead of ours by up to this, may have run a tick already."""


@dataclass(frozen=True, eq=False)
class Series:
    """What the ticks of one configuration of a schedule have in common."""

    store: Store
    name: str
    config_hash: str
    options: Options

    @property
    def skips(self) -> bool:
        return self.options.overlap == "skip"

    def row(self, tick: Tick) -> NewRow:
        """The new message for a tick."""
        options, key = self.options, tick_key(self.name, self.config_hash, tick.at)
        group = tick.group or options.group
        offer = Offer(
            tick.payload, key=key, priority=options.priority, can_update=False, group=group
        )
        (row,) = build_rows(self.store, [offer])
        if group is not None:  # it joins its group's line when it falls due
            row = row._replace(groupPosition=line.DELAYED + tick.due)
        if lifetime := validation.optional_duration_ms(options.expires, "expires"):
            row = row._replace(expiresAt=min(tick.due + lifetime, clock.LATEST))
        return row._replace(scheduledAt=tick.due, scheduledAtInitially=tick.at)

    def extra_row(self, tick: Tick) -> NewRow:
        """A message with the tick's payload that is due now, under a key of its own."""
        now = clock.now_ms()
        key = tick_key(self.name, EXTRA, f"{now}-{secrets.token_hex(4)}")
        return self.row(tick._replace(at=now, due=now))._replace(pKey=key)

    def key_ranges(self, earlier_hashes: Iterable[str] = ()) -> list[KeyRange]:
        """Where the keys of its ticks are, up to now. A deploy may have changed their kind."""
        kinds = {each.kind for each in registry.kinds_named(self.store.queue.name)}
        last = f"{clock.after(SKEW_MS)}~"
        return [
            KeyRange(kind, tick_key(self.name, each, 0), tick_key(self.name, each, last))
            for kind in {self.store.kind, *kinds}
            for each in {self.config_hash, EXTRA, *earlier_hashes}
        ]


def unfinished(asked: dict[Series, Collection[str]]) -> set[Series]:
    """Those that have a tick which has not finished. Each comes with the hashes that it has had."""
    found = set()
    for same in grouped(asked, lambda series: series.store.location).values():
        store, now = same[0].store, clock.now_ms()
        owners = {each: series for series in same for each in series.key_ranges(asked[series])}
        live = last_in_ranges(store.table, list(owners), "pKey")
        # A handler that is at most once, or was cancelled, runs on under a key lease. Those are
        # read second, since a lease is made as its message goes.
        leases = last_in_ranges(store.related_sql(app_models.KeyLease), list(owners), "expiresAt")
        found |= {owners[each] for each in live}
        found |= {owners[each] for each, ends in leases.items() if ends > now}
    return found


def may_run(series: Series, due: Sequence[NewRow], busy: set[Series]) -> Sequence[NewRow]:
    """The first few of a schedule's due ticks, which are to be offered. The rest are skipped."""
    if not series.skips:
        return due
    return [] if series in busy else due[:1]


def count_skipped(schedule: CountsSkips, skipped: Sequence[NewRow]) -> None:
    """Add ticks to the count in a schedule's locked row."""
    if skipped:
        schedule.skipped += len(skipped)
        schedule.last_skipped_at = clock.to_datetime(skipped[-1].scheduledAt)
        logger.info("Skipping the tick %r: an earlier one is unfinished.", skipped[-1].pKey)
