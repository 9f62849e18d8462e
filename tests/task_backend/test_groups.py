import json
from datetime import UTC, datetime

import pytest
import time_machine

from django_delayqueue import Backoff, ConfigurationError, Groups, Queue, cron
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import schedule
from django_delayqueue.task_backend.queues import TaskQueue
from django_delayqueue.testing import assert_offered, drain, offered
from tests.task_backend.framework import InvalidTask, backend, default_task_backend

PLAIN = "default|task"


@pytest.fixture
def groups(tasks, settings):
    """Time stands still, so that only the queue can put the tasks in order."""

    def declare(**options):
        settings.TASKS = {"default": backend(groups=options)}

    with time_machine.travel(datetime(2031, 3, 1, 12, 0, 1, tzinfo=UTC), tick=False):
        yield declare


def refreshed(results):
    for result in results:
        result.refresh()
    return results


def test_a_group_comes_from_the_arguments_or_from_using(tasks):
    chosen = [
        tasks.plain_step,
        tasks.plain_step.using(group="fixed"),
        tasks.plain_step.using(group=lambda name: name.upper()),
        tasks.plain_step.using(group=lambda name: None),
    ]
    results = [each.enqueue(name="a1") for each in chosen]
    assert [each.group for each in offered("default")] == ["a", "fixed", "A1", None]
    stored = [json.loads(row.payload) for row in DelayedMessage.objects.order_by("pk")]
    assert [each.get("group") for each in stored] == [None, "fixed", "A1", None]

    assert drain() == 4
    read = [default_task_backend.get_result(each.id).task for each in results]
    assert read[:3] == [*chosen[:2], tasks.plain_step.using(group="A1")]
    read[0].enqueue("b1")
    assert_offered("default", group="b", count=1)


async def async_group(name):
    return name


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        (7, "group must be a str"),
        ("", "group .*(empty|1 to)"),
        ("x" * 500, "group"),
        (async_group, "is async"),
        (lambda name: 7, "function returned 7"),
        (lambda: "a", "called with the task's arguments, raised TypeError"),
        (lambda name: {}[name], r"raised KeyError\('a1'\)"),
    ],
)
def test_a_bad_group_names_its_task(tasks, group, cause):
    with pytest.raises(InvalidTask, match=f"samples.plain_step: .*{cause}"):
        tasks.plain_step.using(group=group).enqueue("a1")
    assert not DelayedMessage.objects.exists()


def test_groups_and_threads_are_options_of_a_queue(tasks, settings):
    own = {"emails": {"groups": {"concurrency": 2}, "threads": 3}}
    settings.TASKS = {"default": backend(groups=Groups(ordered=True), queues=own)}
    assert Queue.of_kind("default|task-async").groups == Groups(ordered=True)
    emails = Queue.of_kind("emails|task")
    assert (emails.groups, emails.threads) == (Groups(concurrency=2), 3)


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"orderd": True}, "no option 'orderd'"), ({"max_wait": 1}, "needs debounce"), (1, "Groups")],
)
def test_bad_groups_name_their_queue(tasks, settings, given, cause):
    with pytest.raises(ConfigurationError, match=f"queue 'default': .*{cause}"):
        settings.TASKS = {"default": backend(groups=given)}


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_order_holds_across_the_kinds(tasks, groups, at_once, keyed):
    groups(ordered=True)
    ways = [tasks.atomic_step, tasks.async_step, tasks.plain_step, tasks.plain_step]
    names = [f"{group}{n}" for n in range(8) for group in "ab"]
    calls = [
        (ways[int(name[1]) % 4].using(key=name if keyed and name[1] != "4" else None), [name], {})
        for name in names
    ]
    for batch in [calls] if at_once else [[call] for call in calls]:
        default_task_backend.enqueue_all(batch)
    assert drain() == 16
    assert sorted(tasks.calls, key=lambda name: name[0]) == sorted(names)


@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once", "exactly-once"])
def test_one_failure_stops_an_ordered_group(tasks, groups, delivery):
    groups(ordered=True)
    tasks.plain_step.using(delivery=delivery).enqueue("a1", fails=True)
    behind = tasks.async_step.enqueue("a2")
    tasks.async_step.enqueue("b1")
    drain(until=3600, raise_errors=False)
    behind.refresh()
    assert (sorted(tasks.calls), behind.status) == (["a1", "b1"], "READY")
    assert ArchivedMessage.objects.stopping().skip() == 1
    drain()
    behind.refresh()
    assert behind.return_value == "a2"


def test_a_group_may_go_on_once_the_retries_are_over(tasks, groups):
    groups(ordered=True, on_failure="continue")
    tasks.async_step.using(retry=Backoff(max_attempts=2)).enqueue("a1", fails=True)
    tasks.plain_step.enqueue("a2")
    drain(until=3600, raise_errors=False)
    assert tasks.calls == ["a1", "a1", "a2"]


def test_concurrency_counts_all_the_kinds(tasks, groups):
    groups(concurrency=1)
    tasks.plain_step.enqueue("a1")
    running = Queue.of_kind(PLAIN).poll()
    tasks.async_step.enqueue("a2"), tasks.atomic_step.enqueue("a3"), tasks.async_step.enqueue("b1")
    assert (drain(), tasks.calls) == (1, ["b1"])
    assert running.ack()
    assert (drain(), sorted(tasks.calls)) == (2, ["a2", "a3", "b1"])


def test_a_debounce_merges_each_task_apart_and_every_id_gets_the_value(tasks, groups):
    groups(debounce=5)
    ways = [tasks.plain_step, tasks.async_step, tasks.other_step, tasks.atomic_step]
    results = [ways[n % 4].enqueue(f"a{n}") for n in range(8)]
    assert drain() == 0
    assert drain(until=60) == 4
    assert sorted(tasks.calls) == ["a4", "a5", "a6", "a7"]
    assert [each.return_value for each in refreshed(results)] == ["a4", "a5", "a6", "a7"] * 2
    assert [each.args for each in results] == [[f"a{n}"] for n in range(8)]


@pytest.mark.parametrize(
    "options",
    [
        {"retry": Backoff(max_attempts=2)},
        {"delivery": "at-most-once"},
        {"delivery": "exactly-once"},
    ],
)
def test_every_merged_id_gets_the_failure(tasks, groups, options):
    groups(debounce=5)
    failing = tasks.plain_step.using(**options)
    results = [failing.using(key="k").enqueue("a1"), failing.enqueue("a2", fails=True)]
    other = tasks.other_step.enqueue("a3")
    drain(until=3600, raise_errors=False)
    assert set(tasks.calls) == {"a2", "a3"}
    for result in refreshed(results):
        assert (result.status, result.errors[-1].exception_class) == ("FAILED", KeyError)
        assert "KeyError: 'a2'" in result.errors[-1].traceback
    assert refreshed([other])[0].return_value == "a3"


@pytest.mark.parametrize("garbage", [b"\xff", b"[]", b'{"task": "%s", "args": 1}'])
def test_a_payload_that_is_no_call_fails_alone(tasks, groups, garbage):
    groups(debounce=5)
    good, bad = tasks.plain_step.enqueue("a1"), tasks.plain_step.enqueue("a2")
    payload = garbage.replace(b"%s", tasks.plain_step.module_path.encode())
    DelayedMessage.objects.filter(pKey=bad.id).update(payload=payload, payloadIsJson=False)
    drain(until=60, raise_errors=False)
    assert [each.status for each in refreshed([good, bad])] == ["SUCCESSFUL", "FAILED"]


def test_the_merge_key_takes_whatever_a_driver_gives():
    text = '{"task": "shop.é"}'
    given = text, text.encode(), memoryview(text.encode())
    assert set(map(TaskQueue._merge_key, given)) == {"shop.é"}


@pytest.mark.parametrize("options", [{"ordered": True}, {"concurrency": 1}])
def test_a_repeated_key_moves_to_its_new_group_and_strands_nothing(tasks, groups, options):
    groups(**options)
    tasks.plain_step.using(key="k").enqueue("a1")
    tasks.plain_step.enqueue("a2")
    default_task_backend.enqueue_all(
        [(tasks.plain_step.using(key="k"), ["b1"], {}), (tasks.plain_step, ["b2"], {})]
    )
    drain()
    assert sorted(tasks.calls) == ["a2", "b1", "b2"]


def test_a_scheduled_task_is_in_its_group(tasks, groups):
    groups(ordered=True)
    schedule(tasks.plain_step, every=60, args=["a1"])
    schedule(tasks.async_step, cron="* * * * *", args=["a2"], group="fixed")
    cron.refresh()
    assert_offered("default", group="a", count=5)
    assert_offered("default", group="fixed", count=5)
    assert drain(until=120) == 4


def test_a_task_rests_its_group_and_the_queues_name_steers_it(tasks, groups):
    groups(concurrency=2)
    queue = Queue.named("default")
    for name in ("a1", "a2", "b1", "b2"):
        tasks.call_busy_api.enqueue(name)
    queue.set_limits("b", rate="1/h")

    drain(until=59)
    assert tasks.calls == ["a1", "b1"]
    assert (queue.is_paused("a"), queue.limits("b")) == (True, (2, "1/h"))

    queue.resume("a")
    queue.set_limits("b", rate=None)
    drain(until=61)
    assert sorted(tasks.calls[2:]) == ["a1", "a2", "b2"]
