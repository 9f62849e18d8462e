"""Work for one worker at its defaults. Each figure is a number of messages a second."""

import time
from dataclasses import dataclass, field
from secrets import token_hex

from tests.benchmarks.contenders import task_backend

SECONDS = 1.5
"""A drain that takes longer is judged by how far it has got by then."""
FILL_AND_WORK = """
import sys
from django.core.management import call_command
from tests.benchmarks.cliffs.drains import fill
fill(sys.argv[1], int(sys.argv[2]))
call_command("run_delayqueue_worker")
"""
DECLARE = """
from django_delayqueue import Fail, Groups, Queue
from tests.benchmarks.five_steps import add_one, run_job
from tests.benchmarks.handled import note
from tests.benchmarks.models import Effect

jobs = Queue("jobs", {options})
{handler}
for number in range(1, {queues}):
    Queue(f"jobs-{{number}}").handler(handle)
"""
PLAIN = """
@jobs.handler
def handle(message):
    note(message.payload["number"])
"""
BATCH = """
@jobs.handler(batch=100)
def handle(messages):
    for message in messages:
        note(message.payload["number"])
"""
WRITING = PLAIN.replace("    note", "    Effect.objects.create(number=0)\n    note")
WRITING_BATCH = BATCH.replace(
    "    for", "    Effect.objects.bulk_create(Effect(number=0) for _ in messages)\n    for"
)
FAILING = PLAIN + """    raise Fail(f"No answer about order {message.payload['number']}.")"""
FIVE_STEPS = """
@jobs.handler
def handle(message):
    run_job(message.payload["number"], lambda name, value: message.step(name, add_one, value))
"""
MANY_STEPS = """
@jobs.handler
def handle(message):
    for number in range(message.payload["number"]):
        message.step("note", note, number)
        if number % {pause_every} == 0:
            message.sleep("pause", 0.001)
"""
LOCALE = {"DELAYQUEUE": {"MIDDLEWARE": ["django_delayqueue.integrations.locale.LocaleMiddleware"]}}
TASKS = task_backend("django_delayqueue.task_backend.DelayQueueBackend")
ORDERED = "groups=Groups(ordered=True)"


@dataclass(frozen=True)
class Drain:
    options: str = ""
    count: int = 5000
    handler: str = PLAIN
    groups: int = 0
    queues: int = 1
    padding: int = 0
    settings: dict = field(default_factory=dict)
    is_one_workflow: bool = False
    """If so, `count` is the number of its steps, and it runs to its end however long that takes."""
    is_new: bool = False
    """Whether the release lacks it."""

    def declare(self, trial):
        trial.redeclare(DECLARE.format_map(vars(self)), self.settings)


DRAINS = {
    "Plain": Drain(count=30_000),
    "With keep": Drain("keep=3600", 20_000),
    "Async handler": Drain(count=15_000, handler=PLAIN.replace("def ", "async def ")),
    "Batch handler": Drain(count=30_000, handler=BATCH),
    "Tasks": Drain(count=10_000, handler="", settings=TASKS),
    "Every message becomes a dead letter": Drain(count=8000, handler=FAILING),
    "200 queues": Drain(count=20_000, queues=200),
    "2,000 queues": Drain(count=8000, queues=2000),
    "One ordered group": Drain(ORDERED, 3000, groups=1),
    "Ten ordered groups": Drain(ORDERED, groups=10),
    "500 ordered groups": Drain(ORDERED, 10_000, groups=500),
    "An ordered group for each message": Drain(ORDERED, 15_000, groups=10**9),
    "500 groups with a far rate": Drain('groups=Groups(rate="1000/s")', 10_000, groups=500),
    "Three groups with concurrency=2": Drain("groups=Groups(concurrency=2)", groups=3),
    "Debounce, 500 groups": Drain("groups=Groups(debounce=0.01)", handler=BATCH, groups=500),
    "concurrency=1": Drain("concurrency=1", 8000),
    "concurrency=4": Drain("concurrency=4", 8000),
    "A far concurrency": Drain("concurrency=10_000", 20_000),
    "A far rate": Drain('rate="1000000/s"', 20_000),
    "threads=2": Drain("threads=2", 15_000),
    "At most once": Drain('delivery="at-most-once"'),
    "At most once, batches with keep": Drain('delivery="at-most-once", keep=3600', handler=BATCH),
    "Exactly once": Drain('delivery="exactly-once"', 3000, WRITING),
    "Exactly once, batches": Drain('delivery="exactly-once"', 20_000, WRITING_BATCH),
    "LocaleMiddleware": Drain(count=20_000, settings=LOCALE),
    "Payloads of 20 KB": Drain(count=4000, padding=20_000),
    "Isolated": Drain("isolated=True", 10_000, is_new=True),
    "Jobs of five steps": Drain(count=1500, handler=FIVE_STEPS),
    "Steps of one workflow of 2,000": Drain(
        count=2000, handler=MANY_STEPS.format(pause_every=10**9), is_one_workflow=True
    ),
    "The same, with a wait after every 20": Drain(
        count=2000, handler=MANY_STEPS.format(pause_every=20), is_one_workflow=True
    ),
}


def fill(name, count):
    from django.db import connection

    from django_delayqueue import Offer, Queue
    from tests.benchmarks.producers import batches

    case = DRAINS[name]
    if case.settings is TASKS:
        from tests.benchmarks.producers.django_tasks import offer_batches

        offer_batches(batches(0, count))
    elif case.is_one_workflow:
        Queue("jobs").offer({"number": count})
    else:
        for index in range(case.queues):
            Queue(f"jobs-{index}" if index else "jobs").offer_batch(
                Offer(payload(n, case.padding), group=str(n % case.groups) if case.groups else None)
                for n in range(index, count, case.queues)
            )
    if connection.vendor == "postgresql":  # as autovacuum would have, in a database in use
        connection.cursor().execute("ANALYZE delayed_queue")
    connection.close()


def payload(number, padding):
    """The padding is random, so that no database can compress it away."""
    return {"number": number} | ({"text": token_hex(padding // 2)} if padding else {})


def drain(trial, name, count):
    case, handled = DRAINS[name], trial.handled
    case.declare(trial)
    worker = trial.start_script(FILL_AND_WORK, name, str(count))
    worker.wait_for(lambda: len(handled), 600, "the first handler", longest_pause=0.02)
    deadline = time.time() + (600 if case.is_one_workflow else SECONDS)

    def is_over():
        return len(handled) >= count or time.time() > deadline

    worker.wait_for(is_over, 900, "the drain", longest_pause=0.01)
    ends = [trial.wait_until_done(worker, count)[1]] if len(handled) >= count else []
    worker.kill_all()
    times = handled.times_so_far()
    if case.options == ORDERED:
        handled.expect_order(case.groups)
    return len(times) / (max(times + ends) - min(times))
