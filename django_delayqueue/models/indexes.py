"""Indexes whose form depends on the database. Migrations import these by name."""

import copy
from typing import Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import db


class KeyConstraint(models.UniqueConstraint):
    """Unique (pKind, pKey). On InnoDB it is the primary key, though Django goes on using `id`.

    With `id` as the physical key, an open offer blocks the offers of neighbouring keys.
    """

    def constraint_sql(self, model: Any, schema_editor: Any) -> Any:
        clustering = self._cluster_sql(model, schema_editor)
        if clustering is None:
            return super().constraint_sql(model, schema_editor)
        schema_editor.deferred_sql.append(clustering)
        return None

    def create_sql(self, model: Any, schema_editor: Any) -> Any:
        return self._cluster_sql(model, schema_editor) or super().create_sql(model, schema_editor)

    def remove_sql(self, model: Any, schema_editor: Any) -> Any:
        undoing = self._cluster_sql(model, schema_editor, undo=True)
        return undoing or super().remove_sql(model, schema_editor)

    def _cluster_sql(self, model: Any, schema_editor: Any, *, undo: bool = False) -> str | None:
        names = model._meta.db_table, self.name, model._meta.pk.column
        server = db.server(schema_editor.connection)
        return server.cluster_sql(*map(schema_editor.quote_name, names), undo=undo)


class SparseIndex(models.Index):
    """Leaves out the rows whose first column is null, wherever a database can."""

    not_null = 0
    """Which of its fields has the condition."""

    def create_sql(self, model: Any, schema_editor: Any, *args: Any, **kwargs: Any) -> Any:
        index = copy.copy(self)
        if self._is_partial(schema_editor.connection):
            index.condition = models.Q((f"{self.fields[self.not_null]}__isnull", False))
        return models.Index.create_sql(index, model, schema_editor, *args, **kwargs)

    def _is_partial(self, connection: BaseDatabaseWrapper) -> bool:
        return connection.features.supports_partial_indexes


class PollIndex(SparseIndex):
    """The index for claims. Its always-true condition keeps queries without pKind from using it."""

    def _is_partial(self, connection: BaseDatabaseWrapper) -> bool:
        return db.server(connection).mistakes_indexes


class GroupIndex(SparseIndex):
    """Leaves out the rows whose second column is null, so only queries on that column use it."""

    not_null = 1
