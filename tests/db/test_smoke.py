import pytest

from django_delayqueue import Bytes, Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

pytestmark = pytest.mark.only_on("postgresql", "mariadb", "mysql")

CALLS = r"""
from decimal import Decimal
from django.core.management import call_command
from django.db.models import Q
from django_delayqueue import Bytes, Offer, Queue
from tests.testapp.models import Delivery, Effect, Invoice

call_command("check", databases=["default"], fail_level="WARNING")
jobs = Queue("jobs", keep=None)
payload, headers = {"order": 7, "text": "100% 'é' \\ 🙂"}, {"trace": ["é", 1]}

assert jobs.offer(0, delay=3600).outcome == "created"
assert jobs.offer(1, key="é%s").outcome == "created"
assert jobs.offer(payload, key="é%s", headers=headers).outcome == "updated"
assert jobs.offer(2, key="é%s", can_update=False).outcome == "ignored"
at = jobs.read("é%s").scheduledAt
assert jobs.offer(payload, key="é%s", headers=headers, at=at).outcome == "ignored"

batch = [Offer(1, key="a"), Offer(2, key="b"), Offer(3, key="a"), Offer(4)]
outcomes = [each.outcome for each in jobs.offer_batch(batch)]
assert outcomes == ["created", "created", "updated", "created"], outcomes

assert jobs.messages.get(payload__json__order=7).pKey == "é%s"
message = jobs.poll(where=Q(payload__json__text=payload["text"]))
assert (message.payload, message.headers) == (payload, headers)
assert message.progress(1, 2) and jobs.progress("é%s") == (1, 2)
assert jobs.ack(message.receipt, result=payload) == 1
assert jobs.result("é%s").value == payload
messages = jobs.poll_many(10)
assert sorted(each.payload for each in messages) == [2, 3, 4]
assert jobs.fail(messages[0], "no") == jobs.reject(messages[1], delay=3600) == 1
assert messages[2].move("elsewhere") and jobs.poll() is None

blobs = Queue("blobs", serializer=Bytes())
for blob in (b"", bytes(range(256)), bytes(range(256)) * 100):
    blobs.offer_batch([Offer(blob, key="k"), Offer(blob)])
    found = blobs.poll_many(2)
    assert [(type(each.payload), each.payload) for each in found] == [(bytes, blob)] * 2
    assert blobs.ack(found) == 2

deliveries = Queue("deliveries", model=Delivery)
effect = Effect.objects.create()
own = {"effect": effect, "amount": Decimal("1.25"), "scan": b"\0\xff", "notes": [1]}
assert deliveries.offer(1, key="k", at=at, fields=own).outcome == "created"
assert deliveries.offer(1, key="k", at=at, fields=own).outcome == "ignored"
assert deliveries.messages.cancel() == deliveries.history.requeue() == 1
row = deliveries.read("k")
assert (row.amount, bytes(row.scan), row.notes) == (own["amount"], own["scan"], own["notes"])

invoices = Queue("invoices", model=Invoice)
Invoice.objects.create().schedule()
assert invoices.ack(invoices.poll().receipt) == invoices.messages.succeeded().count() == 1
record(done=True)
"""
QUEUES = """
from django_delayqueue import Backoff, Bytes, Queue
from tests.testapp.models import Effect

def echo(message):
    return message.payload

Queue("plain", keep=None).handler(echo)
Queue("limited", keep=None, concurrency=2, rate="1000/s").handler(echo)

@Queue("async", keep=None).handler
async def later(message):
    return message.payload

@Queue("exactly-once", keep=None, delivery="exactly-once", retry=Backoff(first=0)).handler
def write(message):
    Effect.objects.create(key=message.key)
    if message.attempt == 1:
        raise ValueError("This write is rolled back.")
    return message.payload

@Queue("large", serializer=Bytes()).handler
def measure(message):
    record(large=message.payload == b"\\xff" * 20_000)

ticks = Queue("ticks")
ticks.every("second", 1)
ticks.handler(lambda message: record(tick=True))
"""


def test_offers_searches_and_polls(project):
    project.script(CALLS)
    assert project.records() == [{"done": True}]


def test_a_worker_runs_each_sort_of_queue(project):
    worker = project.write(QUEUES).worker().wait_until_started()
    names = ("plain", "limited", "async", "exactly-once")
    for name in names:
        DelayedMessage.objects.offer_batch(name, [Offer(n, key=str(n)) for n in range(10)])
    Queue("large", serializer=Bytes()).offer(b"\xff" * 20_000)

    succeeded = ArchivedMessage.objects.succeeded()
    wait_until(lambda: succeeded.count() >= 40)
    project.wait_for_records(large=True)
    project.wait_for_records(tick=True)
    assert worker.stop() == 0
    for name in names:
        assert sorted(row.result for row in succeeded.in_queue(name)) == list(range(10))
    assert sorted(int(effect.key) for effect in Effect.objects.all()) == list(range(10))
