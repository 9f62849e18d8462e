"""Stored schedules, by a clock that stands still. `work` does what a worker would."""

from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.models import F
from django.forms import modelform_factory
from django.test.utils import CaptureQueriesContext

from django_delayqueue import (
    JSON,
    Groups,
    InvalidArgument,
    InvalidPayload,
    Middleware,
    Queue,
    Text,
    cron,
)
from django_delayqueue.core import clock
from django_delayqueue.cron import stored
from django_delayqueue.models import DelayedMessage, StoredSchedule
from django_delayqueue.testing import drain
from tests.cron.test_control import command
from tests.support.interleaving import sessions, with_row_locks  # noqa: F401
from tests.testapp.models import Delivery, Invoice, OwnMessage

schedules = StoredSchedule.objects


@dataclass
class Report:
    day: date


def create(name="poll", **fields):
    times = {} if "cron" in fields else {"every": 600}
    return schedules.create(name=name, **{"queue": "jobs", **times, **fields})


def next_run(timeline, name="poll"):
    at = schedules.get(name=name).next_run_at
    return at and timeline.minutes(at)


def test_each_tick_is_offered_once_when_it_is_due(any_queue, timeline):
    schedule = create(queue=any_queue, payload={"big": 2**70, "text": "\0é"}, priority=7)
    assert schedule.next_run_at == timeline.at(10)
    assert [timeline.work(any_queue, at) for at in (9.9, 10, 10, 20)] == [[], [10], [], [20]]
    timeline.go(30)
    assert cron.offer_stored(any_queue) == timeline.at(40)
    message = any_queue.poll()
    assert message.key == f"poll/stored/{clock.to_ms(timeline.at(30))}"
    assert (message.payload, message.priority) == ({"big": 2**70, "text": "\0é"}, 7)
    assert schedules.get(queue=any_queue).last_run_at == timeline.at(30)


def by_save(schedule, **changes):
    for name, value in changes.items():
        setattr(schedule, name, value)
    schedule.save()


def by_update_fields(schedule, **changes):
    for name, value in {"ends_at": clock.now(), **changes}.items():
        setattr(schedule, name, value)
    schedule.save(update_fields=changes)


def by_update(schedule, **changes):
    assert schedules.filter(pk=schedule.pk).update(**changes) == 1


def by_bulk_update(schedule, **changes):
    for name, value in changes.items():
        setattr(schedule, name, value)
    schedules.bulk_update([schedule], list(changes))


def by_upsert(schedule, **changes):
    has_target = connection.features.supports_update_conflicts_with_target
    schedules.bulk_create(
        [StoredSchedule(**{"queue": "jobs", "name": "poll", "every": 600, **changes})],
        update_conflicts=True,
        update_fields=list(changes),
        unique_fields=["name", "queue"] if has_target else None,
    )


@pytest.mark.parametrize("edit", [by_save, by_update_fields, by_update, by_bulk_update, by_upsert])
def test_an_edit_takes_effect_from_now_though_its_instance_is_stale(queue, timeline, edit):
    stale = create(missed="all")
    assert timeline.work(queue, 10) == [10]
    timeline.go(9.99)  # the web server's clock is a little behind
    edit(stale, every=timedelta(minutes=2))
    assert (timeline.work(queue, 11), next_run(timeline)) == ([], 12)

    timeline.go(12.01)  # a tick has come, and no worker has got to it yet
    edit(stale, every=timedelta(minutes=5))
    assert (timeline.work(queue, 12.02), next_run(timeline)) == ([12], 15)

    timeline.go(27)  # after downtime
    edit(stale, priority=3)
    assert timeline.work(queue, 27) == [15, 20, 25]
    timeline.go(44)
    edit(stale, every=timedelta(minutes=1))
    assert timeline.work(queue, 45) == [40, 45]

    timeline.go(46)
    edit(stale, enabled=False)
    assert (timeline.work(queue, 50), next_run(timeline)) == ([], None)
    edit(stale, enabled=True)
    assert timeline.work(queue, 51) == [51]


def test_a_deleted_schedule_never_fires(queue, timeline):
    create("one").delete()
    create("other")
    timeline.go(10)
    schedules.all().delete()
    assert timeline.work(queue, 10) == []


def test_an_edit_reads_and_writes_one_row_and_a_bad_one_changes_nothing(queue, timeline):
    schedules.bulk_create(StoredSchedule(queue=queue, name=f"s{n}", every=600) for n in range(600))
    with CaptureQueriesContext(connection) as queries:
        by_save(schedules.get(name="s7"), cron="5 * * * *", every=None)
    touching = [each["sql"] for each in queries if "stored_schedule" in each["sql"]]
    assert len([sql for sql in touching if "1 = 0" not in sql]) == 3  # get, lock and update
    with pytest.raises(ValidationError, match="either a cron expression or a period"):
        schedules.filter(name__in=["s1", "s7"]).update(priority=F("priority") + 1, cron="@daily")
    with pytest.raises(InvalidArgument, match="next_run_at is read-only"):
        schedules.update(next_run_at=timeline.at(1))
    assert timeline.work(queue, 5) == [5]
    assert timeline.work(queue, 10) == [10] * 599
    assert schedules.update(enabled=False) == 600
    assert not schedules.filter(next_run_at__isnull=False).exists()


@pytest.mark.parametrize(
    ("missed", "back_at", "ran"),
    [
        ("latest", 45, [40]),
        ("all", 45, [10, 20, 30, 40]),
        ("skip", 45, []),
        ("skip", 40.5, [40]),
        ("skip", 10.9, [10]),
        ("all", 20_005, list(range(10_010, 20_001, 10))),
    ],
    ids=lambda value: len(value) if isinstance(value, list) else value,
)
def test_downtime_follows_the_rules_of_declared_schedules(queue, timeline, missed, back_at, ran):
    declared = Queue("declared")
    declared.every("poll", 600, missed=missed)
    timeline.work(declared, 0)
    create(missed=missed)
    assert timeline.work(queue, back_at) == timeline.work(declared, back_at) == ran


def test_it_runs_from_its_start_to_its_end(queue, timeline):
    create(starts_at=timeline.at(20), ends_at=timeline.at(40))
    create("long ago", starts_at=timeline.at(-90), ends_at=timeline.at(-30), missed="all")
    create("far off", cron="@yearly", starts_at=datetime(9999, 6, 1, tzinfo=UTC))
    assert [timeline.work(queue, at) for at in (10, 20, 95, 100)] == [[], [20], [40], []]
    assert {each.status for each in cron.schedules()} == {"ended"}
    schedules.filter(name="poll").update(ends_at=None)
    assert timeline.work(queue, 110) == [110]


@pytest.mark.parametrize("use_tz", [True, False])
def test_drain_plays_them_through_both_clock_changes(db, timeline, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Europe/Berlin"
    berlin, ran = ZoneInfo("Europe/Berlin"), []

    @Queue("jobs").handler
    def handle(message):
        if message.payload == "sign up":
            create(cron="30 2 30,26 3,10 *", tz=berlin)
        else:
            ran.append(f"{message.scheduled_at.astimezone(berlin):%m-%d %H:%M%z}")

    DelayedMessage.objects.offer("jobs", "sign up", delay=60)
    drain(until=timedelta(days=300))
    assert ran == ["03-26 02:30+0100", "03-30 03:00+0200", "10-26 02:30+0200", "10-30 02:30+0100"]


def test_ticks_take_their_turn_in_an_ordered_group(db, timeline):
    queue = Queue("jobs", groups=Groups(ordered=True))
    create(group="shop/1", missed="all")
    assert [timeline.work(queue, 35) for _ in range(4)] == [[10], [20], [30], []]


def test_a_bad_row_stops_no_other_says_why_and_keeps_its_tick(db, timeline, caplog):
    queue = Queue("jobs")
    for name in ("first", "old payload", "zone", "last"):
        create(name, payload={"day": "2031-03-01"} if name != "old payload" else "today")
    StoredSchedule._base_manager.filter(name="zone").update(
        tz="Mars/Base", cron="0 * * * *", every=None
    )
    queue = Queue("jobs", serializer=JSON(Report))
    assert timeline.work(queue, 10) == [10, 10]
    assert timeline.work(queue, 10.2) == []
    errors = dict(schedules.exclude(error="").values_list("name", "error"))
    assert errors == {
        "old payload": "The payload must be Report, not str.",
        "zone": "The time zone 'Mars/Base' is unknown.",
    }
    assert all(caplog.text.count(text) == 1 for text in errors.values())
    assert [each.status for each in cron.schedules()] == ["active", "active", "invalid", "invalid"]

    by_save(schedules.get(name="old payload"), payload=Report(date(2031, 3, 2)))
    cron.pause(queue, "zone")
    cron.offer_stored(queue)
    assert queue.poll().payload == Report(date(2031, 3, 2))
    assert not schedules.exclude(error="").exists()


def test_a_tick_that_its_table_refuses_is_found_within_the_batch(db, timeline):
    queue = Queue("jobs", model=OwnMessage)
    schedules.bulk_create(StoredSchedule(queue=queue, name=f"s{n}", every=600) for n in range(9))
    StoredSchedule._base_manager.filter(name="s6").update(priority=101)
    create(queue=Queue("deliveries", model=Delivery))
    timeline.go(10)
    cron.offer_stored([queue, "deliveries"])
    assert len(timeline.handle(queue)) == 8
    failed = dict(schedules.exclude(error="").values_list("name", "error"))
    assert failed.keys() == {"s6", "poll"}
    assert "-100 to 100" in failed["s6"]
    assert "effect" in failed["poll"]


class NeedsTenant(Middleware):
    @contextmanager
    def around_offer(self, queue, context):
        context["tenant"] = {"jobs": 7}[queue.name]
        yield


def test_a_middleware_that_raises_holds_up_only_its_own_queue(queue, timeline, settings):
    settings.DELAYQUEUE = {"MIDDLEWARE": [f"{__name__}.NeedsTenant"]}
    create(), create(queue="bills")
    timeline.go(10)
    cron.offer_stored(["bills", queue])
    assert queue.poll().context == {"tenant": 7}
    assert schedules.get(queue="bills").error == "KeyError: 'bills'"


@with_row_locks
def test_a_row_that_a_view_has_locked_holds_up_no_other(transactional_db, timeline, sessions):  # noqa: F811
    queue, (view, worker, _) = Queue("jobs"), sessions
    for name in "abc":
        create(name, payload=name)
    view.begin()
    view(lambda: schedules.filter(name="b").update(payload="edited"))
    view(create, "new")
    timeline.go(10)
    worker(cron.offer_stored, queue)
    assert sorted(each.payload for each in queue.poll_many(9)) == ["a", "c"]
    view.end(commits=True)
    worker(cron.offer_stored, queue)
    assert {each.payload for each in queue.poll_many(9)} == {"edited", None}


@pytest.mark.parametrize("format", ["json", "xml"])
def test_a_fixture_is_an_edit_like_any_other(queue, timeline, tmp_path, format):
    create(payload="text")
    path = tmp_path / f"dump.{format}"
    call_command("dumpdata", "django_delayqueue.StoredSchedule", format=format, output=path)
    timeline.go(10)
    call_command("loaddata", path, verbosity=0)
    assert timeline.work(queue, 10) == [10]
    schedules.all().delete()
    timeline.go(55)
    call_command("loaddata", path, verbosity=0)
    assert (timeline.work(queue, 55), next_run(timeline)) == ([], 60)
    assert schedules.get().payload == "text"


def test_a_row_from_a_data_migration_starts_when_a_worker_sees_it(queue, timeline):
    model = MigrationLoader(None).project_state().apps.get_model("django_delayqueue.StoredSchedule")
    model.objects.create(queue="jobs", name="poll", cron="*/10 * * * *", missed="all")
    assert cron.schedules()[0].status == "pending"
    assert [timeline.work(queue, at) for at in (25, 30)] == [[], [30]]


@pytest.mark.once
@pytest.mark.django_db(databases=["default", "other"])
def test_they_are_stored_in_their_queues_database(timeline):
    queue = Queue("jobs", using="other")
    with pytest.raises(ValidationError, match="in the database 'other'"):
        create()
    schedules.in_queue(queue).create(queue=queue, name="poll", every=600)
    StoredSchedule(queue=queue, name="saved", every=600).save()
    assert timeline.work(queue, 10) == [10, 10]
    assert (schedules.count(), len(cron.schedules())) == (0, 2)


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "at", "complaint"),
    [
        ({"cron": "61 * * * *"}, "cron", "not a valid cron expression"),
        ({"every": timedelta(hours=1)}, "cron every", "either"),
        ({"cron": ""}, "cron every", "either"),
        ({"cron": "", "every": 0.5}, "every", "one second or more"),
        ({"tz": "../etc"}, "tz", "unknown"),
        ({"starts_at": "2031-02-02 00:00Z", "ends_at": "2031-01-01 00:00Z"}, "ends_at", "before"),
        ({"starts_at": datetime(2031, 1, 1)}, "starts_at", "naive"),
        ({"queue": ""}, "queue", "a queue or a task"),
        ({"queue": "jobz"}, "queue", "not declared"),
        ({"queue": "invoices"}, "queue", "no key or payload"),
        ({"queue": "texts", "payload": 7}, "payload", "must be str"),
        ({"payload": float("nan")}, "payload", "not serializable"),
        ({"priority": 101}, "priority", "-100 to 100"),
        ({"missed": "some"}, "missed", "not a valid choice"),
        ({"name": "poll"}, "name", "already"),
        ({"name": "declared"}, "name", "code declares"),
        ({"task": "os.system"}, "task", "no DelayQueueBackend"),
    ],
)
def test_a_mistake_is_reported_at_its_field(queue, fields, at, complaint):
    Queue("texts", serializer=Text(), model=OwnMessage)
    Queue("invoices", model=Invoice)
    queue.every("declared", 60)
    create()
    with pytest.raises(ValidationError, match=complaint) as caught:
        StoredSchedule(**{"queue": "jobs", "name": "new", "cron": "@daily", **fields}).full_clean()
    assert sorted(caught.value.message_dict) == at.split()


@pytest.mark.once
def test_a_model_form_may_have_just_some_of_the_fields(queue, timeline):
    form_class = modelform_factory(StoredSchedule, fields=["cron", "tz", "payload"])
    assert list(form_class({"cron": "soon", "payload": "{"}).errors) == ["payload", "cron"]
    unsaved = form_class({"cron": "0 8 * * 1", "tz": "Asia/Tokyo", "payload": '"7"'}).save(False)
    assert unsaved.next_runs(1) == [datetime(2031, 3, 2, 23, tzinfo=UTC)]
    by_save(unsaved, queue=queue, name="weekly")
    assert schedules.get().payload == "7"


@pytest.mark.parametrize(
    "write", [by_save, by_bulk_update, lambda _, **changes: schedules.update(**changes)]
)
def test_every_way_of_writing_takes_and_refuses_the_same_values(queue, write):
    create()
    too_big = {"priority": 99999, "missed": "everything!", "every": "x", "starts_at": 7}
    too_big |= dict.fromkeys(["name", "queue", "task", "group", "cron", "tz"], "x" * 3000)
    for name, value in too_big.items():
        with pytest.raises(ValidationError) as caught:
            write(schedules.get(), **{name: value})
        assert name in caught.value.message_dict
    write(schedules.get(), every=90, payload=Report(date(2031, 1, 2)))
    assert schedules.get(every=90).payload == {"day": "2031-01-02"}


def test_one_whose_name_the_code_has_taken_is_active_with_a_note(queue, timeline):
    create()
    queue.every("poll", 86400)
    (info,) = [each for each in cron.schedules() if each.stored]
    assert (info.status, info.problem) == ("active", "The code declares a schedule of this name.")
    assert timeline.work(queue, 10) == [10]


def test_the_command_lists_and_acts(queue, timeline):
    create(payload="extra")
    assert " ".join(command().splitlines()[1].split()) == (
        "jobs poll every 10m active - 0 "
        "2031-03-01 12:10:00, 2031-03-01 12:20:00, 2031-03-01 12:30:00"
    )
    command("jobs", "--pause", "poll")
    command("jobs", "--run-now", "poll")
    assert timeline.work(queue, 15) == [0]
    assert (cron.schedules()[0].status, schedules.get().last_run_at) == ("paused", timeline.at(0))
    command("jobs", "--resume", "poll")
    assert next_run(timeline) == 20
    command("jobs", "--remove", "poll")
    assert cron.schedules() == []


def doubled():
    value = [1]
    for _ in range(60):
        value = [value, value]
    return value


def cyclic():
    value = []
    value += [value, value]
    return value


@pytest.mark.once
@pytest.mark.parametrize("make", [doubled, cyclic])
def test_an_endless_payload_is_refused_as_an_offer_refuses_it(queue, make):
    with pytest.raises(InvalidPayload) as offered:
        queue.offer(make())
    create()
    unsaved = partial(StoredSchedule, queue="jobs", name="new", every=600, payload=make())
    edits = [by_save, by_update_fields, by_update, by_bulk_update, by_upsert]
    writes = [partial(edit, schedules.get(), payload=make()) for edit in edits]
    for write in [*writes, lambda: unsaved().save(), lambda: unsaved().full_clean()]:
        with pytest.raises(ValidationError) as caught:
            write()
        assert caught.value.message_dict == {"payload": [str(offered.value)]}
    assert schedules.get().payload is None


@pytest.mark.once
@pytest.mark.parametrize("make", [doubled, cyclic])
def test_an_endless_value_does_not_hang_a_declaration(queue, make):
    value = make()
    assert "cannot run" in queue.every("payload", 60, payload=value).problem
    assert "cannot run" in queue.every("config", 60, config=value).problem
    assert queue.every("function", 60, payload=lambda at: len(value)).problem is None


def test_an_edit_of_the_times_during_downtime_keeps_the_run_that_is_owed(queue, timeline):
    create()
    timeline.go(35)
    by_save(schedules.get(), every=3600)
    by_save(schedules.get(), ends_at=timeline.at(600))
    assert [timeline.work(queue, at) for at in (36, 40, 60)] == [[30], [], [60]]


def test_a_worker_that_is_behind_with_a_crowd_of_schedules_misses_nothing(
    queue, timeline, monkeypatch
):
    monkeypatch.setattr(stored, "ROWS_PER_TRANSACTION", 1)
    for number in range(8):
        create(f"s{number}", every=20, missed="skip")
    (worker,) = stored.of_queues([queue])
    for seconds in range(19, 52, 4):  # it gets through one row in four seconds
        timeline.go(seconds / 60)
        worker.offer_some("jobs", clock.now_ms())
    worker.offer_all()
    assert len(timeline.handle(queue)) == 16


@dataclass
class LongReport(Report):
    pages: int


@dataclass
class Job:
    report: Report


@pytest.mark.once
def test_a_typed_payload_that_would_arrive_changed_is_refused(queue):
    long = LongReport(date(2031, 3, 1), 7)
    with pytest.raises(ValidationError, match="LongReport"):
        create(queue=Queue("reports", serializer=JSON(Report)), payload=long)
    create()
    with pytest.raises(ValidationError, match="LongReport"):
        schedules.update(payload=Job(long))
