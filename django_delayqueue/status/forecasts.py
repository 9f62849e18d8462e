"""A queue's forecast: how late its messages will start, and how many threads they need.

`spark.forecast` finds what is due, and the run times. Making the figures, storing them and
explaining them needs no PySpark, so the admin can use this. Times are in milliseconds.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from django.db import connections, transaction
from django.utils import formats
from django.utils.translation import gettext, ngettext

from ..core import clock, registry
from ..core.clock import HOUR_MS
from ..core.registry import Handler
from ..core.validation import Rate
from ..db import transactions
from ..db.upserts import upsert
from ..lifecycle.limits import under
from ..models import QueueForecast
from ..models.metrics import Hour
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
    """The parameters of a forecast."""

    now: int
    hours: int
    threads: int
    coroutines: int
    within: int

    @property
    def end(self) -> int:
        return hour_of(self.now) + self.hours * HOUR_MS


class Burst(NamedTuple):
    """Messages that fall due at one time."""

    due_at: int
    messages: int


class RunTime(NamedTuple):
    """The mean milliseconds of an attempt, and the mean attempts of a message."""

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
    """Make a queue's forecast, unsaved. The bursts must be in order of time."""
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
    workload, spec = None, under(inventory.homes(name)[0], where.controls).spec
    if bursts and (run_time := _best_run_time(name, in_history)):
        forecast.runTime, forecast.attempts, forecast.source = run_time
        limits = spec.concurrency, spec.rate_limit
        workload = Workload(run_time.ms, run_time.attempts, batch_of(name), *limits)
    hours = by_hour(bursts, workload, forecast.threads, question.within)
    forecast.figures = [hour._asdict() for hour in hours]
    return forecast


def save(forecasts: Sequence[QueueForecast], *, are_all: bool) -> None:
    """Replace these queues' forecasts in one transaction. If they `are_all`, delete any other."""
    rows = QueueForecast.objects.all()
    connection = connections[rows.db]

    @transaction.atomic(using=rows.db)
    def replace() -> None:
        if are_all:
            rows.delete()
        # An upsert, since another run may be storing the same queues.
        upsert(rows, sorted(forecasts, key=lambda each: each.queue), ["queue"], batch_size=100)

    transactions.run(connection, replace)


def remarks(forecast: QueueForecast) -> Iterator[str]:
    """Say what its figures rest on, and what they leave out, for the command and the admin."""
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


def batch_of(name: str) -> int:
    """Return how many messages a queue's handlers take at a time, at the least."""
    return min((handler.batch or 1 for handler in _handlers(name)), default=1)


def _handlers(name: str) -> list[Handler]:
    return [handler for queue in registry.kinds_named(name) for handler in queue.handlers]


def _best_run_time(name: str, in_history: RunTime | None) -> RunTime | None:
    """Choose between the history's run time and the one that the workers have measured."""
    if in_history and in_history.ms * batch_of(name) >= SHORT_RUN:
        return in_history
    counted = trends.latest_runs(name, hours=24)
    if not (finished := counted.succeeded + counted.failed):
        return in_history
    attempts = finished + counted.retried + counted.postponed
    return RunTime(1000 * counted.run_time.seconds / attempts, attempts / finished, Source.METRICS)


class Limit(NamedTuple):
    """At most `width` messages start in any `period`.

    A rate says just that. So do threads, whose period is the run time.
    """

    width: int
    period: float

    def last_starts(self, bursts: Sequence[Burst]) -> Iterator[float]:
        """When the last message of each burst starts.

        The messages are dealt in turn to `width` lanes, each of which starts one in a period. A
        lane's message of round n then starts at the lane's origin plus n periods. A burst that is
        due later than that moves the origin of its first lane and of the lanes after it, so the
        origins form a staircase, and only its steps are kept.
        """
        lanes: list[int] = []
        origins: list[float] = []
        dealt = 0
        for due_at, messages in bursts:
            rounds, lane = divmod(dealt, self.width)
            origin = due_at - rounds * self.period
            if not lanes or origin > origins[bisect_right(lanes, lane) - 1]:
                overtaken = slice(bisect_left(lanes, lane), bisect_right(origins, origin))
                lanes[overtaken], origins[overtaken] = [lane], [origin]
            dealt += messages
            rounds, lane = divmod(dealt - 1, self.width)
            # Nor can it start before the last lane's message of the round before.
            origin = max(origins[bisect_right(lanes, lane) - 1], origins[-1] - self.period)
            yield origin + rounds * self.period


@dataclass(frozen=True)
class Workload:
    """What one queue's messages cost, and what limits them.

    Messages start in the order in which they fall due, and each takes the same time. So the work
    here grows with the number of bursts, and not with the number of messages.
    """

    run_time: float
    """Of one attempt. In a batch, it is one message's share."""
    attempts: float = 1
    batch: int = 1
    concurrency: int | None = None
    rate: Rate | None = None

    def limits(self, threads: int) -> Iterator[Limit]:
        # A batch cannot hold more messages than may run or start at once.
        places = self.concurrency or threads * self.batch
        batch = min(self.batch, places, self.rate.starts if self.rate else places)
        yield Limit(min(threads * batch, places), self.run_time * batch * self.attempts)
        if self.rate:
            yield Limit(self.rate.starts, self.rate.period_ms * self.attempts)


def by_hour(
    bursts: Sequence[Burst], workload: Workload | None, threads: int, within: int
) -> list[Hour]:
    """Each hour in which something falls due. The bursts must be in order of time.

    An hour needs the fewest threads with which, if they ran from the first burst on, its messages
    would start `within` this time. Where the queue's own limits rule that out, it needs the fewest
    that add no more than this time to the lateness that those limits cause.
    """
    due = Counter[int]()
    for burst in bursts:
        due[hour_of(burst.due_at)] += burst.messages
    if workload is None:
        return [Hour(*each) for each in due.items()]
    # A power of two, so that the searches of all the hours try mostly the same numbers.
    plenty = 2 ** math.ceil(math.log2(due.total() or 1))

    @cache
    def worst(threads: int) -> dict[int, int]:
        return worst_by_hour(bursts, workload, threads)

    def forecast(start: int) -> Hour:
        least = worst(plenty)[start]
        allowed = within + least if least > within else within
        needs = bisect_left(range(plenty), True, 1, key=lambda n: worst(n)[start] <= allowed)
        return Hour(start, due[start], needs, worst(threads)[start], least > within)

    return list(map(forecast, due))


def worst_by_hour(bursts: Sequence[Burst], workload: Workload, threads: int) -> dict[int, int]:
    """The greatest lateness of each hour in which something falls due."""
    worst: dict[int, float] = {}
    for limit in workload.limits(threads):
        for (due_at, _), start in zip(bursts, limit.last_starts(bursts), strict=True):
            hour = hour_of(due_at)
            worst[hour] = max(worst.get(hour, 0), start - due_at)
    return {hour: round(lateness) for hour, lateness in worst.items()}


def hour_of(ms: int) -> int:
    return ms - ms % HOUR_MS
