"""One worker on more queues than it looks at in a round."""

from collections import Counter

from django.db import transaction

from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage
from tests.support.waiting import wait_until

messages = DelayedMessage.objects
NAMES = [f"jobs-{number}" for number in range(50)]


def fill(count):
    with transaction.atomic():
        for name in NAMES:
            messages.offer_batch(name, map(Offer, range(count)))


def test_every_queue_has_a_turn_before_any_has_two(project, declare):
    declare(f"""
        def handle(message):
            record(queue=message.queue, payload=message.payload)

        for name in {NAMES}:
            Queue(name).handler(handle)
    """)
    fill(3)

    assert project.worker("--threads", 1, "--burst").wait() == 0

    runs = [(each["queue"], each["payload"]) for each in project.records()]
    assert sorted(runs[: len(NAMES)]) == sorted((name, 0) for name in NAMES)
    assert Counter(runs) == Counter((name, number) for name in NAMES for number in range(3))


def test_resting_queues_wake_for_an_offer_a_due_time_and_a_resume(project, declare):
    declare(f"for name in {NAMES}: Queue(name).handler(note)")
    messages.pause(NAMES[7])
    fill(1)
    project.worker()
    wait_until(lambda: messages.count() == 1)
    assert messages.get().queue_name == NAMES[7]

    messages.offer(NAMES[20], 0, key="now")
    messages.offer(NAMES[40], 0, key="delayed", delay=0.3)
    messages.resume(NAMES[7])

    wait_until(lambda: not messages.exists())
    assert len(project.records()) == len(NAMES) + 2


def test_slow_peeks_add_no_pause_query_for_each_queue(project, declare):
    declare(f"""
        from django.db.backends.signals import connection_created
        from django_delayqueue.worker import poller
        from django_delayqueue.worker.dispatcher import Dispatcher

        # On a busy machine, a round could outlast the time for which a slow peek is trusted.
        poller.RESUME_FACTOR = 10_000
        rounds, dispatch = [], Dispatcher.dispatch

        def count_rounds(*arguments, **options):
            rounds.append(None)
            return dispatch(*arguments, **options)

        Dispatcher.dispatch = count_rounds

        def slow_peeks(execute, sql, *arguments):
            if sql.startswith("SELECT name, paused"):
                record(event="pause query", round=len(rounds))
            elif "WHERE paused" in sql:
                time.sleep(0.05)
            return execute(sql, *arguments)

        def watch(connection, **_):
            connection.execute_wrappers.append(slow_peeks)

        connection_created.connect(watch)
        for name in {NAMES}:
            Queue(name).handler(lambda message: None)
    """)
    fill(20)

    assert project.worker("--burst").wait() == 0

    assert not messages.exists()
    in_each_round = Counter(each["round"] for each in project.records(event="pause query"))
    assert set(in_each_round.values()) == {1}
