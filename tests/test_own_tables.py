"""A project's own tables cannot lose its data, or send a row that nobody scheduled."""

import pytest
from django.db import models
from django.test.utils import isolate_apps

from django_delayqueue import ConfigurationError, Queue
from django_delayqueue import checks as checks
from django_delayqueue.models import AbstractDelayedMessage, Queued
from tests.testapp.models import Invoice

pytestmark = pytest.mark.once


def model(name, base=models.Model, **fields):
    return type(name, (base,), {"__module__": "tests.testapp.models", **fields})


@pytest.mark.parametrize(
    ("base", "name"),
    [
        *[(AbstractDelayedMessage, name) for name in ("priority", "headers", "progress")],
        *[(Queued, name) for name in ("priority", "lastOutcome")],
    ],
)
@isolate_apps("tests.testapp")
def test_no_column_of_the_queue_can_be_hidden(base, name):
    with pytest.raises(
        ConfigurationError, match=f"Lesson.{name} hides a column of {base.__name__}"
    ):
        model("Lesson", base, **{name: models.IntegerField()})


@pytest.mark.parametrize(
    ("relation", "options", "is_refused"),
    [
        (models.ForeignKey, {"on_delete": models.CASCADE}, True),
        (models.ForeignKey, {"on_delete": models.CASCADE, "db_constraint": False}, True),
        (models.OneToOneField, {"on_delete": models.DO_NOTHING}, True),
        (models.ManyToManyField, {}, True),
        (models.ForeignKey, {"on_delete": models.DO_NOTHING, "db_constraint": False}, False),
    ],
)
def test_a_relation_to_a_table_of_messages_is_refused(monkeypatch, relation, options, is_refused):
    with isolate_apps("tests.testapp") as apps:
        model("Note", lesson=relation(model("Lesson", AbstractDelayedMessage), **options))
        model("Receipt", bill=relation(model("Bill", Queued), **options))
        monkeypatch.setattr(checks, "apps", apps)

        found = [each.id for each in checks.check_relations()]

    assert found == ["delayqueue.E009"] * is_refused


@pytest.mark.django_db
@pytest.mark.parametrize("state", ["due", "running", "succeeded"])
@pytest.mark.parametrize("is_read_again", [False, True])
@pytest.mark.parametrize("save", [Invoice.save, lambda copy: Invoice.objects.bulk_create([copy])])
def test_a_copy_of_a_queued_row_is_a_new_row(state, is_read_again, save):
    queue, row = Queue("invoices", model=Invoice), Invoice.objects.create(number=7)
    row.schedule(priority=3)
    if state != "due":
        message = queue.poll()
        assert state == "running" or message.ack()
    row.refresh_from_db()
    original, copy = row.pk, Invoice.objects.get() if is_read_again else row

    copy.pk, copy._state.adding = None, True
    save(copy)

    new = Invoice.objects.exclude(pk=original).get()
    assert (new.number, new.priority, new.lastOutcome) == (7, 3, "unattempted")
    assert (new.scheduledAt, new.lockUuid, new.attemptCount) == (None, None, 0)
    assert getattr(queue.messages, state)().get().pk == original
