"""An operator's errands, in Chromium, against a real server."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User

from django_delayqueue import Offer
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import MESSAGES, OVERVIEW, kill
from tests.support import tools

pytestmark = [pytest.mark.browser, pytest.mark.once]

POLICY = "default-src 'self'"


def strict_policy(get_response):
    """Middleware under which the browser refuses, and reports, anything inline or from a CDN."""

    def respond(request):
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return respond


@pytest.fixture
def visit(live_server, settings):
    """Logs a user in. Playwright runs an event loop, so the ORM is for before and after."""
    from playwright.sync_api import sync_playwright

    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.strict_policy"]

    @contextmanager
    def logged_in(username, **options):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=tools.chromium())
            page, problems = browser.new_page(base_url=live_server.url, **options), []
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda line: POLICY in line.text and problems.append(line.text))
            page.goto(OVERVIEW)
            page.fill("[name=username]", username)
            page.fill("[name=password]", "password")
            press(page, "Log in")
            yield page
            browser.close()
        assert problems == []

    return logged_in


def press(scope, name, role="button"):
    page = getattr(scope, "page", scope)
    with page.expect_navigation():
        scope.get_by_role(role, name=name, exact=True).click()


def content(page):
    return " ".join(page.inner_text("main").split())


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


def test_a_view_only_user_on_a_phone_is_refused(visit, queue):
    user = User.objects.create_user("viewer", password="password", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    queue.offer({"text": "x" * 300}, key="k" * 200, delay=3600)
    with visit("viewer", viewport={"width": 375, "height": 700}) as page:
        for link in ("1", "k" * 200, None):
            assert page.locator("main [name=action]").count() == 0
            width = page.locator("html").evaluate("html => html.scrollWidth")
            assert width == 375, page.url
            if link:
                press(page, link, "link")
        address, token = page.url.partition("?")[0], page.input_value("main [name^=csrf]")
        refused = page.request.post(address, form={"action": "hold", "csrfmiddlewaretoken": token})
        assert (refused.status, "CSRF" in refused.text()) == (403, False)
        assert page.goto(address.replace("change", "edit")).status == 403
    assert DelayedMessage.objects.scheduled().count() == 1
