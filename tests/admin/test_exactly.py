"""An action changes what its confirmation named, and is in the history of only those it changed."""

import pytest
from django.contrib.admin import AdminSite
from django.db import connection
from django.test.utils import isolate_apps

from django_delayqueue import Backoff, Groups, Offer, Queue
from django_delayqueue.admin import QueuedAdminMixin, history, selection
from django_delayqueue.lifecycle import bulk
from django_delayqueue.models import ArchivedMessage, Queued
from tests.admin.pages import (
    ARCHIVE,
    ERRORS,
    MESSAGES,
    choose,
    kill,
    notices,
    page_of,
    submit,
    text,
)
from tests.testapp.models import Invoice

NEWER = "1 message was left alone, because it arrived or changed after the page was loaded."


def keys_of(rows):
    return sorted(rows.values_list("pKey", flat=True))


@pytest.fixture(params=["counted", "too many to count"])
def size(request, monkeypatch):
    if request.param != "counted":
        monkeypatch.setattr(selection, "COUNT_LIMIT", 2)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("filters", [{"state": "due"}, {"due": "hour"}, {"due": "late"}], ids=str)
def test_what_time_brings_into_a_filter_is_left_alone(boss, queue, clock, filters):
    inside = {"due": -60, "hour": 3000, "late": -7200}[filters.get("due", "due")]
    outside = {"due": 60, "hour": 3660, "late": -3540}[filters.get("due", "due")]
    for name, offset in [("named", inside), ("other", outside)]:
        queue.offer_batch(Offer(1, key=f"{name}{n}") for n in range(3))
        queue.messages.filter(pKey__startswith=name).shift(offset)
    question = choose(boss.get(MESSAGES, filters), "cancel", everything=True)
    clock.shift(3300)
    assert notices(submit(question)) == ["3 messages were cancelled."]
    assert keys_of(queue.messages) == ["other0", "other1", "other2"]


@pytest.mark.usefixtures("size")
def test_what_fails_after_the_question_is_left_alone(boss, clock):
    queue = Queue("jobs", retry=Backoff(first=600))
    queue.offer_batch(Offer(1, key=key) for key in "abcd")
    for message in queue.poll_many(3):
        message.fail("no stock")
    question = choose(boss.get(MESSAGES, {"state": "retrying"}), "cancel", everything=True)
    clock.shift(1)
    queue.poll().fail("no stock")
    assert notices(submit(question)) == ["3 messages were cancelled.", NEWER]
    assert keys_of(queue.messages) == ["d"]


def test_what_a_colleague_holds_after_the_question_stays_held(boss, queue):
    queue.offer_batch(Offer(1, key=key, delay=60) for key in "ab")
    queue.messages.filter(pKey="a").hold()
    question = choose(boss.get(MESSAGES, {"state": "held"}), "unhold", everything=True)
    queue.messages.hold()
    assert notices(submit(question)) == ["1 message was taken off hold.", NEWER]
    assert keys_of(queue.messages.held()) == ["b"]


def test_too_many_to_count_asks_again_after_a_colleagues_action(boss, queue, monkeypatch):
    monkeypatch.setattr(selection, "COUNT_LIMIT", 2)
    queue.offer_batch(Offer(1, key=key, delay=60) for key in "abcd")
    queue.messages.exclude(pKey="d").hold()
    question = choose(boss.get(MESSAGES, {"state": "held"}), "unhold", everything=True)
    submit(choose(boss.get(MESSAGES), "hold", everything=True))

    again = submit(question)
    assert "admin has changed messages since this form was opened" in text(again)
    assert queue.messages.held().count() == 4
    assert notices(submit(again)) == ["4 messages were taken off hold."]


def test_a_queued_models_rows_that_fall_due_meanwhile_are_left_alone(boss, clock):
    queue = Queue("invoices", model=Invoice)
    for delay in (0, 60):
        Invoice.objects.create(number=delay).schedule(delay=delay)
    listed = boss.get("/ops/testapp/invoice/", {"queue_state": "due"})
    chosen = {"_selected_action": Invoice.objects.get(number=0).pk, "select_across": 1}
    question = submit(listed, action="stop", index=0, **chosen)
    clock.shift(120)
    assert notices(submit(question)) == ["1 message was stopped."]
    assert queue.messages.stopped().get().number == 0


@pytest.mark.once
@isolate_apps("tests.testapp")
def test_a_queued_row_that_is_added_after_too_many_were_confirmed(
    transactional_db, rf, monkeypatch
):
    class Note(Queued):
        class Meta:
            app_label = "testapp"

    def select(data):
        pages = QueuedAdminMixin(Note, AdminSite())
        return selection.Selection(pages, rf.post("/", data), Note.objects.all(), "send_now")

    monkeypatch.setattr(selection, "COUNT_LIMIT", 1)
    Queue("notes", model=Note)
    with connection.schema_editor() as editor:
        editor.create_model(Note)
    try:
        named = [Note.objects.create(), Note.objects.create()]
        confirmed = dict(select({"select_across": 1}).hidden_fields())
        Note.objects.create()
        assert list(select(confirmed).rows.order_by("pk")) == named
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Note)


def test_a_confirmation_that_was_tampered_with_is_refused(boss, queue):
    queue.offer(1)
    question = choose(boss.get(MESSAGES), "cancel", everything=True)
    assert submit(question, named='["x"]').status_code == 400
    assert queue.messages.exists()


def test_a_dead_letter_that_has_just_arrived_is_not_named_and_gets_its_reason(boss, queue, clock):
    kill(queue, "a")
    page = boss.get(ERRORS)
    clock.shift(1)
    kill(queue, "b")
    button = {"action": "retry", "select_across": 1, "_selected_action": 0}
    question = boss.post(page.context["groups"][0][1], button | {"seen": page.context["seen"]})
    assert "This applies to 1 message: jobs: a" in text(question)
    assert notices(submit(question)) == ["1 message is back in its queue.", NEWER]


def with_history(client, rows):
    found = [row for row in rows if client.get(page_of(row, "history")).context["action_list"]]
    return sorted(row.pKey for row in found)


@pytest.mark.parametrize(
    ("action", "fields", "changed"),
    [
        ("unhold", {}, ["held"]),
        ("hold", {}, ["due", "later"]),
        ("run_now", {"warned": "held"}, ["held", "later"]),
        ("reschedule", {"offset": "1h"}, ["due", "later"]),
        ("prioritize", {"priority": 1}, ["due", "held", "later"]),
    ],
)
def test_history_has_an_action_on_all_only_where_it_changed_something(
    boss, queue, monkeypatch, action, fields, changed
):
    monkeypatch.setattr(bulk, "CHUNK", 1)
    queue.offer_batch(Offer(1, key=key, priority=2 * (key != "due")) for key in ("running", "due"))
    queue.offer_batch(Offer(1, key=key, delay=60) for key in ("held", "later"))
    queue.poll()
    queue.messages.filter(pKey="held").hold()
    submit(choose(boss.get(MESSAGES), action, everything=True), **fields)
    assert with_history(boss, queue.messages) == changed


@pytest.mark.parametrize(
    ("action", "changed"), [("retry", ["dead", "stopping"]), ("skip", ["stopping"])]
)
def test_so_has_the_history_of_finished_messages(boss, action, changed):
    queue = Queue("jobs", keep=None, groups=Groups(ordered=True))
    queue.offer(1, key="done")
    queue.poll().ack()
    kill(queue, "dead")
    kill(queue, "taken")
    kill(queue, "stopping", group="g")
    queue.offer(1, key="taken")
    submit(choose(boss.get(ARCHIVE), action, everything=True))
    assert with_history(boss, [*queue.messages, *ArchivedMessage.objects.all()]) == changed


def test_a_history_says_when_it_has_not_searched_the_whole_log(boss, queue, monkeypatch):
    monkeypatch.setattr(history, "ENTRIES_SEARCHED", 1)
    queue.offer(1, key="a", delay=60)
    for action in ("hold", "unhold"):
        choose(boss.get(MESSAGES), action)
    url = page_of(queue.read("a"), "history")
    recent, whole = boss.get(url), boss.get(url, {"all": 1})
    assert ("Search all" in text(recent), len(recent.context["action_list"])) == (True, 1)
    assert ("Search all" in text(whole), len(whole.context["action_list"])) == (False, 2)


@pytest.mark.parametrize(
    ("action", "mine", "theirs", "warning"),
    [
        ("prioritize", {"priority": 9}, {"priority": 5}, "changed to 5 since"),
        ("reschedule", {"at": "2031-03-02T09:00"}, {"offset": "1h"}, "2031, 13:01:00 UTC since"),
    ],
)
def test_a_form_does_not_overwrite_a_colleagues_change_unseen(
    boss, queue, action, mine, theirs, warning
):
    queue.offer(1, key="a", delay=60)
    form = choose(boss.get(MESSAGES), action)
    submit(choose(boss.get(MESSAGES), action), **theirs)
    theirs = list(queue.messages.values())
    question = submit(form, **mine)
    assert (warning in text(question), list(queue.messages.values())) == (True, theirs)
    assert notices(submit(question, **mine))[0].startswith("1 message")
