from uuid import uuid4

import pytest
from django.db import connection, transaction
from django.urls import path
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from django_delayqueue import Backoff, Offer, Queue
from django_delayqueue.core.activity import OUTCOMES, Activity, Histogram
from django_delayqueue.models import DelayedMessage
from django_delayqueue.models.metrics import ALL_TIME, QueueMetric
from django_delayqueue.prometheus import QueueCollector, metrics

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


class Urls:
    urlpatterns = [
        path("metrics", metrics, {"public": True}),
        path("all", metrics, {"public": True, "cap": 1, "undeclared": True}),
        path("bare", metrics),
        path("unset", metrics, {"token": "", "public": "False"}),
        path("private", metrics, {"token": "s3cret", "public": True}),
    ]


@pytest.fixture(autouse=True)
def _routes(settings):
    settings.ROOT_URLCONF = Urls


def scrape(client, url, queue):
    return {
        sample.labels.get("state", sample.name.removeprefix("delayqueue_")): sample.value
        for family in text_string_to_metric_families(client.get(url).content.decode())
        for sample in family.samples
        if sample.labels["queue"] == queue and family.type == "gauge"
    }


def test_a_scrape(client, add_worker, time_stands_still):
    name = 'a "quoted"\\\nname'
    jobs = Queue(name, retry=Backoff(max_attempts=1))
    jobs.offer_batch([*map(Offer, range(5)), Offer(0, delay=60)])
    jobs.poll().fail("no")
    jobs.poll()
    jobs.pause()
    add_worker("a", [jobs.kind])
    time_stands_still.shift(7)
    assert scrape(client, "/metrics", name) == {
        "due": 3,
        "scheduled": 1,
        "running": 1,
        "retrying": 0,
        "blocked": 0,
        "held": 0,
        "stopped_groups": 0,
        "startable": 0,
        "dead_letters": 1,
        "oldest_due_age_seconds": 7,
        "workers": 1,
        "paused": 1,
        "unserved_kinds": 0,
        "counts_capped": 0,
    }


def test_counters_and_histograms_come_from_the_row_for_all_time(client):
    Queue("jobs")
    row = QueueMetric(period=ALL_TIME, startsAt=0, queue="jobs")
    row.add(Activity(succeeded=2, retried=1, run_time=Histogram.of([0.5, 2, 10**6])))
    row.save()

    found = {
        (sample.name, sample.labels.get("outcome") or sample.labels.get("le")): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").content.decode())
        for sample in family.samples
        if sample.labels["queue"] == "jobs"
    }

    outcomes = [found["delayqueue_outcomes_total", name] for name in OUTCOMES]
    buckets = [found["delayqueue_run_time_seconds_bucket", le] for le in ("0.25", "0.5", "2.5")]
    assert (outcomes, buckets) == ([2, 1, 0, 0, 0], [0, 1, 2])
    assert found["delayqueue_run_time_seconds_count", None] == 3
    assert found["delayqueue_run_time_seconds_sum", None] == 1_000_002.5
    assert found["delayqueue_lateness_seconds_bucket", "+Inf"] == 0


@pytest.mark.parametrize("url", ["/bare", "/unset"])
def test_the_view_refuses_until_it_has_a_token_or_is_public(client, url, django_assert_num_queries):
    with django_assert_num_queries(0):
        response = client.get(url, headers={"Authorization": "Bearer "})
    assert (response.status_code, b'{"public": True}' in response.content) == (403, True)


def test_only_the_bearer_of_the_token_is_served(client):
    Queue("jobs")
    for given in ["", "s3cret", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"]:
        response = client.get("/private", headers={"Authorization": given})
        assert (response.status_code, response.content) == (401, b"")
    assert b'"jobs"' in client.get("/private", headers={"Authorization": "Bearer s3cret"}).content


def queues_with_series():
    return {
        each.labels["queue"] for family in QueueCollector().collect() for each in family.samples
    }


def test_a_renamed_queue_has_series_and_temporary_queues_have_none():
    Queue.named("old").offer(1)
    Queue.named(f"answers/{uuid4()}").offer(1)
    Queue(f"answers/{uuid4()}").offer(1)
    Queue.named("answers/ada").offer(1, headers={"in_reply_to": "k"})
    assert queues_with_series() == {"old"}


def test_undeclared_queues_have_a_bounded_number_of_series(monkeypatch):
    monkeypatch.setattr("django_delayqueue.prometheus.MOST_UNDECLARED", 2)
    Queue("jobs")
    for name in ("a", "b", "c", "shard-7"):
        Queue.named(name).offer(1)
    QueueMetric.objects.create(period=ALL_TIME, startsAt=0, queue="shard-7", sampledAt=1)
    assert queues_with_series() == {"jobs", "shard-7", "a"}


def test_every_queue_on_request_and_the_cap(client):
    DelayedMessage.objects.offer_batch("replies/7", map(Offer, range(3)))
    assert scrape(client, "/metrics", "replies/7") == {}
    found = scrape(client, "/all", "replies/7")
    assert (found["due"], found["counts_capped"], found["unserved_kinds"]) == (1, 1, 1)


def test_the_format_is_negotiated_and_never_cached(client):
    response = client.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    assert response["Content-Type"].startswith("application/openmetrics-text")
    assert "no-store" in response["Cache-Control"]
    assert client.post("/metrics").status_code == 405


def test_the_collector_joins_a_registry_without_a_query(django_assert_num_queries):
    Queue("jobs").offer(1)
    registry = CollectorRegistry(auto_describe=True)
    with django_assert_num_queries(0):
        registry.register(QueueCollector())
    assert registry.get_sample_value("delayqueue_messages", {"queue": "jobs", "state": "due"}) == 1


def test_the_collector_leaves_its_callers_connection_and_transaction_open():
    line = connection.connection
    with transaction.atomic():
        Queue("jobs").offer(1)
        list(QueueCollector().collect())
        assert DelayedMessage.objects.count() == 1
    assert connection.connection is line


SERVED = """
import asyncio, sys, urllib.request
from asgiref.testing import ApplicationCommunicator
from django.db import connection
from django.db.backends.signals import connection_created
from prometheus_client import REGISTRY, make_asgi_app, start_http_server
from django_delayqueue import Queue
from django_delayqueue.prometheus import QueueCollector

Queue("jobs").offer(1)
connection.close()
if connection.vendor == "postgresql":
    connection.settings_dict["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1, "timeout": 20}
opened = []
connection_created.connect(lambda connection, **_: opened.append(connection), weak=False)
REGISTRY.register(QueueCollector())
server, _ = start_http_server(0, "127.0.0.1")

def http():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:{server.server_port}").read()

async def asgi():
    app = ApplicationCommunicator(make_asgi_app(), {"type": "http", "headers": []})
    await app.send_input({"type": "http.request"})
    await app.receive_output(60)
    return (await app.receive_output(60))["body"]

for _ in range(3):
    body = http() if sys.argv[1] == "http" else asyncio.run(asgi())
    record(
        counted=b'delayqueue_messages{queue="jobs",state="due"} 1.0' in body,
        open=sum(each.connection is not None for each in opened),
    )
"""


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("way", ["http", "asgi"])
def test_the_clients_own_servers_leave_no_connection_open(project, way):
    project.script(SERVED, way)
    assert project.records() == [{"counted": True, "open": 0}] * 3


@pytest.mark.once
def test_without_the_extra(make_project):
    source = (
        "import sys; sys.modules['prometheus_client'] = None; import django_delayqueue.prometheus"
    )
    failed = make_project("sqlite://:memory:").script(source, check=False)
    assert "install django-delayqueue with its `prometheus` extra" in failed.stderr
