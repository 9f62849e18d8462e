import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.db.models import Field

from .. import base
from ..base.sql import Sql, marks
from ..rows import RowRef
from .server import Server


class Table(base.Table):
    def addressed(self) -> str:
        # Or MariaDB scans a small table, and waits for rows that are none of our business.
        return f"{self.name} FORCE INDEX (PRIMARY)"

    def address(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        if not self.shape.has_keys:
            return super().address(kind, refs)
        keys = [ref.key for ref in refs]
        return self.sql(f"{{pKind}} = %s AND {{pKey}} IN ({marks(keys)})"), [kind, *keys]

    def lock_keys(self, kind: str, keys: Sequence[str]) -> set[Any]:
        return self.lock(kind, [RowRef(None, key, None) for key in keys])

    def mark(self, field: "Field[Any, Any]") -> str:
        return "_binary %s" if field.get_internal_type() == "BinaryField" else "%s"

    def constant(self, field: "Field[Any, Any]", value: Any) -> Sql:
        return ("NULL", []) if value is None else super().constant(field, value)

    def _delete(self, part: Sequence[RowRef]) -> Sql:
        # Only this form of DELETE takes an index hint, and even so it would scan a short queue
        # and wait for other people's rows. A join from the keys leaves it no such choice.
        name, exact = self.shape.lock_field, Server(self.connection).exact_collation()
        column = self.fields[name].db_parameters(self.connection)
        if column.get("collation") != exact:  # the pk of a `Queued` model
            return f"DELETE {self.name} FROM {self.addressed()}", []
        key = f"{column['type']} CHARACTER SET utf8mb4 COLLATE {exact}"
        keys = f"JSON_TABLE(%s, '$[*]' COLUMNS (listed {key} PATH '$'))"
        return (
            f"DELETE {self.name} FROM {keys} doomed "
            f"STRAIGHT_JOIN {self.addressed()} ON {self.column[name]} = doomed.listed"
        ), [json.dumps([ref.key for ref in part], ensure_ascii=False)]

    @cached_property
    def polled(self) -> str:
        """The table, as a statement names it when it must follow the poll index."""
        return self.following("scheduledAt", "priority")

    def following(self, *fields: str) -> str:
        for index in self.model._meta.indexes:
            if set(fields) <= set(index.fields):
                return f"{self.name} FORCE INDEX ({self.quote(index.name)})"
        return self.name
