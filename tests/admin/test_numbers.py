"""Every number on a report page opens a list that agrees with it."""

import re
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import pytest
from django.contrib import admin

from django_delayqueue import Backoff, Fail, Groups, Offer, Queue, Text
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import ERRORS, GROUPS, OVERVIEW, WORKERS, choose, keys, kill, submit, text
from tests.admin.sites import site
from tests.admin.test_elsewhere import on_ops
from tests.admin.test_reports import start_worker
from tests.testapp.models import GroupedMessage, Invoice, OwnMessage

HOUR = timedelta(hours=1)
RETRY = Backoff(max_attempts=2, first=600, jitter=0)


class _Links(HTMLParser):
    """The address and text of each link. That of a chart's bar is its tooltip."""

    def __init__(self, html):
        super().__init__()
        self.found, self._is_inside = [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        if tag == "a":
            self.found.append([dict(attributes).get("href"), ""])
            self._is_inside = True

    def handle_endtag(self, tag):
        self._is_inside &= tag != "a"

    def handle_data(self, data):
        if self._is_inside:
            self.found[-1][1] += data


def linked_numbers(response):
    """Links such as "12", "2 stopped groups" and "14:00: 12 · Messages"."""
    for url, label in _Links(response.text).found:
        if number := re.match(r"(?:\d\d:\d\d: )?(\d+)(?: |$)", label.strip()):
            yield url, int(number[1])


def listed(client, url):
    page = client.get(url)
    assert page.status_code == 200, url
    assert not list(page.context["messages"]), url
    if "workerrecord" in url:
        return len(page.context["workers"])
    if "/groups/" in url:
        return len(page.context["stopped"]["rows"])
    if "/errors/" in url:
        in_archive = [group.count for group, _ in page.context["groups"]]
        others = [part.count for _, each in page.context["in_queued_models"] for part in each.parts]
        return sum(count.value for count in in_archive + others)
    return page.context["cl"].result_count


def fill(queue, times, add=None):
    """So many messages in each state, and more that fall due over the next hours."""
    add = add or (lambda **when: queue.offer("text", **when))
    for _ in range(times):
        for finish in [
            lambda message: message.fail(Fail("for good")),
            lambda message: message.fail("for now"),
            lambda message: message.ack(),
            lambda message: None,
        ]:
            add(priority=9)
            finish(queue.poll(owner=f"w{times % 2}"))
        for hours in (0.1, 0.5, 2, 2.2, 30):
            add(delay=hours * HOUR, priority=times)
    for _ in range(times + 1):
        add()


@pytest.fixture
def everything(clock):
    clock.shift(HOUR / 2)
    Queue("moved").offer_batch([Offer(1), Offer(2, delay=2 * HOUR)])
    fill(Queue("moved", model=OwnMessage, retry=RETRY), 1)
    fill(Queue("jobs", retry=RETRY), 2)
    fill(Queue("jobs", serializer=Text(), retry=RETRY), 1)
    fill(Queue("jobs & more", retry=RETRY), 1)
    fill(Queue("far", using="other", retry=RETRY), 3)
    invoices = Queue("invoices", model=Invoice, retry=RETRY)
    fill(invoices, 2, lambda **when: Invoice.objects.create().schedule(**when))
    DelayedMessage.objects.filter(priority=2, scheduledAt__gt=queue_clock.now() + 24 * HOUR).hold()

    for name, model in [("hooks", None), ("own hooks", GroupedMessage)]:
        hooks = Queue(name, groups=Groups(ordered=True), model=model, retry=RETRY)
        kill(hooks, "a", group="stopped")
        kill(hooks, "b", "other reason", group='with "quotes"')
        hooks.offer(1, group="retrying")
        hooks.poll().fail("for now")
        hooks.offer_batch(Offer(1, group=g) for g in ["stopped", 'with "quotes"', "retrying"] * 2)
        assert hooks.poll() is None
    ArchivedMessage.objects.filter(pKey="b", pKind="hooks|json").update(errorSummary=None)

    start_worker("silent", "jobs|json")
    clock.shift(31)
    start_worker("w0", "jobs|json", "invoices|json")
    start_worker("w1", "jobs|text", "moved|json")
    start_worker("idle", "hooks|json")


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.usefixtures("everything")
def test_every_linked_number_is_the_length_of_its_list(boss):
    queues = [row["url"] for row in boss.get(on_ops(OVERVIEW)).context["rows"]]
    numbers = set()
    for url in [*map(on_ops, [OVERVIEW, f"{OVERVIEW}?all=1", WORKERS, GROUPS, ERRORS]), *queues]:
        found = set(linked_numbers(boss.get(url)))
        assert found, url
        numbers |= found
    assert {(url, listed(boss, url)) for url, _ in numbers} == numbers

    def is_linked(*parts):
        return any(all(part in url for part in parts) for url, _ in numbers)

    for table in ("delayedmessage", "db=other", "ownmessage", "invoice/"):
        for selection in ("state=due", "state=retrying", "falling_due=", "lease_holder="):
            assert is_linked(table, selection), (table, selection)
    for parts in [
        ("queue_state=dead",),
        ("state=held",),
        ("state=blocked",),
        ("error=&",),
        ("workerrecord", "queue=jobs"),
        ("groups/",),
        ("groupedmessage", "q=group"),
        ("delayedmessage", "queue=moved", "state=due"),
    ]:
        assert is_linked(*parts), parts


def test_dead_letters_by_error_points_to_queued_rows(boss):
    invoices = Queue("invoices", model=Invoice)
    Invoice.objects.create().schedule()
    invoices.poll().fail(Fail("bounced"))
    page = boss.get(on_ops(ERRORS))
    assert "Rows of “invoices” that failed for good, and stay in their own table: 1" in text(page)
    assert "There are no dead letters." not in text(page)


def test_a_queue_in_two_tables_has_a_number_for_each(boss):
    Queue("jobs").offer_batch([Offer(1), Offer(2)])
    Queue("jobs", model=OwnMessage).offer(1)
    assert "Due 1 + 2 Scheduled 0" in text(boss.get(on_ops(OVERVIEW), {"queue": "jobs"}))


def test_a_number_is_not_linked_to_a_list_that_cannot_select_it(boss, monkeypatch):
    Queue("invoices", model=Invoice)
    Invoice.objects.create().schedule()
    assert len(list(linked_numbers(boss.get(on_ops(OVERVIEW))))) == 1
    monkeypatch.setitem(site._registry, Invoice, admin.ModelAdmin(Invoice, site))
    assert list(linked_numbers(boss.get(on_ops(OVERVIEW)))) == []


def test_the_first_bar_leaves_out_what_is_due_or_running(boss, queue, clock):
    for key, delay in {"running": 0, "due": 1, "soon": 1800}.items():
        queue.offer(1, key=key, delay=delay)
    clock.shift(600)
    queue.poll()
    [block] = boss.get(OVERVIEW).context["falling_due"].bars[0].blocks
    assert (block.value, keys(boss.get(block.url))) == (1, ["soon"])


def test_both_bars_of_the_hour_that_happens_twice(admin_user, client, queue, clock, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    clock.move_to(datetime(2031, 10, 25, 23, 30, tzinfo=UTC))
    client.force_login(admin_user)
    queue.offer_batch(Offer(1, delay=hours * HOUR) for hours in (1, 2, 2))
    page = client.get(OVERVIEW)
    bars = [(n, listed(client, url)) for url, n in linked_numbers(page) if "falling_due" in url]
    assert (bars, text(page).count("02:00: ")) == ([(1, 1), (2, 2)], 4)


@pytest.mark.parametrize("value", ["", "soon", "0001-01-01T00:00Z", "9999-12-31T23:00Z", "%00"])
def test_a_bad_hour_is_no_server_error(boss, value):
    Queue("invoices", model=Invoice)
    for url in ("/ops/testapp/invoice/", "/ops/django_delayqueue/delayedmessage/"):
        for name in ("falling_due", "lease_holder"):
            assert boss.get(f"{url}?{name}={value}", follow=True).status_code == 200


def test_an_action_on_dead_letters_with_no_error_spares_the_others(boss, queue):
    kill(queue, "with")
    kill(queue, "without")
    ArchivedMessage.objects.filter(pKey="without").update(errorSummary=None)
    urls = {group.error: url for group, url in boss.get(ERRORS).context["groups"]}
    submit(choose(boss.get(urls[""]), "retry", everything=True))
    assert (queue.has("with"), queue.has("without")) == (False, True)
