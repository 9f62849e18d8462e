"""Pausing and limiting a queue on its page, and a group on the Groups page."""

import pytest
from django.contrib.admin.models import LogEntry

from django_delayqueue import Groups, Queue
from tests.admin.browser import PHONE, cut_off, press
from tests.admin.pages import GROUPS, OVERVIEW, log, notices, page_of, text


@pytest.fixture
def queue(db):
    return Queue("jobs", concurrency=9, groups=Groups(concurrency=2))


def post(client, url, **fields):
    return client.post(url, {"queue": "jobs", **fields}, follow=True)


def test_a_queues_limits_are_shown_overridden_and_logged(boss, queue):
    url = f"{OVERVIEW}?queue=jobs"
    assert "Limit Declared Override Concurrency 9" in text(boss.get(url))

    page = post(boss, url, action="limits", concurrency="3", rate="")
    assert 'name="concurrency" value="3"' in page.text
    assert log() == [("jobs", "“jobs” has new limits: concurrency 9 → 3.")]
    assert LogEntry.objects.get().user.username == "admin"

    queue.set_limits(rate="5/s")  # which this page has not seen, and so leaves alone
    post(boss, url, action="limits", concurrency="", shown_concurrency="3", rate="")
    assert queue.limits() == (9, "5/s")

    assert "Paused until 2031-03-01" in text(post(boss, url, action="pause", duration="10m"))
    assert queue.is_paused()


@pytest.mark.parametrize("group", [None, "a"])
def test_an_older_page_cannot_replace_a_colleagues_limit(boss, queue, group):
    url, where = (GROUPS, {"group": group}) if group else (OVERVIEW, {})
    queue.set_limits(concurrency=1, **where)
    page = post(boss, url, action="limits", concurrency="5", rate="9/s", **where)
    assert notices(page) == [
        "Nothing was done: The concurrency has been changed to 1 since this page was opened."
    ]
    assert (queue.limits(**where), log()) == ((1, None), [])

    post(boss, url, action="limits", concurrency="5", shown_concurrency="1", **where)
    assert queue.limits(**where) == (5, None)


def test_a_group_is_paused_limited_listed_and_resumed(boss, queue):
    group, url = "<b>{}%s", f"{GROUPS}?queue=jobs&group=<b>{{}}%25s"
    queue.offer(1, key="k", group=group)
    assert "Limit Declared Override Concurrency 2" in text(boss.get(url))

    post(boss, url, action="pause", group=group, duration="")
    post(boss, url, action="limits", group=group, concurrency="7")
    listed = boss.get(GROUPS)
    assert f"{group} jobs Paused until it is resumed. 7 (declared: 2)" in text(listed)
    assert "<b>{}" not in listed.text
    assert queue.poll() is None
    assert "Its group is paused." in text(boss.get(page_of(queue.read("k"))))

    post(boss, url, action="resume", group=group)
    assert queue.poll()
    assert log()[-1] == ("jobs", f"The group “{group}” of “jobs” was resumed.")


@pytest.mark.parametrize(
    "fields",
    [
        {"action": "limits", "concurrency": "many"},
        {"action": "limits", "concurrency": "0"},
        {"action": "limits", "concurrency": "2", "rate": "fast"},
        {"action": "pause", "duration": "soon"},
        {"action": "pause", "duration": "-1h"},
        {"action": "pause", "group": ""},
    ],
    ids=str,
)
def test_bad_input_changes_nothing(boss, queue, fields):
    [notice] = notices(post(boss, OVERVIEW, **fields))
    assert notice.startswith("Nothing was done")
    assert (queue.limits(), queue.is_paused(), log()) == ((9, None), False, [])


def test_a_viewer_sees_a_queues_limits_and_steers_nothing(staff, queue):
    viewer = staff("view_queuestate")
    queue.set_limits(concurrency=3)
    queue.pause("a private tenant")
    assert "Concurrency 9 3" in text(viewer.get(f"{OVERVIEW}?queue=jobs"))
    assert "private" not in text(viewer.get(GROUPS))
    for url in (OVERVIEW, GROUPS):
        assert post(viewer, url, action="resume", group="a private tenant").status_code == 403


@pytest.mark.browser
@pytest.mark.once
def test_steering_a_group_and_a_queue_on_a_phone(transactional_db, admin_user, visit):
    queue = Queue("jobs", groups=Groups(concurrency=2))
    with visit("admin", viewport=PHONE) as page:
        page.goto(GROUPS)
        page.get_by_label("Group", exact=True).fill("tenant/7")
        press(page, "Pause or limit…")
        page.get_by_label("Pause for").fill("2h")
        press(page, "Pause")
        page.get_by_role("textbox", name="Concurrency").fill("1000")
        press(page, "Set limits")
        assert cut_off(page) == []

        page.goto(f"{OVERVIEW}?queue=jobs")
        page.get_by_role("textbox", name="Rate").fill("5/s")
        press(page, "Set limits")
        assert cut_off(page) == []
    assert queue.is_paused("tenant/7")
    assert (queue.limits("tenant/7"), queue.limits()) == ((1000, None), (None, "5/s"))
