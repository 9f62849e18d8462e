"""What campaigns and cancel lists remember, through the writer and the commands."""

import json
from datetime import UTC, datetime, timedelta
from importlib import import_module
from io import StringIO
from pkgutil import iter_modules
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import connection

from django_delayqueue import Groups, InvalidArgument, Queue, migrations
from django_delayqueue.models.pipeline import RememberedKey
from django_delayqueue.testing import drain
from tests.groups.helpers import run_all
from tests.spark.support import after, handle_all, prune_after, queued, rows
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.spark

LATER = datetime(2041, 3, 14, 9, tzinfo=UTC)


def run(*arguments):
    call_command("delayqueue", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


@pytest.mark.parametrize("model", [None, OwnMessage])
def test_a_campaign_sends_each_key_once_until_it_is_told_otherwise(write, model):
    jobs = Queue("jobs", model=model)
    write(rows("abcd"), campaign="spring")
    assert jobs.poll().ack()
    running = jobs.poll()
    jobs.cancel("c")
    counts = write(rows("abcdA", "2"), campaign="spring")
    assert counts == {"finished": 2, "running": 1, "replaced": 1, "new": 1}
    assert running.ack()
    assert handle_all(jobs) == "Ad"

    prune_after(days=1000)
    assert write(rows("abcd"), campaign="spring") == {"finished": 4}
    assert write(rows("a"), campaign="spring", resend=True) == {"new": 1}
    assert write(rows("b"), campaign="summer") == write(rows("c")) == {"new": 1}
    assert handle_all(jobs) == "abc"

    jobs.history.delete()
    assert "It remembers 5 keys." in run("campaign", "spring")
    assert "summer" in run("campaign")
    assert run("campaign", "spring", "forget") == "spring: forgot 5 keys.\n"
    assert write(rows("ab"), campaign="spring") == {"new": 2}
    assert write(rows("b"), campaign="summer") == {"finished": 1}


def test_a_held_campaign_stays_held_with_its_new_times_and_new_keys(write):
    jobs = Queue("jobs")
    write(rows("ab", scheduled_at=[LATER] * 2), campaign="spring")
    run("campaign", "spring", "hold")
    times = [LATER, LATER + timedelta(hours=1), LATER]
    counts = write(rows("abc", scheduled_at=times), campaign="spring")
    assert counts == {"unchanged": 1, "replaced": 1, "new": 1, "held": 3}
    assert jobs.messages.held().count() == 3
    run("campaign", "spring", "unhold")
    assert [jobs.read(key).scheduledAt for key in "abc"] == times


def test_one_held_message_holds_no_other_and_its_group_goes_on(write):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    write(rows("ab", group=["g"] * 2), campaign="spring")
    jobs.messages.filter(pKey="a").hold()
    write({"key": list("abc"), "payload": list("012"), "group": ["g"] * 3}, campaign="spring")
    assert run_all(jobs) == [1, 2]
    assert jobs.messages.held().get().payload == b"0"


def test_a_workflow_that_has_begun_starts_afresh_only_with_resend(write):
    jobs, sent = Queue("jobs"), []

    @jobs.handler
    def onboard(message):
        message.step("welcome", sent.append, message.payload)
        message.receive_event("clicked")

    for payload, options in [("1", {}), ("2", {}), ("3", {"resend": True})]:
        write(rows("a", payload), campaign="spring", **options)
        drain()
    assert sent == [1, 3]


def test_a_key_that_waits_in_another_campaign_is_not_replaced_unasked(write):
    jobs = Queue("jobs")
    write(rows("a"), campaign="spring")
    with pytest.raises(InvalidArgument, match=r"'a' is waiting in the campaign 'spring'.*accept="):
        write(rows("ab", "2"), campaign="summer")
    assert write(rows("a", "2"), campaign="summer", can_update=False) == {"unchanged": 1}
    assert jobs.poll().ack()
    assert write(rows("a", "2"), campaign="summer") == {"new": 1}
    assert write(rows("a"), campaign="spring") == {"finished": 1}
    assert write(rows("a"), campaign="autumn", accept="other-campaign") == {"replaced": 1}


def test_the_shared_memory_lasts_thirty_days_from_the_last_import_or_the_due_time(write):
    jobs = Queue("jobs")
    write(rows("ab"), remember=True)
    write(rows("c", scheduled_at=[datetime.now(UTC) + timedelta(days=20)]), remember=True)
    assert handle_all(jobs) == "ab"
    with after(days=29):
        assert handle_all(jobs) == "c"
        assert write(rows("a"), remember=True) == {"finished": 1}
    with after(days=32):
        assert write(rows("abc"), remember=True) == {"finished": 2, "new": 1}
    prune_after(days=64)
    assert not RememberedKey.objects.exists()


def test_a_cancel_list_keeps_keys_out_until_they_are_allowed(write, caplog):
    jobs, _ = Queue("jobs"), Queue("other")
    write(rows("a"))
    write({"key": ["a", "b", "\x1b"]}, action="cancel", remember=True)
    write({"key": ["c"]}, action="cancel", remember=True, campaign="spring")
    write({"key": ["d"]}, action="cancel")
    assert write(rows("abcdA"), campaign="spring", resend=True) == {"left_out": 3, "new": 2}
    assert "A write to 'jobs' left out rows: 3 on a cancel list." in caplog.text
    assert write(rows("abc")) == {"left_out": 2, "new": 1}
    assert write(rows("abc"), "other") == {"new": 3}
    assert handle_all(jobs) == "Acd"

    run("campaign", "spring", "forget")
    assert run("cancelled", "jobs").splitlines() == ["'\\x1b'", "a", "b", "c\tspring"]
    listed = json.loads(run("cancelled", "jobs", "--campaign", "spring", "--json"))
    assert listed == {"key": "c", "campaign": "spring"}
    with pytest.raises(CommandError, match="has 'B', so none was allowed"):
        run("cancelled", "jobs", "--allow", "a", "B")
    with pytest.raises(CommandError, match="Did you mean 'jobs'"):
        run("cancelled", "job")
    assert run("cancelled", "jobs", "--allow", "b", "c") == "Allowed 2 keys again.\n"
    write(rows("abc"), campaign="spring")
    assert queued(jobs) == "bc"
    assert run("cancelled", "jobs", "--allow-all") == "Allowed 2 keys again.\n"
    assert write(rows("a")) == {"new": 1}


@pytest.mark.parametrize("model", [None, OwnMessage])
def test_the_upgrade_remembers_the_keys_of_stored_campaigns(write, model):
    jobs = Queue("jobs", keep=None, model=model)
    write(rows("abc"))
    jobs.messages.exclude(pKey="c").update(campaign="spring")
    assert jobs.poll().ack()
    write(rows("x"))
    jobs.messages.filter(pKey="x").update(campaign="summer", scheduledAt=None)
    [name] = [each.name for each in iter_modules(migrations.__path__) if "remember" in each.name]
    for _ in range(2):
        migration = import_module(f"{migrations.__name__}.{name}")
        migration.remember_keys(apps, SimpleNamespace(connection=connection))
    assert handle_all(jobs) == "bc"
    assert write(rows("abc"), campaign="spring") == {"finished": 2, "new": 1}
    assert write(rows("y"), campaign="summer") == {"new": 1, "held": 1}
