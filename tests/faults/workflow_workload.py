"""The workflows, and their producers. All of this runs in the project's processes."""

import json
import random
import time
from functools import partial
from itertools import count
from pathlib import Path

from django.db import Error, transaction

from django_delayqueue import EventTimeout, Fail, Queue
from django_delayqueue.core import clock
from django_delayqueue.models import DelayedMessage
from django_delayqueue.models.steps import Step
from tests.faults import workflow_plan as plan
from tests.faults.group_workload import Planned, claimed_at, reconnect
from tests.faults.plan import ALLOWANCE_FILE, LEASE, SEED, is_picked
from tests.support.records import record
from tests.testapp.models import Effect

SHARE = 0.03
"""Of the allowance, to be offered as workflows on top of it."""
LINGER = 0.1

QUEUES = {
    name: Queue(
        name,
        delivery="exactly-once" if "atomic" in name else "at-least-once",
        lease=LEASE,
        max_lapses=1000,
        retry=lambda failures, exception: 0.1,
        keep=None if "kept" in name else 0,
    )
    for name in plan.PARENTS + plan.CHILDREN
}
event_ids = count(1)
dice = random.Random(SEED)


def enter(number, what, *facts):
    """Write a row of the ledger, which commits or rolls back with the work around it."""
    text = json.dumps([what, *facts], separators=(",", ":"), default=lambda error: plan.FAILED)
    Effect.objects.create(key=f"{text} {number}")


def work(message, stage, previous, outcome, branch=None):
    """A step. It notes its branch and what the calls before it gave, and returns the time."""
    # A worker that has lost its lease cannot know what its successor has recorded.
    if Step.objects.filter(pKey=message.key, sort="step", name=stage) and claimed_at(message):
        record(recorded_step_ran=message.payload)
    enter(message.payload, "step", stage, branch, previous, outcome)
    time.sleep(0.05 if is_picked(message.payload, 4) else 0)
    if is_picked(message.payload, 13) and message.attempt in (1, 3):
        raise Planned
    return clock.now_ms()


class Declined(Exception):
    pass


def charge():
    """Left to chance, so that a replay which called it again would soon take the other branch."""
    if dice.random() < 0.5:
        raise Declined
    return plan.CHARGED


def children(number):
    return [QUEUES[plan.queue_of(child)].child(child) for child in plan.children_of(number)]


def waits(number, step, sleep, receive_event, gather):
    """What comes before the step of each stage."""
    return {
        "paid": partial(step, "charge", charge),
        "nap": partial(sleep, "sleep", 0.1),
        "event": partial(receive_event, "go"),
        "racer": partial(receive_event, "go", timeout=plan.TIMEOUT_MS / 1000),
        "parts": partial(gather, "gather", children(number), return_exceptions=True),
    }


def run_workflow(message):
    wait = waits(
        message.payload, message.step, message.sleep, message.receive_event, message.gather
    )
    previous = branch = None
    for stage in plan.stages_of(message.payload):
        try:
            outcome = wait[stage]() if stage in wait else None
        except EventTimeout:
            outcome = None
        except Declined:
            outcome = plan.DECLINED
        branch = outcome if stage == "paid" else branch
        previous = message.step(stage, work, message, stage, previous, outcome, branch)


async def run_workflow_on_the_loop(message):
    wait = waits(
        message.payload, message.astep, message.asleep, message.areceive_event, message.agather
    )
    previous = branch = None
    for stage in plan.stages_of(message.payload):
        try:
            outcome = await wait[stage]() if stage in wait else None
        except EventTimeout:
            outcome = None
        except Declined:
            outcome = plan.DECLINED
        branch = outcome if stage == "paid" else branch
        previous = await message.astep(stage, work, message, stage, previous, outcome, branch)


def run_child(message):
    if plan.is_doomed(message.payload):
        raise Fail("As planned.")
    message.step("start", work, message, "start", None, None)
    return message.payload + sum(message.gather("gather", children(message.payload)))


for name in plan.PARENTS:
    QUEUES[name].handler(run_workflow_on_the_loop if "async" in name else run_workflow)
for name in plan.CHILDREN:
    QUEUES[name].handler(run_child)


def producers():
    """Functions that never return, each for a thread of its own."""
    return [produce, partial(keep_doing, race_timeouts), partial(keep_doing, cancel_some)]


def produce():
    batches, offered, used = count(), 0, 0
    while True:
        allowance = int(Path(ALLOWANCE_FILE).read_text())
        if offered < allowance * SHARE:
            numbers = plan.numbers_of(next(batches))
            try:
                offered += offer(numbers)
            except Error:
                reconnect()
            # Even after an error: the offer may have committed, and then they wait for this.
            for number in numbers:
                send_until_committed(number)
        elif used != allowance:
            record(workflows_for=(used := allowance))
        else:
            time.sleep(0.05)


def offer(numbers):
    with transaction.atomic():
        for number in numbers:
            enter(number, "offered")
            QUEUES[plan.queue_of(number)].offer(number, key=str(number))
    return len(numbers)


def send_until_committed(number):
    while True:
        try:
            if number % 4 == 1:
                send(number, commit=False)
            return send(number, linger=LINGER if number % 8 == 2 else 0)
        except Error:
            reconnect()


def send(number, linger=0, commit=True):
    id = next(event_ids)
    with transaction.atomic():
        if QUEUES[plan.queue_of(number)].send_event(str(number), "go", id):
            enter(number, "sent", id)
        time.sleep(linger)
        transaction.set_rollback(not commit)
    if commit:
        record(event_to=number, committed_by=clock.now_ms())


def keep_doing(function):
    seen = set()
    while True:
        try:
            function(seen)
            time.sleep(0.04)
        except Error:
            reconnect()


def race_timeouts(seen):
    waiting = Step.objects.filter(sort="receive", occurrence=2, finishedAt=None)
    for key, until in waiting.values_list("pKey", "until"):
        if key not in seen and clock.to_ms(until) - clock.now_ms() < dice.uniform(-50, 150):
            seen.add(key)
            send(int(key), linger=dice.choice([0, 0, LINGER]))


def cancel_some(seen):
    """Of every seventh workflow, half as they wait for children, and half as they run again."""
    for row in DelayedMessage.objects.filter(pKind__startswith="flow", waitsFor__isnull=False):
        number = int(row.pKey)
        is_time = row.is_running if number % 2 else row.waitsFor.startswith("gather")
        if number % 7 == 0 and number not in seen and is_time:
            with transaction.atomic():
                if QUEUES[plan.queue_of(number)].cancel(row.pKey):
                    enter(number, "cancelled")
            seen.add(number)
