"""Metrics for Prometheus. Nothing is served until a project routes a URL to `metrics`."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from . import status
from .core import validation
from .exceptions import ConfigurationError

try:
    from prometheus_client import CollectorRegistry
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ConfigurationError(
        "Metrics need prometheus-client: install django-delayqueue with its `prometheus` extra."
    ) from error

CAP = 100_000

_GAUGES = {
    "messages": "Messages that have not finished, by state.",
    "dead_letters": "Failed messages in the archive.",
    "stopped_groups": "Ordered groups that a dead letter has stopped.",
    "oldest_due_age_seconds": "How long the oldest due message has waited, or 0 if none is due.",
    "workers": "Live worker processes with a handler for the queue.",
    "paused": "1 if the queue is paused.",
    "unserved_kinds": "Kinds with messages that no live worker would claim.",
    "counts_capped": "1 if counting stopped early, so that some counts are lower bounds.",
}


class QueueCollector(Collector):
    """Reads the database at each scrape.

    Undeclared queues are left out unless asked for, since names that are made on demand, as for
    replies, would each start new time series.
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
            families, overview = _families(), status.Overview()
            for name in overview.names if self._undeclared else overview.declared:
                _add(families, overview.of(name, cap=self._cap))
        return iter(families.values())


@require_safe
@never_cache
def metrics(
    request: HttpRequest, *, cap: int | None = CAP, undeclared: bool = False
) -> HttpResponse:
    """It asks for no login: wrap it, or route it where only Prometheus can reach."""
    collectors = CollectorRegistry()
    collectors.register(QueueCollector(cap=cap, undeclared=undeclared))
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(collectors), content_type=content_type)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def _closing_new_connections() -> Iterator[None]:
    """Outside a request nothing else would close them. Those already open are the caller's."""
    theirs = [c for c in connections.all(initialized_only=True) if c.connection is not None]
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            if connection not in theirs:
                connection.close()


def _families() -> dict[str, GaugeMetricFamily]:
    labels = {"messages": ["queue", "state"]}
    return {
        name: GaugeMetricFamily(f"delayqueue_{name}", text, labels=labels.get(name, ["queue"]))
        for name, text in _GAUGES.items()
    }


def _add(families: dict[str, GaugeMetricFamily], queue: status.QueueStatus) -> None:
    for state in status.LIVE_STATES:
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
