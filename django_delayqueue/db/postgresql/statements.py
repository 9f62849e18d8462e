"""PostgreSQL's statements. A plain claim or ack is just one, and needs no transaction around it.

A queue's statistics are always stale, so the statements leave the planner no choice: they have
no joins, and they hide array sizes and limits in subqueries, which makes an index look best.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from django.db.models import BooleanField, Model, Q, QuerySet
from django.db.models.expressions import RawSQL

from .. import base
from ..base.claimer import Probe
from ..base.sql import in_transaction
from ..base.table import Changes, Lock, Save, Statement
from ..columns import (
    OFFERED,
    AnyField,
    ClaimedRow,
    ClaimQuery,
    Id,
    NewRow,
    PerRow,
    RawRow,
    RowRef,
    Sql,
)

_FEW_ROWS, _MANY_ROWS = 1000, 10_000
_FEW_VALUES = 4
_SMALL_CLAIM = 20
# A worker that has little to do asks for fewer than this, and one in full flow for more.
_LARGE_LIMIT = 500
_READ = ", ".join([f'"{name}"' for name in ClaimedRow._fields[:-1]])
_JSON_TYPES = {int, str, type(None)}
_BELOW_EVERY_PRIORITY = -(2**15) - 1


def array_literal(values: Sequence[Any]) -> str | list[object]:
    """Write the commonest arrays as text, which is several times faster than the driver."""
    types = set(map(type, values))
    if types == {int}:
        return "{" + ",".join(map(str, values)) + "}"
    if types == {bytes}:
        return r"{\\x" + r",\\x".join(map(bytes.hex, values)) + "}"
    if types == {str}:
        escaped = "\0".join(values).replace("\\", "\\\\").replace('"', '\\"')  # no value has a NUL
        return '{"' + escaped.replace("\0", '","') + '"}'
    return list(values)


class Table(base.Table):
    rows_per_write = 1000
    json_as_text = "{}::text"
    can_update_and_insert = True

    def array(self, field: AnyField, values: Sequence[object]) -> Sql:
        return f"%s::{self._type(field)}[]", [array_literal(values)]

    def among(self, ids: Sequence[Id]) -> Sql:
        array, params = self.array(self.model._meta.pk, ids)
        return f"{self.pk} = ANY({array})", params

    def address(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        if len(refs) == 1:
            return f"{self.pk} = %s", [refs[0].id]
        return self.one_of(self.model._meta.pk, [ref.id for ref in refs])

    def one_of(self, field: AnyField, values: Sequence[object]) -> Sql:
        array, params = self.array(field, values)
        return f"{self.column[field.name]} = ANY(ARRAY(SELECT unnest({array})))", params

    def refs_among(self, rows: QuerySet[Model], ids: Collection[Id]) -> list[RowRef]:
        # One array, because Django and the driver would handle each id of a `pk__in` by itself.
        sql, params = self.one_of(self.model._meta.pk, list(ids))
        is_among = RawSQL(f"{self.name}.{sql}", params, BooleanField())
        return self.refs(rows.filter(is_among).order_by())

    def has_key(self, kind: str, key: str) -> Q:
        return Q(pk=RawSQL(*self.finding(self.pk, "pKey", [key], {"pKind": kind})))

    def finding(
        self, columns: str, by: str, values: Sequence[Any], same: Changes, *, lock: bool = False
    ) -> Sql:
        if by != "pKey":
            return super().finding(columns, by, values, same, lock=lock)
        # A planner that has no statistics on this kind yet, as just after an import, would read
        # all its rows through the poll index. So each key gets a lookup of its own, the kind is
        # hidden, and a message is asked for in an order that only the index on keys gives.
        # A range passes for one row in 200, and on a large table the server would spend 100 ms on
        # JIT-compiling so dear a plan. The LIMIT, or where keys repeat the equality, prevents that.
        matches = [
            f"{self.column[name]} = (SELECT %s::{self._type(self.fields[name])})" for name in same
        ]
        is_message = "scheduledAt" in self.fields and "pKind" in same
        # OFFSET keeps the lookups from being turned into a join that reads the whole table.
        rest = "ORDER BY {pKey} LIMIT 1" if is_message else "AND {pKey} = wanted_key OFFSET 0"
        matches.append(self.sql("{pKey} BETWEEN wanted_key AND wanted_key " + rest))
        one = f"SELECT {columns} FROM {self.name} WHERE {' AND '.join(matches)}"
        one += " FOR UPDATE" if lock else ""
        keys = sorted(set(values)) if lock else list(dict.fromkeys(values))
        if len(keys) == 1:  # which needs no join, and so is planned in half the time
            repeated = keys * one.count("wanted_key")
            return one.replace("wanted_key", "%s"), [*same.values(), *repeated]
        array, params = self.array(self.fields[by], keys)
        sql = f"SELECT found.* FROM unnest({array}) wanted (wanted_key), LATERAL ({one}) found"
        return sql, [*params, *same.values()]

    def values_of(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Sql:
        selected, params = [], []
        for name, values in zip(columns, zip(*rows, strict=True), strict=False):
            # One array at least, or rows that are all alike would become one.
            if values.count(values[0]) == len(values) and name != self.shape.lock_field:
                sql, more = self.constant(self.fields[name], values[0])
                selected.append(sql)
            else:
                sql, more = self.array(self.fields[name], values)
                selected.append(f"unnest({sql})")
            params += more
        return f"SELECT {', '.join(selected)}", params

    def constant(self, field: AnyField, value: object) -> Sql:
        return f"%s::{self._type(field)}", [value]

    def _each(self, field: AnyField, each: PerRow, refs: Sequence[RowRef]) -> Sql:
        values = {ref.id: each[ref.id] for ref in refs}
        fits_json = type(refs[0].id) is int and set(map(type, values.values())) <= _JSON_TYPES
        if not fits_json or len(set(values.values())) <= _FEW_VALUES:
            return super()._each(field, each, refs)
        # A CASE with a branch for each row takes long to plan, and every row goes through it.
        sql = f"(%s::jsonb ->> {self.pk}::text)::{self._type(field)}"
        return sql, [json.dumps(values, ensure_ascii=False)]

    def update_and_save(
        self, kind: str, ref: RowRef, changes: Changes, save: Save, *, wait: bool
    ) -> bool:
        # One statement needs no transaction, which would be three more round trips.
        other, row, is_new = save
        update, params = self._update(changes, [ref])
        fenced, more = self._locked(kind, [ref], wait)
        given = {name: value for name, value in row.items() if value is not None}
        values = ", ".join([f"%s::{self._type(other.fields[name])}" for name in given])
        sql = (
            f"WITH changed AS ({update} WHERE {fenced} RETURNING 1) "
            f"INSERT INTO {other.name} ({other.listed(given)}) SELECT {values} FROM changed"
        )
        if not is_new:
            sets = [f"{other.column[name]} = excluded.{other.column[name]}" for name in row]
            sql += f" ON CONFLICT ({other.pk}) DO UPDATE SET {', '.join(sets)}"
        return bool(self.fetch(f"{sql} RETURNING 1", [*params, *more, *given.values()]))

    def update_and_insert(
        self, kind: str, rows: Mapping[Any, Changes], changes: Changes, other: base.Table
    ) -> set[Id]:
        # One JSON parameter costs the driver and the planner far less than one for each value.
        refs, by_id = list(rows), {str(ref.id): row for ref, row in rows.items()}
        update, params = self._update(changes, refs)
        locked, more = self._locked(kind, refs, False)
        columns = other.listed(rows[refs[0]])
        written = self.fetch(
            f"WITH changed (owner_id) AS ({update} WHERE {locked} RETURNING {self.pk}), "
            f"added AS (INSERT INTO {other.name} ({columns}) SELECT {columns} FROM changed, "
            f"jsonb_populate_record(NULL::{other.name}, %s::jsonb -> owner_id::text)) "
            "SELECT owner_id FROM changed",
            [*params, *more, json.dumps(by_id, ensure_ascii=False)],
        )
        return {id for (id,) in written}

    def analyse(self) -> None:
        self.execute(f"ANALYZE (SKIP_LOCKED) {self.name}")  # a mere warning, if we do not own it

    def analyse_if_underestimated(self) -> bool:
        # Without pages, or before the first analysis, the planner goes by the table's size.
        ((is_wrong,),) = self.fetch(
            f"SELECT CASE WHEN relpages > 0 AND reltuples BETWEEN 0 AND {_FEW_ROWS} "
            f"AND pg_has_role(relowner, 'USAGE') "
            f"THEN EXISTS (SELECT FROM {self.name} OFFSET {_MANY_ROWS}) END "
            "FROM pg_class WHERE oid = %s::text::regclass",
            [self.name],
        )
        if is_wrong:
            self.analyse()
        return bool(is_wrong)

    @cached_property
    def _type(self) -> Callable[[AnyField], str]:
        @cache  # asking Django would be a fifth of the cost of a small statement
        def of(field: AnyField) -> str:
            # Without its length, or a cast would cut short a value that the column should refuse.
            return re.sub(r"^varchar\(\d+\)", "varchar", str(field.cast_db_type(self.connection)))

        return of

    def _locking(self, lock: Lock) -> str:
        order = self.column[self.shape.lock_field]
        return (f" ORDER BY {order}" if lock == "wait" else "") + super()._locking(lock)

    def _locked(self, kind: str, part: Sequence[RowRef], wait: bool) -> Sql:
        fenced, params = self.fenced(kind, part)
        if wait and len(part) == 1:
            return fenced, params
        locking = self._locking("wait" if wait else "skip")
        rows = f"SELECT {self.pk} FROM {self.name} WHERE {fenced}{locking}"
        return f"{self.pk} = ANY(ARRAY({rows}))", params

    def _write(
        self, kind: str, part: Sequence[RowRef], statement: Statement, wait: bool
    ) -> set[Id]:
        (sql, params), (locked, more) = statement(part), self._locked(kind, part, wait)
        written = self.fetch(f"{sql} WHERE {locked} RETURNING {self.pk}", params + more)
        return {id for (id,) in written}

    def _move(
        self, kind: str, part: Sequence[RowRef], copy: Statement, wait: bool, columns: str
    ) -> Sequence[RawRow]:
        (locked, params), (sql, more) = self._locked(kind, part, wait), copy(part)
        guard = "" if columns == self.pk else self.while_client_reads()
        return self.fetch(
            f"WITH gone AS (DELETE FROM {self.name} WHERE {locked} RETURNING *), "
            f"copied AS ({sql} FROM gone) SELECT {columns} FROM gone {guard}",
            params + more,
        )

    def while_client_reads(self) -> str:
        """A clause that drops a frozen client, since the rows stay locked until all are sent."""
        if in_transaction(self.connection):  # it is the caller's, or has this setting
            return ""
        return f"WHERE (SELECT set_config('tcp_user_timeout', '{self.idle_ms}', true)) <> ''"


class Upsert(base.Upsert):
    table: Table
    rows_per_statement = 2500

    def _source(self, rows: Sequence[NewRow], columns: Sequence[str]) -> Sql:
        # A column of the project's own may hold arrays, which cannot be unnested.
        if len(rows) == 1 or len(columns) > len(OFFERED):
            return super()._source(rows, columns)
        return self.table.values_of(columns, rows)

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        joined = self.table.sql("(old_row.{pKind} || '|' || old_row.{pKey})")
        return f"{joined} = ANY(%s::text[])", [[f"{kind}|{key}" for kind, key in keys]]

    def _was_inserted(self) -> str:
        return "xmax = 0"


class Claimer(base.Claimer):
    table: Table
    limit_sql = "LIMIT (SELECT %s::bigint)"
    byte_length = "octet_length"

    def claim(self, query: ClaimQuery, stamp: Changes) -> Sequence[RawRow]:
        table, pk = self.table.name, self.table.pk
        due, params = self._due(query, f", {table}.ctid" if self.table.shape.has_keys else "")
        changes, more = self._stamp(stamp)
        returned, last = self._returned(query)
        # Without MATERIALIZED the subquery may run again for each row, and pass its limit.
        # Without the last LIMIT, the planner would price the screening of a tenth of the backlog,
        # and JIT-compile each claim from a large one. That takes a hundred times as long.
        rows = self.table.fetch(
            f"WITH due ({_READ}) AS MATERIALIZED ({due}), stamped AS (UPDATE {table} SET {changes} "
            f"WHERE {pk} = ANY(ARRAY(SELECT id FROM due))) "
            f"SELECT {returned} FROM due {self.table.while_client_reads()} LIMIT {query.limit:d}",
            params + more + last,
        )
        # A filter that joins can give a row more than once.
        return rows if query.where is None else list({row[0]: row for row in rows}.values())

    def _returned(self, query: ClaimQuery) -> Sql:
        """The columns of a `ClaimedRow`. A small claim fills in `isScreened`, to save a query.

        A claim may lock a version of a row that is newer than its snapshot, and then would not see
        a key lease that came with the change. So it also looks for the version, by its `ctid`.
        """
        if not self.table.shape.has_keys:
            return "*", []
        if query.limit > _LARGE_LIMIT:
            return f"{_READ}, NULL", []
        pk, of_key = self.table.pk, 'other."pKind" = %s AND other."pKey" = due."pKey"'
        return (
            f"""{_READ}, CASE WHEN (SELECT count(*) FROM due) <= {_SMALL_CLAIM} THEN
            (SELECT TRUE FROM {self.table.name} WHERE ctid = due.ctid AND {pk} + 0 = due.id)
            AND (SELECT TRUE FROM delayed_queue_key_lease other WHERE {of_key} LIMIT 1) IS NULL
            AND (SELECT "isOutdated" FROM delayed_queue_archive other WHERE {of_key}
                ORDER BY 1 LIMIT 1) IS NOT FALSE END"""
        ), [query.kind, query.kind]


class DueIndex(base.DueIndex):
    def _fronts(self, kinds: Sequence[str]) -> Sequence[RawRow]:
        return self.table.fetch(self._fronts_sql + self._controlled(), [array_literal(kinds)])

    @cached_property
    def _fronts_sql(self) -> str:
        # Nulls sort last here, so one step upwards gives both a priority and its first due time.
        # The kinds are hidden in a subquery, and a condition that is always true is added, so that
        # the planner expects few steps. If it expected many, it would JIT-compile this every time.
        of_kind = self.table.shape.of_kind_sql("fronts.kind")
        return self.table.sql(
            f"""WITH RECURSIVE fronts (kind, level, due_at) AS (
                SELECT unnest((SELECT %s::text[])) COLLATE "C", {_BELOW_EVERY_PRIORITY}, NULL::int8
                UNION ALL
                SELECT fronts.kind, above.* FROM fronts, LATERAL (
                    SELECT m.{{priority}}, m.{{scheduledAt}} FROM {{table}} m
                    WHERE {of_kind} m.{{priority}} > fronts.level ORDER BY 1, 2 LIMIT 1
                ) above WHERE fronts.level + 0 = fronts.level
            )
            SELECT * FROM fronts WHERE level > {_BELOW_EVERY_PRIORITY}
            UNION ALL SELECT name, NULL, NULL FROM """
        )


class GroupIndex(base.GroupIndex):
    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[RawRow]:
        ranges, params = self._ranges(kinds, probe)
        # A planner that expected fewer rows than the limit might read them all, and sort them.
        limit = "1" if probe.depth == 1 else f"(SELECT {probe.depth})"
        return self.table.fetch(
            f"SELECT found.* FROM unnest((SELECT %s::text[])) wanted_groups (name), {ranges}, "
            f"LATERAL ({self._lookup(self.columns, self._is_wanted, probe)} LIMIT {limit}) found",
            [array_literal(groups), *params],
        )
