"""Working out which ticks to install. The project's code runs here, so nothing is locked."""

from ..dialects import NewRow
from ..lifecycle.context import write_in_middleware
from ..schedules import Schedule, downtime
from ..schedules.downtime import Downtime
from ..schedules.generated import Generated
from ..schedules.rules import Tick
from ..storage.store import Store
from . import ticks
from .installing import Install, is_new
from .states import State


class Plan:
    def __init__(self, store: Store, schedule: Schedule, state: State, now: int) -> None:
        self.store, self.schedule, self.state, self.now = store, schedule, state, now
        self.is_change = state.configHash != schedule.config_hash
        self.reset_at = state.resetAt
        if self.is_change and self.reset_at is None:
            self.reset_at = now  # provisional: `install` sets it once the old ticks are locked
        visited_at = state.visitedAt or now
        if state.resetAt is not None:
            # A deleted tick may have come from an earlier call of `generate`, so replay those.
            visited_at = min(visited_at, now - 2 * schedule.rule.period_ms(now))
        known = schedule.rule.ticks(
            now,
            since=min(at for at in (state.mark, self.reset_at, now) if at is not None),
            visited_at=visited_at,
            most=downtime.worth_knowing(schedule.missed),
        )
        self.new = [t for t in known if is_new(t.at, t.due, state.mark, self.reset_at)]
        if self.reset_at is not None and isinstance(schedule.rule, Generated):
            # Its mark can be old without any downtime, so ticks since then were not missed.
            seen_until = min(state.visitedAt or now, self.reset_at)
            self.new = [tick for tick in self.new if tick.due > seen_until]
        self.next_run = min((tick.due for tick in known if tick.due > now), default=None)
        self.downtime = self._downtime()
        self.error: Exception | None = None

    def _downtime(self) -> Downtime | None:
        late_before = self.now - downtime.grace_ms(self.schedule.rule.period_ms(self.now))
        overdue = [tick.due for tick in self.new if tick.due <= self.now]
        if min([self.state.nextRunAt or self.now, *overdue]) >= late_before:
            return None
        return Downtime(self.schedule.missed, self.now, late_before, overdue)

    def install(self) -> Install | None:
        """None if nothing has to change. If a payload fails, it stops there and sets `error`."""
        first_kept = self.downtime.first_kept() if self.downtime else 0
        rows = []
        try:
            for tick in self.new:
                if tick.due >= first_kept:
                    rows.append(self._row(tick))
        except Exception as error:
            self.error = error
        try:
            # Here and not around the write, which many schedules share, so that it fails only this.
            rows = write_in_middleware([self.store], rows, list)
        except Exception as error:
            rows, self.error = [], error
        if not (rows or self.is_change or self._has_moved_on()):
            return None
        config_hash = self.schedule.config_hash
        return Install(
            self.store, self.state, config_hash, rows, self.now, self.next_run, self.downtime
        )

    def _row(self, tick: Tick) -> NewRow:
        ours = self.schedule
        return ticks.row(self.store, ours.name, ours.config_hash, ours.filled(tick), ours.priority)

    def _has_moved_on(self) -> bool:
        # A generated schedule records every call, to replay those missed during downtime.
        return self.state.nextRunAt != self.next_run or isinstance(self.schedule.rule, Generated)
