"""Every use of a private name of Django, asgiref or psycopg. tests/test_compat.py checks each.

Arguments are `Any` where the stubs leave the private name out.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync
from django.db import models, transaction
from django.db.models.sql import Query
from django.db.models.sql.datastructures import BaseTable


def blocks_from_testcase(connection: Any) -> list[bool]:
    """For each open `atomic()`, outermost first, whether a TestCase opened it."""
    return [block._from_testcase for block in connection.atomic_blocks]


def testcase_atomic(using: str) -> transaction.Atomic:
    """An `atomic()` that passes for a TestCase's, so that `durable=True` is allowed inside it."""
    block = transaction.atomic(using)
    block._from_testcase = True  # type: ignore[attr-defined]
    return block


def commit_callbacks(connection: Any) -> list[Callable[[], object]]:
    """The `on_commit` callbacks that have neither run nor been rolled back, oldest first."""
    return [callback for _, callback, _ in connection.run_on_commit]


def pop_commit_callback(connection: Any, index: int) -> tuple[Callable[[], object], bool]:
    """Remove one of `commit_callbacks`, and return it with its `robust` flag."""
    _, callback, robust = connection.run_on_commit.pop(index)
    return callback, robust


def forget_connection_pools(connection: Any) -> list[object]:
    """Have Django make new pools for this backend, and return the old ones unclosed."""
    pools = getattr(connection, "_connection_pools", {})
    return [pools.pop(alias) for alias in list(pools)]


def exclude_from_updates(model: Any, names: Collection[str]) -> None:
    """Leave these fields out of the UPDATE that `save()` sends, in subclasses too.

    This is not a mixin, because projects' migrations would list one among their `bases`.
    """

    def do_update(self: Any, rows: Any, using: Any, pk: Any, values: Any, *args: Any) -> Any:
        values = [value for value in values if value[0].name not in names]
        return super(model, self)._do_update(rows, using, pk, values, *args)

    model._do_update = do_update


def call_before_saving(model: Any, prepare: Callable[[Any], None]) -> None:
    """Pass each instance to `prepare` before it is written. `bulk_create()` sends no signal."""

    def prepare_for_save(self: Any, *args: Any, **kwargs: Any) -> None:
        prepare(self)
        super(model, self)._prepare_related_fields_for_save(*args, **kwargs)

    model._prepare_related_fields_for_save = prepare_for_save


def add_index(model: type[models.Model], index: models.Index) -> None:
    """Add an index as if the model's Meta had listed it, so that `makemigrations` sees it."""
    index.set_name_with_model(model)
    model._meta.indexes = model._meta.original_attrs["indexes"] = [*model._meta.indexes, index]


def explicit_database(queryset: Any) -> str | None:
    """The alias that was given to `using()`, if any."""
    alias: str | None = queryset._db
    return alias


def raw_rows(queryset: Any, chunk_size: int) -> list[Any]:
    """The rows of a `values_list()` as the driver returns them, without Django's converters."""
    chunks = queryset.query.get_compiler(queryset.db).execute_sql(chunk_size=chunk_size)
    return [row for chunk in chunks for row in chunk]


def row_loader(model: Any, connection: Any) -> Callable[[Sequence[Any]], models.Model]:
    """A function that makes an instance from all its columns, as the driver returns them."""
    fields, compiler = model._meta.concrete_fields, Query(model).get_compiler(connection=connection)
    converters = compiler.get_converters([field.cached_col for field in fields])
    names = [field.attname for field in fields]

    def load(row: Sequence[Any]) -> Any:
        [values] = compiler.apply_converters([row], converters)
        return model.from_db(connection.alias, names, values)

    return load


@contextmanager
def begin_left_to_us(driver: Any) -> Iterator[bool]:
    """If psycopg 3 is about to send a plain BEGIN, keep it from that, and yield True."""
    command = getattr(driver, "_get_tx_start_command", bytes)()
    if command != b"BEGIN" or driver.autocommit or driver.pgconn.transaction_status:
        yield False
        return
    driver._autocommit = True
    try:
        yield True
    finally:
        driver._autocommit = False


def is_json_value(value: Any) -> bool:
    """Whether a `Value` has a JSONField as its output. Asking for `output_field` may raise."""
    return isinstance(value._output_field_or_none, models.JSONField)


def is_from_command_line(command: Any) -> bool:
    """False under `call_command()`."""
    return bool(command._called_from_command_line)


def has_other_receivers(signal: Any, known_ids: Collection[int], sender: object = None) -> bool:
    """Whether the signal has a receiver besides the functions with these `id()`s.

    Given a sender, those that listen only to other senders do not count.
    """
    return any(
        receiver not in known_ids and (sender is None or wanted in (id(sender), id(None)))
        for (receiver, wanted), *_ in signal.receivers
    )


def set_return_value(task_result: object, value: object) -> None:
    """Set a TaskResult's return value. It is frozen, and its constructor takes none."""
    object.__setattr__(task_result, "_return_value", value)


def nearest_calling_module(names: Collection[str]) -> str | None:
    """Which of these modules is innermost on the stack. Django makes backends in `django.tasks`."""
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next((module for module in modules if module in names), None)


def orm_thread() -> tuple[Executor, threading.Thread | None]:
    """The executor of this coroutine's `sync_to_async` calls, and its thread, once started."""
    if waiting := getattr(AsyncToSync.executors, "current", None):
        return waiting, waiting._work_thread
    shared = SyncToAsync.single_thread_executor
    if request := SyncToAsync.thread_sensitive_context.get(None):
        own = SyncToAsync.context_to_thread_executor.get(request)
        return own or shared, next(iter(getattr(own, "_threads", ())), None)
    return shared, next(iter(shared._threads), None)


def is_awaiting_sync_call(task: Any) -> bool:
    """Whether this asyncio task is waiting for a `sync_to_async` call."""
    coroutine = task.get_coro()
    while (code := getattr(coroutine, "cr_code", None)) not in (
        None,
        SyncToAsync.__call__.__code__,
    ):
        coroutine = coroutine.cr_await
    return code is not None


def was_awaiting_sync_call(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, interrupted a `sync_to_async` call."""
    while error is not None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_code is SyncToAsync.__call__.__code__ for frame in frames):
            return True
        error = error.__context__
    return False


class _HintedTable(BaseTable):
    hint = ""

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        sql, params = super().as_sql(compiler, connection)
        return f"{sql} {self.hint}", params


def with_table_hint(rows: Any, hint: str) -> Any:
    """A copy of a queryset that has this SQL after the name of its table. A subquery loses it."""
    rows = rows.all()
    alias = rows.query.get_initial_alias()
    table = rows.query.alias_map[alias] = _HintedTable(rows.model._meta.db_table, alias)
    table.hint = hint
    return rows
