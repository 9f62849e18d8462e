"""Drain beside 100,000 groups that cannot run, on PostgreSQL.

The drain of 500 ordered groups, with 15,000 messages, in three tables. One is otherwise empty. In
the second, a dead letter has stopped each of 100,000 more groups of the same queue, and a message
is blocked behind it. In the third, each of 100,000 more groups has a message that is not yet due.
The tables are filled once, and vacuumed before each of their five turns.
"""

from dataclasses import replace
from datetime import UTC, datetime

from tests.benchmarks import producers
from tests.benchmarks.contenders import ORDERED, OURS
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.scenarios.backlog import DUE, FUTURE
from tests.benchmarks.trial import PATIENCE

QUEUES = """
import logging
from django_delayqueue import Fail, Groups, Queue
from tests.benchmarks.handled import note

logging.disable()  # Or each dead letter would write a traceback.
jobs = Queue("jobs", groups=Groups(ordered=True))

@jobs.handler
def handle(message):
    if not message.payload:
        raise Fail("It is empty.")
    note(message.payload["number"])
"""
ALONE, STOPPED, NOT_DUE = (
    replace(ORDERED, name=f"{OURS}, {note}", unfinished=DUE, queues=QUEUES)
    for note in ("alone", "beside stopped groups", "beside groups not yet due")
)


def offer_one_to_each(count, at=None):
    from django_delayqueue import Offer
    from django_delayqueue.models import DelayedMessage

    for numbers in producers.batches(0, count):
        offers = [Offer({}, group=f"waiting/{number}", at=at) for number in numbers]
        DelayedMessage.objects.offer_batch("jobs", offers)


def offer_for_later(count):
    offer_one_to_each(count, datetime.fromtimestamp(FUTURE / 1000, UTC))


def count_stopped_and_blocked():
    from django_delayqueue.models import ArchivedMessage, DelayedMessage

    return ArchivedMessage.objects.stopping().count(), DelayedMessage.objects.blocked().count()


def stop_groups(trial, count):
    """The first message of each group fails for good, and the second is blocked behind it."""
    for _ in range(2):
        trial.call(offer_one_to_each, count)
    trial.query("ANALYZE")
    worker = trial.start_worker()
    worker.wait_for(lambda: not trial.unfinished(), PATIENCE, "the groups to stop", longest_pause=1)
    worker.kill_all()


def run(bench):
    count = bench.size(100_000)
    with (
        bench.trial(ALONE) as alone,
        bench.trial(STOPPED) as stopped,
        bench.trial(NOT_DUE) as not_due,
    ):
        not_due.call(offer_for_later, count)
        stop_groups(stopped, count)
        stopped.query("CHECKPOINT")
        trials = {trial.contender.name: trial for trial in (stopped, alone, not_due)}

        def measure(name):
            trials[name].query("VACUUM")
            return trials[name].drain(bench.size(15_000))

        samples = bench.interleave(measure, [*trials], rounds=5)
        if (found := stopped.call(count_stopped_and_blocked)) != [count, count]:
            raise AssertionError(f"Of {count} groups, the stopped and the blocked are {found}.")
    yield (rates := Figures("Drain", "messages/s", samples))
    for what, contender in [("stopped groups", STOPPED), ("groups not yet due", NOT_DUE)]:
        share = rates.ratio(contender, ALONE)
        yield Target(f"Beside {what}, share of the rate alone", share, at_least=0.8)
