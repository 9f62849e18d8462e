"""What `delay()`, `revoke()` and the like store. No worker runs here."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from celery import Celery, chord
from django.contrib.auth.models import Permission
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connection, connections, transaction
from django.urls import reverse
from django.utils import timezone
from django.utils.html import escape

from django_delayqueue import ConfigurationError, InvalidPayload, WaitInTransaction
from django_delayqueue.models import DelayedMessage
from tests.celery.app import add, app, total
from tests.celery.conftest import rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def app_with(url="delayqueue://", **options):
    return Celery(broker=url, broker_transport_options=options, set_as_current=False)


def test_a_task_commits_or_rolls_back_with_its_transaction():
    with transaction.atomic():
        kept = add.delay(1, 2)
        with transaction.atomic():
            add.delay(3, 4)
            transaction.set_rollback(True)

    (row,) = DelayedMessage.objects.all()
    assert (row.pKind, row.decoded_payload["headers"]["id"]) == ("celery|celery", kept.id)


def test_an_option_sends_it_outside_the_transaction():
    with transaction.atomic():
        add.delay(1, 2)  # which takes SQLite's write lock
        result = app_with(transactional=False).send_task("anything")
        transaction.set_rollback(True)

    assert list(DelayedMessage.objects.all()) in ([], list(rows(result)))
    wait_until(rows(result).exists)


def test_a_coroutine_can_send_and_revoke():
    async def view():
        result = add.apply_async((1, 2), countdown=600)
        result.revoke()
        return result

    assert rows(asyncio.run(view())).due().exists()


def test_a_coroutines_task_joins_the_transaction_of_its_orm_calls():
    async def view():
        result = add.delay(1, 2)
        assert await rows(result).aexists()
        with pytest.raises(WaitInTransaction):
            result.get(timeout=1)

    async def with_a_block_of_its_own():
        async with ThreadSensitiveContext():
            block = transaction.atomic()
            await sync_to_async(block.__enter__)()
            await view()
            await sync_to_async(block.__exit__)(ValueError, ValueError(), None)
            await sync_to_async(connections.close_all)()

    with transaction.atomic():
        async_to_sync(view)()
        transaction.set_rollback(True)
    asyncio.run(with_a_block_of_its_own())

    assert not DelayedMessage.objects.exists()


@pytest.mark.once
def test_it_is_refused_if_that_transactions_thread_waits_for_the_event_loop(monkeypatch):
    monkeypatch.setattr("django_delayqueue.celery.coroutines.PATIENCE", 0.01)
    is_busy, may_end = threading.Event(), threading.Event()

    async def view():
        busy = asyncio.ensure_future(sync_to_async(lambda: (is_busy.set(), may_end.wait(60)))())
        await asyncio.to_thread(is_busy.wait)
        with pytest.raises(SynchronousOnlyOperation, match="sync_to_async"):
            add.delay(1, 2)
        may_end.set()
        await busy

    with transaction.atomic():
        async_to_sync(view)()
    assert not DelayedMessage.objects.exists()


@pytest.mark.only_on("postgresql")
def test_a_thread_that_only_sends_gives_its_pooled_connection_back(monkeypatch):
    connection.ensure_connection()
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "pool", {"max_size": 1, "min_size": 1})
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(add.delay, 1, 2).result()
            assert connection.pool.get_stats()["pool_available"] == 1
    finally:
        connection.close_pool()
        monkeypatch.undo()  # before the tables are emptied


def test_two_tasks_with_one_id_are_both_kept_whatever_the_id():
    for _ in range(2):
        add.apply_async((1, 2), task_id="a/b " * 60, countdown=600, headers={"n": Decimal(1)})
    add.apply_async((1, 2), task_id="a", countdown=600)

    app.control.revoke("a/b " * 60)

    assert (DelayedMessage.objects.due().count(), DelayedMessage.objects.count()) == (2, 3)


def test_an_eta_is_the_due_time_and_only_due_tasks_are_counted_or_purged():
    eta = (timezone.now() + timedelta(days=30)).replace(microsecond=0)
    later, _ = add.apply_async((1, 2), eta=eta), add.delay(1, 2)

    assert rows(later).get().scheduledAt == eta
    with app.connection() as broker:
        assert broker.channel().client.llen("celery") == 1
        assert broker.channel().queue_declare("celery", passive=True).message_count == 1
    assert app.control.purge() == 1
    assert DelayedMessage.objects.get() == rows(later).get()


@pytest.mark.once
@pytest.mark.parametrize(("broker", "order"), [("redis", [0, 3, 9]), ("rabbitmq", [9, 3, 0])])
def test_priorities_go_the_way_of_the_old_broker(broker, order):
    for priority in (3, 9, 0):
        app_with(priorities=broker).send_task("anything", priority=priority)

    in_line = DelayedMessage.objects.unassigned()
    assert [row.decoded_payload["properties"]["priority"] for row in in_line] == order


@pytest.mark.once
def test_what_cannot_be_sent_is_refused_in_the_caller(settings):
    settings.DELAYQUEUE = {"MAX_PAYLOAD_BYTES": 10_000}

    with pytest.raises(InvalidPayload, match="MAX_PAYLOAD_BYTES is 10000"):
        add.delay("x" * 10_000, "")
    with pytest.raises(ConfigurationError, match='"priorities": "redis"'):
        app_with().send_task("anything", priority=5)
    with pytest.raises(ConfigurationError, match="No queue is bound"):
        add.apply_async((1, 2), exchange="media", routing_key="video.small")
    with pytest.raises(ConfigurationError, match="not in DATABASES"):
        app_with("delayqueue://nowhere").send_task("anything")
    assert not DelayedMessage.objects.exists()


@pytest.mark.once
@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_the_url_chooses_the_database():
    app_with("delayqueue://other").send_task("anything")

    assert [DelayedMessage.objects.using(db).count() for db in ("default", "other")] == [0, 1]


def test_before_the_first_migration_the_length_is_zero_and_sending_says_why_it_fails():
    with connection.schema_editor() as editor:
        editor.alter_db_table(DelayedMessage, "delayed_queue", "away")
    try:
        with app.connection() as broker:
            assert broker.channel().client.llen("celery") == 0
        with pytest.raises(ConfigurationError, match=r"manage\.py migrate"):
            add.delay(1, 2)
    finally:
        with connection.schema_editor() as editor:
            editor.alter_db_table(DelayedMessage, "away", "delayed_queue")


@pytest.mark.once
@pytest.mark.parametrize(
    "send",
    [
        lambda: add.delay(1, 2),
        lambda: (add.s(1, 2) | add.s(3)).delay(),
        lambda: chord([add.s(1, 2), add.s(3, 4)])(total.s()).parent,
    ],
)
def test_waiting_for_a_result_in_the_sending_transaction_is_an_error(send):
    with transaction.atomic(), pytest.raises(WaitInTransaction, match="after the commit"):
        send().get(timeout=1)


@pytest.mark.once
def test_polling_for_one_is_logged(caplog):
    with transaction.atomic():
        result = add.delay(1, 2)
        assert (result.state, caplog.text) == ("PENDING", "")
        assert not any(result.ready() for _ in range(30))

    assert caplog.text.count("is being polled in the transaction") == 1


@pytest.mark.once
def test_the_admin_shows_the_call_and_that_no_worker_consumes_it(admin_client):
    add.delay(1, b="two")
    add.delay("x" * 1000, "")

    listed = admin_client.get(reverse("admin:django_delayqueue_delayedmessage_changelist")).text
    overview = reverse("admin:django_delayqueue_queuestate_changelist")
    of_queue = admin_client.get(overview, {"queue": "celery"}).text

    assert escape("tests.celery.app.add(1, **{'b': 'two'})") in listed
    assert "tests.celery.app.add(…)" in listed
    assert "No live Celery worker" in of_queue


@pytest.mark.once
def test_only_a_superuser_may_edit_a_task(client, django_user_model):
    row = rows(add.delay(1, 2)).get()
    staff = django_user_model.objects.create_user("staff", is_staff=True)
    staff.user_permissions.set(Permission.objects.all())
    client.force_login(staff)

    page = client.get(reverse("admin:django_delayqueue_delayedmessage_edit", args=[row.pk]))

    assert page.status_code == 403
