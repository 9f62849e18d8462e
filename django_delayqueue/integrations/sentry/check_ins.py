"""Check-ins for declared schedules, so that Sentry notices a run that fails or never comes."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from typing import Any

from sentry_sdk.crons import capture_checkin

from ...envelope import Envelope
from ...middleware import Middleware
from ...schedules import Schedule
from ...schedules.calendars import Calendar, Cron, Daily
from ...schedules.rules import Every

MAX_SLUG_LENGTH = 50


class CheckInMiddleware(Middleware):
    """A tick has one check-in, which stays in progress through retries and waits."""

    @contextmanager
    def around_run(self, messages: Sequence[Envelope[Any]]) -> Iterator[None]:
        for message in messages:
            self._check_in(message, "in_progress")
        yield
        for message in messages:
            if not message._lease.is_put_off:
                self._check_in(message, "ok")

    def attempt_failed(
        self, message: Envelope[Any], exception: BaseException, will_retry: bool
    ) -> None:
        if not will_retry:
            self._check_in(message, "error")

    def monitor_config(self, schedule: Schedule) -> dict[str, Any] | None:
        """Sentry's settings for its monitor, or None for no monitor. Override it to add margins."""
        rule = schedule.rule
        if isinstance(rule, Every) and rule.period_ms(0) % 60_000 == 0:
            minutes = rule.period_ms(0) // 60_000
            return {"schedule": {"type": "interval", "value": minutes, "unit": "minute"}}
        if isinstance(rule, Calendar) and (crontab := _crontab(rule)):
            zone = "UTC" if rule.zone is UTC else getattr(rule.zone, "key", None)
            if zone is not None:  # Sentry knows zones by name alone
                return {"schedule": {"type": "crontab", "value": crontab}, "timezone": zone}
        return None

    def _check_in(self, message: Envelope[Any], status: str) -> None:
        name, _, _ = message.key.rpartition("/")
        for schedule in message._lease.store.queue.schedules:
            is_its_tick = name == f"{schedule.name}/{schedule.config_hash}"
            if is_its_tick and (config := self.monitor_config(schedule)):
                id = uuid.uuid5(uuid.NAMESPACE_URL, f"{message.queue}|{message.key}").hex
                capture_checkin(_slug(schedule), id, status, monitor_config=config)  # type: ignore[arg-type]


def _crontab(rule: Calendar) -> str | None:
    """None if five fields cannot say it, as with seconds, or with 8:00 and 17:30."""
    if isinstance(rule, Cron) and len(rule.expression.split()) == 5:
        return rule.expression
    if isinstance(rule, Daily):
        hours = sorted({at.hour for at in rule.times})
        minutes = sorted({at.minute for at in rule.times})
        if len(hours) * len(minutes) == len(rule.times) and not any(t.second for t in rule.times):
            return f"{','.join(map(str, minutes))} {','.join(map(str, hours))} * * *"
    return None


def _slug(schedule: Schedule) -> str:
    """A name that had to be changed to fit ends in a hash, so that no two share a monitor."""
    name = f"{schedule.queue.name}-{schedule.name}"
    slug = re.sub(r"[^a-z0-9_-]+", "-", name.lower())
    if slug == name and len(slug) <= MAX_SLUG_LENGTH:
        return slug
    return f"{slug[9 - MAX_SLUG_LENGTH :]}-{uuid.uuid5(uuid.NAMESPACE_URL, name).hex[:8]}"
