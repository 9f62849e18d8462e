"""The reports read no more rows in a large table than their limits allow, on every database."""

from contextlib import suppress
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db.models import F

from django_delayqueue import Fail, Groups, Offer, Queue
from django_delayqueue.admin.reports import campaigns, dead_letters, groups, overview, workers
from django_delayqueue.campaigns.memory import Memory
from django_delayqueue.core import clock
from django_delayqueue.db.store import Store
from django_delayqueue.groups import blocked, permits
from django_delayqueue.models import ArchivedMessage, DelayedMessage, GroupPermit
from django_delayqueue.models.pipeline import RememberedKey
from django_delayqueue.status import encryption, health
from tests.admin.pages import CAMPAIGNS, ERRORS, GROUPS, OVERVIEW, WORKERS, kill
from tests.admin.test_reports import start_worker
from tests.support.reading import analyse, multiply, reading, start_afresh

TABLES = DelayedMessage, ArchivedMessage, GroupPermit, RememberedKey
DOUBLINGS = 11
MANY = 2**DOUBLINGS
"""Of each sort of row. No report may read as many."""
LIMITS = {
    overview: ["COUNT_LIMIT"],
    groups: ["COUNT_LIMIT", "SHOWN", "LARGEST_SHOWN", "SAMPLE"],
    campaigns: ["COUNT_LIMIT", "NEWEST"],
    dead_letters: ["COUNT_LIMIT"],
    workers: ["LOOKAHEAD"],
    blocked: ["GROUPS_TO_READ", "EXPIRED_TO_READ"],
    encryption: ["MOST_READ"],
    health: ["STOPS_TO_READ"],
}


@pytest.fixture
def _crowded(transactional_db, monkeypatch):
    for module, names in LIMITS.items():
        for name in names:
            monkeypatch.setattr(module, name, 5)
    start_afresh()
    queue, plain = Queue("lines", groups=Groups(ordered=True)), Queue("plain")
    kill(queue, "dead", group="stopped")
    queue.offer_batch([Offer(1, key=key, group="long") for key in ("running", "blocked")])
    assert queue.poll(owner="w1", lease=600).key == "running"
    for each in (queue, plain):
        each.handler(print)
        each.offer_batch([Offer(1, key="held"), Offer(1, key="due"), Offer(1, delay=7200)])
        each.messages.filter(pKey="held").hold()
    DelayedMessage.objects.update(campaign="spring")
    multiply(DelayedMessage.objects.exclude(pKey="running"), DOUBLINGS)
    multiply(ArchivedMessage.objects.all(), DOUBLINGS)
    ArchivedMessage.objects.update(finishedAt=F("finishedAt") + F("id"))
    store, later = Store.of(queue), clock.after(60_000)
    permits.look_again(store, {f"timed {n}": later for n in range(MANY)})
    stop = {"queue": "lines", "expiresAt": permits.NEVER}
    GroupPermit.objects.bulk_create(
        GroupPermit(holder=permits.stop_of(id), group=str(id), deadLetter=id, **stop)
        for id in ArchivedMessage.objects.exclude(pKey="dead").values_list("pk", flat=True)
    )
    Memory.create(store, "spring").add(map(str, range(MANY)))
    start_worker("w1", queue.kind, plain.kind)
    analyse(*TABLES)


def command(*arguments):
    with suppress(CommandError):  # the stopped groups are not healthy
        call_command("delayqueue", *arguments, stdout=StringIO())


@pytest.mark.usefixtures("_crowded")
def test_no_report_reads_a_whole_sort_of_rows(admin_client):
    def open_page(url):
        assert admin_client.get(url).status_code == 200

    pages = [OVERVIEW, f"{OVERVIEW}?queue=lines", GROUPS, CAMPAIGNS, WORKERS, ERRORS]
    read = {url: reading(lambda url=url: open_page(url)) for url in pages}
    read["health"] = reading(lambda: command("health"))
    read["status"] = reading(lambda: command("status", "--cap=5"))

    too_many = [f"{name}: {each!r}" for name, each in read.items() if each.rows > MANY * 0.6]
    assert not too_many, "\n\n".join(too_many)
    assert reading(lambda: open_page(f"{GROUPS}?all=1")).rows > MANY


def test_the_groups_page_has_no_query_for_each_group(admin_client, django_assert_max_num_queries):
    queue = Queue("lines", groups=Groups(ordered=True))
    queue.offer_batch(Offer(1, group=str(n % 60)) for n in range(120))
    for number, message in enumerate(queue.poll_many(60)):
        message.fail(Fail("for good") if number % 2 else "for now")

    with django_assert_max_num_queries(45):
        page = admin_client.get(GROUPS)

    sections = [page.context[name]["rows"] for name in ("stopped", "waiting", "largest")]
    assert list(map(len, sections)) == [30, 30, 20]
