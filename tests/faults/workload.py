"""The queues and the producer of a fault run. All of this runs in the project's processes."""

import asyncio
import os
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Thread

from django.db import Error, connection, transaction

from django_delayqueue import Offer, Queue
from django_delayqueue.models import DelayedMessage
from tests.benchmarks.handled import note
from tests.faults import group_workload, key_workload, workflow_workload
from tests.faults.plan import (
    ALLOWANCE_FILE,
    BATCH,
    GUARANTEES,
    LEASE,
    LIMITS,
    SECOND_VERSION,
    is_picked,
    queue_of,
)
from tests.support.records import record
from tests.testapp.models import Effect

QUEUES = {
    name: Queue(
        name,
        delivery=delivery,
        lease=LEASE,
        max_lapses=1000,
        retry=lambda failures, exception: 0.1,
        keep=None if name == "batched" else 0,
        **LIMITS.get(name, {}),
    )
    for name, delivery in GUARANTEES.items()
}


class Planned(Exception):
    pass


def pause_of(message):
    """Some messages are slow, so that faults and replacements find handlers at work."""
    return 0.1 if is_picked(message.payload, 97) else 0


def work(*messages):
    for message in messages:
        note(message.payload)
    Effect.objects.bulk_create([Effect(key=f"effect {each.payload}") for each in messages])
    time.sleep(max(map(pause_of, messages)))
    if any(is_picked(each.payload, 101) and each.attempt == 1 for each in messages):
        raise Planned


for name in ("plain", "atomic", "once", "limited", "metered"):
    QUEUES[name].handler(work)
QUEUES["batched"].handler(batch=10)(lambda messages: work(*messages))


@QUEUES["async"].handler
async def work_on_the_loop(message):
    note(message.payload)
    await asyncio.sleep(pause_of(message))
    await Effect.objects.acreate(key=f"effect {message.payload}")


def run_producers(workflows):
    others = [key_workload.produce, *group_workload.producers()]
    others += workflow_workload.producers() if workflows else []
    for producer in others:
        Thread(target=exit_if_it_fails, args=[producer], daemon=True).start()
    produce()


def exit_if_it_fails(function):
    try:
        function()
    finally:
        traceback.print_exc()
        os._exit(1)


def produce():
    """Offer as many as the allowance says. Each transaction leaves a row that proves its commit."""
    batches, offered = count(), 0
    while True:
        try:
            if offered < int(Path(ALLOWANCE_FILE).read_text()):
                offered += offer_batch(next(batches))
                record(offered=offered)
            else:
                time.sleep(0.05)
            replace_running()
        except Error:  # It may have committed or not. The numbers are not used again.
            with suppress(Error):
                connection.close()
            time.sleep(0.05)


def offer_batch(batch):
    numbers = range(batch * BATCH, (batch + 1) * BATCH)
    with transaction.atomic():
        Effect.objects.create(key=f"batch {batch}")
        for name, queue in QUEUES.items():
            queue.offer_batch(
                Offer(n, key=str(n), priority=n % 2, delay=0.3 if n % 7 == 0 else 0)
                for n in numbers
                if queue_of(n) == name
            )
        if batch % 10 == 3:
            transaction.set_rollback(True)
            return 0
    record(confirmed=batch)
    return BATCH


def replace_running():
    """Offer a running key again. Only the fence keeps the old run's ack off the new version."""
    ours = DelayedMessage.objects.filter(pKind__in=[queue.kind for queue in QUEUES.values()])
    running = ours.running().values_list("pKey", "payload")
    for key, payload in running[:200]:
        number = int(payload)
        if number < SECOND_VERSION and (is_picked(number, 97) or is_picked(number, 13)):
            with transaction.atomic():
                Effect.objects.create(key=f"replaced {number}")
                QUEUES[queue_of(number)].offer(number + SECOND_VERSION, key=key, delay=0.5)
