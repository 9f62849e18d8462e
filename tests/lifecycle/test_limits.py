from django_delayqueue import Offer
from django_delayqueue.models import Permit


def test_concurrency_frees_a_place_at_each_ending(make_queue, clock):
    queue = make_queue(concurrency=3)
    queue.offer_batch(map(Offer, range(20)))
    first = queue.poll_many(9, lease=10)
    assert (len(first), queue.poll()) == (3, None)

    first[0].ack()
    queue.fail(first[1].receipt, "x")
    first[2].extend(60)
    assert len(queue.poll_many(9, lease=10)) == 2
    clock.shift(10)
    assert len(queue.poll_many(9)) == 2


def test_a_replaced_message_keeps_its_place_until_its_consumer_is_done(make_queue):
    queue = make_queue(concurrency=1)
    queue.offer("old", key="k")
    old = queue.poll()
    queue.offer("new", key="k")
    assert queue.poll() is None

    assert queue.ack(old.receipt) == 0
    assert queue.poll().payload == "new"


def test_rate_holds_in_every_window(make_queue, clock):
    queue = make_queue(rate="5/10s")
    queue.offer_batch(map(Offer, range(99)))
    starts = []
    for second in range(45):
        envelopes = queue.poll_many(1 + second % 3)
        queue.ack(envelopes)
        starts += [second] * len(envelopes)
        clock.shift(1)

    assert all(later - earlier >= 10 for earlier, later in zip(starts, starts[5:], strict=False))
    assert len(starts) >= 20
    assert Permit.objects.count() <= 5


def test_a_queue_without_limits_never_touches_them(queue, django_assert_max_num_queries):
    queue.offer(1)
    with django_assert_max_num_queries(9) as queries:
        queue.poll().ack()

    assert not any("permit" in query["sql"] for query in queries.captured_queries)
