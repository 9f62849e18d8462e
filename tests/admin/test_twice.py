"""A double click, or a reload, sends a form twice."""

from datetime import timedelta
from uuid import uuid4

import pytest
from django.contrib.admin import AdminSite
from django.contrib.auth.models import User
from django.urls import path

from django_delayqueue import Queue
from django_delayqueue.admin import MessageAdmin, submissions
from django_delayqueue.models import DelayedMessage, MessageQuerySet, Submission
from tests.admin.pages import MESSAGES, SCHEDULES, choose, log, notices, page_of, submit, text
from tests.testapp.models import Invoice

REPEATED = "Nothing was done a second time: that form had been sent already."


@pytest.fixture
def question(boss, queue):
    """The Reschedule form of a message that is due in an hour."""
    queue.offer(1, key="a", delay=3600)
    return choose(boss.get(MESSAGES), "reschedule")


def hours_moved(queue):
    row = queue.read("a")
    return (row.scheduledAt - row.scheduledAtInitially) / timedelta(hours=1)


def test_an_offset_is_applied_once_and_the_copy_says_so(question, queue):
    first, second = submit(question, offset="1h"), submit(question, offset="1h")
    assert (hours_moved(queue), len(log())) == (1, 1)
    assert notices(second) == [f"{REPEATED} 1 message was rescheduled."]
    assert second.redirect_chain == first.redirect_chain


def test_a_new_page_or_other_values_are_a_new_submission(question, boss, queue):
    submit(question, offset="1h")
    submit(submit(question, offset="2h"), offset="2h")  # it warns of the first change
    submit(choose(boss.get(MESSAGES), "reschedule"), offset="1h")
    assert hours_moved(queue) == 4


def test_a_refused_form_can_be_sent_again_as_it_is_or_corrected(boss, queue):
    queue.offer(1, key="taken")
    form, given = boss.get(f"{MESSAGES}add/"), {"queue": "jobs", "payload": "2"}
    for _ in range(2):
        assert "this key already" in text(submit(form, **given, key="taken"))
    queue.drop("taken")
    submit(form, **given, key="taken")
    for _ in range(2):
        submit(form, **given)
    assert DelayedMessage.objects.count() == 2


def test_every_kind_of_page_is_guarded(boss, queue):
    queue.cron("nightly", "0 2 * * *", payload=1)
    queue.offer(1, key="a", delay=60)
    Queue("invoices", model=Invoice)
    invoices = "/ops/testapp/invoice/"
    for url, fields in [
        (SCHEDULES, {"action": "run_now", "queue": "jobs", "name": "nightly"}),
        (page_of(queue.read("a")), {"action": "hold"}),
        (f"{invoices}add/", {"id": uuid4(), "number": 7}),
    ]:
        page = boss.get(url)
        submit(page, **fields)
        assert REPEATED in notices(submit(page, **fields))[0], url
    assert (DelayedMessage.objects.due().count(), Invoice.objects.count()) == (1, 1)


def test_a_popup_saves_once_and_closes_twice(boss):
    Queue("invoices", model=Invoice)
    form, fields = boss.get("/ops/testapp/invoice/add/?_popup=1"), {"id": uuid4(), "number": 7}
    first, second = submit(form, **fields), submit(form, **fields)
    assert (first.text, Invoice.objects.count()) == (second.text, 1)
    assert "popup_response.js" in second.text


def test_what_failed_part_of_the_way_is_not_started_again(question, queue, monkeypatch):
    shift = MessageQuerySet.shift

    def shift_and_fail(*args, **kwargs):
        shift(*args, **kwargs)
        raise TimeoutError

    monkeypatch.setattr(MessageQuerySet, "shift", shift_and_fail)
    with pytest.raises(TimeoutError):
        submit(question, offset="1h")
    assert "It failed" in notices(submit(question, offset="1h"))[0]
    assert hours_moved(queue) == 1


def test_a_copy_stops_waiting_for_a_process_that_died(question, queue, monkeypatch):
    submit(question, offset="1h")
    Submission.objects.update(answer=None)
    monkeypatch.setattr(submissions, "PATIENCE_SECONDS", 0)
    assert "has not finished" in notices(submit(question, offset="1h"))[0]
    assert hours_moved(queue) == 1


def test_only_staff_leave_a_record_and_it_is_kept_for_a_week(question, boss, client, clock):
    client.post(MESSAGES, {"csrfmiddlewaretoken": "a" * 64})
    assert not Submission.objects.exists()
    submit(question, offset="1h")
    clock.shift(timedelta(days=8))
    submit(choose(boss.get(MESSAGES), "reschedule"), offset="1h")
    assert Submission.objects.count() == 1


def test_copies_race_in_several_processes(project):
    """They share nothing but the database: the sessions are cookies, and there is no cache."""
    User.objects.create_superuser("boss")
    project.write(
        "from django_delayqueue import Queue; Queue('jobs')",
        database={"ATOMIC_REQUESTS": True},
        ALLOWED_HOSTS=["testserver"],
        SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
        CACHES={"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}},
    )
    project.script(f"""
        import multiprocessing
        from django.contrib.auth.models import User
        from django.db import connection
        from django.test import Client

        forking = multiprocessing.get_context("fork")
        client, barrier = Client(), forking.Barrier(3)
        client.force_login(User.objects.get())
        connection.close()

        def post():
            for token in "abcde":
                data = {{"csrfmiddlewaretoken": token * 64, "queue": "jobs", "payload": "1"}}
                barrier.wait(60)
                record(status=client.post("{MESSAGES}add/", data).status_code)

        copies = [forking.Process(target=post) for _ in range(3)]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.join()
    """)
    assert project.records() == [{"status": 302}] * 15
    assert DelayedMessage.objects.count() == 5


def test_a_subclass_may_give_the_same_url_pattern_to_two_sites():
    shared = path("flush/", print)

    class Flushing(MessageAdmin):
        def get_urls(self):
            return [shared]

    for name in ("one", "other"):
        [guarded] = Flushing(DelayedMessage, AdminSite(name)).urls
        assert guarded.callback.__wrapped__.__wrapped__ is print  # One guard of each sort.
