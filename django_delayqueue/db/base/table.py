"""Reading and writing given rows. A row that no longer has its `RowRef`'s token is left out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple, cast

from django.db.models import Model, Q, QuerySet

from ..._compat import row_loader
from ..columns import AnyField, Id, PerRow, RawRow, RowRef, Sql, chunks
from .sql import SqlWriter, marks

Changes = Mapping[str, Any]
Lock = Literal["wait", "skip"] | None
"""Whether to lock rows, and what to do about one that another transaction has locked."""
Statement = Callable[[Sequence[RowRef]], Sql]


class Save(NamedTuple):
    """A row to insert or update, by its columns."""

    table: "Table"
    row: Changes
    is_new: bool


class Table(SqlWriter):
    """The statements on given rows.

    Writes return the ids of the rows that they reached. Without `wait`, they pass over a row that
    another transaction has locked.
    """

    rows_per_write = 500
    json_as_text = "{}"
    can_update_and_insert = False
    """Only as one statement is that quicker than a statement and a commit for each row."""

    def refs(self, rows: QuerySet[Model]) -> list[RowRef]:
        """The rows of a queryset, in its order, with no tokens."""
        found = self.fetch(*self.compile(rows, self._ref_columns))
        return [self._ref(*row) for row in dict.fromkeys(found)]  # a join may repeat a row

    def refs_among(self, rows: QuerySet[Model], ids: Collection[Id]) -> list[RowRef]:
        """Those rows of a queryset that have one of these ids."""
        return self.refs(rows.filter(pk__in=ids).order_by())

    def has_key(self, kind: str, key: str) -> Q:
        """The filter for one message, which every planner answers from the index on keys."""
        return Q(pKind=kind, pKey=key)

    @cached_property
    def _ref_columns(self) -> str:
        others = map(self.qualified, ("pKey", "group", "workflow"))
        return ", ".join([f"{self.name}.{self.pk}", *others])

    def _ref(self, id: Id, key: str | None, group: str | None, workflow: str | None) -> RowRef:
        return RowRef(id, key or self.key_of(id), None, group=group, workflow=workflow)

    def key_of(self, id: Id) -> str:
        """What stands in for the key in a table that has none."""
        return str(self.model._meta.pk.to_python(id))

    def select(
        self, kind: str, refs: Sequence[RowRef], columns: str, *, lock: Lock = None
    ) -> list[Any]:
        """Read some columns, given as SQL, of these rows."""
        rows: list[RawRow] = []
        for part in chunks(self._in_lock_order(refs), self.rows_per_lookup(len(refs))):
            fenced, params = self.fenced(kind, part)
            sql = f"SELECT {columns} FROM {self.addressed()} WHERE {fenced}{self._locking(lock)}"
            rows += self.fetch(sql, params)
        return rows

    def read(self, kind: str, refs: Sequence[RowRef], name: str) -> dict[Id, Any]:
        """One column, by id. JSON comes as text."""
        column = self.column[name]
        if self.fields[name].get_internal_type() == "JSONField":
            column = self.json_as_text.format(column)
        return dict(self.select(kind, refs, f"{self.pk}, {column}"))

    def find(
        self,
        columns: Sequence[str],
        by: str,
        values: Sequence[object],
        *,
        lock: bool = False,
        **same: object,
    ) -> list[RawRow]:
        """Rows whose column `by` has one of many values, at a fraction of the ORM's cost."""
        rows: list[RawRow] = []
        for part in chunks(values, self.rows_per_write):
            rows += self.fetch(*self.finding(self.listed(columns), by, part, same, lock=lock))
        return rows

    def finding(
        self, columns: str, by: str, values: Sequence[object], same: Changes, *, lock: bool = False
    ) -> Sql:
        """Build one of `find`'s statements."""
        among, params = self.one_of(self.fields[by], values)
        matches = " AND ".join([among, *[f"{self.column[name]} = %s" for name in same]])
        sql = f"SELECT {columns} FROM {self.name} WHERE {matches}"
        return sql + self._locking("wait" if lock else None), [*params, *same.values()]

    def stretch(
        self, columns: Sequence[str], by: str, start: int, count: int | None, same: Changes
    ) -> Sequence[RawRow]:
        """Up to `count` rows that have the `same` values, in the order of `by`, from `start` on.

        A negative count reads backwards, from before `start`.
        """
        is_backwards = count is not None and count < 0
        matches = "".join([f"{self.column[name]} = %s AND " for name in same])
        onwards = "{0} < %s ORDER BY {0} DESC" if is_backwards else "{0} >= %s ORDER BY {0}"
        sql = f"SELECT {self.listed(columns)} FROM {self.name} WHERE {matches}"
        limit = "" if count is None else f" LIMIT {abs(count)}"
        return self.fetch(sql + onwards.format(self.column[by]) + limit, [*same.values(), start])

    def newest(self, columns: Sequence[str], **same: object) -> RawRow | None:
        """The row with the highest id among those that have these values."""
        matches = " AND ".join([f"{self.column[name]} = %s" for name in same])
        # Adding 0 keeps a planner from walking the primary key in search of a match.
        sql = (
            f"SELECT {self.listed(columns)} FROM {self.name} "
            f"WHERE {matches} ORDER BY {self.pk} + 0 DESC LIMIT 1"
        )
        return next(iter(self.fetch(sql, list(same.values()))), None)

    def insert(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        for part in chunks(rows, self.rows_per_write, _text_bytes):
            source, params = self.values_of(columns, part)
            self.execute(f"INSERT INTO {self.name} ({self.listed(columns)}) {source}", params)

    def listed(self, columns: Iterable[str]) -> str:
        return ", ".join([self.column[name] for name in columns])

    def one_of(self, field: AnyField, values: Sequence[object]) -> Sql:
        return f"{self.column[field.name]} IN ({marks(values)})", list(values)

    def values_of(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Sql:
        tuples = marks(rows, f"({marks(columns)})")
        return f"VALUES {tuples}", [value for row in rows for value in row]

    def lock(self, kind: str, refs: Sequence[RowRef], *, wait: bool = True) -> set[Id]:
        """Lock the rows, and return the ids of those that were locked."""
        return {id for (id,) in self.select(kind, refs, self.pk, lock="wait" if wait else "skip")}

    def lock_keys(self, kind: str, keys: Sequence[str]) -> set[Id]:
        """Lock the rows that have these keys, which must be sorted, and return their ids."""
        return {id for (id,) in self.find(("id",), "pKey", keys, lock=True, pKind=kind)}

    def _locking(self, lock: Lock) -> str:
        if lock is None or not self.connection.features.has_select_for_update:
            return ""
        return " FOR UPDATE SKIP LOCKED" if lock == "skip" else " FOR UPDATE"

    def _in_lock_order(self, refs: Sequence[RowRef]) -> Sequence[RowRef]:
        return sorted(refs, key=attrgetter("key" if self.shape.has_keys else "id"))

    def update(
        self, kind: str, refs: Sequence[RowRef], changes: Changes, *, wait: bool = True
    ) -> set[Id]:
        """Change the rows. A value is a constant, a `PerRow` or an expression."""
        statement = partial(self._update, changes)
        return self._in_parts(refs, changes, wait, lambda p: self._write(kind, p, statement, wait))

    def update_and_save(
        self, kind: str, ref: RowRef, changes: Changes, save: Save, *, wait: bool
    ) -> bool:
        """Change one row and, only if it was found, save another."""
        with self.transaction():
            if is_found := bool(self.update(kind, [ref], changes, wait=wait)):
                save.table.save(save.row, save.is_new)
        return is_found

    def update_and_insert(
        self, kind: str, rows: Mapping[Any, Changes], changes: Changes, other: "Table"
    ) -> set[Id]:
        """Change the rows that can be locked at once, and insert each one's row into `other`.

        `rows` is by `RowRef`, and all have the same columns.
        """
        raise NotImplementedError

    def insert_if_found(self, kind: str, ref: RowRef, save: Save, *, wait: bool) -> bool:
        """Like `update_and_save` with no changes and a new row, in a statement that costs less."""
        other, (fenced, params) = save.table, self.fenced(kind, [ref])
        given = {name: value for name, value in save.row.items() if value is not None}
        locking = Table._locking(self, "wait" if wait else "skip")  # one row needs no lock order
        with self.connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {other.name} ({other.listed(given)}) SELECT {marks(list(given))} "
                f"FROM {self.addressed()} WHERE {fenced}{locking}",
                [*given.values(), *params],
            )
            return bool(cursor.rowcount)

    def save(self, row: Changes, is_new: bool) -> None:
        """Insert or update one row of a table that is addressed by its `id` alone."""
        if is_new:
            self.insert(list(row), [list(row.values())])
        else:
            changes = {name: value for name, value in row.items() if name != "id"}
            self.update("", [RowRef(row["id"], row["id"], None)], changes)

    def delete(self, kind: str, refs: Sequence[RowRef], *, wait: bool = True) -> set[Id]:
        return self._in_parts(refs, {}, wait, lambda p: self._write(kind, p, self._delete, wait))

    def archive(
        self,
        kind: str,
        refs: Sequence[RowRef],
        archive: type[Model],
        changes: Changes,
        *,
        wait: bool = True,
    ) -> set[Id]:
        """Move rows to the `archive` table, with `changes`."""
        copy = partial(self._copy, archive, changes)

        def move(part: Sequence[RowRef]) -> set[Id]:
            return {id for (id,) in self._move(kind, part, copy, wait, self.pk)}

        return self._in_parts(refs, changes, wait, move)

    def take(
        self, kind: str, refs: Sequence[RowRef], into: type[Model], changes: Changes
    ) -> dict[Id, Any]:
        """Move rows as `archive` does, and return them as instances of the model, by id."""
        copy, rows = partial(self._copy, into, changes), {}

        def move(part: Sequence[RowRef]) -> set[Id]:
            moved = self._move(kind, part, copy, True, f"{self.pk}, {self.listed(self.fields)}")
            rows.update({row[0]: self._load(row[1:]) for row in moved})
            return set(rows)

        self._in_parts(refs, changes, True, move)
        return rows

    @cached_property
    def _load(self) -> Callable[[RawRow], Model]:
        return row_loader(self.model, self.connection)

    def _copy(self, archive: type[Model], changes: Changes, part: Sequence[RowRef]) -> Sql:
        values, params = self._values(archive, changes, part)
        return ", ".join([self._copying(archive, tuple(changes)), *values.values()]), params

    @cached_property
    def _copying(self) -> Callable[[type[Model], tuple[str, ...]], str]:
        @cache
        def sql(archive: type[Model], changed: tuple[str, ...]) -> str:
            """An INSERT into the archive, up to the values of the `changed` columns."""
            names = [each.name for each in archive._meta.concrete_fields if not each.primary_key]
            kept = [name for name in names if name in self.shape.column_names - set(changed)]
            return (
                f"INSERT INTO {self.quote(archive._meta.db_table)} "
                f"({', '.join(map(self.quote, [*kept, *changed]))}) SELECT {self.listed(kept)}"
            )

        return sql

    def rows_per_lookup(self, wanted: int) -> int:
        """How many of the `wanted` rows one statement should pick by their ids."""
        return self.rows_per_write

    def analyse(self) -> None:
        """Bring the statistics up to date, on a database whose planner depends on them."""

    def analyse_if_underestimated(self) -> bool:
        """Analyse a table that has outgrown its statistics, if plans depend on them."""
        return False

    def _update(self, changes: Changes, part: Sequence[RowRef]) -> Sql:
        values, params = self._values(self.model, changes, part)
        sets = [f"{self.column[name]} = {value}" for name, value in values.items()]
        return f"UPDATE {self.addressed()} SET {', '.join(sets)}", params

    def _delete(self, part: Sequence[RowRef]) -> Sql:
        return f"DELETE FROM {self.name}", []

    def _values(
        self, model: type[Model], changes: Changes, part: Sequence[RowRef]
    ) -> tuple[dict[str, str], list[Any]]:
        values, params = {}, []
        for name, change in changes.items():
            values[name], more = self.value(
                cast(AnyField, model._meta.get_field(name)), change, part
            )
            params += more
        return values, params

    def _in_parts(
        self,
        refs: Sequence[RowRef],
        changes: Changes,
        wait: bool,
        write: Callable[[Sequence[RowRef]], set[Id]],
    ) -> set[Id]:
        """Write the rows in lock order, as many at a time as a statement can carry."""
        columns = [each for each in changes.values() if isinstance(each, PerRow)]

        def weight(ref: RowRef) -> int:
            return sum([4 * len(v) for each in columns if isinstance(v := each[ref.id], str)])

        ordered = self._in_lock_order(refs) if wait else refs
        parts = chunks(ordered, self.rows_per_lookup(len(ordered)), weight if columns else None)
        with self.atomic_if(len(parts) > 1):
            return {id for part in parts for id in write(part)}

    def _write(
        self, kind: str, part: Sequence[RowRef], statement: Statement, wait: bool
    ) -> set[Id]:
        with self.transaction():
            ids = self.lock(kind, part, wait=wait)
            if locked := [ref for ref in part if ref.id in ids]:
                self._on(kind, locked, *statement(locked))
        return {ref.id for ref in locked}

    def _move(
        self, kind: str, part: Sequence[RowRef], copy: Statement, wait: bool, columns: str
    ) -> Sequence[RawRow]:
        """Copy and delete the rows, and return their `columns`, of which the pk is the first."""
        with self.transaction():
            rows = self.select(kind, part, columns, lock="wait" if wait else "skip")
            ids = {row[0] for row in rows} & {ref.id for ref in part}  # a key may have a new row
            if locked := [ref for ref in part if ref.id in ids]:
                sql, params = copy(locked)
                self._on(kind, locked, f"{sql} FROM {self.addressed()}", params)
                self._on(kind, locked, *self._delete(locked))
        return [row for row in rows if row[0] in ids]

    def _on(self, kind: str, locked: Sequence[RowRef], sql: str, params: list[Any]) -> None:
        address, address_params = self.address(kind, locked)
        self.execute(f"{sql} WHERE {address}", params + address_params)


def _text_bytes(row: Sequence[object]) -> int:
    """The most bytes that a row's text may take. Only its last column may be long."""
    return 4 * len(row[-1]) if isinstance(row[-1], str) else 0
