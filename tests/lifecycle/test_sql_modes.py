"""MariaDB's modes in which an assignment does not see those to its left."""

import pytest
from django.db import connection

from django_delayqueue import Offer

pytestmark = pytest.mark.only_on("mariadb")


@pytest.fixture(autouse=True, params=["", "SIMULTANEOUS_ASSIGNMENT", "ORACLE"])
def sql_mode(request, db):
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@sql_mode")
        (before,) = cursor.fetchone()
        cursor.execute("SET sql_mode = %s", [f"STRICT_TRANS_TABLES,{request.param}"])
        yield
        cursor.execute("SET sql_mode = %s", [before])


@pytest.mark.parametrize("can_update", [[True], [False], [True, False], [False, True]], ids=str)
@pytest.mark.parametrize("together", [True, False], ids=["in a batch", "alone"])
def test_an_offer_does_what_it_reports(queue, clock, now, can_update, together):
    flags = {f"{n}": flag for n, flag in enumerate(can_update)}
    queue.offer_batch(Offer("old", key=kind + n) for kind in ("same", "other") for n in flags)
    queue.messages.update(lapseCount=1)
    running = {each.key: each for each in queue.poll_many(9)}
    offers, expected = [], {}
    for n, flag in flags.items():
        for kind, payload in [("new", "new"), ("same", "old"), ("other", "new")]:
            offers.append(Offer(payload, key=kind + n, at=now, can_update=flag))
        expected["new" + n] = ("created", b'"new"', 0, 0)
        expected["same" + n] = kept = ("ignored", b'"old"', 1, 1)
        expected["other" + n] = ("updated", b'"new"', 0, 0) if flag else kept

    batches = [offers] if together else [[offer] for offer in offers]
    outcomes = dict(result for batch in batches for result in queue.offer_batch(batch))

    assert expected == {
        row.pKey: (outcomes[row.pKey], row.payload, row.attemptCount, row.lapseCount)
        for row in queue.messages
    }
    assert {key: each.ack() for key, each in running.items()} == {
        key: outcomes[key] == "ignored" for key in running
    }


@pytest.mark.parametrize("keys", ["a", "ab"])
def test_headers_in_another_spelling_are_the_same(queue, now, keys):
    offers = [Offer(1, key=key, at=now, headers={"h": [1, 2]}) for key in keys]
    queue.offer_batch(offers)
    queue.messages.update(headers={"h": [1, 2]})

    assert {result.outcome for result in queue.offer_batch(offers)} == {"ignored"}
    assert [row.headers for row in queue.messages] == [{"h": [1, 2]}] * len(keys)
