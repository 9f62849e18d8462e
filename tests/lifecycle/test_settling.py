from datetime import timedelta

import pytest

from django_delayqueue import Backoff, Fail, Offer, Retry, signals
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle import prune
from django_delayqueue.models import ArchivedMessage, DelayedMessage

archive = ArchivedMessage.objects


def raised(error):
    try:
        raise error
    except BaseException as caught:
        return caught


def test_ack_counts_what_was_still_held(queue, make_queue, model, clock):
    other = make_queue("other")
    queue.offer_batch(Offer(n, key=str(n)) for n in range(4))
    other.offer(9)
    stale = queue.poll(lease=1)
    held = [*queue.poll_many(2), queue.poll().receipt, other.poll()]
    clock.shift(1)
    queue.poll()

    assert DelayedMessage.objects.ack(iter([stale, *held, held[0]])) == 4
    assert [row.pKey for row in model.objects.all()] == ["0"]
    assert not archive.exists()


def test_a_stale_claim_is_not_let_in_by_its_neighbours_token(queue, clock):
    queue.offer(1, key="a")
    stale = queue.poll(lease=1)
    queue.offer(2, key="b")
    clock.shift(1)
    fresh = {envelope.key: envelope for envelope in queue.poll_many(2)}

    assert queue.ack([stale, fresh["b"]]) == 1
    assert queue.has("a")


def test_receipts(queue):
    queue.offer(1, key="k")
    receipt = queue.poll().receipt

    assert queue.ack(["", "garbage", "\ud800:é", receipt[1:], receipt + "x"]) == 0
    assert queue.extend(receipt, 5) == queue.fail(receipt, Retry(0)) == 1
    assert queue.ack(receipt) == 0
    assert queue.ack(queue.poll().receipt) == 1


def test_reject_and_extend(queue, clock):
    queue.offer(1, key="k")
    assert queue.poll().reject(delay=10)
    assert queue.poll() is None
    clock.shift(10)
    message = queue.poll(lease=1)
    assert message.extend(timedelta(hours=1))
    clock.shift(3599)

    assert queue.poll() is None
    row = queue.read("k")
    assert (row.attemptCount, row.failureCount, row.lapseCount) == (2, 0, 0)


def test_failures_follow_the_policy_and_end_as_a_dead_letter(make_queue, clock, now):
    queue = make_queue(retry=Backoff(max_attempts=2, first=10, jitter=0))
    queue.offer(1, key="k")
    queue.poll().reject()
    queue.poll().fail(Retry(0))
    assert queue.poll(owner="w1").fail(raised(KeyError("first")))

    row = queue.read("k")
    assert (row.scheduledAt, row.lastAttemptAt) == (now + timedelta(seconds=10), now)
    assert "Traceback" in row.lastError
    clock.shift(10)
    assert queue.poll().fail("second")

    dead = archive.failed().get()
    assert not queue.has("k")
    assert (dead.attemptCount, dead.failureCount) == (4, 2)
    assert dead.errorSummary == "ReportedFailure: second"
    assert [(e["attempt"], e["owner"]) for e in dead.trail] == [(3, "w1"), (4, None)]


def test_a_batch_fails_each_by_its_own_count(make_queue):
    queue = make_queue(retry=lambda failures, error: 0 if failures < 2 else None)
    queue.offer(1, key="old")
    queue.poll().fail("x")
    queue.offer(2, key="new")

    assert queue.fail(queue.poll_many(2), "x") == 2
    assert (archive.failed().get().pKey, queue.poll().key) == ("old", "new")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [ValueError("\0\ud800😀%s"), ValueError("x" * 10**7), Unprintable(), SystemExit()],
    ids=type,
)
def test_any_exception_can_be_stored(make_queue, error):
    queue = make_queue(retry=Backoff(max_attempts=1))
    queue.offer(1)

    assert queue.poll().fail(error)
    assert type(error).__name__ in archive.failed().get().lastError


@pytest.mark.parametrize("policy", [lambda *_: 1 / 0, lambda *_: "soon"])
def test_a_broken_policy_strands_nothing(make_queue, model, policy, caplog):
    queue = make_queue(retry=policy)
    queue.offer(1)

    assert queue.poll().fail("x")
    assert model.objects.retrying().exists()
    assert "retry policy failed" in caplog.text


def test_history_keeps_the_message_and_its_exact_result(make_queue, clock, now):
    queue = make_queue(keep=60)
    result = {"big": 2**70, "float": 1e20, "text": "\0😀"}
    queue.offer([1], key="k", headers={"h": 1})
    message = queue.poll(owner="me")
    clock.shift(2)
    message.ack(result=result)

    row = archive.in_queue(queue).succeeded().get(payload__json__0=1)
    assert (row.pKey, row.headers, row.attemptCount, row.lockOwner) == ("k", {"h": 1}, 1, "me")
    assert (row.startedAt, row.finishedAt) == (now, now + timedelta(seconds=2))
    assert repr(row.result) == repr(result)


def test_pruning_takes_only_old_successes(make_queue, clock, settings):
    brief, for_ever = make_queue(keep=60), make_queue("for ever", keep=None)
    stores = [Store.of(brief), Store.of(for_ever)]
    for queue in (brief, for_ever):
        queue.offer_batch(map(Offer, range(601)))
        queue.poll().fail(Fail("dead"))
        queue.ack(queue.poll_many(600))
    clock.shift(59)
    assert list(prune.prune_history(stores)) == []
    clock.shift(1)
    settings.DELAYQUEUE = {"PRUNE_ONLY_EXPORTED": True}
    assert list(prune.prune_history(stores)) == []
    settings.DELAYQUEUE = {}

    assert list(prune.prune_history(stores)) == [500, 100]
    assert (archive.in_queue(brief).count(), archive.in_queue(for_ever).count()) == (1, 601)


def test_signals_follow_what_was_stored(make_queue):
    queue, heard = make_queue(retry=lambda *_: 0), []

    def receiver(signal, sender, message, **details):
        heard.append((signal, message.payload, sorted(details)))

    for signal in (signals.message_succeeded, signals.message_retried, signals.message_failed):
        signal.connect(receiver, sender=queue)
    queue.offer("a")
    queue.poll().fail("x")
    queue.poll().fail(Fail("x"))
    queue.offer("b")
    receipt = queue.poll().receipt
    queue.ack(receipt)
    queue.ack(receipt)

    assert heard == [
        (signals.message_retried, "a", ["delay", "exception"]),
        (signals.message_failed, "a", ["exception"]),
        (signals.message_succeeded, "b", ["result"]),
    ]
