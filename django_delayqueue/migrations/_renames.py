"""Keeps a project's data with its column when a migration renames part of a table of messages.

The archive stores a finished message's own columns by name, and it and the step records name the
message's model. If those stayed behind, a dead letter would be retried without its values.
"""

import json
from collections.abc import Iterator
from typing import Any

from django.db import migrations
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState, StateApps
from django.db.models import TextField, Value
from django.db.models.functions import Replace

from ..exceptions import ConfigurationError
from ..models import AbstractDelayedMessage, ArchivedMessage, Gather, Step

CHUNK = 500
NAMES_ONCE_FREE = ("group", "groupPosition", "context", "campaign", "workflow", "waitsFor")
"""The columns that a project's table could be without, before version 0.3."""


def with_renamed_records(migration: migrations.Migration) -> Iterator[Operation]:
    """A migration's operations, with `RenameInRecords` before each rename locks its table."""
    for operation in migration.operations:
        if isinstance(operation, migrations.RenameField | migrations.RenameModel):
            yield RenameInRecords(operation)
        yield operation


class RenameInRecords(Operation):
    """Repeats a rename in the archive and the step records, if its model is a table of messages.

    It can be run twice.
    """

    def __init__(self, rename: migrations.RenameField | migrations.RenameModel) -> None:
        self.rename = rename

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        self._run(app_label, schema_editor, from_state, self.rename.old_name, self.rename.new_name)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        self._run(app_label, schema_editor, from_state, self.rename.new_name, self.rename.old_name)

    def _run(
        self,
        app_label: str,
        editor: BaseDatabaseSchemaEditor,
        state: ProjectState,
        old: str,
        new: str,
    ) -> None:
        rename = self.rename
        name = rename.model_name if isinstance(rename, migrations.RenameField) else rename.old_name
        fields = state.models[app_label, name.lower()].fields
        if not {"pKind", "payloadIsJson"} <= fields.keys():
            return
        if isinstance(rename, migrations.RenameModel):
            _relabel(editor.connection, f"{app_label}.{old.lower()}", f"{app_label}.{new.lower()}")
            return
        suffix = "_id" if fields[rename.old_name].is_relation else ""
        for source in _sources(editor.connection, f"{app_label}.{name.lower()}"):
            if old + suffix in source["fields"]:
                source["fields"][new + suffix] = source["fields"].pop(old + suffix)


def _relabel(connection: BaseDatabaseWrapper, old: str, new: str) -> None:
    for source in _sources(connection, old):
        source["model"] = new
    if Gather._meta.db_table in connection.introspection.table_names():
        Step._base_manager.using(connection.alias).filter(table=old).update(table=new)
        gathers = Gather._base_manager.using(connection.alias)
        gathers.filter(table=old).update(table=new)
        before, after = Value(json.dumps(old)), Value(json.dumps(new))
        gathers.update(queues=Replace("queues", before, after, output_field=TextField()))


def _sources(connection: BaseDatabaseWrapper, label: str) -> Iterator[dict[str, Any]]:
    """Yield what the archive keeps of each of a model's messages, and store the caller's edits."""
    if ArchivedMessage._meta.db_table not in connection.introspection.table_names():
        return
    # The table may lack today's other columns, if this app's migrations come later in the plan.
    archive = ArchivedMessage._base_manager.using(connection.alias)
    rows, last = archive.filter(source__isnull=False).only("source").order_by("pk"), 0
    while chunk := list(rows.filter(pk__gt=last)[:CHUNK]):
        last = chunk[-1].pk
        chunk = [row for row in chunk if row.source["model"] == label]
        yield from (row.source for row in chunk)
        archive.bulk_update(chunk, ["source"])


def refuse_taking_over_a_column(migration: migrations.Migration, applied: StateApps) -> None:
    """Stop the migration that `makemigrations` writes for a field that was renamed to make way.

    It sees no rename, as the model still has a field of that name. So it would leave the project's
    data in what is now the queue's column, and add an empty column beside it.
    """
    tables = applied.all_models.get(migration.app_label, {})
    for operation in migration.operations:
        if isinstance(operation, migrations.AlterField) and operation.name in NAMES_ONCE_FREE:
            model, name = tables.get(operation.model_name_lower), operation.name
            ours: Any = AbstractDelayedMessage._meta.get_field(name)
            if (
                model is not None
                and hasattr(model, "payloadIsJson")
                and operation.field.deconstruct()[1:] == ours.deconstruct()[1:]
            ):
                raise ConfigurationError(
                    f"The migration {migration} would hand {model.__name__}.{name}, with your data "
                    "in it, to the queue. Delete that migration. Write one with a RenameField of "
                    f"{name!r} to its new name, and then run makemigrations again."
                )
