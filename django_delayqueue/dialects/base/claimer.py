"""Taking due rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from django.db import transaction
from django.db.models import Expression, Q, QuerySet

from ..rows import Head, Target, chunks
from .sql import Sql
from .table import Changes, Table

# A claim carries payloads up to this size, so that a full batch fits in memory whatever it holds.
INLINE_BYTES = 8 * 1024


class Blank(Expression):
    """A parameter of a queryset that is compiled once and filled in for each run."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def as_sql(self, compiler: Any, connection: Any) -> Sql:  # type: ignore[override]
        return "%s", [self]


class Claimer:
    limit_sql = "LIMIT %s"
    byte_length = "LENGTH"

    def __init__(self, table: Table) -> None:
        self.table = table

    def claim(
        self, kind: str, head: Head, now: int, limit: int, stamp: Changes, where: Q | None
    ) -> Sequence[Any]:
        """Stamp up to `limit` due rows of one priority, and return their `claimed_columns`."""
        blanks = self._blanks(kind, head, now)
        with self.table.transaction():
            if where is None:
                rows = self.table.fetch(*self._due(blanks, limit, None))
            else:
                rows = self._lock_matching(blanks, limit, where)
            targets = [Target(row[0], row[1], None) for row in rows]
            for part in chunks(targets, self.table.rows_per_write):
                changes, params = self._stamp(stamp)
                address, address_params = self.table.address(kind, part)
                sql = f"UPDATE {self.table.addressed()} SET {changes} WHERE {address}"
                self.table.execute(sql, params + address_params)
        return rows

    def _blanks(self, kind: str, head: Head, now: int) -> dict[str, Any]:
        return {"kind": kind, "priority": head.priority, "since": head.due_at, "now": now}

    def _stamp(self, stamp: Changes) -> Sql:
        # lapseCount comes first because MySQL assigns from left to right.
        changes = [f"{self.table.column['lapseCount']} = {self._lapses}"]
        changes += [self.table.sql("{attemptCount} = {attemptCount} + 1")]
        changes += [f"{self.table.column[name]} = %s" for name in stamp]
        return ", ".join(changes), list(stamp.values())

    @cached_property
    def _lapses(self) -> str:
        # A due row that still carries a token was left by a consumer whose lease ran out.
        return self.table.sql(
            "{table}.{lapseCount} + CASE WHEN {table}.{lockUuid} IS NULL THEN 0 ELSE 1 END"
        )

    def claimed_columns(self, *, stamped: bool) -> str:
        """The columns of a `Claim`, as they are once the row is stamped."""
        own = {name: f"{self.table.name}.{column}" for name, column in self.table.column.items()}
        if self.table.keyed:
            small = f"{self.byte_length}({own['payload']}) <= {INLINE_BYTES}"
            own["payload"] = f"CASE WHEN {small} THEN {own['payload']} END"
            own["headers"] = self.table.json_as_text.format(own["headers"])
        else:
            own |= dict.fromkeys(("pKey", "payload", "headers", "expiresAt", "replyTo"), "NULL")
            own |= dict.fromkeys(("scheduledAtInitially", "createdAt"), own["scheduledAt"])
        if not stamped:
            own["attemptCount"] += " + 1"
            own["lapseCount"] = self._lapses
        names = (
            *("pKey", "scheduledAt", "payload", "headers", "scheduledAtInitially", "createdAt"),
            *("attemptCount", "lapseCount", "failureCount", "priority", "expiresAt", "replyTo"),
        )
        return ", ".join([f"{self.table.name}.{self.table.pk}", *[own[name] for name in names]])

    def _due_rows(self, values: Mapping[str, Any], where: Q | None) -> QuerySet[Any]:
        rows = QuerySet[Any](self.table.model, using=self.table.connection.alias).filter(
            where or Q(),
            Q(pKind=values["kind"]) if self.table.keyed else Q(),
            priority=values["priority"],
            scheduledAt__range=(values["since"], values["now"]),
        )
        return rows.order_by("scheduledAt", *(["pk"] if self.table.keyed else []))

    def _due(self, blanks: Mapping[str, Any], limit: int, where: Q | None) -> Sql:
        """Select and lock the next due rows."""
        sql, params = self._unfiltered_due if where is None else self._compile_due(where)
        return sql, [blanks[p.name] if isinstance(p, Blank) else p for p in params] + [limit]

    @cached_property
    def _unfiltered_due(self) -> Sql:
        return self._compile_due(None)

    def _compile_due(self, where: Q | None) -> Sql:
        blanks = {name: Blank(name) for name in ("kind", "priority", "since", "now")}
        only = ("self",) if self.table.connection.features.has_select_for_update_of else ()
        rows = self._due_rows(blanks, where).select_for_update(skip_locked=True, of=only)
        # Django compiles FOR UPDATE only inside a transaction.
        with transaction.atomic(self.table.connection.alias, savepoint=False):
            sql, params = self.table.compile(rows[:1], self.claimed_columns(stamped=False))
        before, _, after = sql.rpartition("LIMIT 1")
        return before + self.limit_sql + after, params

    def _lock_matching(self, blanks: Mapping[str, Any], limit: int, where: Q) -> list[Any]:
        # InnoDB would lock every row that a filter passes over. So look first, then lock.
        matching = self._due_rows(blanks, where)
        kind, columns = blanks["kind"], self.claimed_columns(stamped=False)
        rows: list[Any] = []
        tried: list[Any] = []
        while len(rows) < limit:
            most = min(limit - len(rows), self.table.rows_per_write)
            seen = self.table.targets(matching.exclude(pk__in=tried)[:most])
            if not seen:
                break
            tried += [target.id for target in seen]
            locked = {row[0]: row for row in self.table.select(kind, seen, columns, lock="skip")}
            rows += [
                locked[target.id] for target in self.table.targets(matching.filter(pk__in=locked))
            ]
        return rows
