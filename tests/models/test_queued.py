import pytest
from django import forms
from django.db import connection, models
from django.test.utils import isolate_apps

from django_delayqueue import Backoff, ConfigurationError, InvalidArgument, Queue, testing
from django_delayqueue.models import Queued
from tests.testapp.models import Effect, Invoice

pytestmark = pytest.mark.django_db


@pytest.fixture
def queue():
    return Queue("invoices", model=Invoice, retry=Backoff(max_attempts=2, first=0))


def state(invoice):
    invoice.refresh_from_db()
    return invoice.lastOutcome, invoice.attemptCount, invoice.next_attempt_at is not None


def test_the_life_of_a_row(queue):
    invoice = Invoice.objects.create()
    assert (state(invoice), queue.poll()) == (("unattempted", 0, False), None)

    invoice.schedule()
    message = queue.poll()
    assert (message.payload, message.key) == (invoice, str(invoice.pk))
    assert state(invoice) == ("unattempted", 1, False)
    assert queue.fail(message.receipt, "bounced") == 1
    assert state(invoice) == ("failed", 1, True)
    assert queue.poll().fail("bounced again")
    assert (state(invoice), queue.poll()) == (("failed", 2, False), None)
    assert "bounced again" in queue.messages.failed().get().lastError

    invoice.schedule()
    assert queue.poll().ack()
    assert (state(invoice), invoice.lastError) == (("succeeded", 1, False), None)
    assert not queue.history.exists()


def test_stopping_and_reordering(queue):
    first, second, third = [Invoice.objects.create(number=n) for n in (1, 2, 3)]
    assert queue.messages.schedule() == 3

    assert third.prioritize(5)
    first.unschedule()

    running = queue.poll_many(9)
    assert [message.payload for message in running] == [third, second]
    assert not third.prioritize(1)
    second.unschedule()
    assert [message.ack() for message in running] == [True, False]


def test_a_stale_save_undoes_no_claim_and_revives_nothing(queue):
    stale = Invoice.objects.create()
    stale.schedule()
    message = queue.poll()

    stale.number = 7
    stale.save()
    assert queue.poll() is None
    assert message.ack()
    stale.save()
    stale.save(update_fields=["scheduledAt"])

    assert (state(stale), stale.number) == (("succeeded", 1, False), 7)


def test_the_model_keeps_its_own_manager_and_forms_and_gains_an_index():
    assert type(Invoice.objects) is models.Manager
    assert list(forms.modelform_factory(Invoice, fields="__all__")().fields) == ["id", "number"]
    assert [index.fields for index in Invoice._meta.indexes] == [["priority", "scheduledAt"]]


def test_mistakes_are_named():
    with pytest.raises(InvalidArgument, match="Save this invoice"):
        Invoice().schedule()
    with pytest.raises(ConfigurationError, match="Declare Queue"):
        Invoice.objects.create().schedule()
    with pytest.raises(ConfigurationError, match="schedule"):
        Queue("invoices", model=Invoice).offer(1)
    with pytest.raises(ConfigurationError, match="no key or payload"):
        testing.offered(Queue("invoices", model=Invoice))


def test_one_worker_serves_rows_and_filters(project, queue):
    project.write("""
        from django.db.models import Q
        from django_delayqueue import Fail, Queue
        from tests.testapp.models import Effect, Invoice, OwnMessage

        @Queue("invoices", model=Invoice, delivery="exactly-once").handler
        def send(invoice):
            Effect.objects.create(key=invoice.number)
            invoice.number += 10
            invoice.save()
            if invoice.number == 11:
                invoice.schedule()
            if invoice.number == 12:
                raise Fail("no address")

        @Queue("desk", model=OwnMessage).handler(where=Q(region="eu"))
        def automate(message):
            message.move("done")
    """)
    desk = Queue("desk", model="testapp.OwnMessage")
    for region in ("us", "eu", "us"):
        desk.offer(region, fields={"region": region})
    for number in (1, 2):
        Invoice.objects.create(number=number).schedule()
    Invoice.objects.create(number=3)

    worker = project.worker("--burst")

    assert worker.wait() == 0
    assert list(Invoice.objects.values_list("number", "lastOutcome")) == [
        (2, "failed"),
        (3, "unattempted"),
        (21, "succeeded"),
    ]
    assert sorted(effect.key for effect in Effect.objects.all()) == ["1", "11"]
    assert list(desk.messages.values_list("region", "attemptCount")) == [("us", 0)] * 2
    assert Queue("done").poll().payload == "eu"
    assert "WARNING" not in worker.log.partition("started")[2]


@isolate_apps("tests.testapp")
@pytest.mark.django_db(transaction=True)
def test_its_own_fields_may_have_the_names_of_a_messages_columns():
    class Voucher(Queued):
        payload = models.TextField(default="its own")
        expiresAt = models.BigIntegerField(default=1)
        createdAt = models.DateTimeField(auto_now_add=True)

        class Meta:
            app_label = "testapp"

    with connection.schema_editor() as editor:
        editor.create_model(Voucher)
    try:
        queue, voucher = Queue("vouchers", model=Voucher), Voucher.objects.create()
        voucher.schedule()
        message = queue.poll()
        assert (message.payload, message.created_at) == (voucher, voucher.scheduledAt)
        assert message.ack()
        assert Voucher.objects.get().lastOutcome == "succeeded"
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Voucher)
