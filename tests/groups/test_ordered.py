from contextvars import copy_context
from datetime import timedelta

import pytest
from django.db import connection, transaction

from django_delayqueue import Backoff, Fail, Offer, Queue, Retry, Topic
from django_delayqueue.core import registry
from django_delayqueue.lifecycle.prune import clear_expired, delete_in_chunks
from django_delayqueue.models import DelayedMessage, GroupPermit
from django_delayqueue.testing import drain
from django_delayqueue.worker.exactly_once import executor_for
from django_delayqueue.worker.run import Run
from tests.groups.helpers import batch, blocked, offer, on_both_tables, payloads, run_all
from tests.testapp.models import Effect, GroupedMessage

GUARANTEES = ["at-least-once", "exactly-once", "at-most-once"]


def after_10_s(failures, error):
    return 10


def never(failures, error):
    return None


@pytest.fixture
def queue(make_queue):
    return make_queue(ordered=True, retry=after_10_s, lease=30)


@on_both_tables
def test_a_group_runs_one_at_a_time_beside_other_groups(queue):
    offer(queue, "a1", "a2", "b1", "a3", "b2")
    queue.offer("free")
    queue.offer("free")

    first = queue.poll_many(10)

    assert payloads(first) == ["a1", "b1", "free", "free"]
    assert [message.group for message in first] == ["a", "b", None, None]
    assert blocked(queue) == ["a2", "a3", "b2"]
    assert queue.poll() is None
    first[0].ack()
    assert blocked(queue) == ["a3", "b2"]
    assert payloads(queue.poll_many(10)) == ["a2"]


def test_nothing_is_stored_for_a_group_that_is_done(queue):
    batch(queue, "a1", "a2", "b1")

    assert sorted(run_all(queue)) == ["a1", "a2", "b1"]
    assert GroupPermit.objects.count() == 0


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_batch_keeps_its_order_whatever_its_keys(queue, keyed, is_declared):
    producer = queue if is_declared else Queue("jobs", groups=None)
    producer.offer("a5", group="a")
    batch(producer, "a9", "a1", "a7", keyed=keyed)
    producer.offer("a0", group="a")
    batch(producer, "a3", "a2", keyed=keyed)

    assert run_all(queue) == ["a5", "a9", "a1", "a7", "a0", "a3", "a2"]


def test_a_replacement_goes_to_the_back(queue):
    offer(queue, "a1", "a2", "a3")
    queue.offer("a1 again", key="a1", group="a")
    queue.offer("a4", group="a")

    assert run_all(queue) == ["a2", "a3", "a1 again", "a4"]


@pytest.mark.parametrize("key", [None, "k"])
def test_producers_clocks_do_not_decide_the_order(queue, clock, key):
    for number, skew in enumerate([600, -600, 0, 300, -1]):
        clock.shift(skew)
        queue.offer(number, group="a", key=key and f"{key}{-number}")
        clock.shift(-skew)

    assert run_all(queue) == [0, 1, 2, 3, 4]


def test_a_delayed_message_goes_by_due_time_and_blocks_nothing_before(queue, clock):
    offer(queue, "a week", delay=timedelta(days=7))
    offer(queue, "a later", delay=20, priority=9)
    offer(queue, "a sooner", delay=10)
    offer(queue, "a now")
    assert run_all(queue) == ["a now"]

    clock.shift(15)
    offer(queue, "a between")
    clock.shift(15)

    assert run_all(queue) == ["a sooner", "a between", "a later"]
    assert queue.messages.scheduled().get().pKey == "a week"


@pytest.mark.parametrize("how", ["fails", "is rejected", "lapses"])
def test_a_message_that_has_started_keeps_its_turn(queue, clock, now, how):
    offer(queue, "a1", "a2")
    message = queue.poll(lease=10)
    {"fails": lambda: message.fail("no"), "is rejected": lambda: message.reject(delay=10)}.get(
        how, lambda: None
    )()
    offer(queue, "a overdue", at=now - timedelta(hours=1))

    assert queue.poll() is None
    clock.shift(10)
    assert run_all(queue) == ["a1", "a overdue", "a2"]


def test_priority_chooses_between_groups_only(queue):
    offer(queue, "a1", "b1")
    offer(queue, "b2", priority=5)
    offer(queue, "c1", priority=9)

    assert run_all(queue) == ["c1", "b1", "b2", "a1"]


def test_a_plain_insert_joins_the_line(queue, clock, now):
    def insert(key, delay_ms=0):
        names = "pKey pKind payload scheduledAt scheduledAtInitially createdAt group"
        columns, ms = (
            ", ".join(map(connection.ops.quote_name, names.split())),
            int(now.timestamp() * 1000),
        )
        values = [key, "jobs|json", f'"{key}"'.encode(), ms + delay_ms, ms + delay_ms, ms, "a"]
        with connection.cursor() as cursor:
            cursor.execute(f"INSERT INTO delayed_queue ({columns}) VALUES ({'%s, ' * 6}%s)", values)

    insert("delayed", 5000)
    insert("z")
    offer(queue, "a1")
    insert("y")

    assert run_all(queue) == ["z", "a1", "y"]
    clock.shift(5)
    assert run_all(queue) == ["delayed"]


def front(queue):
    return queue.messages.filter(pKey="a1")


def undeclared(action):
    def run(queue):
        declared = registry.kinds.pop(queue.kind), registry.declared.pop(queue.name)
        action(DelayedMessage.objects if queue.model is None else queue.model.objects)
        registry.kinds[queue.kind], registry.declared[queue.name] = declared

    return run


LEAVING = {
    "hold": lambda queue: front(queue).hold(),
    "reschedule": lambda queue: front(queue).reschedule(delay=3600),
    "shift": lambda queue: front(queue).shift(3600),
    "cancel": lambda queue: front(queue).cancel(),
    "drop": lambda queue: queue.drop("a1"),
    "delete()": lambda queue: front(queue).delete(),
    "an instance's delete()": lambda queue: front(queue).get().delete(),
    "a move to another group": lambda queue: queue.offer(0, key="a1", group="b", delay=3600),
    "a move out of groups": lambda queue: queue.offer(0, key="a1", delay=3600),
    "a delay": lambda queue: queue.offer(0, key="a1", group="a", delay=3600),
    "an undeclared drop": undeclared(lambda messages: messages.drop("jobs", "a1")),
    "an undeclared hold": undeclared(lambda messages: messages.filter(pKey="a1").hold()),
    "an undeclared offer": undeclared(lambda m: m.offer("jobs", 0, key="a1", group="b", delay=99)),
}


@on_both_tables
@pytest.mark.parametrize("state", ["due", "retrying"])
@pytest.mark.parametrize("how", LEAVING)
def test_however_the_front_leaves_the_next_one_runs(queue, how, state):
    batch(queue, "a1", "a2", "a3")
    if state == "retrying":
        queue.poll().fail("no")

    LEAVING[how](queue)

    assert run_all(queue) == ["a2", "a3"]
    assert GroupPermit.objects.count() == 0


@pytest.mark.parametrize("model", [GroupedMessage])
def test_so_it_does_after_a_cascade(queue):
    effect = Effect.objects.create()
    offer(queue, "a1", "a2", fields={"effect": effect})
    offer(queue, "a3")
    queue.poll().fail("no")

    effect.delete()

    assert run_all(queue) == ["a3"]


@pytest.mark.parametrize("found_by", ["a claim", "a prune"])
def test_so_it_does_after_expiry(queue, clock, found_by):
    offer(queue, "a1", expires=5)
    offer(queue, "a2")
    queue.poll().fail("no")
    clock.shift(10)

    if found_by == "a prune":
        assert sum(clear_expired(DelayedMessage, "default")) == 1
    assert run_all(queue) == ["a2"]


@pytest.mark.parametrize("how", ["drop", "a move to another group", "a delay"])
@pytest.mark.parametrize("ending", ["an ack", "its receipt", "a lapse"])
def test_a_running_message_that_is_removed_keeps_its_place(queue, clock, how, ending):
    offer(queue, "a1", "a2")
    message = queue.poll()
    LEAVING[how](queue)
    assert queue.poll() is None

    if ending == "a lapse":
        clock.shift(30)
    else:
        assert queue.ack(message if ending == "an ack" else message.receipt) == 0

    assert run_all(queue) == ["a2"]


def test_an_extended_lease_keeps_its_place(queue, clock):
    offer(queue, "a1", "a2")
    message = queue.poll()
    queue.drop("a1")
    message.extend(100)

    clock.shift(99)
    assert queue.poll() is None
    clock.shift(1)
    assert run_all(queue) == ["a2"]


@pytest.mark.parametrize(
    "action",
    [
        lambda rows: rows.reschedule(),
        lambda rows: rows.shift(-60),
        lambda rows: rows.prioritize(5),
        lambda rows: (rows.hold(), rows.unhold()),
        lambda rows: [row.save() for row in rows],
    ],
)
def test_an_action_that_puts_nothing_off_keeps_the_order(queue, clock, action):
    batch(queue, "a3", "a2", "a1")
    queue.poll().fail("no")

    action(queue.messages.filter(pKey="a1"))
    action(queue.messages.filter(pKey="a3"))
    clock.shift(10)

    assert run_all(queue) == ["a3", "a2", "a1"]


def test_shifting_a_blocked_message_counts_from_now(queue, now):
    batch(queue, "a1", "a2")

    queue.messages.blocked().shift(60)

    assert queue.read("a2").scheduledAt == now + timedelta(seconds=60)


def test_a_chosen_message_cannot_jump_the_line(queue):
    offer(queue, "a1", "a2")

    assert queue.claim("a2") is None
    assert queue.claim("a1").ack()
    assert queue.claim("a2").payload == "a2"


def test_moves_replies_and_topics_carry_a_group(queue, make_queue):
    other, topic = make_queue("other", ordered=True), Topic("news")
    topic.subscribe(other)
    queue.offer("z", key="z", group="a", reply_to=other)
    queue.offer("y", key="y", group="b")
    first, second = queue.poll_many(2)

    first.reply("reply", group="a")
    first.move(other)
    second.move(other, group="a")
    topic.publish("news", group="a")

    assert other.messages.in_group("a").count() == 4
    assert run_all(other) == ["reply", "z", "y", "news"]


class TestDeadLetters:
    @pytest.fixture
    def stopped(self, make_queue):
        queue = make_queue(ordered=True, retry=never)
        offer(queue, "a1", "a2", "b1")
        queue.poll().fail("no")
        offer(queue, "a3")
        assert run_all(queue) == ["b1"]
        assert queue.history.stopping().get().group == "a"
        return queue

    @on_both_tables
    def test_a_requeued_one_goes_first(self, stopped):
        assert stopped.history.in_group("a").requeue() == 1

        assert run_all(stopped) == ["a1", "a2", "a3"]
        assert GroupPermit.objects.count() == 0

    @on_both_tables
    @pytest.mark.parametrize(
        ("discard", "kept"),
        [
            (lambda rows: rows.skip(), 1),
            (lambda rows: rows.delete(), 0),
            (lambda rows: rows.get().delete(), 0),
            (lambda rows: list(delete_in_chunks(rows)), 0),
        ],
    )
    def test_the_group_goes_on_without_a_discarded_one(self, stopped, discard, kept):
        discard(stopped.history.failed())

        assert blocked(stopped) == ["a3"]
        assert run_all(stopped) == ["a2", "a3"]
        assert (stopped.history.count(), stopped.history.stopping().count()) == (kept, 0)

    def test_one_stops_an_empty_group_too(self, make_queue):
        queue = make_queue(ordered=True, retry=never)
        offer(queue, "a1")
        queue.poll().fail("no")
        offer(queue, "a2")

        assert queue.poll() is None

    def test_too_many_lapses_stop_it(self, make_queue, clock):
        queue = make_queue(ordered=True, max_lapses=1)
        offer(queue, "a1", "a2")
        queue.poll(lease=1)
        clock.shift(1)

        assert queue.poll() is None
        assert queue.history.stopping().get().pKey == "a1"

    def test_on_failure_continue(self, make_queue):
        queue = make_queue(ordered=True, on_failure="continue", retry=never)
        offer(queue, "a1", "a2")
        queue.poll().fail("no")

        assert run_all(queue) == ["a2"]
        assert queue.history.stopping().count() == 0


class TestHandlers:
    @pytest.mark.parametrize("is_async", [False, True])
    def test_a_retry_is_not_overtaken(self, queue, is_async):
        ran = []

        def handle(message):
            ran.append(message.payload)
            if ran == [0, 1]:
                raise Retry(60)

        async def ahandle(message):
            handle(message)

        queue.handler(ahandle if is_async else handle)
        queue.offer_batch(Offer(number, group="a") for number in range(4))

        drain(until=60)

        assert ran == [0, 1, 1, 2, 3]

    @pytest.mark.parametrize("delivery", GUARANTEES)
    def test_a_dead_letter_stops_the_group_under_each_guarantee(self, make_queue, delivery):
        queue, ran = make_queue(ordered=True, delivery=delivery), []

        @queue.handler
        def handle(message):
            ran.append(message.payload)
            if ran == ["a1", "a2"]:
                raise Fail("no")

        batch(queue, "a1", "a2", "a3")
        drain(raise_errors=False)
        assert ran == ["a1", "a2"]

        queue.history.stopping().requeue()
        drain()
        assert ran == ["a1", "a2", "a2", "a3"]

    @pytest.mark.parametrize("delivery", GUARANTEES)
    def test_a_place_is_kept_until_the_handler_returns(self, make_queue, delivery):
        queue, seen = make_queue(ordered=True, delivery=delivery), []
        queue.handler(lambda message: (message.ack(), seen.append(queue.poll())))
        offer(queue, "a1", "a2")

        assert drain() == 2
        assert seen == [None, None]

    def test_a_batch_handler_gets_runs_of_one_group(self, queue):
        runs = []
        queue.handler(batch=3)(lambda messages: runs.append(payloads(messages)))
        queue.offer("free")
        batch(queue, "a4", "b1", "a3", "a2", "a1")

        drain()

        assert sorted(runs) == [["a1"], ["a4", "a3", "a2"], ["b1"], ["free"]]

    @pytest.mark.parametrize("delivery", GUARANTEES[:2])
    def test_nothing_overtakes_the_bad_message_of_a_batch(self, make_queue, delivery):
        queue, done = make_queue(ordered=True, retry=Backoff(2), delivery=delivery), []

        @queue.handler(batch=10)
        def handle(messages):
            if "a2" in payloads(messages):
                raise ValueError
            done.extend(payloads(messages))

        batch(queue, "a1", "a2", "a3")
        drain(until=3600, raise_errors=False)

        assert done == ["a1"]
        assert queue.history.stopping().get().pKey == "a2"
        assert (queue.read("a3").failureCount, blocked(queue)) == (0, ["a3"])

    def test_nor_one_that_cannot_be_decoded(self, queue):
        done = []
        queue.handler(batch=10)(lambda messages: done.extend(payloads(messages)))
        batch(queue, "a1", "a2", "a3")
        queue.messages.filter(pKey="a2").update(payload=b"{", payloadIsJson=False)

        drain(raise_errors=False)

        assert (done, blocked(queue)) == (["a1"], ["a3"])


@pytest.mark.parametrize("delivery", ["exactly-once", "at-most-once"])
def test_a_worker_that_lost_its_place_and_dies_after_its_commit_strands_nothing(
    make_queue, clock, delivery
):
    batch(queue := make_queue(ordered=True, delivery=delivery), "a1", "a2")
    queue.handler(lambda message: None)
    lease = queue.poll()._lease
    GroupPermit.objects.all().delete()  # as a claim does while the worker is frozen

    executor = executor_for(lease.store, transaction.atomic)
    copy_context().run(executor.run, Run([lease]))  # and its results are never stored

    clock.shift(1)
    assert run_all(queue) == ["a2"]


@on_both_tables
def test_keyed_messages_that_fall_due_together_keep_the_order_of_their_batch(queue, clock):
    offer(queue, "a2", delay=5)
    names = ["a3", "a1", "a4", "a2"]
    queue.offer_batch(Offer(name, key=name, group="a", delay=60) for name in names)
    clock.shift(60)
    assert run_all(queue) == names
