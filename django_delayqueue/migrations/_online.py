"""Lets `migrate` change the queue's tables while they are in use, and go on after it was killed.

Just before `migrate` runs its plan, we wrap the operations in it that are ours: all those of this
app, and those that `makemigrations` wrote to give a project's own table our columns and indexes.
So migrations stay as Django writes them, and the released ones are covered too.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.apps import apps as installed
from django.db import DatabaseError, connections, migrations, models, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState, StateApps

from .. import db
from ..exceptions import ConfigurationError
from ..models import AbstractDelayedMessage, Queued
from ..models.queued import POLL_INDEX
from ._renames import refuse_taking_over_a_column, with_renamed_records

APP = "django_delayqueue"
LOCK_RETRY_SECONDS = 1.0

logger = logging.getLogger("django_delayqueue")


def prepare_migrations(
    using: str,
    apps: StateApps | None = None,
    plan: Sequence[tuple[migrations.Migration, bool]] = (),
    **details: object,
) -> None:
    """Wrap our operations, and finish any index that was cut off. Receives `pre_migrate`."""
    for migration, backwards in plan:
        migration.operations = list(with_renamed_records(migration))
        if apps is not None and not backwards:
            refuse_taking_over_a_column(migration, apps)
    connection = connections[using]
    if connection.in_atomic_block:  # the caller's transaction keeps every lock, or undoes all
        return
    if apps is not None:
        _finish_indexes(connection, apps)
    for migration, backwards in plan:
        if not backwards:
            _wrap_operations(migration, connection)


def _wrap_operations(migration: migrations.Migration, connection: BaseDatabaseWrapper) -> None:
    migration.operations = [
        OnlineOperation(each, migration) if _is_ours(each, migration.app_label) else each
        for each in migration.operations
    ]
    # A transaction would keep one table locked while it waits for the next. SQLite has only one
    # lock anyway, and needs the transaction when it copies a table.
    is_all_ours = all(isinstance(each, OnlineOperation) for each in migration.operations)
    if is_all_ours and not db.server(connection).single_writer:
        migration.atomic = False  # type: ignore[misc]


def _base_of(app_label: str, model_name: str) -> type[models.Model] | None:
    """Which of our abstract models a project's model has today. Migrations do not record that."""
    model = installed.all_models.get(app_label, {}).get(model_name.lower(), object)
    return next((b for b in (AbstractDelayedMessage, Queued) if issubclass(model, b)), None)


def _is_ours(operation: Operation, app_label: str) -> bool:
    if isinstance(operation, migrations.AddIndex):
        return _is_our_index(app_label, operation.model_name, operation.index)
    if isinstance(operation, migrations.AddField) and app_label != APP:
        base = _base_of(app_label, operation.model_name)
        return base is not None and operation.name in {field.name for field in base._meta.fields}
    return app_label == APP


def _is_our_index(app_label: str, model_name: str, index: models.Index) -> bool:
    base = _base_of(app_label, model_name)
    if base is Queued:
        return index.fields == POLL_INDEX
    return base is not None or app_label == APP


class OnlineOperation(Operation):
    """Runs an operation so that it can be run again, and so that offers do not wait for it."""

    def __init__(self, operation: Operation, migration: migrations.Migration) -> None:
        self.operation = operation
        is_atomic = operation.atomic or (migration.atomic and operation.atomic is not False)
        self.atomic = is_atomic  # type: ignore[misc]

    def describe(self) -> str:
        return self.operation.describe()

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        self.operation.state_forwards(app_label, state)

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        if isinstance(self.operation, migrations.AddIndex):
            model = to_state.apps.get_model(app_label, self.operation.model_name)
            if self.allow_migrate_model(schema_editor.connection.alias, model):
                _add_index(schema_editor, model, self.operation.index)
            return
        if isinstance(self.operation, migrations.CreateModel):
            model = to_state.apps.get_model(app_label, self.operation.name)
            if self.allow_migrate_model(schema_editor.connection.alias, model):
                _refuse_foreign_table(schema_editor.connection, model)
        if isinstance(self.operation, migrations.AddField):
            model = to_state.apps.get_model(app_label, self.operation.model_name)
            field: Any = model._meta.get_field(self.operation.name)
            # Only a Value counts as a constant. For anything else, Django copies a SQLite table.
            if isinstance(getattr(field, "db_default", None), int | str):
                field.db_default = models.Value(field.db_default, output_field=field)
        with _careful_statements(schema_editor):
            earlier = list(schema_editor.deferred_sql)
            self.operation.database_forwards(app_label, schema_editor, from_state, to_state)
            # Django would run these as the migration ends, where we cannot take care of them.
            for sql in [sql for sql in schema_editor.deferred_sql if sql not in earlier]:
                schema_editor.deferred_sql.remove(sql)
                schema_editor.execute(sql, None)


@contextmanager
def _careful_statements(editor: BaseDatabaseSchemaEditor) -> Iterator[None]:
    """Skip each statement that has been run before, and let none wait long for its table.

    Offers would queue up behind a statement that waits, for as long as any transaction is open.
    """
    server, execute = db.server(editor.connection), editor.execute

    def execute_carefully(sql: Statement | str, params: Sequence[Any] | None = ()) -> None:
        while True:
            try:
                with server.short_lock_wait(str(sql)):
                    return execute(sql, params)
            except DatabaseError as error:
                if server.is_already_done(error):
                    return None
                if not server.is_lock_timeout(error):
                    raise
            logger.warning("Waiting for an open transaction to end, to run: %s", sql)
            time.sleep(LOCK_RETRY_SECONDS)

    editor.execute = execute_carefully  # type: ignore[method-assign]
    try:
        yield
    finally:
        editor.execute = execute  # type: ignore[method-assign]


def _add_index(
    editor: BaseDatabaseSchemaEditor, model: type[models.Model], index: models.Index
) -> None:
    """Build an index after the commit: in a transaction, PostgreSQL blocks writes meanwhile."""
    connection = editor.connection

    def build() -> None:
        with _careful_statements(editor):
            db.server(connection).add_index(editor, model, index)

    if models.QuerySet(model, using=connection.alias).exists():
        transaction.on_commit(build, using=connection.alias)
    else:
        build()


def _finish_indexes(connection: BaseDatabaseWrapper, apps: StateApps) -> None:
    """Build the indexes of migrations that committed, and were killed before they had done so."""
    server, tables = db.server(connection), connection.introspection.table_names()
    for model in apps.get_models():
        table = model._meta.db_table
        for index in model._meta.indexes:
            if (
                _is_our_index(model._meta.app_label, model.__name__, index)
                and table in tables
                and model._meta.can_migrate(connection)
                and router.allow_migrate_model(connection.alias, model)
                and not server.has_index(table, index.name)
                and _has_columns(connection, model)  # `migrate --fake` adds none
            ):
                with connection.schema_editor(atomic=False) as editor:
                    _add_index(editor, model, index)


def _refuse_foreign_table(connection: BaseDatabaseWrapper, model: type[models.Model]) -> None:
    """Refuse a table of this name that lacks our columns. A killed `migrate` leaves them all."""
    table = model._meta.db_table
    if table in connection.introspection.table_names() and not _has_columns(connection, model):
        raise ConfigurationError(
            f"The database {connection.alias!r} has a table {table} that is not the queue's. "
            "Rename it, or keep the queues in another database."
        )


def _has_columns(connection: BaseDatabaseWrapper, model: type[models.Model]) -> bool:
    with connection.cursor() as cursor:
        found = connection.introspection.get_table_description(cursor, model._meta.db_table)
    return {field.column for field in model._meta.local_concrete_fields} <= {c.name for c in found}
