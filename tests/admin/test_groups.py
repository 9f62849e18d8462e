"""Blocked messages, and the groups that they are in."""

import re
from html import unescape

import pytest
from django.utils.html import strip_tags

from django_delayqueue import Backoff, Fail, Groups, Queue
from django_delayqueue.admin import index_ranges
from django_delayqueue.admin.reports import groups as groups_page
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.testing import drain
from tests.admin.pages import (
    ARCHIVE,
    GROUPS,
    MESSAGES,
    OVERVIEW,
    choose,
    keys,
    kill,
    log,
    notices,
    page_of,
    submit,
    text,
)
from tests.groups.helpers import batch, blocked, offer, run_all
from tests.testapp.models import GroupedMessage

pytestmark = pytest.mark.usefixtures("db", "clock")


def grouped(**options):
    return Queue("jobs", keep=None, retry=Backoff(first=60, jitter=0), groups=Groups(**options))


@pytest.fixture
def stopped():
    """The dead letter a1 has stopped a2 and a3."""
    queue = grouped(ordered=True)
    batch(queue, "a1", "a2", "a3")
    assert queue.poll().fail(Fail("refused"))
    assert queue.poll() is None
    return queue


def link(response, label):
    found = re.findall(r'<a href="([^"]*)"[^>]*>([^<]*)</a>', response.text)
    return unescape(next(url for url, shown in found if unescape(shown) == label))


def act(client, url, action, letter):
    """Press a dead letter's button on the Groups page, and confirm if that is asked for."""
    page = client.post(url, {"action": action, "_selected_action": letter}, follow=True)
    return submit(page) if "form" in page.context else page


def test_a_blocked_message_has_no_due_time(boss, monkeypatch):
    monkeypatch.setattr(index_ranges, "LOOKAHEAD", 2)
    queue = grouped(ordered=True)
    batch(queue, "a1", "a2", "a3", "a4")
    queue.poll()
    offer(queue, "b1", delay=30 * 86400)
    page = boss.get(MESSAGES)
    assert keys(page) == ["a1", "b1", "a2", "a3", "a4"]
    assert "9999" not in text(page) + text(boss.get(page_of(queue.read("a2"))))
    assert "years" not in text(page)
    for query in [{"due": "later"}, {"after": "2031-03-02T00:00"}, {"state": "scheduled"}]:
        assert keys(boss.get(MESSAGES, query)) == ["b1"]
    assert keys(boss.get(MESSAGES, {"state": "blocked"})) == ["a2", "a3", "a4"]
    assert boss.get(MESSAGES, {"state": "running"}).context["cl"].horizon is None


def test_a_blocked_message_is_not_said_to_expire_before_it_does(boss, stopped, clock):
    offer(stopped, "a4", expires=60)
    stopped.poll()
    url = page_of(stopped.read("a4"))
    assert "expires before" not in text(boss.get(url))
    clock.shift(61)
    assert "expires before" in text(boss.get(url))


@pytest.mark.parametrize("name", ["<script>", "100%_", "a/b?c&d#e", "🚚", ' "x" \\ y ', "a\nb"])
def test_a_groups_name_links_to_its_messages(boss, name):
    queue = grouped(ordered=True)
    kill(queue, "other dead", group="other")
    kill(queue, "dead", group=name)
    queue.offer(1, key="live", group=name)
    queue.offer(1, key="other", group=f"{name}2")
    for url, key in [(MESSAGES, "live"), (ARCHIVE, "dead"), (GROUPS, "live")]:
        assert keys(boss.get(link(boss.get(url), name))) == [key]
    page = boss.get(page_of(queue.read("live")))
    assert "<script>" not in page.text
    assert keys(boss.get(link(page, "Finished in this group"))) == ["dead"]


def test_an_action_on_all_of_a_group(boss, stopped):
    offer(stopped, "b1")
    submit(choose(boss.get(MESSAGES, {"q": "group:a"}), "cancel", everything=True))
    assert keys(boss.get(MESSAGES)) == ["b1"]


def test_add_edit_and_send_again_keep_the_group(boss):
    queue = grouped(ordered=True)
    for key in ("a1", "a2"):
        submit(boss.get(f"{MESSAGES}add/"), queue="jobs", key=key, group="a", payload=f'"{key}"')
    running = queue.poll()
    submit(boss.get(page_of(queue.read("a2"), "edit")), payload='"edited"')
    assert (queue.poll(), blocked(queue), queue.read("a2").group) == (None, ["edited"], "a")
    assert "has to wait for its group" in notices(choose(boss.get(MESSAGES), "run_now", "a2"))[0]
    running.ack()
    assert run_all(queue) == ["edited"]
    submit(choose(boss.get(ARCHIVE), "send_again", "a1"))
    assert queue.read("a1").group == "a"


@pytest.mark.parametrize("action", ["hold", "cancel"])
def test_an_action_on_the_front_lets_the_next_one_run(boss, action):
    queue = grouped(ordered=True)
    batch(queue, "a1", "a2")
    submit(boss.get(page_of(queue.read("a1"))), action=action, confirmed=1)
    assert run_all(queue) == ["a2"]


# What a blocked message waits for


def test_it_waits_behind_the_front(boss):
    queue = grouped(ordered=True)
    batch(queue, "a1", "a2")
    url = page_of(queue.read("a2"))
    assert "It waits behind a1 due, which is first" in text(boss.get(url))
    running = queue.poll()
    assert "It waits behind a1 running." in text(boss.get(url))
    running.fail("later")
    assert "It waits behind a1 retrying, which is first" in text(page := boss.get(url))
    assert link(page, "a1").startswith(page_of(queue.read("a1")))


def test_it_waits_for_a_place(boss):
    queue = grouped(concurrency=2)
    batch(queue, "a1", "a2", "a3")
    url = page_of(queue.read("a3"))
    assert "It waits behind a1 due" in text(boss.get(url))
    queue.poll_many(3)
    assert "It waits behind a1 running, a2 running." in text(boss.get(url))
    queue.drop("a1")
    assert queue.poll() is None
    assert "That handler's lease ends on March 1, 2031, 12:0" in text(boss.get(url))


def test_it_waits_for_the_rate(boss, clock):
    queue = grouped(rate="2/h")
    for name in ("a1", "a2", "a3"):
        offer(queue, name)
        run_all(queue)
        clock.shift(600)
    url = page_of(queue.read("a3"))
    assert "rate allows the next start on March 1, 2031, 13:00:" in text(boss.get(url))
    clock.shift(3600)
    assert "Nothing holds its group back now" in text(boss.get(url))


def test_it_waits_for_the_debounce_and_then_is_merged(boss, clock):
    queue = grouped(debounce=60)
    for name in ("a1", "a2"):
        offer(queue, name)
        assert queue.poll() is None
        clock.shift(30)
    url = page_of(queue.read("a1"))
    assert "debounce ends on March 1, 2031, 12:01:30" in text(boss.get(url))
    clock.shift(30)
    assert queue.poll().key == "a2"
    assert "merged it into a2 running" in text(boss.get(url))


def test_it_names_a_dead_letter_only_to_those_who_may_view_it(boss, staff, stopped):
    url = page_of(stopped.read("a3"))
    assert link(boss.get(url), "a1").startswith(page_of(ArchivedMessage.objects.get()))
    assert "discarded: 1 other message." in text(staff("view_delayedmessage").get(url))


@pytest.mark.parametrize(
    ("action", "runs", "kept"),
    [("retry", ["a1", "a2", "a3"], 0), ("skip", ["a2", "a3"], 1), ("discard", ["a2", "a3"], 0)],
)
def test_a_dead_letters_page_lets_its_group_go_on(boss, stopped, action, runs, kept):
    page = boss.get(page_of(ArchivedMessage.objects.get()))
    assert "It stops its group, “a”" in text(page)
    after = submit(page, action=action, confirmed=1)
    assert (run_all(stopped), stopped.history.failed().count()) == (runs, kept)
    assert "It stops" not in text(after)
    assert 'value="skip">Skip</button>' not in after.text


def test_skip_on_a_list_passes_over_what_stops_nothing(boss, stopped):
    kill(stopped, "alone")
    page = submit(choose(boss.get(ARCHIVE), "skip", everything=True))
    assert notices(page)[0] == "1 dead letter no longer stops its group."
    assert "1 message was left alone" in notices(page)[1]
    assert run_all(stopped) == ["a2", "a3"]


# The Groups page


def test_the_groups_page(boss, staff, stopped, clock):
    batch(stopped, "b1", "b2", "b3", "b4")
    stopped.poll().fail("later")
    offer(stopped, "c1")
    stopped.poll()
    clock.shift(20)
    assert "1 stopped group" in text(boss.get(OVERVIEW))
    page = text(boss.get(GROUPS))
    assert re.search(r"Stopped a jobs 2 a1 \S*Fail: refused 20 seconds ago Retry Skip", page)
    assert "Why b jobs 4 b1 That message has failed once, and is retried in 40 seconds." in page
    assert "Messages b jobs 4 a jobs 2 c jobs 1" in page
    viewer = staff("view_queuestate", "view_archivedmessage")
    assert "a1 Fail 20 seconds ago" in text(viewer.get(GROUPS))
    assert "No group is stopped." in text(boss.get(GROUPS, {"queue": "\0"}))


@pytest.mark.parametrize(
    ("wait", "reason"),
    [
        (lambda message: message.sleep("nap", 7200), "That workflow sleeps, and wakes in 2 hours."),
        (lambda message: message.receive_event("paid"), "waits for an event, with no timeout."),
        (lambda message: message.receive_event("paid", timeout=60), "times out in 1 minute."),
        (lambda message: message.gather("parts", [Queue("parts").child(1)]), "for its children."),
        (
            lambda message: message.using(retry=Backoff(first=600)).step("parse", int, "?"),
            "A step of that workflow has failed, and is retried in",
        ),
    ],
    ids=["sleep", "event", "timeout", "children", "attempt"],
)
def test_a_group_behind_a_workflow_says_why(boss, monkeypatch, wait, reason):
    monkeypatch.setattr(groups_page, "COUNT_LIMIT", 1)
    queue = grouped(ordered=True)
    queue.handler(wait)
    queue.offer(0, delay=30)  # which is all that the look ahead sees
    batch(queue, "a1", "a2")
    drain(queue)

    assert reason in text(boss.get(GROUPS))
    assert reason in text(boss.get(GROUPS, {"all": 1}))
    assert reason in text(boss.get(page_of(queue.read("a2"))))


def test_the_page_says_what_it_has_left_out(boss, monkeypatch):
    for name in ("SHOWN", "COUNT_LIMIT", "SAMPLE"):
        monkeypatch.setattr(groups_page, name, 2)
    queue = grouped(ordered=True)
    for name in "cba":
        kill(queue, f"{name}1", group=name)
    batch(queue, "c2", "c3", "c4", "d1", "e1", "f1")
    for message in queue.poll_many(9):
        message.fail("later")
    page, exact = boss.get(GROUPS), boss.get(GROUPS, {"all": 1})
    rows = page.context["stopped"]["rows"]
    assert [(row["name"], strip_tags(row["size"])) for row in rows] == [("c", "2+"), ("b", "0")]
    for note in ("Of 2+ stopped groups", "the first 2 future and blocked", "picked from a sample"):
        assert note in text(page)
        assert note not in text(exact)
    for note in ("Of 3 stopped groups", "1 more group, with", "Messages c jobs 3"):
        assert note in text(exact)


@pytest.mark.parametrize(("action", "runs"), [("retry", ["a1", "a2", "a3"]), ("skip", ["a3"])])
def test_a_button_acts_on_every_dead_letter_of_its_group(boss, action, runs):
    queue = Queue("jobs", groups=Groups(ordered=True), delivery="at-most-once")

    @queue.handler(batch=2)
    def refuse(messages):
        raise Fail("no")

    batch(queue, "a1", "a2", "a3", "b1")
    drain(queue, raise_errors=False)
    assert "a1 and 1 more" in text(boss.get(GROUPS))
    letter = ArchivedMessage.objects.get(pKey="a1").pk
    page = act(boss, GROUPS, action, letter)
    assert [row["name"] for row in page.context["stopped"]["rows"]] == ["b"]
    assert "no longer stops its group" in notices(act(boss, GROUPS, action, letter))[0]
    assert run_all(queue) == runs
    assert sorted(subject for subject, _ in log()) == ["jobs: a1", "jobs: a2"]


def test_a_retry_that_cannot_be_done_says_why(boss, stopped):
    offer(stopped, "a1", group="b")
    letter = ArchivedMessage.objects.get()
    assert notices(act(boss, GROUPS, "retry", letter.pk))[-1] == (
        "“a1” cannot be retried, because its queue has that key again. "
        "The group “a” is still stopped. Skip lets it go on."
    )
    assert run_all(stopped) == ["a1"]
    assert "that key has been offered again since" in text(boss.get(page_of(letter)))


def test_bad_requests_change_nothing(boss, stopped):
    letter = ArchivedMessage.objects.get().pk
    assert notices(act(boss, GROUPS, "discard", letter)) == ["There is no such action."]
    for wrong in ("", "x", "\0", "9" * 30, f"{letter}-in-nowhere"):
        assert "Nothing was done" in notices(act(boss, GROUPS, "skip", wrong))[0]
    assert stopped.history.stopping().count() == 1


def test_the_page_shows_and_does_only_what_is_permitted(staff, stopped):
    data = {"action": "retry", "_selected_action": ArchivedMessage.objects.get().pk}
    pauser = staff("change_queuestate")
    assert "jobs" not in text(pauser.get(GROUPS)).partition("Paused, or with limits")[0]
    assert pauser.post(GROUPS, data).status_code == 403
    staff("view_queuestate", "change_archivedmessage").post(GROUPS, data)
    assert stopped.has("a1")


# Other tables and databases


def test_a_table_of_the_projects_own(boss):
    queue = Queue("jobs", model=GroupedMessage, groups=Groups(ordered=True))
    kill(queue, "a1", group="a")
    offer(queue, "a2")
    queue.offer("hidden", group="secret", delay=60)
    url = GROUPS.replace("/admin/", "/ops/")
    page = boss.get(url)
    assert "secret" not in text(page)
    listed = boss.get(link(page, "a"))
    assert "Its group is stopped" in text(boss.get(link(listed, "a2")))
    assert "a jobs 1 a1" in text(boss.get(GROUPS))  # a site that lacks the table's admin
    act(boss, url, "retry", ArchivedMessage.objects.get().pk)
    assert queue.poll().key == "a1"


@pytest.mark.django_db(databases=["default", "other"])
def test_a_group_in_another_database(boss):
    queue = Queue("far", using="other", groups=Groups(ordered=True))
    kill(queue, "a1", group="a")
    offer(queue, "a2")
    page = boss.get(GROUPS)
    assert keys(boss.get(link(page, "a"))) == ["a2"]
    submit(page, action="retry")
    assert queue.poll().key == "a1"
