"""An operator's errands, in Chromium, against a real server."""

from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Permission, User

from django_delayqueue import Offer, Queue
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.browser import PHONE, content, cut_off, on_each_database, press
from tests.admin.pages import ARCHIVE, MESSAGES, OVERVIEW, kill, page_of

pytestmark = pytest.mark.browser


@on_each_database
def test_find_inspect_reschedule_retry_and_pause(visit, admin_user, queue):
    kill(queue, "order/1", "no stock")
    week = timedelta(days=7)
    queue.offer_batch(Offer({"order": n}, key=f"order/{n}", delay=week) for n in range(3300, 3420))
    with visit("admin", timezone_id="Asia/Tokyo") as page:
        press(page, "120", "link")
        page.fill("#searchbar", "order=3345")
        press(page, "Search")
        press(page, "order/3345", "link")
        assert '"order": 3345' in content(page)
        assert "GMT+9 (in 7 days)" in content(page)

        press(page, "Reschedule")
        page.get_by_label("Or by").fill("-6d 21h")
        press(page, "Reschedule")
        assert "(in 3 hours)" in content(page)
        assert page.go_back().request.method == "GET"  # and not a question whether to post again
        assert "(in 3 hours)" in content(page)

        page.goto(MESSAGES)
        page.check("#action-toggle")
        page.get_by_text("Select all 120 that match").click()
        page.select_option("[name=action]", label="Change priority")
        with page.expect_navigation():
            page.click("[name=index]")
        page.get_by_label("Priority").fill("9")
        press(page, "Change priority")

        page.goto(OVERVIEW)
        press(page, "Dead letters by error", "link")
        press(page.get_by_role("row", name="no stock"), "Retry")
        press(page, "Retry")
        assert "1 message is back in its queue." in content(page)

        page.goto(OVERVIEW)
        press(page.get_by_role("row", name="jobs"), "Pause")
        assert "jobs paused" in content(page)
    assert queue.read("order/3345").scheduledAt - clock.now() <= timedelta(hours=3)
    assert DelayedMessage.objects.filter(priority=9).count() == 120
    assert (queue.has("order/1"), ArchivedMessage.objects.count()) == (True, 0)
    assert queue.is_paused()


@pytest.mark.once
def test_long_names_can_be_read_in_any_window(visit, admin_user):
    queue, key = Queue("q" * 93, keep=None), "k" * 200
    kill(queue, "d" * 100, "e" * 200, group="g" * 100)
    queue.offer({"text": "x" * 300}, key=key, group="g" * 100)
    queue.poll().fail("e" * 200)
    bare = page_of(queue.read(key))
    with visit("admin", viewport=PHONE) as page:
        page.goto(bare)
        press(page, "Cancel")
        assert cut_off(page) == []
        page.go_back()
        press(page, "Hold")
        for width in (PHONE["width"], 1100):
            page.set_viewport_size(PHONE | {"width": width})
            for url in (ARCHIVE, MESSAGES, bare.replace("change", "history"), bare):
                page.goto(url)
                assert cut_off(page) == [], (width, url)

        # An address with only an id is completed, so a reload finds the message when it has gone.
        form = {"action": "cancel", "confirmed": "1"}
        form["csrfmiddlewaretoken"] = page.input_value("main [name^=csrf]")
        page.request.post(bare, form=form, max_redirects=0)
        page.reload()
        assert "Outcome cancelled" in content(page)


@pytest.mark.once
def test_a_view_only_user_is_refused(visit, queue):
    user = User.objects.create_user("viewer", password="password", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    queue.offer(1, key="a", delay=3600)
    with visit("viewer") as page:
        for link in ("1", "a", None):
            assert page.locator("main [name=action]").count() == 0
            if link:
                press(page, link, "link")
        address, token = page.url.partition("?")[0], page.input_value("main [name^=csrf]")
        refused = page.request.post(address, form={"action": "hold", "csrfmiddlewaretoken": token})
        assert (refused.status, "CSRF" in refused.text()) == (403, False)
        assert page.goto(address.replace("change", "edit")).status == 403
    assert DelayedMessage.objects.scheduled().count() == 1


@pytest.mark.once
def test_forms_send_only_what_was_meant(visit, admin_user, queue):
    exact = '{"amount":12345678901234567.89}'
    with visit("admin", locale="en-US") as page:
        page.goto(f"{MESSAGES}add/?queue=jobs")
        page.get_by_label("Payload:").fill(exact)
        due = page.get_by_label("Due")
        due.press_sequentially("03012041")
        page.get_by_role("button", name="Save").click()
        is_refused = "input => input.validity.badInput && input === document.activeElement"
        assert due.evaluate(is_refused)

        due.fill("2041-03-01T09:00")
        send_twice(page)
        assert "was added" in content(page)
        with page.expect_navigation():
            page.click(".field-key a")
        press(page, "Reschedule")
        assert page.get_by_label("To this time").input_value() == "2041-03-01T09:00"
        page.get_by_label("Or by").fill("1h")
        send_twice(page)
        assert "1 message was rescheduled." in content(page)

        press(page, "Edit", "link")
        press(page, "Save")
        press(page, "Reschedule")
        page.get_by_label("To this time").fill("2001-03-01T09:00")
        press(page, "Reschedule")
        assert "will go out at once" in content(page)
    row = queue.messages.get()
    assert (row.scheduledAt, row.payload) == (datetime(2041, 3, 1, 10, tzinfo=UTC), exact.encode())


def send_twice(page):
    """As a double click does, whose first response the browser drops."""
    with page.expect_navigation():
        page.locator("form.dq-form").evaluate("""form => {
            const body = new URLSearchParams(new FormData(form));
            fetch(location.href, {method: "POST", body, redirect: "manual", keepalive: true});
            form.requestSubmit();
        }""")


@pytest.mark.once
def test_errors_can_be_read_and_filters_reached(visit, admin_user, queue):
    queue.offer_batch(Offer(n, key=f"order/{n}") for n in range(30))
    queue.poll().fail(ConnectionError("The mail server at smtp.example.com refused the connection"))
    with visit("admin", viewport={"width": 1280, "height": 800}) as page:
        page.goto(f"{MESSAGES}?state=retrying")
        error = page.locator(".dq-error")
        assert error.evaluate("line => line.scrollWidth === line.clientWidth")
        assert (
            400 < error.bounding_box()["width"] <= page.locator(".results").bounding_box()["width"]
        )

        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(MESSAGES)
        by_state = page.get_by_text("By state")
        assert by_state.bounding_box()["y"] < page.locator("#result_list").bounding_box()["y"] < 700
        by_state.click()
        press(page, "Retrying", "link")
        assert "By state Retrying" in content(page)
