"""The report pages in Chromium, under a policy that refuses inline styles and scripts."""

import re

import pytest

from django_delayqueue import Groups, Queue
from django_delayqueue.admin import reports
from tests.admin.browser import PHONE, content, cut_off, on_each_database, press
from tests.admin.pages import CAMPAIGNS, ERRORS, GROUPS, MESSAGES, OVERVIEW, WORKERS, kill
from tests.admin.test_overview import declare
from tests.admin.test_reports import start_worker

pytestmark = pytest.mark.browser

LONG = "n" * 95  # the longest that there can be
PAGES = [OVERVIEW, f"{OVERVIEW}?queue={LONG}", WORKERS, GROUPS, ERRORS, CAMPAIGNS]


@pytest.fixture
def trouble(db):
    groups = Groups(ordered=True)
    queue = declare(LONG, groups=groups, backlog=1200, succeeded=1000, failed=500, growth=300)
    kill(queue, "k" * 100, "x" * 200, group="g" * 100)
    queue.offer(1, delay=7200)
    queue.offer(1, key="r" * 100)
    assert queue.poll(owner="w" * 60, lease=300)
    queue.offer(1, group="g" * 100)
    queue.offer(1, key="held", delay=60)
    queue.messages.filter(pKey="held").hold()
    queue.messages.update(campaign="c" * 100)
    start_worker("w" * 60, queue.kind)
    return queue


@pytest.mark.once
def test_no_page_has_an_inline_style_or_script(admin_client, trouble):
    for url in PAGES:
        body = admin_client.get(url).text.partition('id="content-main"')[2]
        assert LONG in body
        assert not re.search(r"<style|<script(?! src=)| style=| on[a-z]+=", body), url


@pytest.mark.once
def test_nothing_is_cut_off_at_any_width(visit, admin_user, trouble):
    with visit("admin", color_scheme="dark") as page:
        for url in PAGES:
            page.goto(url)
            for width in (375, 800, 1100, 1280, 1400):
                page.set_viewport_size({"width": width, "height": 800})
                assert cut_off(page) == [], (url, width)


@on_each_database
def test_from_the_overview_to_a_stopped_group_on_a_phone(visit, admin_user, trouble):
    with visit("admin", viewport=PHONE) as page:
        assert "1 dead letter" in content(page)
        name, button = page.get_by_role("link", name=LONG), page.get_by_role("button", name="Pause")
        assert abs(name.bounding_box()["y"] - button.bounding_box()["y"]) < 20
        press(page, "Pause")
        press(page, LONG, "link")
        assert "No message starts until" in content(page)
        with page.expect_navigation():
            page.locator(".dq-chart a").click()
        assert "1 message" in content(page)

        page.goto(OVERVIEW)
        press(page, "1 stopped group", "link")
        assert cut_off(page) == []
        press(page, "Retry")
        assert "No group is stopped." in content(page)
    assert (trouble.is_paused(), trouble.has("k" * 100)) == (True, True)


@pytest.mark.once
def test_a_range_replaces_the_preset(visit, admin_user, queue):
    queue.offer(1, key="soon", delay=60)
    with visit("admin") as page:
        page.goto(f"{MESSAGES}?due=later")
        page.get_by_label("From").fill("2020-01-01T00:00")
        press(page, "Filter")
        assert ("due=" in page.url, "soon" in content(page)) == (False, True)


@pytest.mark.once
def test_refreshing(visit, admin_user):
    from playwright.sync_api import expect

    Queue("jobs")
    with visit("admin") as page:
        fetched = []
        page.on(
            "request", lambda r: reports.REFRESH_HEADER.lower() in r.headers and fetched.append(r)
        )
        page.clock.install()
        page.clock.pause_at("2040-01-01")
        page.goto(OVERVIEW)
        row, box = page.get_by_role("row", name="jobs"), page.get_by_label("Refresh every")

        def wait():
            page.clock.run_for(1000 * reports.REFRESH_SECONDS)

        def elsewhere(action):
            token = page.input_value("main [name^=csrf]")
            form = {"action": action, "queue": "jobs", "csrfmiddlewaretoken": token}
            assert page.request.post(OVERVIEW, form=form).ok

        # What is typed outside the figures stays, and what is typed among them holds them still.
        page.fill("#nav-filter", "half a wo")
        elsewhere("pause")
        wait()
        expect(row).to_contain_text("paused")
        assert (page.input_value("#nav-filter"), len(fetched)) == ("half a wo", 1)
        row.evaluate("row => row.cells[0].append(document.createElement('textarea'))")
        row.locator("textarea").fill("a project's own field")
        page.focus("#nav-filter")
        elsewhere("resume")
        wait()
        expect(page.get_by_text("Waits while you work")).to_be_visible()
        row.locator("textarea").fill("")
        page.focus("#nav-filter")

        # No other queue's button can slide under the pointer.
        row.get_by_role("button").hover()
        wait()
        page.mouse.move(0, 0)
        assert len(fetched) == 1
        wait()
        expect(row).to_contain_text("polled")
        expect(row).not_to_contain_text("paused")

        # Off is remembered, and a button that a refresh has drawn works.
        box.uncheck()
        press(row, "Pause")
        expect(row).to_contain_text("paused")
        wait()
        assert (box.is_checked(), len(fetched)) == (False, 2)

        # Old figures are not passed off as new when the session has ended.
        page.context.clear_cookies()
        box.check()
        expect(page.get_by_text("Could not refresh")).to_be_visible()
        expect(row).to_contain_text("paused")
