"""A workflow's page: its timeline, its family, and what can be done to it."""

import re
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import EventTimeout, Fail, Groups, Queue
from django_delayqueue.admin import workflows
from django_delayqueue.models import Step
from django_delayqueue.steps import events
from tests.admin.pages import GROUPS, MESSAGES, choose, keys, log, notices, page_of, submit, text
from tests.steps.helpers import Calls, run
from tests.testapp.models import GroupedMessage

pytestmark = pytest.mark.usefixtures("db", "clock")

HOSTILE = "<img src=x onerror=alert(1)>{0}%s"
DAY = 86400


def start(handler, name="flows", group=None, **options):
    queue = Queue(name, keep=None, **options)
    queue.handler(handler)
    queue.offer(None, key="k", group=group)
    run(queue)
    return queue


@pytest.fixture
def calls():
    return Calls()


@pytest.fixture
def order(calls):
    """Waits for "paid", and then sleeps twice."""

    def handle(message):
        message.step("reserve", calls, "reserved")
        paid = message.receive_event("paid")
        message.step("charge", calls, paid)
        message.sleep("cool off", DAY)
        message.sleep("cool off", DAY)

    return start(handle)


@pytest.fixture
def asleep(order):
    order.send_event("k", "paid", 20)
    run(order)
    return order


def gathering(count, *, keep=None, model=None, group=lambda number: None):
    kids = Queue("kids", keep=keep, model=model)
    children = [kids.child(number, group=group(number)) for number in range(count)]
    return start(lambda message: message.gather("parts", children), model=model), kids


def page(client, queue, **query):
    return client.get(page_of(queue.read("k") or queue.history.get()), query)


def items(response):
    return [
        (item["name"], str(item["sort"]), re.sub("<.*?>", "", item["badge"]), item["result"])
        for item in response.context["timeline"].items
    ]


def press(response, action, name=None):
    """Press a button that the page has, beside the step of this name if one is given."""
    step = next((i["id"] for i in response.context["timeline"].items if i["name"] == name), "")
    assert f'value="{action}"' in response.text
    return submit(response, action=action, step=step)


def counts(response):
    """The text and address of each count of children."""
    found = re.findall(r'<a href="([^"]*)"><span class="dq-badge[^>]*>([^<]*)', response.text)
    return {label: unescape(url) for url, label in found}


# The timeline


def test_it_shows_results_events_and_what_it_waits_for(boss, order, clock):
    assert "It waits for the event “paid”, with no timeout." in text(page(boss, order))
    clock.shift(60)
    order.send_event("k", "paid", {"amount": 20})
    order.send_event("k", "paid", "twice")
    assert "It waits" not in text(page(boss, order))
    assert items(page(boss, order))[1][2] == "event sent"
    clock.shift(60)
    run(order)
    response = page(boss, order)
    assert items(response) == [
        ("reserve", "step", "done", '"reserved"'),
        ("paid", "wait for an event", "done", ""),
        ("paid", "event", "received", '{"amount":20}'),
        ("paid #2", "event", "not received", '"twice"'),
        ("charge", "step", "done", '{"amount":20}'),
        ("cool off", "sleep", "waiting", ""),
    ]
    assert "took 2 minutes" in text(response)
    assert "It sleeps in “cool off” until March 2, 2031" in text(response)
    clock.shift(DAY)
    assert "It sleeps" not in text(page(boss, order))
    assert items(page(boss, order))[-1][2] == "time is up"


def test_a_finished_message_shows_a_timeout_and_a_wait_that_was_cut_off(boss, clock):
    def handle(message):
        with pytest.raises(EventTimeout):
            message.receive_event("paid", timeout=DAY)
        message.sleep("rest", DAY)

    queue = start(handle)
    assert "It waits for the event “paid” until March 2, 2031" in text(page(boss, queue))
    clock.shift(DAY)
    run(queue)
    queue.cancel("k")
    response = page(boss, queue)
    assert [item[2] for item in items(response)] == ["timed out", "not finished"]
    assert not re.search("It sleeps|End sleep|Send an event", text(response))


def test_it_shows_a_failure_that_was_caught_and_an_event_that_came_too_late(boss, clock):
    def charge():
        raise ValueError(HOSTILE)

    def handle(message):
        with pytest.raises(ValueError, match="img"):
            message.step("charge", charge)
        message.receive_event("paid", timeout=10)

    queue = start(handle)
    clock.shift(11)
    queue.send_event("k", "paid")
    response = page(boss, queue)
    assert items(response) == [
        ("charge", "step", "failed", f"ValueError: {HOSTILE}"),
        ("paid", "wait for an event", "time is up", ""),
        ("paid", "event", "not received", ""),
    ]
    assert "<img src=x" not in response.text


def test_names_and_results_are_text_and_a_large_result_is_cut(boss):
    def handle(message):
        message.step(HOSTILE, lambda: HOSTILE + "é" * 1_000_000)
        message.gather(HOSTILE, [])
        message.receive_event(HOSTILE)

    queue = start(handle)
    response = page(boss, queue)
    assert len(response.text) < 30_000
    assert "éé …" in text(response)
    form = press(response, "send_event")
    question = press(response, "retry_from", HOSTILE)
    for each in (response, form, question, submit(form, event=HOSTILE), submit(question)):
        assert "<img src=x" not in each.text
        assert HOSTILE in unescape(each.text)


def test_many_steps_come_in_pages_from_the_newest(boss, monkeypatch):
    monkeypatch.setattr(workflows, "PAGE_SIZE", 3)

    def handle(message):
        for number in range(7):
            message.step("n", int, number)
        message.receive_event("go")

    queue = start(handle)
    assert [item[0] for item in items(page(boss, queue))] == ["n #7", "go"]
    for wanted in (1, "junk"):
        first = page(boss, queue, steps=wanted)
        assert [item[0] for item in items(first)] == ["n", "n #2", "n #3"]
        assert "1 to 3 of 8 Later Last" in text(first)
        assert "It waits for the event “go”" in text(first)


def test_a_plain_message_reads_no_table_of_workflows(boss, queue, order):
    def tables(row):
        with CaptureQueriesContext(connection) as queries:
            assert boss.get(page_of(row)).status_code == 200
        return re.findall("delayed_queue_(?:step|gather|child)", str(queries.captured_queries))

    queue.offer(1, key="plain")
    assert tables(order.read("k"))
    assert not tables(queue.read("plain"))
    queue.cancel("plain")
    assert not tables(queue.history.get())


# Parents and children


def test_the_counts_of_children_agree_with_their_lists(boss):
    parents, kids = gathering(7)
    kids.offer(1, key="stranger", delay=DAY)
    good, better, bad, _running = kids.poll_many(4)
    assert all([good.ack(), better.ack(), bad.fail(Fail("no"))])
    response = page(boss, parents)
    assert "It waits for the children of “parts”: 3 of 7 ended." in text(response)
    assert list(counts(response)) == ["3 due", "1 running", "2 succeeded", "1 failed"]
    for label, url in counts(response).items():
        assert len(keys(boss.get(url))) == int(label.split()[0])
    question = submit(response, action="cancel")
    assert "descendants are cancelled too" in text(question)
    submit(question)
    assert list(counts(page(boss, parents))) == ["2 succeeded", "1 failed", "4 cancelled"]


def test_children_that_left_no_history_are_counted_without_a_link(boss):
    parents, kids = gathering(3, keep=0)
    assert kids.poll().ack()
    assert kids.drop(kids.messages.first().pKey)
    response = page(boss, parents)
    assert "Ended: 1 succeeded 1 dropped" in text(response)
    assert list(counts(response)) == ["1 due"]


def test_counting_children_stops_early(boss, monkeypatch):
    monkeypatch.setattr(workflows, "COUNT_LIMIT", 3)
    parents, _ = gathering(9)
    assert list(counts(page(boss, parents))) == ["3+ due", "0+ retrying"]
    assert "0 of 9 ended" in text(page(boss, parents))
    assert "Count all" in text(page(boss, parents))
    assert list(counts(page(boss, parents, all=1))) == ["9 due"]


def test_a_child_links_to_its_parent_for_those_who_may_view_it(boss, staff):
    parents, kids = gathering(2)
    assert kids.poll().ack()
    child = page_of(kids.history.get())
    assert f'<a href="{page_of(parents.read("k"))}">k</a>' in boss.get(child).text
    limited = staff("view_archivedmessage")
    assert "Parent A message that you may not view" in text(limited.get(child))
    assert list(counts(page(staff("view_delayedmessage"), parents))) == ["1 due"]
    parents.cancel("k")
    parents.offer(None, key="k")  # the same key, but another run
    assert f'<a href="{page_of(parents.history.get())}">k</a>' in limited.get(child).text
    parents.history.delete()
    assert "Parent No longer stored" in text(boss.get(child))


def test_a_table_of_the_projects_own(boss):
    parents, kids = gathering(3, model=GroupedMessage, group=lambda n: None if n else "secret")
    address = "/ops/testapp/groupedmessage/{}/change/".format
    own = address(parents.read("k").pk)
    response = boss.get(own)
    assert len(keys(boss.get(counts(response)["2 due"]))) == 2
    assert f'<a href="{own}">k</a>' in boss.get(address(kids.messages.last().pk)).text
    response = submit(press(response, "send_event"), event="hello")
    assert items(response)[-1][:3] == ("hello", "event", "not received")
    submit(press(response, "retry_from", "parts"))
    assert (parents.messages.due().count(), kids.messages.count()) == (1, 0)


# Actions


def test_sending_an_event(boss, order, calls):
    form = press(page(boss, order), "send_event")
    assert (form.context["form"]["event"].value(), log()) == ("paid", [])
    response = submit(form, event="paid", payload='{"amount": 20}')
    assert notices(response) == ["The event “paid” was sent."]
    assert log() == [("flows: k", "The event “paid” was sent.")]
    assert LogEntry.objects.get().object_id == str(order.read("k").pk)
    run(order)
    assert calls == ["reserved", {"amount": 20}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("event", ""),
        ("event", "e" * 201),
        ("event", "a\0"),
        ("payload", "{"),
        ("payload", "NaN"),
        ("payload", '"\\ud800"'),
        pytest.param("payload", "[" * 100_000, id="deep"),
    ],
)
def test_a_bad_event_is_refused_at_its_field(boss, order, field, value):
    response = submit(press(page(boss, order), "send_event"), **{"event": "paid", field: value})
    assert list(response.context["form"].errors) == [field]
    assert (order.messages.blocked().count(), log()) == (1, [])


def test_one_event_too_many_is_refused(boss, order, monkeypatch):
    monkeypatch.setattr(events, "MAX_WAITING_EVENTS", 1)
    order.send_event("k", "other")
    assert "which is the limit" in text(submit(press(page(boss, order), "send_event"), event="x"))
    assert log() == []


def test_no_event_goes_to_a_message_that_was_offered_again(boss, order, clock):
    form = press(page(boss, order), "send_event")
    clock.shift(1)
    order.offer("afresh", key="k")
    run(order)
    assert "offered again" in notices(submit(form, event="paid"))[0]
    assert not Step.objects.filter(sort="event").exists()


def test_ending_a_sleep_ends_only_the_one_on_the_page(boss, asleep):
    first, stale = page(boss, asleep), page(boss, asleep)
    assert notices(press(first, "end_sleep", "cool off")) == ["The sleep “cool off” was ended."]
    assert "Deadline" in text(stale)
    assert "Deadline" not in text(page(boss, asleep))
    run(asleep)
    assert "no longer in that sleep" in notices(press(stale, "end_sleep", "cool off"))[0]
    assert (asleep.messages.scheduled().count(), len(log())) == (1, 1)
    press(page(boss, asleep), "end_sleep", "cool off #2")
    run(asleep)
    assert asleep.history.succeeded().count() == 1


def test_run_now_says_that_it_ends_no_sleep(boss, asleep, queue):
    done, caveat = notices(choose(boss.get(MESSAGES), "run_now"))
    assert (done, "This ends no wait" in caveat) == ("1 message is due now.", True)
    run(asleep)
    assert asleep.messages.scheduled().count() == 1
    queue.offer(1, key="plain", delay=DAY)
    assert notices(choose(boss.get(MESSAGES), "run_now", "plain")) == [done]


@pytest.mark.parametrize("days", [0, 2], ids=["live", "finished"])
def test_retrying_from_a_step_asks_first(boss, asleep, calls, clock, days):
    for _ in range(days):
        clock.shift(DAY)
        run(asleep)
    assert asleep.has("k") == (not days)
    question = press(page(boss, asleep), "retry_from", "charge")
    assert "“charge” and all later steps run again" in text(question)
    assert (asleep.messages.due().count(), log()) == (0, [])
    submit(question)
    assert log() == [("flows: k", "The message runs again from “charge”.")]
    assert "Nothing was done" in notices(submit(question))[0]
    run(asleep)
    assert calls == ["reserved", 20, 20]


def test_a_running_message_is_retried_only_if_included(boss, order):
    order.send_event("k", "paid")
    lease = order.poll()
    question = press(page(boss, order), "retry_from", "reserve")
    assert "Their handlers are interrupted" in text(question)
    assert notices(submit(question)) == ["Nothing was done: the message is running."]
    submit(question, force="on")
    assert (lease.ack(), order.messages.due().count()) == (False, 1)


def test_a_finished_message_is_not_retried_over_a_live_one(boss, order):
    order.cancel("k")
    question = press(page(boss, order), "retry_from", "reserve")
    order.offer("afresh", key="k")
    assert "its key is in its queue again" in notices(submit(question))[0]
    assert (order.read("k").workflow, log()) == (None, [])


@pytest.mark.parametrize("action", ["send_event", "end_sleep", "retry_from"])
def test_an_action_needs_a_post_and_the_change_permission(boss, staff, asleep, action):
    address = page_of(asleep.read("k"))
    step = Step.objects.get(sort="sleep").pk
    data = {"action": action, "step": step, "event": "x", "confirmed": 1}
    viewer = staff("view_delayedmessage", "delete_delayedmessage", "change_archivedmessage")
    assert f'value="{action}"' not in viewer.get(address).text
    assert viewer.post(address, data).status_code == 403
    assert boss.get(address, data).status_code == 200
    assert log() == []
    assert staff("change_delayedmessage").post(address, data).status_code == 302
    assert len(log()) == 1


# In a group


@pytest.mark.parametrize("timeout", [None, DAY])
def test_a_waiting_workflow_is_not_said_to_wait_for_its_group_or_a_retry(boss, timeout):
    def handle(message):
        message.receive_event("paid", timeout=timeout)

    queue = start(handle, group="g", groups=Groups(ordered=True))
    queue.offer(None, key="next", group="g")
    run(queue)
    assert "its group" not in text(page(boss, queue))
    assert "It waits behind k" in text(boss.get(page_of(queue.read("next"))))
    assert boss.get(GROUPS).context["retrying"]["rows"] == []


def test_a_workflow_that_fails_as_it_resumes_does_wait_for_a_retry(boss):
    queue = start(lambda m: 1 / m.receive_event("n"), group="g", groups=Groups(ordered=True))
    queue.send_event("k", "n", 0)
    run(queue)
    assert [row["name"] for row in boss.get(GROUPS).context["retrying"]["rows"]] == ["g"]
