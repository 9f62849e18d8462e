"""Whether each queue is getting better or worse, on the overview and on its own page."""

import re
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Groups, Offer, Queue, Text
from django_delayqueue.admin import reports
from django_delayqueue.admin.reports import overview
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.core.activity import Activity, Histogram
from django_delayqueue.models import DelayedMessage, WorkerRecord
from django_delayqueue.models.metrics import HOUR, MINUTE, QueueMetric
from tests.admin.pages import OVERVIEW, kill, notices, submit, text
from tests.admin.test_reports import start_worker
from tests.testapp.models import OwnMessage

ORDERED = Groups(ordered=True)


def count(name, ago, backlog, period=MINUTE, **activity):
    """Store what workers counted so many periods ago."""
    start = (queue_clock.now_ms() // (period * 1000) - ago) * period * 1000
    row = QueueMetric(period=period, startsAt=start, queue=name)
    row.note_backlog(backlog, start + period * 1000)
    row.add(Activity(**activity))
    row.save()


def declare(name, *, waited=None, backlog=0, where=None, groups=None, **each_minute):
    """A queue with a handler, a message that has waited, and two minutes of counts."""
    queue = Queue(name, groups=groups)
    queue.handler(where=where)(print)
    if waited is not None:
        queue.offer(1, at=queue_clock.now() - timedelta(seconds=waited))
    for ago in (1, 2) if each_minute else ():
        count(name, ago, backlog - (ago - 1) * each_minute.get("growth", 0), **each_minute)
    return queue


def conditions(page):
    """Each row's name, and the words beneath it."""
    return [
        (row["queue"].name, re.sub("<.*?>", "", "; ".join(remarks)).strip())
        for row in page.context["rows"]
        for remarks in [[f"{each.badge} {each.brief}".strip() for each, _ in row["remarks"]]]
    ]


@pytest.fixture
def one_of_each(boss):
    served = [
        declare("a blip", waited=2, backlog=40, succeeded=900, growth=20),
        declare("a few failures", succeeded=90, retried=10),
        declare("catching up", waited=60, backlog=300, succeeded=50, growth=-30),
        declare("failing", succeeded=6, retried=3, failed=1),
        declare("growing", waited=60, backlog=300, succeeded=50, growth=30),
        declare("growing for longer", waited=600, backlog=300, succeeded=50, growth=1),
        declare("debounced", groups=Groups(debounce=5), backlog=300, succeeded=1, growth=5),
        declare("grouped", waited=1, groups=ORDERED, backlog=300, succeeded=10, growth=5),
        declare("idle"),
        declare("partly by people", waited=9000, where=Q(priority=1), backlog=1, growth=1),
        declare("stuck", waited=60, backlog=1, growth=0),
        declare("unmeasured", waited=30),
        paused := declare("paused", waited=9000, backlog=9, growth=4),
        stopped := declare("stopped", groups=Groups(ordered=True)),
        dead := declare("with a dead letter"),
    ]
    paused.pause()
    kill(stopped, "dead", group="a")
    kill(dead, "dead")
    start_worker("w1", *[queue.kind for queue in served])
    start_worker("w2", declare("stalled").kind)
    WorkerRecord.objects.filter(name="w2").update(stalls={"stalled|json": "cannot claim"})
    declare("unserved", waited=60)
    declare("empty and unserved")
    Queue("by people").offer(1, at=queue_clock.now() - timedelta(days=3))
    DelayedMessage.objects.offer("leftovers", 1)


WORST_FIRST = [
    ("unserved", "no worker"),
    ("empty and unserved", "no worker"),
    ("stalled", "worker stalled"),
    ("growing for longer", "falling behind +1 a minute"),
    ("growing", "falling behind +30 a minute"),
    ("grouped", "falling behind +5 a minute"),
    ("failing", "failing 8 of 20 attempts"),
    ("stuck", "behind nothing goes out"),
    ("unmeasured", "behind"),
    ("stopped", "1 stopped group; 1 dead letter"),
    ("leftovers", "no worker not declared"),
    ("with a dead letter", "1 dead letter; keeping up"),
    ("paused", "paused"),
    ("catching up", "catching up drains in about 10 min"),
    ("a blip", "keeping up"),
    ("a few failures", "keeping up"),
    ("by people", "polled"),
    ("debounced", "keeping up"),
    ("idle", "keeping up"),
    ("partly by people", "polled"),
]


@pytest.mark.usefixtures("one_of_each")
def test_the_worst_queues_come_first_across_pages(boss, monkeypatch):
    page = boss.get(OVERVIEW)
    assert conditions(page) == WORST_FIRST
    assert "12 queues need attention." in text(page)
    assert "growing falling behind +30 a minute Backlog, peak 300 80 50 0 60 s 1 0" in text(page)
    monkeypatch.setattr(overview, "QUEUES_PER_PAGE", 7)
    pages = [boss.get(OVERVIEW, {"p": number}) for number in (1, 2, 3)]
    assert [row for page in pages for row in conditions(page)] == WORST_FIRST
    assert "12 queues need attention." in text(pages[2])


def test_a_paused_groups_backlog_is_not_late(boss):
    queue = declare("hooks", waited=1, groups=Groups(), backlog=300, succeeded=10, growth=5)
    start_worker("w1", queue.kind)
    queue.pause("tenant/7")
    assert conditions(boss.get(OVERVIEW)) == [("hooks", "keeping up")]
    queue.resume("tenant/7")
    assert conditions(boss.get(OVERVIEW)) == [("hooks", "falling behind +5 a minute")]


@pytest.mark.usefixtures("one_of_each")
def test_a_queues_page_explains_its_condition(boss):
    for name, words in {
        "unserved": "No live worker serves it. Start one with manage.py run_delayqueue_worker.",
        "leftovers": "This project does not declare it.",
        "stalled": "The worker w2 cannot claim.",
        "growing": "The backlog has been growing by 30 a minute.",
        "catching up": "In / min 20 Out / min 50 Failures / min 0 Oldest due 60 s "
        "Time to drain about 10 min Workers 1 Due 1",
        "failing": "8 of the last 20 attempts failed.",
        "by people": "It has no handler: people or your own code take its messages.",
    }.items():
        assert words in text(boss.get(OVERVIEW, {"queue": name}))


def test_a_backlog_that_has_gone_since_the_last_sample_is_not_growing(boss):
    start_worker("w1", declare("jobs", groups=ORDERED, backlog=300, succeeded=10, growth=5).kind)
    assert conditions(boss.get(OVERVIEW)) == [("jobs", "keeping up")]


def test_unserved_messages_are_described_without_their_kind(boss):
    DelayedMessage.objects.offer("news", 1)
    DelayedMessage.objects.offer(Queue.of_kind("news|text"), "a")
    Queue("news", model=OwnMessage).handler(print)
    start_worker("w1", "news|json")
    own = text(boss.get(OVERVIEW, {"queue": "news"}))
    assert "left in the table “Messages”, which it no longer uses." in own
    assert "in the format “text”, which no live worker reads." in own
    assert "news|" not in own + text(boss.get(OVERVIEW))


def test_the_last_hour_and_day(boss):
    late = Histogram.of([20] * 10)
    count("a", 30, 7, succeeded=8, retried=3, failed=1, growth=7, lateness=late, run_time=late)
    count("b", 30, 2, succeeded=4, growth=2)
    count("a", 5, 60, HOUR, succeeded=540, failed=60, growth=60)
    declare("a"), declare("b")

    def heights(live, index):
        flow, *others = live.charts()
        return [flow.line[index], *(round(chart.bars[index].value) for chart in [flow, *others])]

    assert heights(boss.get(OVERVIEW).context["live"], 29) == [25, 16, 9, 4, 21]
    assert heights(boss.get(OVERVIEW, {"span": "day"}).context["live"], 18) == [11, 10, 60, 60, 0]
    page = boss.get(OVERVIEW, {"queue": "a"})
    hour, day = page.context["periods"]
    assert (heights(hour, 29), heights(day, 18)) == ([19, 12, 7, 4, 21], [11, 10, 60, 60, 0])
    for words in ["11:30: 19 in, 12 out a minute", "11:31: not measured", "95% within about 21 s"]:
        assert words in text(page)


def test_the_backlog_is_a_gap_and_not_zero_once_the_only_worker_has_stopped(boss, clock):
    queue = declare("jobs")
    Queue("by people")  # which no worker samples, and which is no gap in the sum
    count("jobs", 1, 0, succeeded=1)
    start_worker("w1", queue.kind)
    WorkerRecord.objects.update(phase="stopped")
    queue.offer(1)
    clock.shift(150)

    page = boss.get(OVERVIEW)

    backlog = page.context["live"].charts()[1]
    assert [bar.text for bar in backlog.bars[-5:]] == ["0", "0", *["not measured"] * 3]
    assert "12:02: 0 out a minute, in not measured" in text(page)
    assert "by people polled" + " \N{EN DASH}" * 4 + " 0" in text(page)


def test_lateness_is_near_the_truth_and_what_0_2_stored_is_a_range(boss):
    declare("jobs")
    count("jobs", 1, 0, HOUR, succeeded=1, lateness=Histogram.of([2.5 * 3600]))
    assert "Lateness 95% within about 2.4 h about 2.4 h" in text(
        boss.get(OVERVIEW, {"span": "day"})
    )

    as_released = {"counts": [0] * 17 + [1, 0, 0], "seconds": 9000}
    QueueMetric.objects.update(lateness=as_released, backlog=7, peak=None)
    start_worker("w1", "jobs|json")
    page = text(boss.get(OVERVIEW, {"span": "day"}))
    assert "Lateness 95% within 1 h to 6 h very roughly" in page
    assert "Backlog peak 7+" in page


def test_it_says_why_there_are_no_charts(boss, queue, settings):
    assert "No queue needs attention." in text(boss.get(OVERVIEW))
    assert "Workers have counted nothing" in text(boss.get(OVERVIEW, {"span": "\0"}))
    settings.DELAYQUEUE = {"METRICS": False}
    assert "METRICS is off" in text(boss.get(OVERVIEW, {"queue": "jobs"}))


def test_charts_are_drawn_in_a_language_with_a_decimal_comma(boss, settings):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    declare("jobs", waited=60, backlog=3000, succeeded=1, growth=1500)
    count("jobs", 0, 3000, failed=1)
    start_worker("w1", "jobs|json")
    page = boss.get(OVERVIEW)
    assert " 1.502 1,5 0,5 " in text(page)
    assert not re.search(r' (x|y|width|height|viewBox)="[^"]*,', page.text)


@pytest.mark.parametrize("name", ["..", "a/b?c=d#e", "<b>ü</b>"])
def test_any_name_has_a_page_with_its_button(boss, name):
    queue = Queue(name, serializer=Text())
    page = boss.get(boss.get(OVERVIEW).context["rows"][0]["url"])
    assert "<b>" not in page.text
    assert "No message starts until" in text(submit(page, action="pause"))
    assert queue.is_paused()


def test_an_unknown_queue_and_no_queue(boss):
    page = text(boss.get(OVERVIEW, {"queue": "\0"}))
    assert "There is no queue of that name" in page
    assert "There are no queues yet." in page


def test_a_viewer_gets_no_button_and_no_link_to_other_tables(staff, queue):
    queue.offer(1, delay=60)
    page = staff("view_queuestate").get(OVERVIEW, {"queue": "jobs"})
    assert "Scheduled 1" in text(page)
    assert not re.search('name="action"|delayedmessage|archivedmessage', page.text)
    assert staff().get(OVERVIEW, {"queue": "jobs"}).status_code == 403


def test_a_refresh_leaves_notices_for_the_tab_that_they_are_for(boss, queue):
    boss.post(OVERVIEW, {"action": "pause", "queue": "jobs"})
    assert "Running messages finish" not in text(
        boss.get(OVERVIEW, headers={reports.REFRESH_HEADER: "1"})
    )
    assert "is paused" in notices(boss.get(OVERVIEW))[0]
    assert "Refresh every" not in text(boss.get(OVERVIEW, {"all": 1}))


def test_queues_beyond_the_page_cost_no_query_each(boss, monkeypatch):
    monkeypatch.setattr(overview, "QUEUES_PER_PAGE", 2)

    def queries(numbers):
        for number in numbers:
            queue = declare(f"q{number}", waited=60, backlog=1, succeeded=1)
            queue.offer_batch([Offer(1, delay=600)])
        with CaptureQueriesContext(connection) as captured:
            assert len(boss.get(OVERVIEW).context["rows"]) == 2
        return len(captured)

    # MySQL and MariaDB find the first ten kinds with a query each.
    assert queries(range(12)) == queries(range(12, 40))
