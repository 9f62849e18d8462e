from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection

from django_delayqueue import Offer
from django_delayqueue.lifecycle import bulk
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import (
    ARCHIVE,
    ERRORS,
    MESSAGES,
    choose,
    keys,
    kill,
    log,
    notices,
    page_of,
    submit,
    text,
)

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.mark.parametrize("where", ["list", "own page"])
@pytest.mark.parametrize(
    ("action", "fields", "column", "expected"),
    [
        ("run_now", None, "scheduledAt", NOON),
        ("hold", None, "scheduledAt", None),
        ("reschedule", {"at": "2031-03-01T18:00"}, "scheduledAt", NOON + 5 * HOUR),
        ("reschedule", {"offset": "-1h 30m"}, "scheduledAt", NOON + HOUR / 2),
        ("prioritize", {"priority": -7}, "priority", -7),
    ],
)
def test_an_action_changes_its_message(
    boss, queue, settings, where, action, fields, column, expected
):
    settings.TIME_ZONE = "Europe/Berlin"
    queue.offer_batch(Offer(1, key=key, delay=2 * HOUR) for key in "ab")
    if where == "list":
        response = choose(boss.get(MESSAGES), action, "a")
    else:
        response = submit(boss.get(page_of(queue.read("a"))), action=action)
    if fields:
        assert log() == []
        response = submit(response, **fields)
    assert notices(response)[0].startswith("1 message")
    assert getattr(queue.read("a"), column) == expected
    assert (queue.read("b").scheduledAt, queue.read("b").priority) == (NOON + 2 * HOUR, 0)
    [(subject, entry)] = log()
    assert subject == "jobs: a"
    assert all(str(value) in entry for value in (fields or {}).values())
    assert entry in text(boss.get(page_of(queue.read("a"), "history")))


def test_unhold_and_cancel(boss, queue):
    queue.offer(1, key="a", delay=HOUR)
    DelayedMessage.objects.all().hold()
    page = submit(boss.get(page_of(queue.read("a"))), action="unhold")
    assert queue.read("a").scheduledAt == NOON + HOUR
    question = submit(page, action="cancel")
    assert queue.has("a")
    assert notices(submit(question)) == ["1 message was cancelled."]
    assert ArchivedMessage.objects.get().outcome == "cancelled"


def test_bad_times_are_refused(boss, queue):
    queue.offer(1, key="a")
    form = choose(boss.get(MESSAGES), "reschedule")
    for fields in [
        {},
        {"at": "tomorrow"},
        {"at": "1969-01-01T00:00"},
        {"offset": "2"},
        {"offset": "9" * 40 + "d"},
        {"at": "2031-03-02T00:00", "offset": "1h"},
    ]:
        assert submit(form, **fields).context["form"].errors, fields
    assert (queue.read("a").scheduledAt, log()) == (NOON, [])


def test_a_running_message_changes_only_when_that_is_asked_for(boss, queue):
    queue.offer_batch(Offer(1, key=key) for key in "ab")
    envelope = queue.poll()
    question = choose(boss.get(MESSAGES), "hold")
    assert "Include running messages" in text(question)
    done, passed_over = notices(submit(question))
    assert done == "1 message was put on hold."
    assert passed_over.startswith("1 message was left alone.")
    assert log() == [("jobs: b", "Hold.")]
    assert envelope.extend(60)

    submit(question, force="on")
    assert DelayedMessage.objects.held().count() == 2
    assert not envelope.ack()


@pytest.mark.parametrize("everything", [False, True])
def test_a_stale_page_leaves_a_newer_message_alone(boss, queue, clock, everything):
    queue.offer_batch(Offer(1, key=key) for key in "ab")
    question = choose(boss.get(MESSAGES), "cancel", everything=everything)
    clock.shift(1)
    queue.offer(2, key="a")
    assert "changed after the page was loaded" in notices(submit(question))[1]
    assert (queue.has("a"), queue.has("b")) == (True, False)


def test_an_action_on_all_that_match_goes_in_chunks(boss, queue, monkeypatch):
    monkeypatch.setattr(bulk, "CHUNK", 40)
    queue.offer_batch(Offer({"odd": n % 2}) for n in range(240))
    question = choose(boss.get(MESSAGES, {"q": "odd=1"}), "cancel", everything=True)
    assert "This applies to 120 messages" in text(question)
    assert notices(submit(question)) == ["120 messages were cancelled."]
    assert DelayedMessage.objects.filter(payload__json__odd=0).count() == 120
    assert log() == [("All that match ?q=odd=…", "Cancel. 120 messages were cancelled.")]
    discarded = submit(choose(boss.get(ARCHIVE), "discard", everything=True))
    assert notices(discarded) == ["120 messages were discarded."]
    assert not ArchivedMessage.objects.exists()


def test_a_search_keeps_its_meaning_until_the_action(boss, queue):
    queue.offer_batch(Offer(1, key=key) for key in ("order/1", "reorder/1"))
    question = choose(boss.get(MESSAGES, {"q": "order/"}), "cancel", everything=True)
    queue.drop("order/1")
    submit(question)
    assert queue.has("reorder/1")


@pytest.mark.django_db(transaction=True)
def test_chunks_commit_one_by_one_under_atomic_requests(boss, queue, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    queue.offer(1)
    question, nested = choose(boss.get(MESSAGES), "hold", everything=True), []

    def watch(execute, sql, *arguments):
        if "admin_log" in sql and sql.startswith("UPDATE"):
            nested.append(connection.in_atomic_block)
        return execute(sql, *arguments)

    with connection.execute_wrapper(watch):
        submit(question)
    assert nested == [False]


def test_dead_letters_are_retried_by_error(boss, queue):
    for key, reason in [("a", "no stock"), ("b", "no stock"), ("c", "no address")]:
        kill(queue, key, reason)
    page = boss.get(ERRORS)
    groups = page.context["groups"]
    found = [(group.error, group.count.value) for group, _ in groups]
    assert found == [("Fail: no stock", 2), ("Fail: no address", 1)]
    assert set(keys(boss.get(groups[0][1]))) == {"a", "b"}
    button = {"action": "retry", "select_across": 1, "_selected_action": 0}
    submit(boss.post(groups[0][1], button))
    assert set(keys(boss.get(MESSAGES))) == {"a", "b"}
    assert keys(boss.get(ARCHIVE)) == ["c"]


@pytest.mark.parametrize("everything", [False, True])
def test_a_retry_takes_the_newest_row_and_spares_a_live_message(boss, queue, everything):
    for key, payload in [("a", 1), ("a", 2), ("b", 1)]:
        kill(queue, key, payload=payload)
    queue.offer(3, key="b")
    response = choose(boss.get(ARCHIVE), "retry", everything=everything)
    done, passed_over = notices(submit(response) if everything else response)
    assert done.startswith("1 message is back")
    assert passed_over.startswith("2 messages were left alone")
    assert [queue.read(key).payload for key in "ab"] == [b"2", b"3"]


def test_a_success_is_sent_again_only_on_purpose(boss, queue):
    queue.offer(1, key="a")
    queue.poll().ack(result={"sent": True})
    choose(boss.get(ARCHIVE), "retry")
    page = boss.get(page_of(ArchivedMessage.objects.get()))
    assert '"sent": true' in text(page)
    question = submit(page, action="send_again")
    assert not queue.has("a")
    submit(question)
    assert queue.poll().payload == 1


def test_run_now_does_not_send_a_due_message_to_the_back(boss, queue):
    queue.offer_batch(Offer(1, key=key, at=NOON - HOUR) for key in "ab")
    assert "raise its priority" in notices(choose(boss.get(MESSAGES), "run_now", "a"))[0]
    assert queue.poll().key == "a"


@pytest.mark.parametrize(
    "headers", ['{"a": "\\ud800"}', "[" * 100_000, "1" * 5000, "[1]", '{"a": NaN}'], ids=len
)
def test_bad_headers_are_refused_by_the_form(boss, queue, headers):
    response = submit(boss.get(f"{MESSAGES}add/"), queue="jobs", payload="1", headers=headers)
    [(field, [problem])] = response.context["form"].errors.items()
    assert (field, "payload" in problem) == ("headers", False)
    assert not queue.messages.exists()


@pytest.mark.parametrize("digits", [30, 5000])
def test_a_selection_of_impossible_ids_is_refused(boss, queue, digits):
    response = submit(boss.get(MESSAGES), action="hold", index=0, _selected_action="9" * digits)
    assert "not understood" in notices(response)[0]
