import pytest
from django.urls import path
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from django_delayqueue import Backoff, Offer, Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.prometheus import QueueCollector, metrics

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


class Urls:
    urlpatterns = [path("metrics", metrics), path("all", metrics, {"cap": 1, "undeclared": True})]


@pytest.fixture(autouse=True)
def _routes(settings):
    settings.ROOT_URLCONF = Urls


def scrape(client, url, queue):
    return {
        sample.labels.get("state", sample.name.removeprefix("delayqueue_")): sample.value
        for family in text_string_to_metric_families(client.get(url).content.decode())
        for sample in family.samples
        if sample.labels["queue"] == queue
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
        "held": 0,
        "dead_letters": 1,
        "oldest_due_age_seconds": 7,
        "workers": 1,
        "paused": 1,
        "unserved_kinds": 0,
        "counts_capped": 0,
    }


def test_undeclared_queues_and_the_cap(client):
    DelayedMessage.objects.offer_batch("replies", map(Offer, range(3)))
    assert scrape(client, "/metrics", "replies") == {}
    found = scrape(client, "/all", "replies")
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


@pytest.mark.once
def test_without_the_extra(make_project):
    source = (
        "import sys; sys.modules['prometheus_client'] = None; import django_delayqueue.prometheus"
    )
    failed = make_project("sqlite://:memory:").script(source, check=False)
    assert "install django-delayqueue with its `prometheus` extra" in failed.stderr
