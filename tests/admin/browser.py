"""Using the pages in Chromium. Playwright runs an event loop: use the ORM before and after."""

from contextlib import contextmanager

import pytest

from tests.admin.pages import OVERVIEW
from tests.support import tools
from tests.support.waiting import TIMEOUT

POLICY = "default-src 'self'"
PHONE = {"width": 375, "height": 700}

on_each_database = pytest.mark.only_on("sqlite", "postgresql", "mysql")
"""For an errand that reads and writes. A test of layout or of a script is marked `once`."""


def strict_policy(get_response):
    """Middleware under which the browser refuses, and reports, anything inline or from a CDN."""

    def respond(request):
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return respond


@contextmanager
def logged_in(address, username, **options):
    """A page on the overview. Any script error, refusal by the policy or missing file fails."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # A theme may link to a web font, and no test leaves this machine.
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        browser = playwright.chromium.launch(executable_path=tools.chromium(), args=[only_here])
        page, problems = browser.new_page(base_url=address, **options), []

        page.set_default_timeout(2 * TIMEOUT * 1000)

        def note(problem):
            problems.append((page.url, problem))

        page.on("pageerror", lambda error: note(error))
        page.on("console", lambda line: POLICY in line.text and note(line.text))
        page.on(
            "response", lambda got: got.status == 404 and "/static/" in got.url and note(got.url)
        )
        page.goto(OVERVIEW)
        page.fill("[name=username]", username)
        page.fill("[name=password]", "password")
        with page.expect_navigation():
            page.press("[name=password]", "Enter")
        yield page
        browser.close()
    assert not problems, problems


def press(scope, name, role="button"):
    page = getattr(scope, "page", scope)
    with page.expect_navigation():
        scope.get_by_role(role, name=name, exact=True).click()


def cut_off(page):
    """The texts in the page's content that reach past the window's edge, or past their own box."""
    return page.locator("main").evaluate("""main => {
        const edge = document.documentElement.clientWidth + 1;
        const isCut = each => each.getBoundingClientRect().right > edge
            || (each.clientWidth > 1 && each.scrollWidth > each.clientWidth + 1);
        return [...main.querySelectorAll("h1, h2, p, li, th, td, a, button, select, .results")]
            .filter(each => each.checkVisibility() && !each.matches(".visually-hidden"))
            .filter(each => each.innerText && isCut(each))
            .map(each => each.innerText.slice(0, 60));
    }""")


def content(page):
    return " ".join(page.inner_text("main").split())
