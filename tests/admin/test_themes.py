"""Every page, in Chromium: under each well-known theme, and under `default-src 'self'`."""

from urllib.parse import urlsplit

import pytest
from django.urls import resolve

from tests import settings
from tests.admin import themes
from tests.admin.browser import logged_in, press
from tests.admin.pages import APP, MESSAGES, OVERVIEW

pytestmark = [pytest.mark.browser, pytest.mark.once]

PAGES = {
    "queuestate": ["changelist", "groups", "campaigns"],
    "delayedmessage": ["changelist", "add", "change", "edit", "history"],
    "archivedmessage": ["changelist", "errors", "change", "history"],
    "schedulestate": ["changelist"],
    "storedschedule": ["changelist", "add", "change"],
    "workerrecord": ["changelist"],
}


def visit_one_of_each(page):
    """Follow links, so that a new page is tested too. Returns the names of the routes."""
    found, waiting = set(), [f"{APP}/"]
    while waiting:
        assert page.goto(address := waiting.pop()).status == 200, address
        for link in page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)"):
            path = urlsplit(link).path if isinstance(link, str) else ""
            name = resolve(path).url_name if path.startswith(APP) else None
            if name and name not in found and not name.endswith("_payload"):  # a download
                found.add(name)
                waiting.append(link)
    return found


@pytest.mark.parametrize("theme", themes.THEMES)
def test_every_page_opens_and_actions_run(make_project, tmp_path, theme):
    # A database of its own, since a theme may have tables. Themes have inline styles themselves.
    project = make_project(f"sqlite:///{tmp_path}/site.sqlite3")
    policy = ["tests.admin.browser.strict_policy"] if theme == "django" else []
    address = themes.serve(project, theme, MIDDLEWARE=[*settings.MIDDLEWARE, *policy])
    with logged_in(address, "admin") as page:
        names = {f"django_delayqueue_{model}_{name}" for model in PAGES for name in PAGES[model]}
        assert names <= visit_one_of_each(page)

        page.goto(f"{MESSAGES}?queue=newsletters")
        assert "1,000+" in page.inner_text("body")
        page.locator("[name=_selected_action]").first.check()
        page.select_option("[name=action]", "prioritize", force=True)
        with page.expect_navigation():
            page.click("[name=index]")
        page.get_by_label("Priority").fill("9")
        press(page, "Change priority")
        assert "1 message has the new priority." in page.inner_text("body")

        press(page, "later/0", "link")
        press(page, "Hold")
        assert "1 message was put on hold." in page.inner_text("body")

        assert page.goto(f"{OVERVIEW}?queue=newsletters").status == 200
        page.goto(OVERVIEW)
        press(page.get_by_role("row", name="webhooks").first, "Pause")
        assert "“webhooks” is paused." in page.inner_text("body")
