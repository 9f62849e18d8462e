from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from itertools import count

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, transaction

from django_delayqueue import DelayQueueError, cron
from django_delayqueue.cron import CronMessage, refreshing
from django_delayqueue.db.store import Store
from django_delayqueue.models import DelayedMessage


@pytest.fixture
def ticks(timeline):
    return lambda *minutes: [CronMessage("x", timeline.at(at)) for at in minutes]


def test_an_install_adds_only_what_is_new(any_queue, timeline, ticks):
    assert cron.install_tick(any_queue, "rent", "v1", ticks(10, -5)) == 2
    assert timeline.handle(any_queue) == [-5]
    assert async_to_sync(cron.ainstall_tick)(any_queue, "rent", "v1", ticks(-5, 10, 20)) == 1
    assert timeline.installed(any_queue) == [10, 20]
    assert any_queue.has(f"rent/v1/{timeline.at(10).timestamp():.0f}000")


def test_another_configuration_spares_what_is_running_retrying_or_due(queue, timeline, ticks):
    cron.install_tick(queue, "rent", "v1", ticks(1, 2, 3, 100, 200))
    timeline.go(3)
    running = queue.poll()
    queue.poll().fail("once")
    assert cron.install_tick(queue, "rent", "v2", ticks(1, 2, 2.5, 3, 50, 100)) == 2
    assert timeline.installed(queue) == [1, 2, 3, 50, 100]
    assert DelayedMessage.objects.retrying().count() == 1
    assert running.ack()


def test_a_tick_that_started_early_is_not_doubled_by_a_change(queue, timeline):
    early = [CronMessage("x", timeline.at(60), deliver_at=timeline.at(0))]
    cron.install_tick(queue, "rent", "v1", early)
    assert queue.poll().scheduled_at == timeline.at(60)
    assert cron.install_tick(queue, "rent", "v2", [CronMessage("y", timeline.at(60))]) == 0


def test_an_uninstall_takes_one_configuration_and_can_be_undone(queue, timeline, ticks):
    cron.install_tick(queue, "rent", "v1", ticks(0, 10, 20))
    running = queue.poll()
    assert cron.uninstall_tick(queue, "rent", "v0") == cron.uninstall_tick(queue, "no", "v1") == 0
    assert cron.uninstall_tick(queue, "rent", "v1") == 2
    assert cron.schedules(queue) == []
    assert running.ack()
    timeline.go(15)
    assert cron.install_tick(queue, "rent", "v1", ticks(0, 10, 20)) == 1
    assert timeline.installed(queue) == [20]


def test_an_install_rolls_back_with_its_caller(queue, timeline, ticks):
    cron.install_tick(queue, "rent", "v1", ticks(10))
    with transaction.atomic():
        cron.install_tick(queue, "rent", "v2", ticks(20))
        transaction.set_rollback(True)
    assert timeline.installed(queue) == [10]
    assert cron.install_tick(queue, "rent", "v2", ticks(20)) == 1


@pytest.mark.django_db(transaction=True)
def test_rival_installs_leave_one_configuration(queue, ticks):
    def install(number):
        with closing(connections["default"]):
            for round_ in range(5):
                cron.install_tick(queue, "rent", f"v{number}.{round_}", ticks(10, 20, 30 + number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(install, range(4)))
    keys = DelayedMessage.objects.values_list("pKey", flat=True)
    assert list(Counter(key.split("/")[1] for key in keys).values()) == [3]


def test_no_worker_removes_it(queue, timeline, ticks):
    cron.install_tick("jobs", "rent", "v1", ticks(10))
    refreshing.sweep([Store.of(queue)])
    assert timeline.installed(queue) == [10]


def test_it_can_be_paused(queue, timeline, ticks):
    cron.install_tick(queue, "rent", "v1", ticks(10, 20))
    cron.pause(queue, "rent")
    assert cron.install_tick(queue, "rent", "v1", ticks(10, 20)) == 0
    timeline.go(15)
    cron.resume(queue, "rent")
    cron.install_tick(queue, "rent", "v1", ticks(10, 20))
    assert timeline.installed(queue) == [20]


def test_bad_input_is_refused_before_any_sql(queue, timeline, ticks, django_assert_num_queries):
    queue.every("declared", 60)
    endless = (CronMessage(None, timeline.at(at)) for at in count())
    for name, config_hash, messages, complaint in [
        ("", "v1", [], "name is empty"),
        ("x" * 101, "v1", [], "too long"),
        ("declared", "v1", [], "its workers install it"),
        ("rent", "a/b", [], "contains '/'"),
        ("rent", 7, [], "must be a string"),
        ("rent", "v1", None, "Expected CronMessage values"),
        ("rent", "v1", ["x"], "Expected a CronMessage"),
        ("rent", "v1", ticks(1, 1), "Two messages"),
        ("rent", "v1", endless, "more than 10000"),
        ("rent", "v1", [CronMessage("x", datetime(2031, 1, 1))], "naive"),
        ("rent", "v1", [CronMessage(object(), timeline.at(1))], "payload"),
    ]:
        with django_assert_num_queries(0), pytest.raises(DelayQueueError, match=complaint):
            cron.install_tick(queue, name, config_hash, messages)
