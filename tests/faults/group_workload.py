"""The queues with groups, and their producers. All of this runs in the project's processes."""

import json
import random
import secrets
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from django.db import Error, connection, transaction

from django_delayqueue import Groups, Offer, Queue, Retry
from django_delayqueue.core import clock
from django_delayqueue.models import DelayedMessage
from tests.faults.group_plan import (
    BATCH,
    EXACTLY_ONCE,
    GROUPS,
    JOURNAL_FILE,
    PRODUCERS,
    group_of,
    numbers_of,
    queue_of,
)
from tests.faults.plan import ALLOWANCE_FILE, LEASE, SECOND_VERSION, SEED, is_picked
from tests.support.records import record
from tests.testapp.models import Effect

SHARE = 0.4
"""Of the allowance, to be offered to groups on top of it."""
LINGER = 0.2

QUEUES = {
    name: Queue(
        name,
        groups=Groups(**options),
        delivery="exactly-once" if name in EXACTLY_ONCE else "at-least-once",
        lease=LEASE,
        max_lapses=1000,
        retry=lambda failures, exception: 0.1,
        keep=0,
    )
    for name, options in GROUPS.items()
}


class Planned(Exception):
    pass


def journal(event, **facts):
    with open(JOURNAL_FILE, "ab", buffering=0) as file:
        file.write(json.dumps({"event": event, "at": clock.now_ms(), **facts}).encode() + b"\n")


def claimed_at(message):
    """None if the message has been replaced, or its lease has passed to another worker."""
    row = DelayedMessage.objects.filter(pk=message._lease.id, lockUuid=message._lease.token)
    moment = row.values_list("lastAttemptAt", flat=True).first()
    return moment and clock.to_ms(moment)


def work(*messages):
    run, numbers = secrets.token_hex(8), [message.payload for message in messages]
    journal("start", run=run, numbers=numbers, claimed_at=claimed_at(messages[0]))
    succeeded = False
    try:
        Effect.objects.bulk_create([Effect(key=f"group-effect {n}") for n in numbers])
        time.sleep(0.1 if is_picked(numbers[-1], 5) else 0.01)
        if any(is_picked(each.payload, 11) and each.attempt == 1 for each in messages):
            raise Planned
        if is_picked(numbers[0], 23) and messages[0].attempt == 1:
            raise Retry(0.1, pause="queue" if numbers[0] % 4 == 0 else "group")
        succeeded = True
    finally:
        journal("end", run=run, succeeded=succeeded)


for name, queue in QUEUES.items():
    if name.endswith("batched"):
        queue.handler(batch=4)(lambda messages: work(*messages))
    else:
        queue.handler(work)


def producers():
    """Functions that never return, each for a thread of its own."""
    return [*[partial(produce, producer) for producer in range(PRODUCERS)], meddle, steer]


def produce(producer):
    batches, offered, used = count(producer, PRODUCERS), 0, 0
    while True:
        allowance = int(Path(ALLOWANCE_FILE).read_text())
        try:
            if offered < allowance * SHARE / PRODUCERS:
                offered += offer_batch(next(batches), LINGER * producer)
            elif used != allowance:
                record(producer=producer, used=(used := allowance))
            else:
                time.sleep(0.05)
        except Error:
            reconnect()


def offer_batch(batch, linger):
    """The four ways of offering take turns, so that they mix within a group."""
    numbers = numbers_of(batch)
    with transaction.atomic():
        Effect.objects.create(key=f"group-batch {batch}")
        for index, (name, queue) in enumerate(QUEUES.items()):
            is_single, has_keys = divmod((index + batch + batch // 3) % 4, 2)
            # Keys fall as numbers rise, so that their order cannot pass for the order of offering.
            options = {
                n: {"group": group_of(n), "priority": n % 2}
                | ({"key": str(SECOND_VERSION - n)} if has_keys else {})
                for n in numbers
                if queue_of(n) == name
            }
            if is_single:
                for number, own in options.items():
                    queue.offer(number, **own)
            else:
                queue.offer_batch(Offer(number, **own) for number, own in options.items())
        time.sleep(linger)
        if batch % 9 == 5:
            transaction.set_rollback(True)
            return 0
        journal("committing", numbers=list(numbers))
    return BATCH


def meddle():
    """While a message runs, replace it, or offer its debounced group one more edit."""
    seen = set()
    while True:
        try:
            running = DelayedMessage.objects.running().filter(group__isnull=False)
            for key, payload in running.values_list("pKey", "payload"):
                if (number := int(payload)) < SECOND_VERSION and number not in seen:
                    seen.add(number)
                    if number % 10 == 0:
                        offer_again(number, "group-replaced", key=key)
                    elif queue_of(number).startswith("debounced"):
                        offer_again(number, "group-edited")
            time.sleep(0.03)
        except Error:
            reconnect()


def offer_again(number, what, **options):
    again = number + SECOND_VERSION
    with transaction.atomic():
        Effect.objects.create(key=f"{what} {number}")
        QUEUES[queue_of(number)].offer(again, group=group_of(number), **options)
        if number % 4 == 0:  # the handler returns meanwhile
            time.sleep(LINGER)
        journal("committing", numbers=[again])


def steer():
    """Pause or limit each busy group once, and now and then its whole queue."""
    chooser, steered = random.Random(SEED), set()
    live = DelayedMessage.objects.filter(group__isnull=False).values_list("group", flat=True)
    while True:
        if not (groups := insist(lambda: sorted(set(live[:200]) - steered))):
            time.sleep(0.2)
            continue
        steered.add(group := chooser.choice(groups))
        queue = QUEUES[group.partition("/")[0]]
        if chooser.random() < 0.2:
            insist(partial(queue.set_limits, concurrency=3))
        if queue.groups.is_serial or chooser.random() < 0.3:
            most, begin, end = 0, partial(queue.pause, group), partial(queue.resume, group)
        else:
            most, begin = 1, partial(queue.set_limits, group, concurrency=1)
            end = partial(queue.set_limits, group, concurrency=None)
        insist(begin)
        journal("steered", group=group, most=most)
        time.sleep(chooser.uniform(0.1, 0.5))
        journal("unsteered", group=group)
        insist(end)
        insist(partial(queue.set_limits, concurrency=None))


def insist(call):
    while True:
        try:
            return call()
        except Error:
            reconnect()


def reconnect():
    """The transaction may have committed or not. Its numbers are not used again."""
    with suppress(Error):
        connection.close()
    time.sleep(0.05)
