"""Adding, editing, pausing and running stored schedules in the admin."""

from datetime import timedelta

import pytest
from django.utils.timezone import localtime

from django_delayqueue import Fail, Queue, Text, cron
from django_delayqueue.admin import display
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.models import (
    DelayedMessage,
    ScheduleState,
    StoredSchedule,
    WorkerRecord,
)
from tests.admin.browser import PHONE, content, cut_off, on_each_database, press
from tests.admin.pages import APP, SCHEDULES, log, notices, submit, text
from tests.support.reading import analyse, multiply, reading, start_afresh
from tests.task_backend import samples
from tests.task_backend.framework import backend

STORED = f"{APP}/storedschedule/"
ADD = f"{STORED}add/"
FORM = {"name": "weekly", "queue": "jobs", "cron": "0 8 * * 1", "enabled": "on"}
FORM |= {"missed": "latest", "overlap": "allow"}

schedules = StoredSchedule.objects


def create(name="weekly", **fields):
    return schedules.create(name=name, **{"queue": "jobs", "cron": "0 8 * * 1", **fields})


def page_of(schedule, name="change"):
    return f"{STORED}{schedule.pk}/{name}/"


def errors(response):
    return response.context["adminform"].form.errors


def test_a_double_click_adds_one_and_runs_it_once(boss, queue):
    page = boss.get(ADD)
    for _ in range(2):
        assert "was added" in notices(submit(page, **FORM, payload='{"user": 7}'))[0]
    schedule = schedules.get()
    page = boss.get(page_of(schedule))
    token = {"csrfmiddlewaretoken": str(page.context["csrf_token"])}
    for _ in range(2):
        boss.post(page_of(schedule, "act"), {"action": "run_now", **token})
    assert [message.payload for message in queue.poll_many(5)] == [{"user": 7}]
    assert [note for _, note in log()][1:] == ["Run now."]


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "at", "complaint"),
    [
        ({"cron": "0 25 * * *"}, "cron", "Bad hour"),
        ({"cron": "", "every": "soon"}, "every", "a length of time"),
        ({"cron": "", "every": "-5m"}, "every", "above zero"),
        ({"tz": "Mars/Base"}, "tz", "unknown"),
        ({"starts_at_0": "2031-05-01"}, "starts_at", "valid time"),
        ({"queue": "jobz"}, "queue", "not declared"),
        ({"queue": "texts", "payload": "7"}, "payload", "must be str"),
        ({"payload": "{user: 7}"}, "payload", "valid JSON"),
        ({"payload": "[" * 600 + "]" * 600}, "payload", "too deep"),
        ({"payload": "[" * 5000}, "payload", "valid JSON"),
        ({"payload": '"\\ud800"'}, "payload", "surrogate"),
        ({"payload": "12345678901234567.89"}, "payload", "would be rounded"),
        ({"name": "taken"}, "name", "already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_shown_at_its_field(boss, queue, fields, at, complaint):
    Queue("texts", serializer=Text())
    create("taken")
    found = errors(submit(boss.get(ADD), **FORM | fields))
    assert complaint in found[at][0]
    assert list(found) == [at]
    assert schedules.count() == 1


def test_saving_a_page_changes_nothing_else_and_undoes_no_pause(boss, queue):
    payload = {"z": 2**70, "a": [1e20, 0.1, "é"]}
    schedule = create(cron="", every=timedelta(hours=25, seconds=1.5), payload=payload)
    page = boss.get(page_of(schedule))
    form = page.context["adminform"].form
    shown = {field.name: field.value() for field in form if field.value() is not None}
    cron.pause(queue, "weekly")
    submit(page, **shown | {"payload": shown["payload"].replace("\n", "\r\n")})
    saved = schedules.get()
    assert (repr(saved.payload), saved.every, saved.enabled) == (
        repr(payload),
        schedule.every,
        False,
    )
    assert log() == [("jobs: weekly", "[]")]


def test_a_new_priority_keeps_the_missed_ticks(boss, clock, queue):
    start = (queue_clock.now() - timedelta(days=1)).replace(microsecond=123456)
    schedule = create(starts_at=start, ends_at=start + timedelta(days=99), missed="all")
    clock.shift(10 * 24 * 3600)
    times = {}
    for name in ("starts_at", "ends_at"):
        shown = localtime(getattr(schedule, name))
        times |= {f"{name}_0": f"{shown:%Y-%m-%d}", f"{name}_1": f"{shown:%H:%M:%S}"}
    submit(boss.get(page_of(schedule)), **FORM | times | {"missed": "all", "priority": "7"})
    saved = schedules.get()
    assert (saved.priority, saved.starts_at, saved.next_run_at) == (7, start, schedule.next_run_at)


def test_a_schedule_links_to_its_own_messages_only(boss, clock, queue):
    queue.cron("weekly/7", "0 8 * * 1")
    weekly, _ = create(), create("weekly/7/x")
    cron.refresh()
    clock.shift(2 * 24 * 3600)
    cron.offer_stored()
    cron.run_now(queue, "weekly")

    def names(url):
        return [row.pKey.rsplit("/", 2)[0] for row in boss.get(url).context["cl"].result_list]

    assert names(boss.get(page_of(weekly)).context["messages_url"]) == ["weekly"] * 2
    assert names(boss.get(SCHEDULES).context["rows"][0]["url"]) == ["weekly/7"] * 5


def test_the_filters_agree_with_the_badges(boss, queue):
    create("fine"), create("clash"), create("orphan", queue="gone"), create("texts", queue="texts")
    create("paused", queue="gone", enabled=False)
    queue.every("clash", 600)
    Queue("texts", serializer=Text())

    def listed(status):
        return [row.name for row in boss.get(STORED, {"status": status}).context["cl"].result_list]

    assert (listed("active"), listed("failing")) == (["clash", "fine"], ["orphan", "texts"])
    assert "clash active no worker The code declares a schedule" in text(boss.get(STORED))


def test_a_schedule_that_is_not_there_is_explained(boss, queue):
    schedule = create()
    for pk in ("x", "9" * 30):
        answer = submit(boss.get(STORED), action="pause", index=0, _selected_action=pk)
        assert notices(answer) == ["There is no such schedule."]
    url = page_of(schedule, "act")
    schedule.delete()
    assert "has been deleted" in notices(boss.post(url, {"action": "pause"}, follow=True))[0]


def test_only_registered_tasks_can_be_chosen(boss, settings):
    settings.TASKS = {"default": backend()}
    page, form = boss.get(ADD), FORM | {"queue": "", "payload": '{"args": [2]}'}
    assert f'<option value="{samples.add.module_path}">' in page.text
    assert list(errors(submit(page, **form, task="os.system"))) == ["task"]
    assert "default tests.task_backend.samples.add" in text(
        submit(page, **form, task=samples.add.module_path)
    )


def test_the_list_follows_a_new_time_zone_before_any_worker_has(boss, queue, settings):
    schedule = create()
    settings.TIME_ZONE = "Asia/Tokyo"
    assert schedule.next_runs(1) != [schedule.next_run_at]
    assert display.when(schedule.next_runs(1)[0]) in boss.get(STORED).text


def test_the_list_shows_each_status_and_acts_on_many(boss, clock, queue):
    queue.handler(print)
    create("active"), create("paused", enabled=False), create("<b>orphan", queue="gone")
    create("ended", ends_at=queue_clock.now())
    listed = text(boss.get(STORED))
    for row in ("active active no worker", "paused paused jobs", "ended ended jobs"):
        assert row in listed
    assert "<b>orphan invalid The queue “gone” is not declared." in listed
    found = boss.get(STORED, {"status": "ended"}).context["cl"].result_list
    assert [row.name for row in found] == ["ended"]
    for nonsense in ({"status": "odd"}, {"queue": "\0"}, {"db": "none"}, {"every": "x"}):
        assert boss.get(STORED, nonsense).url.endswith("?e=1")

    everything = {"_selected_action": 0, "select_across": 1}
    page = boss.get(STORED, {"queue": "jobs"})
    question = submit(page, action="run_now", index=0, **everything)
    assert "Each of these 3 schedules" in text(question)
    assert not DelayedMessage.objects.exists()
    unnamed = create("added since")
    submit(question)
    assert DelayedMessage.objects.count() == 3
    unnamed.delete()
    assert notices(submit(page, action="pause", index=0, **everything)) == [
        "2 schedules were paused."
    ]
    assert schedules.get(enabled=True).queue == "gone"


@pytest.mark.parametrize("url", [STORED, SCHEDULES])
def test_a_schedule_is_healthy_only_while_a_worker_keeps_up_with_it(boss, clock, queue, url):
    queue.handler(print)
    queue.every("declared", 600)
    cron.refresh()
    create(cron="*/10 * * * *")
    assert "no worker" in text(boss.get(url))
    now = queue_clock.now()
    WorkerRecord.objects.create(name="w", pid=1, kinds=[queue.kind], startedAt=now, heartbeatAt=now)
    assert "no worker" not in text(boss.get(url))
    clock.shift(700)  # it is alive, but was started with --no-cron
    WorkerRecord.objects.update(heartbeatAt=queue_clock.now())
    assert "no worker" in text(boss.get(url))


@pytest.mark.once
def test_each_page_and_button_needs_its_permission(staff, queue):
    schedule = create(payload="<i>")
    viewer, stranger = staff("view_storedschedule", "view_payloads"), staff("change_schedulestate")
    shown = text(viewer.get(page_of(schedule)))
    assert '"<i>"' in shown
    assert "Run now" not in shown
    for client in (viewer, stranger):
        assert client.post(page_of(schedule, "act"), {"action": "run_now"}).status_code == 403
        client.post(STORED, {"action": "pause", "index": 0, "_selected_action": schedule.pk})
        assert client.get(ADD).status_code == 403
    assert stranger.get(f"{STORED}next-runs/").status_code == 403
    stranger.post(SCHEDULES, {"action": "pause", "queue": "jobs", "name": "weekly"})
    assert (schedules.get().enabled, DelayedMessage.objects.count()) == (True, 0)


@pytest.mark.once
@pytest.mark.django_db(databases=["default", "other"])
def test_a_queue_in_another_database_has_a_list_of_its_own(boss):
    Queue("jobs", using="other")
    behind_the_list = "?_changelist_filters=db%3Dother"
    assert "weekly" in text(submit(boss.get(ADD + behind_the_list), **FORM))
    schedule = schedules.using("other").get()
    paused = boss.post(page_of(schedule, "act") + behind_the_list, {"action": "pause"}, follow=True)
    assert "Status: paused" in text(paused)


def test_an_older_tab_cannot_undo_an_edit(boss, queue):
    schedule = create()
    older = boss.get(page_of(schedule))
    submit(boss.get(page_of(schedule)), **FORM | {"cron": "0 9 * * 1"})

    for _ in range(2):
        older = submit(older, **FORM, payload='"typed"')
        assert "has changed since this form was opened" in errors(older)["__all__"][0]
        assert older.context["adminform"].form["payload"].value() == '"typed"'
    assert schedules.values_list("cron", "payload").get() == ("0 9 * * 1", None)


@pytest.mark.parametrize("from_list", [False, True])
@pytest.mark.parametrize("cancels", [False, True])
def test_deleting_counts_the_waiting_ticks_and_can_cancel_them(
    boss, clock, queue, from_list, cancels
):
    schedule, _ = create(cron="@hourly", missed="all"), create("weekly/7", cron="@hourly")
    clock.shift(3 * 3600)
    cron.offer_stored()
    cron.run_now(queue, "weekly")
    running = queue.poll()

    if from_list:
        chosen = {"action": "delete_selected", "index": 0, "_selected_action": schedule.pk}
        question = submit(boss.get(STORED), **chosen)
    else:
        question = boss.get(page_of(schedule, "delete"))
    assert "3 messages are waiting, and will still run" in text(question)
    said = notices(submit(question, **{"cancel_waiting": "on"} if cancels else {}))

    assert schedules.get().name == "weekly/7"
    assert ("3 messages were cancelled" if cancels else "3 messages are waiting") in " ".join(said)
    assert (queue.messages.count(), queue.history.count()) == ((2, 3) if cancels else (5, 0))
    assert running.ack()


@pytest.mark.once
def test_cancelling_its_ticks_needs_the_permission_to_cancel_messages(staff, queue):
    schedule = create()
    client = staff("delete_storedschedule", "view_storedschedule", "change_delayedmessage")
    cron.run_now(queue, "weekly")
    question = client.get(page_of(schedule, "delete"))
    assert "1 message is waiting" in text(question)
    assert "cancel_waiting" not in question.text
    submit(question, cancel_waiting="on")
    assert (schedules.count(), queue.messages.count()) == (0, 1)


@pytest.mark.parametrize("url", [STORED, SCHEDULES])
def test_the_last_run_is_one_that_happened(boss, clock, queue, url):
    if url == STORED:
        create(cron="", every=15, overlap="skip")
    else:
        queue.every("weekly", 15, overlap="skip")

    def after(seconds):
        clock.shift(seconds)
        cron.refresh(), cron.offer_stored()
        return text(boss.get(url))

    assert "every 15s in 15 seconds \N{EN DASH}" in after(0)
    assert "every 15s in 15 seconds \N{EN DASH}" in after(15)
    assert "1 tick skipped, now" in after(15)
    queue.poll().fail(Fail("no"))
    assert "15 seconds ago failed 1 tick skipped" in after(15)
    queue.poll().ack()
    assert "now succeeded" in after(0)


@pytest.mark.once
def test_a_payload_and_its_errors_need_their_own_permission(staff, queue):
    schedule = create(payload="SECRET")
    schedules.model._base_manager.update(error="ValueError: SECRET")
    queue.every("declared", 60, payload=lambda at: int("SECRET"))
    with pytest.raises(ValueError, match="SECRET"):
        cron.refresh()
    client = staff("change_storedschedule", "change_schedulestate")

    pages = [client.get(url) for url in (STORED, page_of(schedule), SCHEDULES)]
    pages.append(submit(pages[-1], action="run_now"))
    assert ["SECRET" in page.text for page in pages] == [False] * 4
    assert "every 1m. ValueError" in text(pages[2])
    submit(pages[1], **FORM | {"cron": "@daily", "queue": "elsewhere"})
    assert schedules.values_list("cron", "queue", "payload").get() == ("@daily", "jobs", "SECRET")


def test_the_pages_read_neither_every_schedule_nor_a_backlog(boss, clock, queue):
    start_afresh()
    queue.every("declared", 60)
    cron.refresh()
    schedule = create("a")
    cron.run_now(queue, "a")
    clock.shift(90)
    multiply(queue.messages.due(), 12)
    names = [f"s{number:04}" for number in range(6000)]
    plain = StoredSchedule._base_manager
    plain.bulk_create(StoredSchedule(queue="jobs", name=name, cron="@daily") for name in names)
    ScheduleState.objects.bulk_create(
        ScheduleState(queue="jobs", name=name, configHash="v1", declared=False) for name in names
    )
    analyse(DelayedMessage, StoredSchedule, ScheduleState)

    for url in (STORED, SCHEDULES, page_of(schedule), page_of(schedule, "delete")):
        read = reading(lambda url=url: boss.get(url))
        assert (read.rows < 4000, len(read.statements) < 25) == (True, True), repr(read)
    assert "1,000+ stored schedules" in text(boss.get(STORED))
    assert "1,000+ messages are waiting" in text(boss.get(page_of(schedule, "delete")))
    assert "?queue=jobs&amp;after=s0098" in boss.get(SCHEDULES).text
    second = boss.get(SCHEDULES, {"queue": "jobs", "after": "s0098"}).context["rows"]
    assert [row["schedule"].name for row in second] == names[99:199]


@pytest.mark.browser
@on_each_database
def test_run_edit_and_delete_on_a_phone(visit, admin_user, queue):
    name = "n" * 100
    schedule = create(name, overlap="skip")
    queue.every("d" * 100, 3600, overlap="skip")
    cron.run_now(queue, "d" * 100)
    queue.poll().fail(Fail("no"))
    with visit("admin", viewport=PHONE) as page:
        page.goto(SCHEDULES)
        assert ("failed" in content(page), cut_off(page)) == (True, [])
        page.goto(STORED)
        assert cut_off(page) == []
        press(page, name, "link")
        for _ in range(2):
            press(page, "Run now")
        assert "has an unfinished run" in page.inner_text("body")
        page.get_by_label("Expires after").fill("90m")
        press(page, "Save and continue editing")
        assert page.get_by_label("Expires after").input_value() == "1h 30m"
        assert cut_off(page) == []

        page.goto(page_of(schedule, "delete"))
        assert ("1 message is waiting" in content(page), cut_off(page)) == (True, [])
        page.get_by_label("Cancel every message").check()
        press(page, "Delete")
        assert "1 message was cancelled." in page.inner_text("body")
    assert (schedules.count(), queue.messages.count()) == (0, 0)


@pytest.mark.browser
@pytest.mark.once
def test_the_next_runs_are_shown_before_saving(visit, admin_user, queue):
    with visit("admin", viewport={"width": 390, "height": 800}) as page:
        page.goto(ADD)
        runs = page.locator(".dq-next-runs")
        page.get_by_label("Name").fill("spring")
        page.get_by_label("Queue:").select_option("jobs")
        page.get_by_label("Cron expression").fill("30 25 * * *")
        runs.get_by_text("Bad hour").wait_for()
        page.get_by_label("Cron expression").fill("30 2 * * *")
        page.get_by_label("Time zone").select_option("Europe/Berlin")
        page.fill("[name=starts_at_0]", "2099-03-27")
        page.fill("[name=starts_at_1]", "12:00")
        runs.get_by_text("March 29, 2099, 03:00:00 CEST").wait_for()
        assert runs.get_by_role("listitem").count() == 5
        assert page.locator("html").evaluate("html => html.scrollWidth") == 390

        press(page, "Save and continue editing")
        pause, note = page.get_by_role("button", name="Pause"), page.get_by_text("Save first")
        page.get_by_label("Payload").fill('"new"')
        assert (pause.is_disabled(), note.is_visible()) == (True, True)
        page.get_by_label("Payload").fill("")
        assert (pause.is_disabled(), note.is_visible()) == (False, False)
        press(page, "Pause")
        assert "1 schedule was paused." in content(page)
        press(page, "Run now")
        press(page, "Its waiting messages", "link")
        assert "spring/now/" in content(page)

        page.goto(STORED)
        next_run = page.locator(".field-next_run").bounding_box()
        assert next_run["x"] + next_run["width"] <= 390
        assert page.locator("#changelist-filter").bounding_box()["y"] < next_run["y"]
    assert not schedules.get(tz="Europe/Berlin").enabled
