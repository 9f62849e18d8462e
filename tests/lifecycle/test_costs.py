"""A call for one message takes few statements."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.claim import claim_due, next_due
from django_delayqueue.serializers import Bytes

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda queue: queue.poll().ack(), {"postgresql": 3, "mysql": 7, "sqlite": 9}),
        (lambda queue: queue.cancel("k"), {"postgresql": 3, "mysql": 5, "sqlite": 6}),
        (lambda queue: queue.drop("k"), {"postgresql": 3, "mysql": 3, "sqlite": 4}),
    ],
    ids=["poll and ack", "cancel", "drop"],
)
def test_statements(call, most):
    queue = Queue("jobs", keep=60)
    queue.offer(0, key="k")

    with CaptureQueriesContext(connection) as queries:
        assert call(queue)

    statements = [query["sql"] for query in queries if query["sql"] not in ("BEGIN", "COMMIT")]
    assert len(statements) <= most[connection.vendor]


def test_large_payloads_are_read_a_few_megabytes_at_a_time(django_assert_num_queries):
    queue = Queue("jobs", serializer=Bytes())
    payloads = [bytes([number]) * 2**20 for number in range(6)]
    queue.offer_batch(Offer(payload, key=str(payload[0])) for payload in payloads)
    store = Store.of(queue)
    leases = claim_due(store, next_due(store), 6, lease_ms=60_000).leases
    queue.drop("5")

    with django_assert_num_queries(2):  # their sizes, and the first four
        assert all(lease.open() for lease in leases[:4])
    assert not leases[4].has_payload
    assert [lease.open() for lease in leases[4:]] == [True, False]
    assert [lease.payload for lease in leases[:5]] == payloads[:5]
