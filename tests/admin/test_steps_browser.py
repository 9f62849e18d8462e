"""An operator's errand with a workflow, in Chromium at a phone's width."""

import pytest

from django_delayqueue import Backoff, Queue
from tests.admin.browser import PHONE, content, cut_off, on_each_database, press
from tests.admin.pages import page_of
from tests.steps.helpers import run

pytestmark = [pytest.mark.browser, on_each_database]

LONG = "n" * 150


def test_withdraw_a_wrong_event_and_send_the_right_one(visit, admin_user):
    queue, parts = Queue("flows", keep=None), Queue("parts")
    parts.handler(lambda message: None)

    @queue.handler
    def handle(message):
        message.step(LONG, str, LONG * 3)
        message.gather("parts", [parts.child(number) for number in range(6)])
        _, guests = message.receive_any(["guests", LONG])
        return message.using(retry=Backoff(first=3600)).step("share", divmod, 6, guests)

    queue.offer(None, key="k")
    queue.send_event("k", "guests", "three")
    run(queue, parts)
    address = page_of(queue.read("k"))
    with visit("admin", viewport=PHONE) as page:
        page.goto(address)
        for shown in ("6 of 6 ended", "Received “guests”", "1 attempt", "TypeError", "Try now"):
            assert shown in content(page)
        assert cut_off(page) == []

        press(page, "Withdraw")
        assert cut_off(page) == []
        press(page, "Withdraw")
        assert ("withdrawn" in content(page), "TypeError" in content(page)) == (True, False)

        press(page, "Send an event")
        page.get_by_label("Event").fill("guests ")
        page.get_by_label("Payload").fill("3")
        assert cut_off(page) == []
        press(page, "Send an event")
        assert "The event “guests” was sent." in content(page)
    run(queue)
    assert queue.result("k").value == [2, 0]
