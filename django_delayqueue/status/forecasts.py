"""A queue's forecast: making it from what Spark has found, storing it, and explaining it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.db import connections, transaction
from django.utils import formats
from django.utils.translation import gettext, ngettext

from ..core import clock, lateness, registry
from ..core.lateness import HOUR_MS, Burst, Workload
from ..core.registry import Handler
from ..db import transactions
from ..models import QueueForecast
from . import inventory, trends
from .inventory import Whereabouts

Source = QueueForecast.Source

HISTORY_DAYS = 35
"""Enough to include the last run of a monthly job."""
# The history's run times end at the ack, which waits about 10 ms for others to be written with it.
# Below this many milliseconds that matters, so the workers' own timing is preferred.
SHORT_RUN = 100


@dataclass(frozen=True)
class Question:
    """What a forecast is asked for."""

    now: int
    hours: int
    threads: int
    coroutines: int
    within: int

    @property
    def end(self) -> int:
        return lateness.hour_of(self.now) + self.hours * HOUR_MS


class RunTime(NamedTuple):
    """Means, of the milliseconds that an attempt takes and of the attempts that a message takes."""

    ms: float
    attempts: float
    source: str


def make(
    name: str,
    where: Whereabouts,
    bursts: Sequence[Burst],
    in_history: RunTime | None,
    question: Question,
) -> QueueForecast:
    handlers = _handlers(name)
    is_async = bool(handlers) and all(handler.is_async for handler in handlers)
    forecast = QueueForecast(
        queue=name,
        computedAt=clock.to_datetime(question.now),
        endsAt=clock.to_datetime(question.end),
        threads=question.coroutines if is_async else question.threads,
        within=question.within,
        isAsync=is_async,
        isPaused=where.paused,
        backlog=sum(burst.messages for burst in bursts if burst.due_at <= question.now),
    )
    workload, spec = None, inventory.homes(name)[0].spec
    if bursts and (run_time := _best_run_time(name, in_history)):
        forecast.runTime, forecast.attempts, forecast.source = run_time
        limits = spec.concurrency, spec.rate_limit
        workload = Workload(run_time.ms, run_time.attempts, batch_of(name), *limits)
    hours = lateness.by_hour(bursts, workload, forecast.threads, question.within)
    forecast.figures = [hour._asdict() for hour in hours]
    return forecast


def batch_of(name: str) -> int:
    return min((handler.batch or 1 for handler in _handlers(name)), default=1)


def _handlers(name: str) -> list[Handler]:
    return [handler for queue in registry.kinds_named(name) for handler in queue.handlers]


def _best_run_time(name: str, in_history: RunTime | None) -> RunTime | None:
    if in_history and in_history.ms * batch_of(name) >= SHORT_RUN:
        return in_history
    counted = trends.latest_runs(name, hours=24)
    if not (finished := counted.succeeded + counted.failed):
        return in_history
    attempts = finished + counted.retried + counted.postponed
    return RunTime(1000 * counted.run_time.seconds / attempts, attempts / finished, Source.METRICS)


def store(forecasts: Sequence[QueueForecast], *, are_all: bool) -> None:
    """Replace these queues' forecasts in one transaction. If they `are_all`, delete any other."""
    rows = QueueForecast.objects.all()
    connection = connections[rows.db]
    has_target = connection.features.supports_update_conflicts_with_target

    @transaction.atomic(using=rows.db)
    def replace() -> None:
        if are_all:
            rows.delete()
        # An upsert, since another run may be storing the same queues.
        rows.bulk_create(
            sorted(forecasts, key=lambda forecast: forecast.queue),
            batch_size=100,
            update_conflicts=True,
            update_fields=[f.name for f in rows.model._meta.concrete_fields if not f.primary_key],
            unique_fields=["queue"] if has_target else None,
        )

    transactions.run(connection, replace)


def remarks(forecast: QueueForecast) -> Iterator[str]:
    """What its figures rest on, and what they leave out, for the command and the admin."""
    if not forecast.figures:
        return
    home = inventory.homes(forecast.queue)[0]
    spec = home.spec
    if forecast.source is not None:
        yield from _about_run_time(forecast)
    elif spec.keep_ms == 0 and home.shape.has_keys:
        yield gettext("It has no run times, because it keeps no successes: set its option keep.")
    else:
        yield gettext("It has no run times, because no recent success is on record.")
    if forecast.backlog:
        yield ngettext(
            "%s message was waiting or running already, and counts as falling due at the start.",
            "%s messages were waiting or running already, and count as falling due at the start.",
            forecast.backlog,
        ) % formats.number_format(forecast.backlog, force_grouping=True)
    if forecast.isPaused:
        yield gettext("It was paused. The figures assume that it is resumed at once.")
    if forecast.source is None:
        return
    if any(hour.is_limited for hour in forecast.hours):
        yield gettext("Its concurrency or rate limit makes it late with any number of threads.")
    if forecast.isAsync:
        yield gettext("Its handler is async, so its threads are coroutines.")
    elif spec.threads is not None:
        yield gettext("Each worker gives it no more threads than %d.") % spec.threads
    if spec.groups is not None:
        yield gettext("The limits of its groups are left out, so it may run later.")


def _about_run_time(forecast: QueueForecast) -> Iterator[str]:
    ms, attempts = forecast.runTime or 0, forecast.attempts or 0
    if forecast.source == Source.HISTORY:
        text = gettext("By its history, an attempt takes %(ms)s ms, and a message %(n)s attempts.")
    else:
        text = gettext(
            "By the live metrics, an attempt takes %(ms)s ms, and a message %(n)s attempts."
        )
    yield text % {
        "ms": formats.number_format(round(ms, 2) if ms < 10 else round(ms), force_grouping=True),
        "n": formats.number_format(round(attempts, 2), 2),
    }
    if forecast.source == Source.HISTORY and ms * batch_of(forecast.queue) < SHORT_RUN:
        yield gettext("Much of so short a time is the wait for the ack, so it may need less.")
