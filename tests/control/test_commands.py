"""`delayqueue pause`, `resume` and `limits`."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import Queue


def run(*arguments):
    call_command("delayqueue", *arguments, stdout=(out := StringIO()))
    return " ".join(out.getvalue().split())


def test_pausing_a_group_and_a_queue_for_a_time(make_queue, clock, settings):
    settings.TIME_ZONE, queue = "UTC", make_queue()
    said = run("pause", "jobs", "--group", "a", "--for", "2h")
    assert said == "Paused the group a of jobs until 2031-03-01 14:00:00 UTC."
    assert "until 2031-03-01 12:30:00" in run("pause", "jobs", "--until", "2031-03-01T12:30")
    clock.shift(3600)
    assert (queue.is_paused(), queue.is_paused("a")) == (False, True)
    run("resume", "jobs", "--group", "a")
    assert not queue.is_paused("a")


def test_limits_are_shown_set_and_restored(make_queue):
    queue = make_queue(concurrency=2)
    said = run("limits", "jobs", "--group", "a", "--concurrency", "8", "--rate", "5/s")
    assert said.endswith("concurrency: 8 (declared: 2) rate: 5/s (declared: none)")
    run("limits", "jobs", "--group", "a", "--concurrency", "declared")
    assert queue.limits("a") == (2, "5/s")
    assert run("limits", "jobs") == "The limits of jobs: concurrency: none rate: none"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["pause", "plain", "--group", "a"], "not declared with groups"),
        (["pause", "plain", "--for", "soon"], "expected a number"),
        (["limits", "plain", "--rate", "fast"], "rate must look like"),
        (["limits", "plian"], "Did you mean"),
    ],
)
def test_refusals(db, arguments, reason):
    Queue("plain")
    with pytest.raises(CommandError, match=reason):
        run(*arguments)
