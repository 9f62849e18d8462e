from datetime import UTC, datetime, time, timedelta
from functools import partial
from types import ModuleType

import pytest
from django import conf
from django.core import checks

from django_delayqueue import ConfigurationError, Queue, Text, cron

pytestmark = [pytest.mark.once, pytest.mark.django_db]


async def later(at):
    return at


def complaints():
    return [
        each.msg for each in checks.run_checks(databases=[]) if each.id.startswith("delayqueue.E02")
    ]


@pytest.mark.parametrize(
    ("how", "arguments", "options", "complaint"),
    [
        ("cron", ["61 * * * *"], {}, "not a valid cron expression: Bad minute"),
        ("cron", ["0 2 * *"], {}, "Wrong number of fields"),
        ("cron", ["0 0 * * *"], {"tz": "Mars/Olympus"}, "'Mars/Olympus' is unknown"),
        ("cron", ["0 0 30 2 *"], {}, "Bad day-of-month"),
        ("cron", ["0 0 */20 * 1L"], {}, "never fires"),
        ("cron", [None], {}, "expression must be a string"),
        ("cron", ["1," * 1000], {}, "too long"),
        ("cron", ["@daily"], {"tz": "Europe"}, "'Europe' is unknown"),
        ("cron", ["@midnight"], {"payload": lambda: 1}, "is called with a time"),
        ("cron", ["@daily"], {"tz": ""}, "'' is unknown"),
        ("every", [0], {}, "period must be above zero"),
        ("every", [0.5], {}, "one second or more"),
        ("every", ["1h"], {}, "timedelta or a number"),
        ("every", [60], {"missed": "never"}, "missed must be one of"),
        ("every", [60], {"priority": 101}, "from -100 to 100"),
        ("every", [60], {"payload": object()}, "payload"),
        ("every", [60], {"payload": later}, "async"),
        ("every", [60], {"config": object()}, "plain values"),
        ("daily", [[]], {}, "one datetime.time or more"),
        ("daily", ["08:00"], {}, "one datetime.time or more"),
        ("daily", [time(8, tzinfo=UTC)], {}, "without a zone"),
        ("schedule", [[]], {}, "must be a function"),
        ("schedule", [list], {"interval": 0}, "interval must be above zero"),
    ],
)
def test_a_bad_declaration_is_reported_by_name(how, arguments, options, complaint):
    queue = Queue("jobs")
    getattr(queue, how)("report", *arguments, **options)
    (message,) = complaints()
    assert "'report' of 'jobs'" in message
    assert complaint in message
    with pytest.raises(ConfigurationError, match="'report' of 'jobs'"):
        cron.refresh([queue])


def test_a_name_is_unique_within_its_queue():
    for queue in (Queue("jobs"), Queue("mail"), Queue("mail", serializer=Text())):
        queue.every("report", 60, payload="x")
        queue.every(f"Report {queue.kind}", 60, payload="x")
    assert complaints() == ["The schedule 'report' of 'mail' is declared more than once."]


def test_check_and_the_worker_refuse_bad_schedules(project):
    project.write("""
        from django_delayqueue import Queue, cron

        Queue("jobs").every("lost", 60)
        jobs = Queue("jobs")
        jobs.cron("nightly", "0 25 * * *")
    """)
    checked = project.manage("check", check=False)
    displaced = "'lost' of 'jobs' is on a Queue that another of the same name has displaced."
    assert displaced in checked.stderr
    started = project.manage("run_delayqueue_worker", "--skip-checks", check=False)
    for done in (checked, started):
        assert done.returncode == 1
        assert "'nightly' of 'jobs' cannot run" in done.stderr
        assert "Traceback" not in done.stderr


def test_periods_are_aligned_and_zones_default_to_the_projects(queue, timeline, settings):
    settings.TIME_ZONE = "Asia/Kolkata"
    timeline.go(7)
    queue.every("a", timedelta(minutes=15))
    queue.every("b", 1)
    queue.cron("c", "@hourly")
    queue.daily("d", at=[time(18), time(8)])
    assert [each.next_run for each in cron.schedules(queue)] == [
        datetime(2031, 3, 1, 12, *rest, tzinfo=UTC) for rest in [(15,), (7, 1), (30,), (30,)]
    ]


def test_whatever_changes_the_ticks_changes_the_hash():
    def closure(value):
        return lambda at: value

    def hash_of(expression="0 2 * * *", **options):
        return Queue("jobs").cron("report", expression, **options).config_hash

    payloads = [1, "1", lambda at: at.day, lambda at: at.hour, lambda at: 1, lambda at: 2]
    payloads += [closure(1), closure(2), partial(format, "a"), partial(format, "b")]
    payloads += [closure({"to": ["old"]}), closure({"to": ["new"]})]
    payloads += [partial(dict, a=1), partial(dict, b=1)]
    payloads += [eval("lambda at: C.X", {"C": type("C", (), {"X": x})}) for x in (1, 2)]
    payloads += [type("C", (), {"__call__": call})() for call in (lambda *_: 1, lambda *_: 2)]
    changed = [hash_of(payload=payload) for payload in payloads]
    changed += [hash_of(), hash_of("0 3 * * *"), hash_of(tz="Europe/Berlin"), hash_of(config=2)]
    assert len(set(changed)) == len(changed)
    assert hash_of() == hash_of(" 0  2 * * *", tz="UTC", missed="all")


def test_every_process_agrees_on_the_hash(project):
    project.write("""
        from django_delayqueue import Queue

        def payload(at, cache=object()):
            return [name for name in dir(at) if name in {"day", "hour", "minute", "year"}]

        schedule = Queue("jobs").every("a", 60, payload=payload, config={"x", "y", "z", payload})
    """)
    script = "from app.queues import schedule; print(schedule.config_hash)"
    first, second = (project.script(script, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second


def test_the_hash_covers_the_settings_and_the_projects_functions_that_a_payload_uses(settings):
    def hash_of(recipient="ann", report="sales", limit=1):
        settings.RECIPIENT = recipient
        helpers = ModuleType("helpers")
        vars(helpers).update(__file__="helpers.py", settings=conf.settings, LIMIT=limit)
        exec("def to(): return settings.RECIPIENT or to()", vars(helpers))
        scope = {"helpers": helpers}
        exec(f"def name(): return {report!r}", scope)
        payload = eval("lambda at: [name(), helpers.to(), helpers.LIMIT]", scope)
        return Queue("jobs").every("report", 60, payload=payload).config_hash

    assert hash_of() == hash_of()
    assert len({hash_of(), hash_of("bob"), hash_of(report="stock"), hash_of(limit=2)}) == 4
