from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Bytes, Offer, Outcome, Text, signals
from django_delayqueue.models import ArchivedMessage, DelayedMessage

CREATED, UPDATED, IGNORED = Outcome.CREATED, Outcome.UPDATED, Outcome.IGNORED


@pytest.fixture(params=["alone", "in a batch"])
def offer(request, queue):
    """Both ways of offering, since their SQL differs."""

    def in_a_batch(payload, **options):
        return queue.offer_batch([Offer(0, delay=10**6), Offer(payload, **options)])[1]

    return queue.offer if request.param == "alone" else in_a_batch


def test_the_row_holds_what_was_offered(queue, offer, clock, now):
    result = offer({"a": 1}, key="k", delay=timedelta(hours=1), priority=3, headers={"h": "é"})

    row = queue.read("k")
    assert result == ("k", CREATED)
    assert (row.pKind, row.payload, row.payloadIsJson) == ("jobs|json", b'{"a":1}', True)
    assert row.scheduledAt == row.scheduledAtInitially == now + timedelta(hours=1)
    assert (row.createdAt, row.priority, row.headers) == (now, 3, {"h": "é"})


@pytest.mark.parametrize(
    "change",
    [{"payload": 2}, {"delay": 5}, {"priority": 1}, {"headers": {"a": "A"}}, {"expires": 9}],
)
def test_any_difference_updates(queue, offer, clock, change):
    first = {"payload": 1, "key": "k", "headers": {"a": "a"}}
    assert [offer(**first).outcome, offer(**first).outcome] == [CREATED, IGNORED]
    assert offer(**first | change, can_update=False).outcome == IGNORED
    assert offer(**first | change).outcome == UPDATED
    assert offer(**first | change).outcome == IGNORED


def test_an_update_voids_the_lease_and_resets_the_attempts(queue, offer, clock):
    offer("old", key="k")
    queue.poll().fail("boom")
    clock.shift(10)
    queue.poll(lease=1)
    clock.shift(2)
    stale = queue.poll()

    assert offer("new", key="k").outcome == UPDATED

    row = queue.read("k")
    assert (row.attemptCount, row.failureCount, row.lapseCount) == (0, 0, 0)
    assert row.lockUuid is row.lastError is row.lastAttemptAt is row.trail is None
    assert not stale.ack()
    assert queue.poll().payload == "new"


def test_an_ignored_offer_disturbs_nothing(queue, offer, clock, now):
    offer(1, key="k", at=now)
    queue.poll(lease=1)
    clock.shift(2)
    running = queue.poll()

    assert offer(1, key="k", at=now).outcome == IGNORED

    assert queue.read("k").lapseCount == 1
    assert running.ack()


def test_keys_are_compared_byte_for_byte(queue):
    keys = [
        "a",
        "A",
        "a ",
        "á",
        "a\u0301",
        "😀",
        "😁",
        "%",
        "_",
        "'",
        '"',
        "\\",
        "{a,b}",
        "NULL",
        "x" * 200,
    ]
    results = queue.offer_batch(Offer(key, key=key) for key in keys)

    assert {result.outcome for result in results} == {CREATED}
    assert all(queue.read(key).pKey == key for key in keys)
    envelopes = queue.poll_many(100)
    assert sorted((e.key, e.payload) for e in envelopes) == sorted(zip(keys, keys, strict=True))
    assert queue.ack(envelopes) == len(keys)


def test_generated_keys_are_unique_and_in_order(queue, clock):
    keys = [queue.offer(0).key, *[r.key for r in queue.offer_batch(map(Offer, range(1, 20)))]]
    keys.append(queue.offer(20).key)

    assert keys == sorted(set(keys))
    assert [envelope.payload for envelope in queue.poll_many(50)] == list(range(21))


def test_a_batch_of_new_existing_and_repeated_keys(queue, clock):
    queue.offer_batch([Offer(0, key=key) for key in ("same", "changed", "kept", "back")])
    offers = [
        (Offer(0, key="same"), IGNORED),
        (Offer(1, key="changed"), UPDATED),
        (Offer(1, key="kept", can_update=False), IGNORED),
        (Offer(1, key="new", can_update=False), CREATED),
        (Offer(2, key="new", can_update=False), IGNORED),
        (Offer(3, key="new"), UPDATED),
        (Offer(3, key="new"), IGNORED),
        (Offer(0, key="back"), IGNORED),
        (Offer(1, key="back"), UPDATED),
        (Offer(0, key="back"), UPDATED),
    ]
    running = {envelope.key: envelope for envelope in queue.poll_many(4)}

    with transaction.atomic():
        results = queue.offer_batch(offer for offer, _ in offers)

    assert results == [(offer.key, outcome) for offer, outcome in offers]
    assert {key for key, envelope in running.items() if envelope.ack()} == {"same", "kept"}
    assert {e.key: e.payload for e in queue.poll_many(9)} == {"changed": 1, "new": 3, "back": 0}


def test_a_batch_is_set_based(queue):
    with CaptureQueriesContext(connection) as queries:
        results = queue.offer_batch(Offer(n, key=str(n % 400)) for n in range(4000))

    assert len(results) == 4000
    assert len(queries) <= 16
    assert queue.offer_batch([]) == []


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_an_offer_is_one_statement(queue, django_assert_num_queries):
    for payload in (1, 2):
        with django_assert_num_queries(1):
            queue.offer(payload, key="k")


def test_a_rollback_leaves_no_message(queue, offer):
    with transaction.atomic():
        offer(1, key="k")
        transaction.set_rollback(True)

    assert not queue.has("k")


def test_the_largest_payloads_come_back_exactly(make_queue, model):
    queue = make_queue(serializer=Bytes())
    # Bytes that escaping doubles, and together more than one packet may hold.
    payloads = [b"", bytes(range(256)), *[byte * 2**22 for byte in (b"\0", b"'", b"\\")]]
    queue.offer_batch(map(Offer, payloads))

    assert [envelope.payload for envelope in queue.poll_many(9)] == payloads


def test_kinds_of_one_name_do_not_mix(make_queue, model):
    as_json, as_text = make_queue(), make_queue(serializer=Text())
    as_json.offer([1], key="k")
    as_text.offer("one", key="k")
    for neighbour in ("Jobs", "jobs2", "job", "jobs}", "jobs "):
        make_queue(neighbour).offer(0)

    assert model.objects.in_queue("jobs").count() == 2
    assert [e.payload for e in as_text.poll_many(9)] == ["one"]
    assert [e.payload for e in as_json.poll_many(9)] == [[1]]


def test_a_name_means_the_declared_queue(make_queue):
    queue = make_queue(serializer=Text())
    DelayedMessage.objects.offer("jobs", "hello")
    DelayedMessage.objects.offer("undeclared", {"a": 1})

    assert queue.poll().payload == "hello"
    assert DelayedMessage.objects.poll("undeclared").payload == {"a": 1}


def test_drop(queue):
    queue.offer(1, key="k")
    running = queue.poll()

    assert [queue.drop("K"), queue.drop("k"), queue.drop("k")] == [False, True, False]
    assert queue.read("k") is None
    assert not running.ack()


def test_the_offered_signal(queue, clock):
    heard = []

    def receiver(sender, key, outcome, **kwargs):
        heard.append((key, outcome))
        raise RuntimeError("changes nothing")

    signals.message_offered.connect(receiver, sender=queue)
    queue.offer(1, key="a")
    queue.offer_batch([Offer(2, key="a"), Offer(1, key="b")])
    signals.message_offered.disconnect(receiver, sender=queue)

    assert heard == [("a", CREATED), ("a", UPDATED), ("b", CREATED)]


def test_any_program_can_insert_six_columns(queue, model):
    columns = ["pKey", "pKind", "payload", "scheduledAt", "scheduledAtInitially", "createdAt"]
    values = ["k", "jobs|json", '{"a": 1}', 0, 0, 0]
    if model is not DelayedMessage:
        columns, values = [*columns, "region"], [*values, ""]
    with connection.cursor() as cursor:
        names = ", ".join(map(connection.ops.quote_name, columns))
        marks = ", ".join(["%s"] * len(values))
        cursor.execute(f"INSERT INTO {model._meta.db_table} ({names}) VALUES ({marks})", values)

    assert queue.read("k").payload == b'{"a": 1}'
    assert queue.poll().payload == {"a": 1}


@pytest.mark.parametrize("route", ["direct", "requeue", "move", "another spelling"])
def test_an_identical_offer_is_ignored_however_its_headers_came(
    queue, offer, make_queue, model, clock, now, route
):
    name = "Zoe" if route == "another spelling" else "Zoë"
    headers = {"to": {"name": name, "age": 7}, "cc": [{"b": 1, "a": 2}]}
    first = make_queue("first") if route == "move" else queue
    first.offer(1, key="k", at=now, headers=headers)
    if route == "requeue":
        queue.messages.cancel()
        ArchivedMessage.objects.all().requeue()
    elif route == "move":
        first.poll().move(queue)
    elif route == "another spelling":  # with spaces, as 0.1.0 wrote them in a requeue
        model.objects.update(headers=headers)
    running = queue.poll()
    reordered = {"cc": [{"a": 2, "b": 1}], "to": {"age": 7, "name": name}}

    assert offer(1, key="k", at=now, headers=headers).outcome == IGNORED
    assert offer(1, key="k", at=now, headers=reordered).outcome == IGNORED
    assert running.extend(60)
    assert offer(1, key="k", at=now, headers=headers | {"cc": []}).outcome == UPDATED
    assert offer(1, key="k", at=now).outcome == UPDATED
