"""Calls that a project makes. All of this runs in its process, on queues with `keep`.

A case prepares for `count` operations, yields, performs them, and yields again if it then checks.
"""

import asyncio
import logging
import time
from io import StringIO
from uuid import uuid4

CALLS = {}
BARE = "A bare INSERT"
QUEUES = """
from django_delayqueue import Groups, Queue

jobs = Queue("jobs", keep=3600)
ordered = Queue("ordered", keep=3600, groups=Groups(ordered=True))
for queue in (jobs, ordered):
    queue.handler(lambda message: None)
"""


def call(name, count=150):
    def register(function):
        CALLS[name] = function, count
        return function

    return register


def measure(names, scale):
    """Each name, with the milliseconds that one operation of its case takes."""
    from django.db import connection
    from django.test.utils import setup_test_environment

    from django_delayqueue import Queue
    from tests.benchmarks.trial import empty_tables

    setup_test_environment()  # for the client that uses the admin
    logging.disable()  # each dead letter would be logged
    results = []
    for name in names:
        function, count = CALLS[name]
        count = max(round(count * scale), 10)
        for size in (10, count):  # the first warms up
            empty_tables(connection.cursor().execute, connection.vendor)
            case = function(Queue("ordered" if "ordered" in name else "jobs"), range(size))
            next(case)
            start = time.perf_counter()
            next(case, None)
            took = time.perf_counter() - start
            next(case, None)
        results.append((name, 1000 * took / count))
    return results


def offer_keys(queue, numbers, **options):
    from django_delayqueue import Offer

    queue.offer_batch(Offer(n, key=str(n), **options) for n in numbers)


def finish(queue, numbers, error=None):
    offer_keys(queue, numbers)
    while messages := queue.poll_many(500):
        queue.fail(messages, error) if error else queue.ack(messages)


def command(*arguments):
    from django.core.management import call_command

    call_command("delayqueue", *arguments, stdout=StringIO())


@call(BARE, 400)
def _(queue, numbers):
    from django.db import connection

    from tests.benchmarks.producers.bare_insert import INSERT

    sql = INSERT.replace('"', "`") if connection.vendor == "mysql" else INSERT
    yield
    for n in numbers:
        with connection.cursor() as cursor:
            cursor.execute(sql, [f"{n:09}", b"1", n, n, n])


@call("offer")
def _(queue, numbers):
    yield
    for n in numbers:
        queue.offer(n)


@call("offer, with a key")
def _(queue, numbers):
    yield
    for n in numbers:
        queue.offer(n, key=str(n))


@call("offer, replacing")
def _(queue, numbers):
    offer_keys(queue, numbers, delay=60)
    yield
    for n in numbers:
        queue.offer(-n, key=str(n))


@call("offer, with a key, to an ordered group")
def _(queue, numbers):
    yield
    for n in numbers:
        queue.offer(n, key=str(n), group="one")


@call("aoffer")
def _(queue, numbers):
    async def offer():
        for n in numbers:
            await queue.aoffer(n)

    yield
    asyncio.run(offer())


@call("offer_batch with keys, each", 5000)
def _(queue, numbers):
    yield
    offer_keys(queue, numbers)


@call("A task's enqueue")
def _(queue, numbers):
    from tests.benchmarks.producers.django_tasks import handle

    yield
    for n in numbers:
        handle.enqueue(n)


@call("A task's get_result")
def _(queue, numbers):
    from tests.benchmarks.producers.django_tasks import handle

    ids = [handle.enqueue(n).id for n in numbers]
    yield
    for id in ids:
        handle.get_result(id)


@call("poll and ack")
def _(queue, numbers):
    offer_keys(queue, numbers)
    yield
    for _ in numbers:
        assert queue.poll().ack()


@call("poll and ack, in an ordered group", 60)
def _(queue, numbers):
    from django_delayqueue import Offer

    queue.offer_batch(Offer(n, group="one") for n in numbers)
    yield
    for _ in numbers:
        assert queue.poll().ack()


@call("apoll and aack", 100)
def _(queue, numbers):
    async def consume():
        for _ in numbers:
            assert await (await queue.apoll()).aack()

    offer_keys(queue, numbers)
    yield
    asyncio.run(consume())


@call("poll_many(100) and ack, each", 3000)
def _(queue, numbers):
    offer_keys(queue, numbers)
    yield
    while messages := queue.poll_many(100):
        queue.ack(messages)


def on_each_key(name, prepare=offer_keys):
    @call(name)
    def _(queue, numbers):
        prepare(queue, numbers)
        yield
        for n in numbers:
            assert getattr(queue, name)(str(n))


def on_each_message(name, *arguments):
    @call(name, 100)
    def _(queue, numbers):
        offer_keys(queue, numbers)
        messages = queue.poll_many(len(numbers))
        yield
        for message in messages:
            assert getattr(message, name)(*arguments)


on_each_key("cancel")
on_each_key("drop")
on_each_key("has")
on_each_key("result", finish)
on_each_message("reject")
on_each_message("extend", 60)
on_each_message("move", "other")


@call("send_event")
def _(queue, numbers):
    offer_keys(queue, numbers)
    yield
    for n in numbers:
        assert queue.send_event(str(n), "paid", n)


@call("A queryset's hold and unhold, each", 2000)
def _(queue, numbers):
    offer_keys(queue, numbers, delay=60)
    yield
    assert queue.messages.hold() == queue.messages.unhold() == len(numbers)


@call("A queryset's cancel, each", 2000)
def _(queue, numbers):
    offer_keys(queue, numbers)
    yield
    assert queue.messages.cancel() == len(numbers)


@call("The admin's Cancel, each", 2000)
def _(queue, numbers):
    from django.contrib.auth.models import User
    from django.test import Client

    from tests.admin.pages import MESSAGES, choose, submit

    client = Client()
    client.force_login(User.objects.create_superuser(uuid4().hex))
    offer_keys(queue, numbers)
    page = client.get(MESSAGES)
    yield
    submit(choose(page, "cancel", everything=True))
    yield
    assert not queue.messages.exists()


@call("delayqueue retry, each", 2000)
def _(queue, numbers):
    from django_delayqueue import Fail

    finish(queue, numbers, Fail("As planned."))
    yield
    command("retry", "jobs")
    yield
    assert queue.messages.count() == len(numbers)


@call("delayqueue prune, each", 3000)
def _(queue, numbers):
    finish(queue, numbers)
    time.sleep(0.01)
    yield
    command("prune", "jobs", "--succeeded-older-than", "0.001")
    yield
    assert not queue.history.exists()


@call("delayqueue status, each", 5000)
def _(queue, numbers):
    offer_keys(queue, numbers)
    yield
    command("status")


def draining(queue, numbers):
    from django_delayqueue import Offer
    from django_delayqueue.testing import drain

    queue.offer_batch(Offer(n, group="one") for n in numbers)
    yield
    assert drain(queue.name) == len(numbers)


call("drain(), each", 100)(draining)
call("drain() of an ordered group, each", 60)(draining)
