"""Taking due rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.db import transaction
from django.db.models import Expression, Q, QuerySet

from ..rows import Target, Wanted, chunks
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
        self._compiled: dict[bool, Sql] = {}

    def claim(self, wanted: Wanted, stamp: Changes) -> Sequence[Any]:
        """Stamp the wanted rows, and return their `claimed_columns`."""
        with self.table.transaction():
            if wanted.where is None:
                rows = self.table.fetch(*self._due(wanted))
            else:
                rows = self._lock_matching(wanted)
            targets = [Target(row[0], row[1], None) for row in rows]
            for part in chunks(targets, self.table.rows_per_write):
                changes, params = self._stamp(stamp)
                address, address_params = self.table.address(wanted.kind, part)
                sql = f"UPDATE {self.table.addressed()} SET {changes} WHERE {address}"
                self.table.execute(sql, params + address_params)
        return rows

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

    def claimed_columns(self, *, stamped: bool, payloads: bool = True) -> str:
        """The columns of a `Claim`, as they are once the row is stamped."""
        own = {name: f"{self.table.name}.{column}" for name, column in self.table.column.items()}
        if self.table.keyed:
            small = f"{self.byte_length}({own['payload']}) <= {INLINE_BYTES}"
            own["payload"] = f"CASE WHEN {small} THEN {own['payload']} END" if payloads else "NULL"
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

    def _due_rows(self, wanted: Wanted) -> QuerySet[Any]:
        rows = QuerySet[Any](self.table.model, using=self.table.connection.alias).filter(
            wanted.where or Q(),
            Q(pKind=wanted.kind) if self.table.keyed else Q(),
            Q(lockUuid__isnull=True) | Q(scheduledAt__lte=wanted.lapsed_before),
            priority=wanted.priority,
            scheduledAt__range=(wanted.since, wanted.now),
        )
        return rows.order_by("scheduledAt", *(["pk"] if self.table.keyed else []))

    def _due(self, wanted: Wanted) -> Sql:
        """Select and lock the next due rows."""
        if wanted.where is None and wanted.payloads not in self._compiled:
            self._compiled[wanted.payloads] = self._compile(wanted)
        sql, params = (
            self._compiled[wanted.payloads] if wanted.where is None else self._compile(wanted)
        )
        filled = [getattr(wanted, p.name) if isinstance(p, Blank) else p for p in params]
        return sql, [*filled, wanted.limit]

    def _compile(self, wanted: Wanted) -> Sql:
        blanks: dict[str, Any] = {
            name: Blank(name) for name in ("kind", "priority", "since", "now", "lapsed_before")
        }
        only = ("self",) if self.table.connection.features.has_select_for_update_of else ()
        rows = self._due_rows(wanted._replace(**blanks)).select_for_update(
            skip_locked=True, of=only
        )
        columns = self.claimed_columns(stamped=False, payloads=wanted.payloads)
        # Django compiles FOR UPDATE only inside a transaction.
        with transaction.atomic(self.table.connection.alias, savepoint=False):
            sql, params = self.table.compile(rows[:1], columns)
        before, _, after = sql.rpartition("LIMIT 1")
        return before + self.limit_sql + after, params

    def _lock_matching(self, wanted: Wanted) -> list[Any]:
        # InnoDB would lock every row that a filter passes over. So look first, then lock.
        table, matching = self.table, self._due_rows(wanted)
        columns = self.claimed_columns(stamped=False, payloads=wanted.payloads)
        rows: list[Any] = []
        tried: list[Any] = []
        while len(rows) < wanted.limit:
            most = min(wanted.limit - len(rows), table.rows_per_write)
            seen = table.targets(matching.exclude(pk__in=tried)[:most])
            if not seen:
                break
            tried += [target.id for target in seen]
            locked = {row[0]: row for row in table.select(wanted.kind, seen, columns, lock="skip")}
            rows += [locked[target.id] for target in table.targets(matching.filter(pk__in=locked))]
        return rows
