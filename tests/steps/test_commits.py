"""The steps of several threads, committed together."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import OperationalError, connection

from django_delayqueue import Interrupted
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle import handler_context
from django_delayqueue.models import Step
from django_delayqueue.steps import commits
from tests.steps.helpers import on_both_tables
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.only_on("postgresql")]

VALUE = {"text": "é\0'\"\\ %s", "number": 2**70}


@pytest.fixture
def batches(monkeypatch):
    """The sizes of the batches that have been stored."""
    sizes, store = [], commits._store
    monkeypatch.setattr(
        commits, "_store", lambda s, rows: sizes.append(len(rows)) or store(s, rows)
    )
    return sizes


def step(message):
    """Make a step as its handler would. Return its value, and whether its record can be read."""
    handler_context.current.set([message._lease])
    try:
        value = message.step("only", lambda: [message.key, VALUE])
        return value, Step.objects.get(pKey=message.key).result == value
    except Interrupted:
        return "interrupted"
    finally:
        connection.close()


@contextmanager
def together(messages):
    """Have their steps meet in one batch. Yield a function that starts one, and the line."""
    store, line = messages[0]._lease.store, commits._Line()
    line._start_at, line._expected = time.monotonic() + TIMEOUT, len({m.key for m in messages})
    commits._lines[store.kind, store.location] = line
    with ThreadPoolExecutor(len(messages)) as threads:
        yield lambda message: threads.submit(step, message), line
    commits._lines.clear()


def claimed(flow, keys):
    queue = flow(lambda message: None)
    for key in keys:
        queue.offer(None, key=key)
    return queue, [queue.claim(key) for key in keys]


@on_both_tables
def test_each_record_is_fenced_by_its_own_lease(flow, batches):
    queue, messages = claimed(flow, "abc")
    Store.of(queue).rows.filter(pKey="b").update(lockUuid="another worker's")
    with together(messages) as (start, _):
        futures = list(map(start, messages))
    assert [each.result() for each in futures] == [
        (["a", VALUE], True),
        "interrupted",
        (["c", VALUE], True),
    ]
    of_messages = queue.messages.exclude(workflow=None).values_list("pKey", "workflow")
    assert set(Step.objects.values_list("pKey", "workflow")) == set(of_messages)
    assert (batches, len(of_messages)) == ([3], 2)


def test_a_stale_run_does_not_pass_for_its_successor(flow, clock):
    queue, [stale, other] = claimed(flow, "ab")
    queue.messages.filter(pKey="a").reschedule(force=True)
    successor = queue.claim("a")
    with together([successor, stale, other]) as (start, line):
        first = start(successor)
        wait_until(lambda: line._next.rows)
        assert start(stale).result(TIMEOUT) == "interrupted"
        start(other)
    assert (first.result(), Step.objects.count()) == ((["a", VALUE], True), 2)


def test_a_locked_message_holds_up_no_other(flow, sessions, batches):
    (view, *_), (queue, messages) = sessions, claimed(flow, "ab")
    view.begin()
    view(queue.send_event, "a", "note")
    with together(messages) as (start, _):
        locked, free = map(start, messages)
        assert (free.result(TIMEOUT), locked.done()) == ((["b", VALUE], True), False)
        view.end(commits=False)
    assert (locked.result(), batches) == ((["a", VALUE], True), [2])


@pytest.mark.parametrize("has_committed", [False, True])
def test_after_a_lost_connection_each_is_stored_once(flow, monkeypatch, has_committed):
    queue, messages = claimed(flow, "ab")
    table = type(Store.of(queue).table)

    def cut_off(*args, write=table.update_and_insert):
        if has_committed:
            write(*args)
        raise OperationalError

    monkeypatch.setattr(table, "update_and_insert", cut_off)
    with together(messages) as (start, _):
        futures = list(map(start, messages))
    assert [each.result() for each in futures] == [([key, VALUE], True) for key in "ab"]
