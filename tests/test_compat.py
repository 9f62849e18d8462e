"""Each test fails if Django or asgiref changes a private name that `_compat` relies on."""

import asyncio
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.core.management import BaseCommand, call_command
from django.db import connection, transaction
from django.db.migrations.state import ModelState
from django.db.models import JSONField, Value
from django.dispatch import Signal

from django_delayqueue import Queue, _compat, db
from django_delayqueue.models import DelayedMessage
from django_delayqueue.task_backend import results
from django_delayqueue.task_backend.calls import Call
from tests.task_backend.framework import IMMEDIATE, PACKAGE, signals, task, task_backends
from tests.testapp.models import Invoice


@task
def nothing():
    pass


@pytest.mark.django_db
def test_a_test_cases_blocks_are_told_from_the_projects_own():
    with transaction.atomic():
        *outer, inner = _compat.blocks_from_testcase(connection)

    assert set(outer) == {True}
    assert inner is False


@pytest.mark.django_db
def test_a_durable_block_is_allowed_in_one_that_passes_for_a_test_cases():
    with _compat.testcase_atomic("default"), transaction.atomic(durable=True):
        assert _compat.blocks_from_testcase(connection)[-2:] == [True, False]


@pytest.mark.django_db
def test_commit_callbacks_are_those_that_were_not_rolled_back():
    transaction.on_commit(list)
    with suppress(KeyError), transaction.atomic():
        transaction.on_commit(set)
        raise KeyError
    transaction.on_commit(dict, robust=True)

    assert _compat.commit_callbacks(connection) == [list, dict]
    assert _compat.pop_commit_callback(connection, 1) == (dict, True)
    assert _compat.pop_commit_callback(connection, 0) == (list, False)
    assert _compat.commit_callbacks(connection) == []


@pytest.mark.django_db
def test_a_save_leaves_out_the_excluded_fields_alone():
    invoice = Invoice.objects.create(number=1, priority=1)
    invoice.number = invoice.priority = 2
    invoice.save()

    assert Invoice.objects.values_list("number", "priority").get() == (2, 1)


def test_an_added_index_has_a_name_and_is_seen_by_migrations():
    [index] = ModelState.from_model(Invoice).options["indexes"]

    assert index.fields == ["priority", "scheduledAt"]
    assert index.name.startswith("testapp_inv")


def test_a_database_is_explicit_only_after_using():
    assert _compat.explicit_database(Invoice.objects.all()) is None
    assert _compat.explicit_database(Invoice.objects.using("other")) == "other"


@pytest.mark.django_db
def test_raw_rows_are_not_converted():
    for key in "abc":
        Queue("jobs").offer(1, key=key)
    DelayedMessage.objects.update(createdAt=5)
    rows = DelayedMessage.objects.order_by("pKey").values_list("pKey", "createdAt")

    assert _compat.raw_rows(rows, chunk_size=2) == [("a", 5), ("b", 5), ("c", 5)]


def test_a_json_value_is_told_from_others_and_from_one_without_a_type():
    assert _compat.is_json_value(Value(None, JSONField()))
    assert not _compat.is_json_value(Value("text"))
    assert not _compat.is_json_value(Value(None))


@pytest.mark.django_db(transaction=True)  # run_from_argv closes the connections
def test_a_command_knows_whether_it_was_run_from_the_command_line():
    seen = []

    class Command(BaseCommand):
        requires_system_checks = ()

        def handle(self, **options):
            seen.append(_compat.is_from_command_line(self))

    call_command(Command())
    Command().run_from_argv(["manage.py", "name"])

    assert seen == [False, True]


def test_a_receiver_is_recognised_by_its_id():
    def receiver(**kwargs):
        pass

    signal = Signal()
    signal.connect(receiver)

    assert _compat.has_other_receivers(signal, set())
    assert not _compat.has_other_receivers(signal, {id(receiver)})


def test_the_tasks_frameworks_only_receivers_are_the_known_ones():
    known = {id(signals.log_task_started), id(signals.log_task_finished)}
    for signal in (signals.task_started, signals.task_finished):
        assert signal.has_listeners()
        assert not _compat.has_other_receivers(signal, known)


def test_a_task_result_gives_the_return_value_that_was_set():
    result = results.build(nothing, "id", Call(task="path", args=[], kwargs={}), "SUCCESSFUL")
    _compat.set_return_value(result, 42)

    assert result.return_value == 42


def test_the_tasks_framework_makes_a_backend_from_its_own_module(settings, monkeypatch):
    def note_the_caller(*args, **kwargs):
        raise LookupError(_compat.nearest_calling_module(["django.tasks", "django_tasks"]))

    settings.TASKS = {"default": IMMEDIATE}
    monkeypatch.setattr(IMMEDIATE["BACKEND"], note_the_caller)
    with pytest.raises(LookupError, match=f"^{PACKAGE}$"):
        task_backends["default"]


def test_a_timeout_shows_whether_it_interrupted_a_sync_call():
    async def timeout_of(function):
        release, loop = threading.Event(), asyncio.get_running_loop()
        with pytest.raises(TimeoutError) as caught:  # noqa: PT012
            async with asyncio.timeout(0):
                loop.call_later(0.05, release.set)  # asgiref may wait for the call to end
                await function(release)
        release.set()
        return caught.value

    in_sync_call = asyncio.run(timeout_of(sync_to_async(threading.Event.wait)))
    in_coroutine = asyncio.run(timeout_of(lambda _: asyncio.Event().wait()))

    assert _compat.was_awaiting_sync_call(in_sync_call)
    assert not _compat.was_awaiting_sync_call(in_coroutine)


@pytest.mark.django_db
def test_a_raw_row_is_loaded_as_the_orm_would():
    Queue("jobs").offer({"n": 1}, headers={"a": "b"})
    [row] = _compat.raw_rows(DelayedMessage.objects.values_list(), 1)

    loaded = _compat.row_loader(DelayedMessage, connection)(row)

    assert {**vars(loaded), "_state": None} == {
        **vars(DelayedMessage.objects.get()),
        "_state": None,
    }


@pytest.mark.django_db(transaction=True)
def test_a_transaction_that_sends_its_own_begin_can_be_rolled_back():
    sent = []

    def note(execute, sql, *args):
        sent.append(sql)
        return execute(sql, *args)

    with connection.execute_wrapper(note), db.server(connection).transaction(1000):
        Queue("jobs").offer(1)
        transaction.set_rollback(True)

    assert sent[0].startswith("BEGIN /*") == (connection.Database.__name__ == "psycopg")
    assert not DelayedMessage.objects.exists()
