import pytest
from django.contrib.auth.models import Permission

from django_delayqueue import Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.admin.pages import (
    ARCHIVE,
    ERRORS,
    MESSAGES,
    OVERVIEW,
    SCHEDULES,
    WORKERS,
    choose,
    kill,
    log,
    page_of,
    submit,
    text,
)

MARKUP = "<i>x</i>'\"%s"


def pages():
    rows = DelayedMessage.objects.first(), ArchivedMessage.objects.first()
    own = [page_of(row, name) for row in rows for name in ("change", "history", "payload")]
    return [OVERVIEW, MESSAGES, ARCHIVE, ERRORS, SCHEDULES, WORKERS, *own]


def changes():
    live, dead = DelayedMessage.objects.first(), ArchivedMessage.objects.first()
    on_live = {"run_now": {}, "reschedule": {"offset": "1h"}, "prioritize": {"priority": 1}}
    on_live |= {"hold": {}, "unhold": {}, "cancel": {}, "delete_selected": {"post": "yes"}}
    on_dead = {"retry": {}, "send_again": {}, "discard": {}}
    for url, row, actions in [(MESSAGES, live, on_live), (ARCHIVE, dead, on_dead)]:
        for action, fields in actions.items():
            data = {"action": action, "confirmed": 1, "index": 0, "_selected_action": row.pk}
            yield url, data | fields
            yield page_of(row), data | fields
        yield page_of(row, "delete"), {"post": "yes"}
    yield page_of(live, "edit"), {"payload": "2"}
    yield f"{MESSAGES}add/", {"queue": "jobs", "payload": "2"}
    yield OVERVIEW, {"action": "pause", "queue": "jobs"}
    yield SCHEDULES, {"action": "run_now", "queue": "jobs", "name": "nightly"}


def snapshot(queue):
    rows = [list(model.objects.values()) for model in (DelayedMessage, ArchivedMessage)]
    return rows, queue.is_paused(), log()


def permissions(start=""):
    ours = Permission.objects.filter(content_type__app_label="django_delayqueue")
    return ours.filter(codename__startswith=start).values_list("codename", flat=True)


@pytest.fixture
def filled(queue):
    kill(queue, "dead")
    queue.offer(1, key="live", delay=60)
    queue.cron("nightly", "0 2 * * *", payload=1)
    return queue


@pytest.mark.usefixtures("filled")
def test_every_page_needs_a_permission(client, staff):
    nobody = staff()
    for url in [*pages(), f"{MESSAGES}add/", page_of(DelayedMessage.objects.get(), "edit")]:
        assert "/admin/login/" in client.get(url).url
        assert nobody.get(url).status_code == 403, url


def test_view_permission_changes_nothing(staff, filled):
    viewer, before = staff(*permissions("view_")), snapshot(filled)
    for url in pages():
        response = viewer.get(url)
        assert response.status_code == 200
        assert b'name="action"' not in response.content
    for url, data in changes():
        assert viewer.post(url, data).status_code == 403, (url, data)
    assert snapshot(filled) == before


def test_a_change_needs_a_post_with_a_token(staff, filled):
    forger, before = staff(*permissions(), enforce_csrf_checks=True), snapshot(filled)
    for url, data in changes():
        assert forger.post(url, data).status_code == 403
        forger.get(url, data)
    assert snapshot(filled) == before


def test_removing_needs_the_delete_permission(staff, filled):
    changer, before = staff(*permissions("change_")), snapshot(filled)
    for url, data in changes():
        if data.get("action") in ("cancel", "discard", "delete_selected"):
            changer.post(url, data)
    assert snapshot(filled) == before


def test_djangos_own_deletion_is_not_there(boss, filled):
    before = snapshot(filled)
    for url, data in changes():
        if "post" in data:
            boss.post(url, data)
    assert snapshot(filled) == before


def test_text_stays_text(boss, clock):
    queue = Queue(MARKUP)
    queue.cron("nightly", "0 2 * * *", payload=1)
    kill(queue, MARKUP, MARKUP, MARKUP)
    queue.offer({MARKUP: MARKUP}, key=MARKUP, headers={MARKUP: MARKUP})
    queue.poll(owner=MARKUP).fail(MARKUP)
    DelayedMessage.objects.all().reschedule()
    queue.poll(owner=MARKUP)
    times = {"startedAt": 0, "heartbeatAt": 0}
    WorkerRecord.objects.create(name=MARKUP, host=MARKUP, pid=1, kinds=[MARKUP], **times)
    question = choose(boss.get(MESSAGES), "hold")
    responses = [boss.get(url) for url in pages() if not url.endswith("payload/")]
    responses += [question, submit(question, force="on"), boss.get(f"{MESSAGES}add/")]
    responses += [boss.get(ARCHIVE, {name: MARKUP}) for name in ("q", "error", "queue", "outcome")]
    responses += [boss.get(page_of(queue.read(MARKUP), "edit")), boss.get("/admin/")]
    for response in responses:
        assert "<i>" not in response.text
        assert "<i>x</i>" in text(response)


@pytest.mark.once
def test_the_app_works_without_the_admin(project):
    project.write("", INSTALLED_APPS=["django_delayqueue"], MIDDLEWARE=[], ROOT_URLCONF=None)
    project.script("""
        import sys
        from django.core.management import call_command
        from django_delayqueue import Queue

        call_command("check")
        Queue("jobs").offer(1)
        record(payload=Queue("jobs").poll().payload, admin="django_delayqueue.admin" in sys.modules)
    """)
    assert project.records() == [{"payload": 1, "admin": False}]
