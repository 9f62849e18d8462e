"""Claims, reads and writes on MySQL and MariaDB.

InnoDB locks every row that a statement passes, so the table is clustered on (pKind, pKey), rows
are addressed by that key, and each locking statement is told which index to use.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, product
from typing import Any

from .. import base
from ..base.claimer import ABOVE_EVERY_PRIORITY, InLine, Probe
from ..base.sql import marks
from ..base.table import Changes, Statement
from ..columns import (
    AnyField,
    ClaimQuery,
    Id,
    RawRow,
    RowRef,
    Sql,
    chunks,
)
from .server import is_mariadb

KINDS_STEPPED = 10


class Table(base.Table):
    def addressed(self) -> str:
        # Or MariaDB scans a small table, and waits for rows that are none of our business.
        return f"{self.name} FORCE INDEX (PRIMARY)"

    def address(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        if not (self.shape.has_keys and "lockUuid" in self.fields):  # the archive repeats keys
            return super().address(kind, refs)
        keys = [ref.key for ref in refs]
        return self.sql(f"{{pKind}} = %s AND {{pKey}} IN ({marks(keys)})"), [kind, *keys]

    def finding(
        self, columns: str, by: str, values: Sequence[object], same: Changes, *, lock: bool = False
    ) -> Sql:
        sql, params = super().finding(columns, by, values, same, lock=lock)
        if lock and by == "pKey" and self.shape.has_keys:
            sql = sql.replace(f"FROM {self.name}", f"FROM {self.addressed()}", 1)
        return sql, params

    def mark(self, field: AnyField) -> str:
        return "_binary %s" if field.get_internal_type() == "BinaryField" else "%s"

    def constant(self, field: AnyField, value: object) -> Sql:
        return ("NULL", []) if value is None else super().constant(field, value)

    def _write(
        self, kind: str, part: Sequence[RowRef], statement: Statement, wait: bool
    ) -> set[Id]:
        if len(part) > 1 or not wait:
            return super()._write(kind, part, statement, wait)
        (sql, params), (fenced, more) = statement(part), self._just(kind, part[0])
        return self._write_one(part[0], f"{sql} WHERE {fenced}", params + more)

    def delete(self, kind: str, refs: Sequence[RowRef], *, wait: bool = True) -> set[Id]:
        if wait or len(refs) != 1:
            return super().delete(kind, refs, wait=wait)
        # Only a SELECT can skip a locked row. The LIMIT keeps it from being merged into the join.
        primary = ["pKind", "pKey"] if self.shape.has_keys else [self.shape.lock_field]
        (fenced, params), table = self._just(kind, refs[0]), self.addressed()
        free = f"SELECT {self.listed(primary)} FROM {table} WHERE {fenced} LIMIT 1"
        sql = (
            f"DELETE {self.name} FROM ({free}{self._locking('skip')}) doomed "
            f"STRAIGHT_JOIN {table} USING ({self.listed(primary)})"
        )
        return self._write_one(refs[0], sql, params)

    def _just(self, kind: str, ref: RowRef) -> Sql:
        """Match this row, and no newer one that has its key."""
        fenced, params = self.fenced(kind, [ref])
        return f"{fenced} AND {self.pk} = %s", [*params, ref.id]

    def _write_one(self, ref: RowRef, sql: str, params: list[Any]) -> set[Id]:
        """The count of rows tells all, which saves a transaction and its round trips."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return {ref.id} if cursor.rowcount else set()

    def _delete(self, part: Sequence[RowRef]) -> Sql:
        # Only this form of DELETE takes an index hint, and even so it would scan a short queue
        # and wait for other people's rows. A join from the keys leaves it no such choice.
        name = self.shape.lock_field
        collation = self.fields[name].db_parameters(self.connection).get("collation")
        # One key is always looked up. Another collation is that of a `Queued` model's pk.
        if len(part) == 1 or collation != self.server.exact_collation():
            return f"DELETE {self.name} FROM {self.addressed()}", []
        keys, params = self.as_table(name, [ref.key for ref in part])
        return (
            f"DELETE {self.name} FROM {keys} doomed "
            f"STRAIGHT_JOIN {self.addressed()} ON {self.column[name]} = doomed.listed"
        ), params

    def as_table(self, name: str, values: Sequence[str]) -> Sql:
        """Values of a text column, as a table whose one column is `listed`."""
        column = self.fields[name].db_parameters(self.connection)
        text = f"{column['type']} CHARACTER SET utf8mb4 COLLATE {self.server.exact_collation()}"
        sql = f"JSON_TABLE(%s, '$[*]' COLUMNS (listed {text} PATH '$'))"
        return sql, [json.dumps(values, ensure_ascii=False)]

    @cached_property
    def polled(self) -> str:
        """The table, as a statement names it when it must follow the poll index."""
        return self.following("scheduledAt", "priority")

    def following(self, *fields: str) -> str:
        """The table, with a hint to use the index that has these fields."""
        for index in self.model._meta.indexes:
            if set(fields) <= set(index.fields):
                return f"{self.name} FORCE INDEX ({self.quote(index.name)})"
        return self.name


class Claimer(base.Claimer):
    table: Table
    few_rows = 50

    def lock_due(self, query: ClaimQuery) -> Sequence[RawRow]:
        # If the due rows run out, MariaDB locks the next one too. That is often a running message,
        # whose ack would wait while a large claim chooses. So the limit has to end the scan.
        if query.limit > self.few_rows and is_mariadb(self.table.connection):
            sql = self.table.sql(
                f"SELECT COUNT(*) FROM (SELECT 1 FROM {self.table.polled} WHERE {{pKind}} = %s "
                "AND {priority} = %s AND {scheduledAt} BETWEEN %s AND %s LIMIT %s) due"
            )
            params = query.kind, query.priority, query.since, query.now, query.limit
            query = query._replace(limit=self.table.fetch(sql, params)[0][0])
        return super().lock_due(query)

    def _compile(self, query: ClaimQuery, more_columns: str) -> Sql:
        sql, params = super()._compile(query, more_columns)
        return sql.replace(f"FROM {self.table.name}", f"FROM {self.table.polled}", 1), params


class DueIndex(base.DueIndex):
    table: Table

    def _fronts(self, kinds: Sequence[str]) -> Sequence[RawRow]:
        # A correlated subquery cannot use a range here, so each step down takes a round trip.
        # The first also asks for priority 0, which is all that most queues have.
        steps = {(kind, level) for kind in kinds for level in (ABOVE_EVERY_PRIORITY, 0)}
        also: list[Sql] = [(f"SELECT name, NULL, NULL, NULL FROM {self._controlled()}", [])]
        found: list[RawRow] = []
        while steps:
            asked = [self._step(kind, level) for kind, level in sorted(steps)] + also
            params = [param for _, more in asked for param in more]
            found += self.table.fetch(" UNION ALL ".join([sql for sql, _ in asked]), params)
            existing = {(row[0], row[3]) for row in found if row[3] is not None}
            steps, also = existing - {row[:2] for row in found}, []
        return [row[:3] for row in found if row[1] is None or row[:2] in existing]

    def _step(self, kind: str, level: int) -> Sql:
        """One priority's first due time, and the next priority below it."""
        of_kind = self.table.shape.of_kind(kind).values()
        return self._step_sql, [kind, level, *of_kind, level, *of_kind, level]

    @cached_property
    def _step_sql(self) -> str:
        rows = f"{self.table.polled} WHERE {self.table.shape.of_kind_sql('%s')}"
        return self.table.sql(
            f"SELECT %s, %s, (SELECT MIN({{scheduledAt}}) FROM {rows} {{priority}} = %s), "
            f"(SELECT MAX({{priority}}) FROM {rows} {{priority}} < %s)"
        )

    def kinds(self) -> list[str]:
        """Step from kind to kind, and list the rest at once if there are many.

        DISTINCT skips through the index too, but reads all of it while its statistics are stale.
        """
        rest = f"{{pKind}} FROM {self.table.polled} WHERE {{pKind}} > %s ORDER BY 1"
        found, last = list[str](), ""
        while len(found) < KINDS_STEPPED:
            if not (rows := self.table.fetch(self.table.sql(f"SELECT {rest} LIMIT 1"), [last])):
                return found
            found.append(last := rows[0][0])
        rows = self.table.fetch(self.table.sql(f"SELECT DISTINCT {rest}"), [last])
        return found + [kind for (kind,) in rows]


class GroupIndex(base.GroupIndex):
    """A correlated subquery cannot use a range here, and a lookup with constants is slow to plan.

    So the two ends of each group are read first. That is enough if it lies within one range.
    """

    table: Table
    lookups_per_statement = 300

    def _sorted_by(self) -> tuple[str, ...]:
        # In a correlated subquery, MySQL sorts the group without its name, and MariaDB with it.
        keys = super()._sorted_by()
        return keys if is_mariadb(self.table.connection) else ("{group}", *keys)

    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[RawRow]:
        if probe.depth > 1:
            return self._read_each_range(kinds, groups, probe)
        rows, mixed = [], set()
        for *columns, far_end in self._read_ends(kinds, groups, probe):
            row = InLine._make(columns)
            low, high = sorted((row.groupPosition, far_end))
            met = [each for each in probe.ranges if each.low <= high and low <= each.high]
            if len(met) == 1 and met[0].covers(row.groupPosition):
                rows.append(row)
            elif met:
                mixed.add(row.group)
        others = self._read_each_range(kinds, list(mixed), probe)
        return [*[row for row in rows if row.group not in mixed], *others]

    def _read_ends(
        self, kinds: Sequence[str], groups: Sequence[str], probe: Probe
    ) -> Sequence[RawRow]:
        """Each group's row at the probe's end, and the position at its other end."""
        table, (listed, params) = self.table, self.table.as_table("group", groups)
        where = (
            "{pKind} = %s AND {group} = wanted_groups.listed AND {groupPosition} + 0 IS NOT NULL"
        )
        near = self._lookup("{pKey}", where, probe)
        far = f"SELECT {{groupPosition}} FROM {self._indexed} WHERE {where}"
        # The outer LIMIT keeps the subqueries from being merged into the join, and run twice.
        sql = table.sql(
            f"SELECT {self.columns}, line_ends.far FROM (SELECT ({near} LIMIT 1) near, "
            f"({far} {self._order(not probe.from_back)} LIMIT 1) far "
            f"FROM {listed} wanted_groups LIMIT {len(groups)}) line_ends "
            f"STRAIGHT_JOIN {table.addressed()} ON {{pKind}} = %s AND {{pKey}} = line_ends.near"
        )
        each = [param for kind in kinds for param in (kind, kind, *params, kind)]
        return table.fetch(" UNION ALL ".join([sql] * len(kinds)), each)

    def _read_each_range(
        self, kinds: Sequence[str], groups: Sequence[str], probe: Probe
    ) -> list[RawRow]:
        # With BETWEEN, MariaDB sorts a range whose ends are the same.
        where = "{pKind} = %s AND {group} = %s AND {groupPosition} >= %s AND {groupPosition} <= %s"
        lookup = f"({self._lookup(self.columns, where, probe)} LIMIT {probe.depth})"
        rows: list[RawRow] = []
        most = max(self.lookups_per_statement // (len(kinds) * len(probe.ranges)), 1)
        for part in chunks(groups, most):
            each = [(kind, name, *ends) for kind, name, ends in product(kinds, part, probe.ranges)]
            params = list(chain.from_iterable(each))
            rows += self.table.fetch(" UNION ALL ".join([lookup] * len(each)), params)
        return rows

    @cached_property
    def _indexed(self) -> str:
        return self.table.following("groupPosition")
