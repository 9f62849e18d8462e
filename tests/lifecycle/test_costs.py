"""A call for one message takes few statements."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Queue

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
