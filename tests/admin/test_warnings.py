"""What an operator is told before a message goes out at once, and when an action came too late."""

from datetime import UTC, datetime, timedelta

import pytest
from django.contrib import messages

from django_delayqueue import Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import ARCHIVE, MESSAGES, choose, kill, notices, page_of, submit, text
from tests.testapp.models import Invoice

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("fields", "other", "warning"),
    [
        ({"at": "2031-03-01T09:00"}, {"at": "2031-03-01T08:00"}, "09:00:00 UTC is in the past"),
        ({"offset": "-2h"}, {"offset": "-3h"}, "That puts 1 message in the past"),
    ],
)
def test_rescheduling_into_the_past(boss, queue, fields, other, warning):
    queue.offer_batch([Offer(1, key="a", delay=HOUR), Offer(1, key="b", delay=9 * HOUR)])
    question = submit(choose(boss.get(MESSAGES), "reschedule"), **fields)
    assert warning in text(question)
    assert "at once" in text(submit(question, **other))  # a warning is for one time alone
    assert not queue.messages.due().exists()
    submit(question, **fields)
    assert queue.poll().key == "a"


def test_adding_in_the_past(boss, queue):
    given = {"queue": "jobs", "payload": "1", "at": "2030-03-01T15:00"}
    question = submit(boss.get(f"{MESSAGES}add/"), **given)
    assert ("go out at once" in text(question), queue.messages.count()) == (True, 0)
    submit(question, **given)
    assert queue.messages.due().count() == 1


def test_holds_that_end_in_a_surprise(boss, queue, clock):
    queue.offer_batch([Offer(1, key="due"), Offer(1, key="a", delay=HOUR)])
    queue.messages.filter(pKey="a").shift(HOUR)
    queue.messages.hold()
    page = text(boss.get(page_of(queue.read("a"))))
    assert "Unhold gives it back its time, March 1, 2031, 14:00:00" in page
    assert "2 messages are on hold" in text(choose(boss.get(MESSAGES), "reschedule"))
    clock.shift(3 * HOUR)
    question = choose(boss.get(MESSAGES), "unhold")
    assert "1 message fell due while it was held" in text(question)
    assert notices(submit(question)) == ["2 messages were taken off hold."]


@pytest.mark.parametrize(("action", "warning"), [("unhold", "at once"), ("run_now", "off hold")])
def test_ending_a_hold_that_an_earlier_version_made(boss, queue, action, warning):
    queue.offer(1)
    queue.messages.update(scheduledAt=None)
    question = choose(boss.get(MESSAGES), action)
    assert (warning in text(question), queue.messages.held().count()) == (True, 1)
    submit(question)
    assert queue.messages.due().count() == 1


def test_a_message_that_was_brought_forward_before_its_cancel_is_no_surprise(boss, queue):
    queue.offer(1, key="a", delay=HOUR)
    queue.messages.reschedule()
    queue.cancel("a")
    choose(boss.get(ARCHIVE), "retry")
    assert queue.has("a")


@pytest.mark.parametrize("action", ["retry", "send_again"])
@pytest.mark.parametrize("history", ["offered for later", "moved", "moved and held"])
def test_bringing_back_a_cancelled_message_that_was_due_later(boss, queue, action, history):
    queue.offer(1, key="a", delay=HOUR if history == "offered for later" else 0)
    if "moved" in history:
        queue.messages.shift(HOUR)
    if "held" in history:
        queue.messages.hold()
    queue.cancel("a")
    question = choose(boss.get(ARCHIVE), action)
    assert "1 cancelled message was not due until later" in text(question)
    assert not queue.has("a")
    submit(question)
    assert queue.poll().key == "a"


def test_a_dead_letter_whose_key_was_offered_again_is_not_retried(boss, db):
    queue = Queue("jobs", keep=0)
    kill(queue, "a", payload="old")
    kill(queue, "a", payload="new")
    ArchivedMessage.objects.all().requeue()
    queue.poll().ack()
    page = boss.get(page_of(ArchivedMessage.objects.get()))
    assert "that key has been offered again since" in text(page)
    submit(page, action="retry")
    assert not queue.has("a")


def test_rescheduling_a_queued_row_that_has_succeeded(boss):
    queue, invoice = Queue("invoices", model=Invoice), Invoice.objects.create()
    invoice.schedule()
    message, listed = queue.poll(), boss.get("/ops/testapp/invoice/")
    chosen = {"action": "reschedule", "index": 0, "_selected_action": invoice.pk}
    form = submit(listed, **chosen)
    assert "succeeded already" not in text(form)
    message.ack()
    assert "1 message has succeeded already" in text(submit(listed, **chosen))
    question = submit(form, at="2031-03-02T09:00")  # it succeeded while this form was open
    assert "1 message has succeeded already" in text(question)
    assert Invoice.objects.get().scheduledAt is None
    submit(question, at="2031-03-02T09:00")
    assert Invoice.objects.get().scheduledAt == NOON + 21 * HOUR


def told(response):
    return [(each.level, str(each).partition(":")[0]) for each in response.context["messages"]]


@pytest.mark.parametrize("action", ["hold", "cancel"])
@pytest.mark.parametrize("where", ["own page", "list", "all matches"])
def test_an_action_that_came_too_late_is_a_warning(boss, queue, action, where):
    queue.offer(1, key="a")
    page = boss.get(page_of(queue.read("a")) if where == "own page" else MESSAGES)
    queue.poll().ack()
    if where == "own page":
        answer = submit(page, action=action)
    else:
        answer = choose(page, action, everything=where == "all matches")
    assert told(answer) == [
        (messages.WARNING, "Too late" if "all" in where else "Too late for 1 message")
    ]
    assert "ran first" in notices(answer)[0]


@pytest.mark.parametrize("everything", [False, True])
def test_those_that_ran_while_the_question_was_open_are_counted(boss, queue, everything):
    queue.offer_batch(Offer(1) for _ in range(3))
    question = choose(boss.get(MESSAGES), "cancel", everything=everything)
    DelayedMessage.objects.ack(queue.poll_many(2))
    assert told(submit(question)) == [
        (messages.SUCCESS, "1 message was cancelled."),
        (messages.WARNING, "Too late for 2 messages"),
    ]


def test_one_that_only_left_the_filter_is_not_said_to_have_run(boss, queue):
    queue.offer(1, delay=60)
    listed = boss.get(MESSAGES, {"state": "scheduled"})
    queue.messages.hold()
    [notice] = notices(choose(listed, "cancel"))
    assert "no longer matches the list's filters" in notice


def test_one_that_has_only_fallen_due_is_still_acted_on(boss, queue, clock):
    queue.offer(1, delay=60)
    listed = boss.get(MESSAGES, {"state": "scheduled"})
    clock.shift(60)
    assert notices(choose(listed, "hold")) == ["1 message was put on hold."]
