"""However a message leaves its place, `finish` sees it, and reactions share its transaction."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_delayqueue import CronMessage, Fail, Offer, Queue, Topic, cron
from django_delayqueue.groups import exits as group_exits
from django_delayqueue.lifecycle import prune
from django_delayqueue.lifecycle.exits import Removal
from django_delayqueue.models import DelayedMessage, Permit
from django_delayqueue.testing import drain
from tests.testapp.models import Effect, Invoice, OwnMessage


class Recorder:
    def __init__(self):
        self.batches = []
        self.error = None

    def applies_to(self, store, rows):
        return store.queue.name == "jobs"

    def react(self, store, exits, finish):
        assert connection.in_atomic_block
        names = {
            row.key: exit.name.title() if isinstance(exit, Removal) else type(exit).__name__
            for row, exit in exits.items()
        }
        self.batches.append(names)
        if self.error:
            raise self.error


@pytest.fixture
def reaction(monkeypatch):
    """Stands in for the reaction of groups."""
    recorder = Recorder()
    monkeypatch.setattr(group_exits, "applies_to", recorder.applies_to)
    monkeypatch.setattr(group_exits, "react", recorder.react)
    return recorder


def handled_by(handler):
    def run(it):
        it.queue.handler(handler)
        drain(it.queue, raise_errors=False)

    return run


def failing(message):
    raise Fail("no")


def after(seconds, action):
    return lambda it: (it.clock.shift(seconds), action(it))


def lapse_twice(it):
    for _ in range(3):
        it.queue.poll(lease=1)
        it.clock.shift(2)


def publish(it):
    topic = Topic("news")
    for name in ("bystander", "jobs"):
        topic.subscribe(name)
    topic.publish("new", key="k")


def clear_expired(it):
    list(prune.clear_expired(it.model, "default"))


# The queue's options, what happens to its one message, and the exits that this amounts to.
EXITS = {
    "ack": ({}, lambda it: it.queue.poll().ack(), ["Succeeded"]),
    "ack, kept": ({"keep": None}, lambda it: it.queue.ack(it.queue.poll().receipt), ["Succeeded"]),
    "reject": ({}, lambda it: it.queue.poll().reject(), ["Snoozed"]),
    "retry": ({}, lambda it: it.queue.poll().fail("no"), ["Failed"]),
    "success": ({}, handled_by(print), ["Succeeded"]),
    "dead letter": ({}, handled_by(failing), ["Failed"]),
    "exactly once": ({"delivery": "exactly-once"}, handled_by(print), ["Succeeded"]),
    "at most once": ({"delivery": "at-most-once"}, handled_by(print), ["Started", "Succeeded"]),
    "too many lapses": ({"max_lapses": 2}, lapse_twice, ["Failed"]),
    "expiry at a claim": ({}, after(61, lambda it: it.queue.poll()), ["Expired"]),
    "expiry by a prune": ({}, after(61, clear_expired), ["Expired"]),
    "drop": ({}, lambda it: it.queue.drop("k"), ["Deleted"]),
    "delete()": ({}, lambda it: it.queue.messages.delete(), ["Deleted"]),
    "move": ({}, lambda it: it.queue.poll().move("elsewhere"), ["Moved"]),
    "cancel": ({}, lambda it: it.queue.messages.cancel(), ["Cancelled"]),
    "hold": ({}, lambda it: it.queue.messages.hold(), ["Changed"]),
    "reschedule": ({}, lambda it: it.queue.messages.reschedule(delay=5), ["Changed"]),
    "unassign": ({}, lambda it: (it.queue.poll(), it.queue.messages.unassign()), ["Changed"]),
    "replacement": ({}, lambda it: it.queue.offer("new", key="k"), ["Replaced"]),
    "replacement by a topic": ({}, publish, ["Replaced"]),
    "an ignored offer": ({}, lambda it: it.queue.offer("new", key="k", can_update=False), []),
}


@pytest.mark.parametrize(("options", "action", "exits"), EXITS.values(), ids=EXITS)
def test_each_exit_reaches_a_reaction(make_queue, model, clock, reaction, options, action, exits):
    queue = make_queue(**options)
    queue.offer("old", key="k", expires=60)

    action(SimpleNamespace(queue=queue, model=model, clock=clock))

    assert reaction.batches == [{"k": exit} for exit in exits]


def test_a_removed_tick_does(queue, now, clock, reaction):
    cron.install_tick(queue, "report", "v1", [CronMessage(1, now + timedelta(hours=1))])
    [key] = queue.messages.values_list("pKey", flat=True)

    cron.uninstall_tick(queue, "report", "v1")

    assert reaction.batches == [{key: "Deleted"}]


def test_a_cascade_does(db, reaction):
    effect = Effect.objects.create()
    Queue("jobs", model=OwnMessage).offer(1, key="k", fields={"effect": effect})

    effect.delete()

    assert reaction.batches == [{"k": "Deleted"}]


def test_the_rows_of_a_queued_model_do(db, reaction):
    queue, invoice = Queue("jobs", model=Invoice), Invoice.objects.create()
    key = str(invoice.pk)

    invoice.schedule()
    queue.poll().ack()

    assert reaction.batches == [{key: exit} for exit in ("Changed", "Succeeded")]


def test_a_reaction_gets_a_whole_batch_less_its_lost_leases(queue, reaction):
    queue.offer_batch(Offer(0, key=key) for key in "abc")
    messages = queue.poll_many(3)
    queue.messages.filter(pKey="b").update(lockUuid="another consumer's")

    queue.ack(messages)

    assert reaction.batches == [{"a": "Succeeded", "c": "Succeeded"}]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("exit", ["ack", "replacement"])
def test_a_reaction_that_raises_undoes_the_exit(reaction, exit):
    queue, heard = Queue("jobs", concurrency=1), []
    queue.on_success(lambda message, result: heard.append(message.key))
    queue.offer("old", key="k")
    message, reaction.error = queue.poll(), ZeroDivisionError()

    with pytest.raises(ZeroDivisionError):
        message.ack() if exit == "ack" else queue.offer("new", key="k")

    assert queue.messages.running().get().decoded_payload == "old"
    assert (Permit.objects.count(), heard) == (1, [])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("commits", [True, False])
def test_events_wait_for_the_commit(commits):
    queue, heard = Queue("jobs"), []
    queue.on_success(lambda message, result: heard.append(message.key))
    queue.offer(0, key="k")
    message = queue.poll()

    with transaction.atomic():
        assert message.ack()
        assert heard == []
        transaction.set_rollback(not commits)

    assert heard == (["k"] if commits else [])


@pytest.mark.only_on("postgresql")
@pytest.mark.django_db(transaction=True)
def test_a_queue_with_no_reaction_keeps_its_single_statements(reaction):
    queue = Queue("bystander")
    queue.offer(0, key="k")
    message = queue.poll()

    with CaptureQueriesContext(connection) as queries:
        message.ack()
        DelayedMessage.objects.offer("bystander", 0, key="k")

    assert [query["sql"].split()[0] for query in queries] == ["DELETE", "INSERT"]


@pytest.mark.parametrize("options", [{"concurrency": 5}, {"delivery": "at-most-once", "keep": 60}])
def test_a_hook_whose_query_fails_does_not_spoil_a_test_case(db, clock, options):
    queue, heard = Queue("jobs", max_lapses=2, **options), []
    queue.handler(batch=2)(failing)
    queue.on_failure(lambda message, error: (heard.append(1), Effect.objects.create(key=None)))
    queue.offer_batch(map(Offer, range(2)))
    queue.messages.update(lapseCount=2 * ("concurrency" in options))

    drain(raise_errors=False)

    assert len(heard) == queue.history.failed().count() == 2
