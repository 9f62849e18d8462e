"""The pieces that every statement on a queue's table is made of."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

from django.core.exceptions import EmptyResultSet
from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Expression, Model, QuerySet
from django.db.models.expressions import Combinable
from django.db.models.sql import Query

from ..._compat import blocks_from_testcase
from ..columns import AnyField, Id, PerRow, RawRow, RowRef, Sql, shape_of
from .server import Server

# A transaction of ours may sit idle for as long as its queue's lease, within these bounds.
SHORTEST_IDLE_MS, LONGEST_IDLE_MS = 1000, 30_000

_in_our_transaction: WeakSet[BaseDatabaseWrapper] = WeakSet()


def marks(values: Sequence[object], mark: str = "%s") -> str:
    """A placeholder for each value, with commas between."""
    return ", ".join([mark] * len(values))


def in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether a transaction is open. It does not connect to find out."""
    if connection.connection is None:
        return connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]
    return not connection.autocommit


def in_our_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether `SqlWriter.transaction` has begun the open transaction."""
    return connection in _in_our_transaction


def in_callers_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether the open transaction is the project's, as in a view, and so may hold locks long."""
    is_ours = in_our_transaction(connection) or any(blocks_from_testcase(connection))
    return in_transaction(connection) and not is_ours


class Blank(Expression):
    """A parameter of a queryset or expression that is compiled once and filled in for each run."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def as_sql(self, compiler: object, connection: object) -> Sql:  # type: ignore[override]
        return "%s", [self]


class Reused(NamedTuple):
    """An expression that is compiled only once, since that costs more than to run its statement."""

    expression: Combinable
    blanks: Mapping[str, object] = {}


class SqlWriter:
    """Builds and runs SQL on one model's table, over one connection."""

    def __init__(self, server: Server, model: type[Model], lease_ms: int | None) -> None:
        self.server = server
        self.connection = connection = server.connection
        self.idle_ms = min(max(lease_ms or LONGEST_IDLE_MS, SHORTEST_IDLE_MS), LONGEST_IDLE_MS)
        self.model = model
        self.quote = connection.ops.quote_name
        self.name = self.quote(model._meta.db_table)
        self.fields: dict[str, AnyField] = {
            field.name: field for field in model._meta.concrete_fields
        }
        self.column = {name: self.quote(str(field.column)) for name, field in self.fields.items()}
        self.pk = self.column[model._meta.pk.name]
        self.shape = shape_of(model)
        self._reused = lru_cache(self._expression)

    def sql(self, template: str) -> str:
        """Fill in `{table}`, `{pk}` and field names."""
        return template.format_map({**self.column, "table": self.name, "pk": self.pk})

    def qualified(self, name: str) -> str:
        """A message's column with its table's name, or NULL if this shape of table lacks it."""
        return f"{self.name}.{self.column[name]}" if name in self.shape.column_names else "NULL"

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Sequence[RawRow]:
        with self.connection.cursor() as cursor, self.connection.wrap_database_errors:
            cursor.execute(sql, params)
            rows: Sequence[RawRow] = cursor.cursor.fetchall()
            return rows

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)

    def write_nothing(self) -> None:
        """Wait for what a write would wait for, and fail as it would."""
        self.execute(self.sql("UPDATE {table} SET {pk} = {pk} WHERE 1 = 0"))

    def transaction(
        self, *, savepoint: bool = False, idle_ms: int | None = None
    ) -> AbstractContextManager[None]:
        """Join the caller's transaction or start one, ready to read rows and then write them."""
        if in_transaction(self.connection):
            return transaction.atomic(self.connection.alias, savepoint=savepoint)
        idle_ms = max(idle_ms or self.idle_ms, SHORTEST_IDLE_MS)
        return self._begin(min(idle_ms, 2**31 - 1))  # the most that the servers take

    @contextmanager
    def _begin(self, idle_ms: int) -> Iterator[None]:
        with self.server.transaction(idle_ms):
            _in_our_transaction.add(self.connection)
            try:
                yield
            finally:
                _in_our_transaction.discard(self.connection)

    def atomic_if(self, needed: bool) -> AbstractContextManager[None]:
        """Open a transaction only if it is `needed`: a single statement is already atomic."""
        return self.transaction() if needed else nullcontext()

    def addressed(self) -> str:
        """The table, as a statement names it when it picks rows by `address`."""
        return self.name

    def address(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        """The condition that picks these rows, by the key that the table is stored under."""
        return self.among([ref.id for ref in refs])

    def among(self, ids: Sequence[Id]) -> Sql:
        """The condition that a row has one of these ids."""
        return f"{self.pk} IN ({marks(ids)})", list(ids)

    def fenced(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        """Match each row, if it still has the token of its `RowRef`."""
        sql, params = self.address(kind, refs)
        if refs[0].token is None:
            return sql, params
        tokens: object = refs[0].token
        if len(set(map(attrgetter("token"), refs))) > 1:
            tokens = PerRow({ref.id: ref.token for ref in refs})
        token, more = self.value(self.fields["lockUuid"], tokens, refs)
        return f"{sql} AND {self.column['lockUuid']} = {token}", params + more

    def mark(self, field: AnyField) -> str:
        """The placeholder for a field's value."""
        return "%s"

    def constant(self, field: AnyField, value: object) -> Sql:
        return self.mark(field), [value]

    def value(self, field: AnyField, value: Any, refs: Sequence[RowRef]) -> Sql:
        """SQL for a constant, a `PerRow`, or one of Django's expressions."""
        if isinstance(value, PerRow):
            return self._each(field, value, refs)
        if isinstance(value, Reused):
            sql, params = self._reused(value.expression)
            return sql, [value.blanks[p.name] if isinstance(p, Blank) else p for p in params]
        if not hasattr(value, "resolve_expression"):
            return self.constant(field, value)
        return self._expression(value)

    def _expression(self, value: Any) -> Sql:
        query = Query(self.model, alias_cols=False)
        resolved = value.resolve_expression(query, allow_joins=False)
        sql, params = query.get_compiler(connection=self.connection).compile(resolved)
        return sql, list(params)

    def _each(self, field: AnyField, each: PerRow, refs: Sequence[RowRef]) -> Sql:
        sharing: defaultdict[object, list[Id]] = defaultdict(list)
        for ref in refs:
            sharing[each[ref.id]].append(ref.id)
        last, last_params = self.constant(field, sharing.popitem()[0])
        cases, params = "", []
        for value, ids in sharing.items():
            (when, when_params), (then, then_params) = self.among(ids), self.constant(field, value)
            cases += f"WHEN {when} THEN {then} "
            params += when_params + then_params
        return f"CASE {cases}ELSE {last} END" if cases else last, params + last_params

    def compile(self, rows: QuerySet[Model], columns: str) -> Sql:
        """Select `columns`, which skip Django's converters, from the rows of a queryset."""
        compiler = rows.values_list("lockUuid").query.get_compiler(connection=self.connection)
        try:
            sql, params = compiler.as_sql()
        except EmptyResultSet:
            # Django has no SQL for a filter that cannot match, such as `pk__in=[]`.
            return f"SELECT {columns} FROM {self.name} WHERE 1 = 0 LIMIT 1", []
        return f"SELECT {columns} FROM {sql.partition(' FROM ')[2]}", list(params)
