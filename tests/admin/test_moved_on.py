"""No page is a dead end when its message has moved on."""

import re
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry

from django_delayqueue import Queue
from django_delayqueue.models import ArchivedMessage
from tests.admin.pages import ARCHIVE, MESSAGES, OWN, choose, kill, notices, page_of, submit, text
from tests.testapp.models import OwnMessage

KEY = "a/b?c&d=é: #1"


def link_to_first(client, url):
    return unescape(re.search(r'field-key"><a href="([^"]*)"', client.get(url).text)[1])


def shown(response):
    return response.context.get("original")


@pytest.mark.parametrize("page", ["change", "history", "edit", "payload"])
def test_a_link_leads_on_to_the_finished_message(boss, queue, page):
    queue.offer(1, key=KEY)
    url = link_to_first(boss, MESSAGES).replace("/change/", f"/{page}/")
    queue.poll().ack(result="sent")
    answer = boss.get(url, follow=True)
    assert shown(answer) == ArchivedMessage.objects.get()
    assert "moved on" in notices(answer)[0]


def test_a_link_to_a_dead_letter_leads_to_its_retry_in_its_own_table(boss):
    queue = Queue("own", model=OwnMessage)
    kill(queue, KEY)
    url = link_to_first(boss, ARCHIVE.replace("/admin/", "/ops/"))
    queue.history.requeue()
    answer = boss.get(url, follow=True)
    assert (shown(answer), answer.wsgi_request.path[: len(OWN)]) == (queue.read(KEY), OWN)


def test_an_older_message_with_the_key_does_not_pass_for_one_that_left_no_history(boss, clock):
    queue = Queue("jobs", keep=0)
    kill(queue, "a")
    clock.shift(1)
    queue.offer(1, key="a")
    url = link_to_first(boss, MESSAGES)
    queue.poll().ack()
    [notice] = notices(boss.get(url, follow=True))
    assert notice.startswith("“jobs: a” is no longer here.")


def test_it_does_not_lead_where_the_user_may_not_go(staff, queue):
    viewer = staff("view_delayedmessage")
    queue.offer(1)
    url = link_to_first(viewer, MESSAGES)
    queue.poll().ack()
    assert viewer.get(url).url == MESSAGES


def test_a_link_under_recent_actions_leads_on_too(boss, queue):
    queue.offer(1, key=KEY, delay=60)
    choose(boss.get(MESSAGES), "run_now")
    url = LogEntry.objects.get().get_admin_url()
    queue.poll().ack()
    assert shown(boss.get(url, follow=True)) == ArchivedMessage.objects.get()


def test_each_button_leads_to_the_message_as_it_is_then(boss, queue, clock):
    queue.offer(1, key="a")
    clock.shift(1)
    page = submit(submit(boss.get(page_of(queue.read("a"))), action="cancel"))
    assert shown(page).outcome == "cancelled"
    clock.shift(1)
    page = submit(page, action="retry")
    assert shown(page) == queue.read("a")
    queue.poll().ack()
    page = submit(page, action="hold")
    assert (shown(page).outcome, notices(page)[0][:8]) == ("succeeded", "Too late")
    clock.shift(1)
    assert shown(submit(submit(page, action="send_again"))) == queue.read("a")
    clock.shift(1)
    discarded = submit(submit(page, action="discard"))
    assert discarded.wsgi_request.path == ARCHIVE


def test_no_button_is_offered_that_could_only_refuse(boss, queue):
    kill(queue, "a")
    queue.offer(1, key="a")
    assert "Run now" not in text(boss.get(page_of(queue.read("a"))))
    assert 'value="retry"' not in boss.get(page_of(ArchivedMessage.objects.get())).text


@pytest.mark.parametrize(
    "odd", [{"of": "a|b"}, {"of": "\0"}, {"key": "\0"}, {"key": "k" * 999}, {"since": "9" * 30}]
)
def test_an_address_that_makes_no_sense_leads_to_the_list(boss, queue, odd):
    for since in (0, "9" * 14):
        query = {"of": "jobs", "key": "a", "since": since} | odd
        assert boss.get(f"{MESSAGES}0/change/", query).url == MESSAGES
