"""The queue agrees with a plain dict, whatever is done to it in whatever order."""

from dataclasses import dataclass
from itertools import count

import time_machine
from django.db import transaction
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_delayqueue import Offer, Outcome, Queue
from django_delayqueue.core.spec import QueueSpec
from django_delayqueue.models import ArchivedMessage, DelayedMessage

START = 1_900_000_000
LEASE, RETRY, MAX_FAILURES = 4, 3, 2

keys = st.sampled_from(["a", "A", "a ", "b"])
offers = st.builds(
    Offer,
    st.integers(0, 1),
    key=keys,
    delay=st.sampled_from([0, 0, 2]),
    priority=st.integers(0, 1),
    can_update=st.booleans(),
)


@dataclass
class Row:
    offered: tuple
    due: int
    order: int
    attempts: int = 0
    failures: int = 0
    holder: object = None


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.transaction = transaction.atomic()
        self.transaction.__enter__()
        self.travel = time_machine.travel(START, tick=False)
        self.clock = self.travel.start()
        self.queue = Queue(
            "jobs",
            retry=lambda failures, _: RETRY if failures < MAX_FAILURES else None,
            lease=LEASE,
            keep=None,
            max_lapses=999,
        )
        self.now, self.order = START, count()
        self.rows, self.envelopes, self.history = {}, [], []

    def teardown(self):
        self.travel.stop()
        transaction.set_rollback(True)
        self.transaction.__exit__(None, None, None)

    def expect_offer(self, offer, order):
        old, due = self.rows.get(offer.key), self.now + offer.delay
        offered = (offer.payload, offer.priority, due)
        if old and (not offer.can_update or old.offered == offered):
            return Outcome.IGNORED
        self.rows[offer.key] = Row(offered, due, old.order if old else order)
        return Outcome.UPDATED if old else Outcome.CREATED

    @rule(offer=offers)
    def offer(self, offer):
        options = {
            name: getattr(offer, name) for name in ("key", "delay", "priority", "can_update")
        }
        expected = self.expect_offer(offer, next(self.order))
        assert self.queue.offer(offer.payload, **options).outcome == expected

    @rule(batch=st.lists(offers, min_size=2, max_size=9))
    def offer_batch(self, batch):
        order = next(self.order)
        expected = [(offer.key, self.expect_offer(offer, order)) for offer in batch]
        assert self.queue.offer_batch(batch) == expected

    @rule(limit=st.integers(1, 3))
    def poll(self, limit):
        due = [
            (-r.offered[1], r.due, r.order, k) for k, r in self.rows.items() if r.due <= self.now
        ]
        envelopes = self.queue.poll_many(limit)
        assert [e.key for e in envelopes] == [key for *_, key in sorted(due)[:limit]]
        for envelope in envelopes:
            row = self.rows[envelope.key]
            row.due, row.holder, row.attempts = self.now + LEASE, envelope, row.attempts + 1
            assert (envelope.payload, envelope.attempt) == (row.offered[0], row.attempts)
        self.envelopes += envelopes

    @precondition(lambda self: self.envelopes)
    @rule(age=st.integers(0, 3), how=st.sampled_from(["ack", "reject", "fail", "extend"]))
    def settle(self, age, how):
        envelope = self.envelopes[-1 - age % len(self.envelopes)]
        row = self.rows.get(envelope.key)
        held = row is not None and row.holder is envelope
        arguments = {"reject": {"delay": 1}, "fail": {"error": "x"}, "extend": {"lease": 9}}
        assert getattr(envelope, how)(**arguments.get(how, {})) == held
        if not held:
            return
        row.failures += how == "fail"
        row.due = self.now + {"ack": 0, "reject": 1, "fail": RETRY, "extend": 9}[how]
        row.holder = envelope if how == "extend" else None
        if how == "ack" or row.failures == MAX_FAILURES:
            self.history.append((envelope.key, "succeeded" if how == "ack" else "failed"))
            del self.rows[envelope.key]

    @rule(key=keys)
    def drop(self, key):
        assert self.queue.drop(key) == (self.rows.pop(key, None) is not None)

    @rule(seconds=st.integers(1, 5))
    def wait(self, seconds):
        self.now += seconds
        self.clock.shift(seconds)

    @invariant()
    def the_tables_agree(self):
        stored = {
            row.pKey: (row.scheduledAt.timestamp(), row.attemptCount, row.failureCount)
            for row in DelayedMessage.objects.all()
        }
        assert stored == {key: (r.due, r.attempts, r.failures) for key, r in self.rows.items()}
        history = ArchivedMessage.objects.order_by("id").values_list("pKey", "outcome")
        assert list(history) == self.history


def test_the_queue_agrees_with_a_plain_model(db, monkeypatch):
    monkeypatch.setattr(QueueSpec, "suspect_lapses", 999)  # the model has no suspects
    run_state_machine_as_test(Machine)
