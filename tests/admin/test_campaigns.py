"""The Campaigns page, and the lists that it leads to."""

import re
from html import unescape

import pytest

from django_delayqueue import Fail, Queue
from django_delayqueue.admin.reports import campaigns
from django_delayqueue.campaigns.memory import Memory
from django_delayqueue.db.store import Store
from django_delayqueue.models import DelayedMessage
from tests.admin.pages import ARCHIVE, CAMPAIGNS, MESSAGES, keys, notices, page_of, submit, text

NAME = "<b>spring & 50%"


@pytest.fixture
def campaign(queue, clock):
    """One message of it is dead, one is running and two are scheduled. Two are not in it."""
    for key in ("dead", "running"):
        queue.offer(1, key=key)
        clock.shift(1)
    for key in ("a", "b", "other", "unlabelled"):
        queue.offer(1, key=key, delay=3600)
    queue.messages.exclude(pKey="unlabelled").update(campaign=NAME)
    queue.messages.filter(pKey="other").update(campaign=NAME.upper())
    assert queue.poll().fail(Fail("no address"))
    assert queue.poll().key == "running"
    return queue.messages.in_campaign(NAME)


def row_of(client):
    return next(row for row in client.get(CAMPAIGNS).context["rows"] if row["name"] == NAME)


def press(client, action):
    """As a browser would post the row's form, and then any confirmation."""
    page = client.get(CAMPAIGNS)
    [html] = [row for row in page.text.split("<tr>") if "&lt;b&gt;spring" in row]
    assert f'name="action" value="{action}"' in html
    url = unescape(re.search(r'<form method="post" action="([^"]*)"', html)[1])
    data = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', html))
    answer = client.post(url, data | {"action": action}, follow=True)
    return answer if answer.redirect_chain else submit(answer)


def live_keys(rows):
    return sorted(rows.values_list("pKey", flat=True))


def test_each_count_links_to_just_its_messages(boss, campaign):
    page = boss.get(CAMPAIGNS)
    assert f"{NAME}jobs 0 2 1 0 0 0 0 1 0 0" in text(page)
    links = {
        cell["state"]: [part.url for part in cell["number"].parts] for cell in row_of(boss)["cells"]
    }
    listed = {state: sorted(keys(boss.get(*urls))) for state, urls in links.items() if urls}
    assert listed == {"scheduled": ["a", "b"], "running": ["running"], "failed": ["dead"]}


def test_the_buttons_act_on_one_campaign_and_pass_over_the_running(boss, queue, campaign):
    press(boss, "hold")
    assert live_keys(queue.messages.held()) == ["a", "b"]
    press(boss, "unhold")
    assert live_keys(queue.messages.scheduled()) == ["a", "b", "other", "unlabelled"]
    press(boss, "cancel")
    assert live_keys(queue.messages) == ["other", "running", "unlabelled"]
    assert live_keys(queue.history.in_campaign(NAME)) == ["a", "b", "dead"]


def test_a_campaign_with_no_message_left_can_be_taken_off_hold(boss, queue):
    Memory.create(Store.of(queue), NAME).add("a")
    queue.messages.in_campaign(NAME).hold()
    assert row_of(boss)["is_held"]

    assert notices(press(boss, "unhold")) == [f"Later imports will not be held in: {NAME}."]

    assert (row_of(boss)["is_held"], row_of(boss)["forms"]) == (False, [])


def test_a_messages_page_links_to_its_campaign(boss, queue, campaign):
    for row, address in [(campaign.get(pKey="a"), MESSAGES), (queue.history.get(), ARCHIVE)]:
        page = boss.get(page_of(row))
        [url] = re.findall(rf'href="({address}\?campaign=[^"]*)"', page.text)
        assert row.pKey in keys(boss.get(unescape(url)))
        assert "other" not in keys(boss.get(unescape(url)))


def test_staff_see_and_do_only_what_they_may(staff, campaign):
    assert staff("view_delayedmessage").get(CAMPAIGNS).status_code == 403
    assert staff("view_queuestate").get(CAMPAIGNS).context["rows"] == []
    viewer = row_of(staff("view_queuestate", "view_delayedmessage"))
    assert [cell["state"] for cell in viewer["cells"] if cell["is_some"]] == [
        "scheduled",
        "running",
    ]
    assert viewer["forms"] == []
    [form] = row_of(staff("view_queuestate", "change_delayedmessage"))["forms"]
    assert [button.name for button in form["buttons"]] == ["hold"]


def test_remembered_and_suppressed_keys_outlast_the_messages(boss, staff, queue):
    store = Store.of(queue)
    Memory.create(store, "spring").add("abc")
    Memory.create(store, "spring", is_cancel_list=True).add("d")
    Memory.create(store, None, is_cancel_list=True).add("ef")
    queue.messages.in_campaign("spring").hold()

    page = text(boss.get(CAMPAIGNS))

    assert "spring on holdjobs" + " 0" * 10 + " 3 1" in page
    assert "“jobs” suppresses in every campaign: 2" in page
    assert "spring" not in text(staff("view_queuestate").get(CAMPAIGNS))


def test_a_large_table_is_counted_in_part_and_acted_on_whole(boss, queue, campaign, monkeypatch):
    monkeypatch.setattr(campaigns, "NEWEST", 3)
    assert f"{NAME}jobs 0+ 1+ 0+ 0+ 0+ 0+ 0 1 0 0" in text(page := boss.get(CAMPAIGNS))
    assert "Only the newest 3 messages" in text(page)
    assert f"{NAME}jobs 0 2 1 0 0 0 0 1 0 0" in text(boss.get(CAMPAIGNS, {"all": 1}))
    press(boss, "hold")
    assert live_keys(queue.messages.held()) == ["a", "b"]


def test_with_no_campaign_the_page_says_how_to_make_one(boss):
    Queue("jobs").offer(1)
    assert DelayedMessage.objects.get().campaign is None
    assert "No message has a campaign." in text(boss.get(CAMPAIGNS))
