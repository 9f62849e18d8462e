"""Metrics for Prometheus. Nothing is served until a project routes a URL to `metrics`."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_variables
from django.views.decorators.http import require_safe

from .core import validation
from .core.activity import BOUNDS, OUTCOMES, Activity
from .exceptions import ConfigurationError
from .status import trends
from .status.counting import LIVE_STATES
from .status.overview import Overview, QueueStatus
from .status.startable import count_startable

try:
    from prometheus_client import CollectorRegistry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ConfigurationError(
        "Metrics need prometheus-client: install django-delayqueue with its `prometheus` extra."
    ) from error

CAP = 100_000
MOST_UNDECLARED = 50

_NOT_SET_UP = (
    'This view has no token. Give it one in its URL pattern, as in {"token": "..."}, or pass '
    '{"public": True} if something else keeps it private.'
)

_GAUGES = {
    "messages": "Messages that have not finished, by state.",
    "startable": "Messages that could start now if there were more workers, up to 10,000.",
    "dead_letters": "Failed messages in the archive.",
    "stopped_groups": "Ordered groups that a dead letter has stopped.",
    "oldest_due_age_seconds": "The longest wait of a due or blocked message, or 0 if none waits.",
    "workers": "Live worker processes with a handler for the queue.",
    "paused": "1 if the queue is paused.",
    "unserved_kinds": "Kinds with messages that no live worker would claim.",
    "counts_capped": "1 if counting stopped early, so that some counts are lower bounds.",
}
_HISTOGRAMS = {
    "lateness": "From when an attempt fell due until its handler started.",
    "run_time": "How long each call of a handler took.",
}


class QueueCollector(Collector):
    """Reads the database at each scrape.

    Temporary queues, as for replies, would each start new time series, so they are left out
    unless `undeclared` asks for every queue.
    """

    def __init__(self, *, cap: int | None = CAP, undeclared: bool = False) -> None:
        self._cap = None if cap is None else validation.count(cap, "cap")
        self._undeclared = undeclared

    def describe(self) -> Iterator[Metric]:
        # Without this, registering it would query the database, perhaps while Django starts.
        return iter(_families().values())

    def collect(self) -> Iterator[Metric]:
        if not _in_event_loop():
            return self._read()
        # `make_asgi_app` collects on the event loop's thread, where Django refuses to query.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._read).result()

    def _read(self) -> Iterator[Metric]:
        with _closing_new_connections():
            families, overview = _families(), Overview()
            names = overview.names if self._undeclared else _lasting(overview)
            for name, activity in trends.totals(names).items():
                _add_gauges(families, overview.of(name, cap=self._cap))
                startable = count_startable(overview.whereabouts(name))
                families["startable"].add_metric([name], startable.value)
                _add_totals(families, name, activity)
        return iter(families.values())


@sensitive_variables()
@require_safe
@never_cache
def metrics(
    request: HttpRequest,
    *,
    token: str | None = None,
    public: bool = False,
    cap: int | None = CAP,
    undeclared: bool = False,
) -> HttpResponse:
    """Serve the metrics to the bearer of `token`. With no token, it has to be `public`."""
    if token:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and constant_time_compare(given, token)):
            return HttpResponse(status=401, headers={"WWW-Authenticate": "Bearer"})
    elif public is not True:
        return HttpResponse(_NOT_SET_UP, content_type="text/plain", status=403)
    collectors = CollectorRegistry()
    collectors.register(QueueCollector(cap=cap, undeclared=undeclared))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(collectors), content_type=content_type)


def _lasting(overview: Overview) -> list[str]:
    """The declared queues, and a bounded number of others, those that have had a worker first."""
    names = [name for name in overview.names if not overview.is_temporary(name)]
    others = [name for name in names if not overview.whereabouts(name).declared]
    others.sort(key=lambda name: name not in overview.served)
    left_out = set(others[MOST_UNDECLARED:])
    return [name for name in names if name not in left_out]


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def _closing_new_connections() -> Iterator[None]:
    """Close the connections that the block opens, as outside a request nothing else would."""
    theirs = [c for c in connections.all(initialized_only=True) if c.connection is not None]
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            if connection not in theirs:
                connection.close()


def _families() -> dict[str, Any]:
    labels = {"messages": ["queue", "state"]}
    gauges = {
        name: GaugeMetricFamily(f"delayqueue_{name}", text, labels=labels.get(name, ["queue"]))
        for name, text in _GAUGES.items()
    }
    histograms = {
        name: HistogramMetricFamily(f"delayqueue_{name}_seconds", text, labels=["queue"])
        for name, text in _HISTOGRAMS.items()
    }
    outcomes = CounterMetricFamily(
        "delayqueue_outcomes", "How attempts in workers have ended.", labels=["queue", "outcome"]
    )
    return {**gauges, "outcomes": outcomes, **histograms}


def _add_totals(families: dict[str, Any], queue: str, activity: Activity) -> None:
    for outcome in OUTCOMES:
        families["outcomes"].add_metric([queue, outcome], getattr(activity, outcome))
    bounds = [*[str(float(bound)) for bound in BOUNDS], "+Inf"]
    for name in _HISTOGRAMS:
        histogram = getattr(activity, name)
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        families[name].add_metric([queue], buckets, histogram.seconds)


def _add_gauges(families: dict[str, Any], queue: QueueStatus) -> None:
    for state in LIVE_STATES:
        families["messages"].add_metric([queue.name, state], queue.counts[state].value)
    age = queue.oldest_due_age
    values = {
        "dead_letters": queue.dead.value,
        "stopped_groups": queue.stopped_groups.value,
        "oldest_due_age_seconds": age.total_seconds() if age else 0,
        "workers": queue.workers,
        "paused": queue.paused,
        "unserved_kinds": len(queue.unserved_kinds),
        "counts_capped": bool(queue.capped),
    }
    for name, value in values.items():
        families[name].add_metric([queue.name], value)
