"""A statement stays within the database's limit on parameters, however many columns there are."""

import sqlite3

import pytest
from django.db import connection, models
from django.db.models.functions import Concat
from django.test.utils import isolate_apps

from django_delayqueue import Offer, Queue
from django_delayqueue.models import AbstractDelayedMessage, ArchivedMessage

pytestmark = [pytest.mark.only_on("postgresql", "sqlite"), pytest.mark.django_db(transaction=True)]

COLUMNS, ROWS = 60, 1000


@pytest.fixture
def limited(database, monkeypatch):
    connection.ensure_connection()
    if database == "postgresql":  # as under OPTIONS={"server_side_binding": True}
        from django.db.backends.postgresql.base import ServerBindingCursor

        monkeypatch.setattr(connection.connection, "cursor_factory", ServerBindingCursor)
        monkeypatch.setattr(connection.features, "uses_server_side_binding", True)
        yield
    else:  # the default, which some builds raise
        before = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32_766)
        yield
        connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, before)


@pytest.fixture
def wide():
    columns = {f"c{n}": models.IntegerField(default=n) for n in range(COLUMNS)}
    columns["word"] = models.TextField(db_default=Concat(*map(models.Value, "ab")))
    with isolate_apps("tests.testapp"):
        model = type("Wide", (AbstractDelayedMessage,), {"__module__": "tests.testapp", **columns})
    with connection.schema_editor() as editor:
        editor.create_model(model)
    yield model
    with connection.schema_editor() as editor:
        editor.delete_model(model)


def test_a_wide_batch_is_offered_and_archived(wide, limited):
    queue = Queue("wide", model=wide, keep=None)

    keyed = queue.offer_batch(
        Offer(n, key=f"{n}", can_update=n == 0, fields={"c0": n}) for n in range(ROWS)
    )

    assert {result.outcome for result in keyed} == {"created"}
    assert wide.objects.filter(word="ab").count() == ROWS
    assert queue.ack(queue.poll_many(ROWS)) == ROWS
    archived = ArchivedMessage.objects.values_list("source", flat=True)
    assert sorted(source["fields"]["c0"] for source in archived) == list(range(ROWS))
