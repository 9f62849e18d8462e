"""A workflow's page: its timeline, its family, and what can be done to it."""

import re
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Backoff, EventTimeout, Fail, Groups, Queue
from django_delayqueue.admin import workflows
from django_delayqueue.models import Step
from django_delayqueue.steps import events, status
from tests.admin.pages import GROUPS, MESSAGES, choose, keys, log, notices, page_of, submit, text
from tests.steps.helpers import Calls, run, under_both_guarantees
from tests.support.reading import analyse, reading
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


def withdraw(response, payload):
    [id] = [i["id"] for i in response.context["timeline"].items if i["result"] == payload]
    assert 'value="withdraw_event"' in response.text
    return submit(response, action="withdraw_event", step=id)


def follow(response, label):
    place = dict(response.context["timeline"].links)[label]
    assert f'?steps={place}#steps">{label}<' in response.text
    return response.client.get(response.request["PATH_INFO"], {"steps": place})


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
        ("paid", "event", "not received", '"twice"'),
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
    queue.send_event("k", "other")
    pages = [page(boss, queue, steps="junk")]
    for label in ("Earlier", "Earlier", "Later", "First", "Later", "Last"):
        pages.append(follow(pages[-1], label))
    first, middle, last = ["n", "n #2", "n #3"], ["n #4", "n #5", "n #6"], ["n #7", "go", "other"]
    shown = [[item[0] for item in items(each)] for each in pages]
    assert shown == [last, middle, first, middle, first, middle, last]
    assert [label for label, _ in pages[2].context["timeline"].links] == ["Later", "Last"]
    assert "It waits for the event “go”" in text(pages[2])


@under_both_guarantees
def test_it_shows_the_step_that_fails_and_its_error(boss, staff, clock, delivery):
    numbers = [4, 0, 0, 0]

    def handle(message):
        return message.step("share", lambda: 8 // numbers.pop())

    queue = start(handle, delivery=delivery, retry=Backoff(2, first=1))
    [(name, _sort, state, error)] = items(page(boss, queue))
    assert (name, state, error[:19]) == ("share", "failed", "ZeroDivisionError: ")
    run(queue, until=10)
    assert "2 attempts ZeroDivisionError" in text(page(boss, queue))
    assert items(page(staff("view_archivedmessage"), queue))[0][3] == "ZeroDivisionError"
    queue.history.requeue()
    run(queue, until=10)
    assert items(page(boss, queue)) == [("share", "step", "done", "2")]
    assert "4 attempts" in text(page(boss, queue))


def test_it_shows_a_steps_own_attempts_and_brings_the_next_forward(boss, calls):
    def ship():
        raise OSError(calls("no van"))

    queue = start(lambda message: message.using(retry=Backoff(first=DAY)).step("ship", ship))
    response = page(boss, queue)
    assert items(response) == [("ship", "step", "retrying", "OSError: no van")]
    assert re.search("“ship” has failed, and waits .* 1 attempt Next attempt: ", text(response))
    assert "Try now" in text(response)
    press(response, "end_sleep", "ship")
    run(queue)
    assert (len(calls), "2 attempts" in text(page(boss, queue))) == (2, True)


def test_it_shows_a_wait_for_any_of_several_events(boss, staff):
    queue = start(lambda message: message.receive_any(["reject", "approve"])[0])
    response = page(boss, queue)
    assert "It waits for any of the events “approve | reject”, with no timeout." in text(response)
    form = press(response, "send_event")
    assert "any of “approve”, “reject”" in text(form)
    submit(form, event="reject", payload='"too dear"')
    assert items(page(boss, queue))[0][2] == "event sent"
    run(queue)
    assert "Received “reject”" in text(page(boss, queue))
    assert items(page(boss, queue))[1] == ("reject", "event", "received", '"too dear"')
    assert "too dear" not in page(staff("view_archivedmessage"), queue).text


def test_an_event_whose_receiver_is_far_away_is_not_said_to_be_unreceived(boss, monkeypatch):
    monkeypatch.setattr(workflows, "PAGE_SIZE", 4)
    monkeypatch.setattr(status, "WAITS_AROUND", 2)
    queue = start(lambda message: [message.receive_event("n") for _ in range(9)])
    for number in range(8):
        queue.send_event("k", "n", number)
    run(queue)
    assert [item[2] for item in items(page(boss, queue))] == ["sent"] * 3 + ["received"]


def test_a_page_of_a_long_workflow_reads_few_rows(boss, order):
    address = {"workflow": order.read("k").workflow, "pKind": order.kind, "pKey": "k", "name": "n"}
    Step.objects.filter(sort="receive").update(position=2000, details={"start": 2000})
    Step.objects.bulk_create(
        Step(
            id=f"{sort}{n}",
            sort=sort,
            occurrence=n,
            position=n,
            startedAt=n,
            finishedAt=n,
            **address,
        )
        for sort in ("step", "receive", "event")
        for n in range(2, 2000)
    )
    analyse(Step)
    for place in ("last", "from-0-0", "before-900-900"):
        read = reading(lambda place=place: page(boss, order, steps=place))
        assert read.rows < 1500, repr(read)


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
    response = page(boss, parents)
    assert list(counts(response)) == ["2 succeeded", "1 failed", "4 cancelled"]
    assert "7 of 7 ended Ended: 2 succeeded 1 failed 4 cancelled with their parent" in text(
        response
    )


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
    assert f'<a href="{page_of(parents.read("k"))}?of=' in boss.get(child).text
    limited = staff("view_archivedmessage")
    assert "Parent A message that you may not view" in text(limited.get(child))
    assert list(counts(page(staff("view_delayedmessage"), parents))) == ["1 due"]
    parents.cancel("k")
    parents.offer(None, key="k")  # the same key, but another run
    assert f'<a href="{page_of(parents.history.get())}?of=' in limited.get(child).text
    parents.history.delete()
    assert "Parent No longer stored" in text(boss.get(child))


def test_a_table_of_the_projects_own(boss):
    parents, kids = gathering(3, model=GroupedMessage, group=lambda n: None if n else "secret")
    address = "/ops/testapp/groupedmessage/{}/change/".format
    own = address(parents.read("k").pk)
    response = boss.get(own)
    assert len(keys(boss.get(counts(response)["2 due"]))) == 2
    assert f'<a href="{own}?of=' in boss.get(address(kids.messages.last().pk)).text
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


@pytest.mark.parametrize("awaited", ["paid", " paid"])
def test_the_name_of_an_event_is_trimmed_unless_it_is_awaited_as_it_is(boss, awaited):
    queue = start(lambda message: message.receive_event(awaited))
    form = press(page(boss, queue), "send_event")
    assert list(submit(form, event=" ").context["form"].errors) == ["event"]
    submit(form, event=" paid")
    run(queue)
    assert queue.history.succeeded().count() == 1


@under_both_guarantees
@pytest.mark.parametrize("attempts", [1, 9], ids=["dead", "retrying"])
def test_an_event_with_a_wrong_payload_is_withdrawn(boss, calls, delivery, attempts, clock):
    def handle(message):
        message.step("reserve", calls, "reserved")
        return message.step("share", divmod, 6, message.receive_event("guests"))

    queue = start(handle, delivery=delivery, retry=Backoff(attempts))
    queue.send_event("k", "guests", "three")
    run(queue)
    question = withdraw(page(boss, queue), '"three"')
    assert ("goes back to that wait" in text(question), log()) == (True, [])
    submit(question)
    assert log() == [("flows: k", "The event “guests” was withdrawn.")]
    assert ("guests", "event", "withdrawn", '"three"') in items(page(boss, queue))
    assert "Nothing was done" in notices(submit(question))[0]

    queue.history.requeue()
    run(queue)
    assert queue.send_event("k", "guests", 3)
    run(queue, until=60)
    assert (queue.result("k").value, calls) == ([2, 0], ["reserved"])
    assert "Withdraw" not in text(page(boss, queue))


def test_withdrawing_an_unreceived_event_leaves_the_others_and_the_sleep(boss, clock):
    def handle(message):
        message.sleep("rest", DAY)
        return [message.receive_event("n") for _ in range(3)]

    queue = start(handle)
    for number in (1, 2, 3):
        queue.send_event("k", "n", number)
    submit(withdraw(page(boss, queue), "1"))
    submit(withdraw(page(boss, queue), "3"))
    assert queue.messages.scheduled().count() == 1
    for number in (4, 5):
        queue.send_event("k", "n", number)
    run(queue, until=DAY)
    assert queue.result("k").value == [2, 4, 5]


def test_withdrawing_interrupts_a_run_that_may_have_read_the_event(boss, order):
    order.send_event("k", "paid", 20)
    lease = order.poll()
    question = withdraw(page(boss, order), "20")
    assert notices(submit(question)) == ["Nothing was done: the message is running."]
    submit(question, force="on")
    assert not lease.ack()
    run(order)
    assert order.messages.blocked().count() == 1


def test_ending_a_sleep_ends_only_the_one_on_the_page(boss, asleep):
    first, stale = page(boss, asleep), page(boss, asleep)
    assert notices(press(first, "end_sleep", "cool off")) == ["The wait at “cool off” was ended."]
    assert "Deadline" in text(stale)
    assert "Deadline" not in text(page(boss, asleep))
    run(asleep)
    assert "no longer in that wait" in notices(press(stale, "end_sleep", "cool off"))[0]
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


@pytest.mark.parametrize("action", ["send_event", "withdraw_event", "end_sleep", "retry_from"])
def test_an_action_needs_a_post_and_the_change_permission(boss, staff, asleep, action):
    address = page_of(asleep.read("k"))
    step = Step.objects.get(sort="event" if action == "withdraw_event" else "sleep").pk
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
    assert "That workflow waits for an event" in text(boss.get(GROUPS))


def test_a_workflow_that_fails_as_it_resumes_does_wait_for_a_retry(boss):
    queue = start(lambda m: 1 / m.receive_event("n"), group="g", groups=Groups(ordered=True))
    queue.send_event("k", "n", 0)
    run(queue)
    assert "k That message has failed once" in text(boss.get(GROUPS))
