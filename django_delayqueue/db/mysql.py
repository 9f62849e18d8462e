"""MySQL and MariaDB.

InnoDB locks every row that a statement passes, so the table is clustered on (pKind, pKey), rows
are addressed by that key, and each locking statement is told which index to use.
"""

import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from itertools import chain, product
from typing import Any

from django.core.checks import CheckMessage, Warning
from django.db import DatabaseError, Error, IntegrityError, transaction

from ..core import conf
from ..offers import Outcome
from . import base
from .base import Activity
from .base.claimer import ABOVE_EVERY_PRIORITY, PAUSED, InLine, Probe
from .base.sql import marks
from .base.table import Changes, Statement
from .base.upsert import Names, Outcomes
from .columns import (
    RESETS,
    STATEMENT_BYTES,
    AnyField,
    ClaimQuery,
    Id,
    NewRow,
    RawRow,
    RowRef,
    Sql,
    chunks,
)

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]


def is_mariadb(connection: Any) -> bool:
    return bool(connection.mysql_is_mariadb)


# Statements


class Table(base.Table):
    def addressed(self) -> str:
        # Or MariaDB scans a small table, and waits for rows that are none of our business.
        return f"{self.name} FORCE INDEX (PRIMARY)"

    def address(self, kind: str, refs: Sequence[RowRef]) -> Sql:
        if not self.shape.has_keys:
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
        # The count of rows tells all, which saves a transaction and six round trips.
        (sql, params), (fenced, more), id = statement(part), self.fenced(kind, part), part[0].id
        with self.connection.cursor() as cursor:
            cursor.execute(f"{sql} WHERE {fenced} AND {self.pk} = %s", [*params, *more, id])
            return {id} if cursor.rowcount else set()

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
        also: list[Sql] = [(f"SELECT name, NULL, NULL, NULL FROM {PAUSED}", [])]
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
        sql = self.table.sql(f"SELECT DISTINCT {{pKind}} FROM {self.table.polled} ORDER BY 1")
        return [kind for (kind,) in self.table.fetch(sql)]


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


_DUPLICATE, _OVERFLOW = 1062, 1690
# The notes of a batch. An ignored row's is `_IGNORED` minus its lapseCount.
_UPDATED, _INSERT_ONLY, _IGNORED = -1, -2, -3
_TAKEN = "Duplicate entry: another message has the same value in a unique column of %s"


class Upsert(base.Upsert):
    """Offers by INSERT ... ON DUPLICATE KEY UPDATE, which has no WHERE and no RETURNING.

    The first assignment decides whether the offer is ignored, and the others go by that.
    """

    rows_per_statement = 1000

    def __init__(self, table: base.Table) -> None:
        super().__init__(table)
        self._sets_of_one = cache(self._sets_of_one_sql)

    def offer(self, rows: Sequence[NewRow], *, spare_busy: bool = False) -> Outcomes:
        if len(rows) == 1:
            return self._upsert_one(rows[0], spare_busy)
        return super().offer(rows, spare_busy=spare_busy)

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.transaction()

    def _upsert_one(self, row: NewRow, spare_busy: bool) -> Outcomes:
        columns, compared = self._offered_columns([row])
        sets = self._sets_of_one(columns, compared, spare_busy, row.can_update)
        count, new_id = self._insert([row], columns, sets)
        if count == 1 and not new_id:
            return {}
        return {(row.pKind, row.pKey): Outcome.CREATED if count == 1 else Outcome.UPDATED}

    def _sets_of_one_sql(
        self, columns: Names, compared: Names, spare_busy: bool, can_update: bool
    ) -> list[str]:
        note = self._old("lapseCount")
        if not can_update:
            return [f"{note} = {note}"]
        ignored = self._ignored(compared, spare_busy)
        if is_mariadb(self.table.connection):
            return self._sets(columns, ignored, note, "0")
        return [*self._noting(columns, ignored), f"{note} = {self._unnoted}"]

    def _upsert(self, rows: Sequence[NewRow], spare_busy: bool) -> Outcomes:
        # There is no RETURNING, so each row that was there already notes its outcome in a negative
        # lapseCount. It is put right before the commit.
        columns, compared = self._offered_columns(rows)
        may_update = any(row.can_update for row in rows)
        ignored = self._ignored(compared, spare_busy) if may_update else "TRUE"
        is_mixed = len({row.can_update for row in rows}) > 1
        if is_mixed:
            # Each row says whether it may update. A list of keys would be repeated for each column.
            rows = [_with_note(row) for row in rows]
            ignored = f"{self._new('lapseCount')} = {_INSERT_ONLY} OR {ignored}"
        given = (*columns, "lapseCount") if is_mixed else columns
        count, _ = self._insert(rows, given, self._noting(columns, ignored))
        outcomes = {(row.pKind, row.pKey): Outcome.CREATED for row in rows}
        if count > len(rows) or is_mixed:
            self._collect_notes(outcomes)
        return outcomes

    def _noting(self, columns: Names, ignored: str) -> list[str]:
        return self._sets(
            columns, ignored, f"{_IGNORED} - {self._old('lapseCount')}", str(_UPDATED)
        )

    @property
    def _unnoted(self) -> str:
        return f"GREATEST({_IGNORED} - {self._old('lapseCount')}, 0)"

    def _sets(self, columns: Names, ignored: str, if_ignored: str, if_not: str) -> list[str]:
        """The assignments. The first sets lapseCount to one of the last two arguments."""
        note = self._old("lapseCount")
        if is_mariadb(self.table.connection):
            # Under SIMULTANEOUS_ASSIGNMENT, no assignment would see the note.
            ignored, was_ignored = f"@delayqueue_ignored := ({ignored})", "@delayqueue_ignored"
        else:
            was_ignored = f"{note} <= {_IGNORED}"
        # Headers may be the same in another spelling. They go last, because MariaDB garbles
        # VALUES() of a text column once it has assigned other text to that column.
        names = sorted(columns[2:], key=lambda name: name == "headers")
        changes = [*RESETS, *[(name, self._new(name)) for name in names]]
        others = [self._unless(was_ignored, *each) for each in changes if each[0] != "lapseCount"]
        return [f"{note} = IF({ignored}, {if_ignored}, {if_not})", *others]

    def _collect_notes(self, outcomes: Outcomes) -> None:
        by_kind: dict[str, list[RowRef]] = {}
        for kind, key in outcomes:
            by_kind.setdefault(kind, []).append(RowRef(None, key, None))
        addresses = [self.table.address(kind, refs) for kind, refs in by_kind.items()]
        params = [param for _, more in addresses for param in more]
        note, table = self._old("lapseCount"), self.table.addressed()
        noted = f"WHERE ({' OR '.join(sql for sql, _ in addresses)}) AND {note} < 0"
        columns = self._listed(("pKind", "pKey", "lapseCount"))
        for kind, key, value in self.table.fetch(f"SELECT {columns} FROM {table} {noted}", params):
            if value == _UPDATED:
                outcomes[kind, key] = Outcome.UPDATED
            elif value <= _IGNORED:
                del outcomes[kind, key]
        self.table.execute(f"UPDATE {table} SET {note} = {self._unnoted} {noted}", params)

    def _insert(self, rows: Sequence[NewRow], columns: Names, sets: list[str]) -> tuple[int, int]:
        """Return the row count, in which a changed row counts twice, and the first new id."""
        source, values = self._source(rows, columns)
        alias = "" if is_mariadb(self.table.connection) else "AS new_row "
        if rows[0].own_columns is not None:
            sets = [self._refuse_other_keys(), *sets]
        sql = f"{self._into(columns)} {source} {alias}ON DUPLICATE KEY UPDATE {', '.join(sets)}"
        with self.table.connection.cursor() as cursor:
            try:
                cursor.execute(sql, values)
            except IntegrityError as error:
                if error.args[0] == _OVERFLOW:
                    raise IntegrityError(_DUPLICATE, _TAKEN % self.table.name) from None
                raise
            return cursor.rowcount, cursor.lastrowid

    def _refuse_other_keys(self) -> str:
        # Any unique column may cause the conflict, and then the row is another message's. Overflow
        # is the one error that an expression can raise in every SQL mode. It is assigned to a
        # column that nothing else sets, since MariaDB may keep only the first of two assignments.
        return self._unless(self._same(("pKind", "pKey")), "pKind", f"~0 + {self._old('id')}")

    def _old(self, name: str) -> str:
        return f"{self.table.name}.{self.table.column[name]}"

    def _new(self, name: str) -> str:
        column = self.table.column[name]
        return f"VALUES({column})" if is_mariadb(self.table.connection) else f"new_row.{column}"

    def _ignored(self, compared: Sequence[str], spare_busy: bool) -> str:
        spared = f" OR {self._is_busy(self.table.name)}" if spare_busy else ""
        return f"({self._same(compared)}{spared})"

    def _same(self, compared: Sequence[str]) -> str:
        # BINARY, or a column of the project's own would be compared without regard to case.
        tests = []
        for name in compared:
            old, new = self._old(name), self._new(name)
            test = f"CAST({old} AS BINARY) <=> CAST({new} AS BINARY)"
            same_json = self._same_json(name, old, new) if name == "headers" else None
            tests.append(f"({test} OR {same_json})" if same_json else test)
        return " AND ".join(tests)

    def _unless(self, condition: str, name: str, value: str) -> str:
        return f"{self._old(name)} = IF({condition}, {self._old(name)}, {value})"


def _with_note(row: NewRow) -> NewRow:
    note = 0 if row.can_update else _INSERT_ONLY
    return row._replace(own_defaults={**(row.own_defaults or {}), "lapseCount": note})


# Sessions

_OF_ONE_SESSION = """SELECT CONNECTION_ID(), MAX(command <> 'Sleep'), MAX(time)
    FROM information_schema.processlist WHERE id = %s"""
_HAS_OTHER_PRIMARIES = """SHOW VARIABLES WHERE (variable_name, value) IN
    (('wsrep_on', 'ON'), ('group_replication_single_primary_mode', 'OFF'))"""
_UNBUFFERED = {"SSCursor", "CursorUseResultMixIn"}
_OUT_OF_SYNC = 2014


@cache
def _locking(cursor_class: type) -> type:
    """Subclass a cursor to take its connection's lock, as these drivers are not thread-safe."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            # A closed cursor has no connection.
            with getattr(cursor.connection, "delayqueue_lock", nullcontext()):
                return method(cursor, *args, **kwargs)

        return call

    names = ("execute", "executemany", "callproc", "mogrify", "nextset", "close")
    methods = {name: locked(getattr(cursor_class, name)) for name in names}
    return type(cursor_class.__name__, (cursor_class,), methods)


class Session(base.Session):
    def _identify(self) -> tuple[int, int]:
        has_fileno = getattr(self.driver, "_sock", self.driver)  # PyMySQL shows only its socket
        return has_fileno.fileno(), self.driver.thread_id()

    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute(_OF_ONE_SESSION, [self._id])
            own_id, is_busy, seconds = cursor.fetchone()
            if is_busy:
                return Activity.BUSY
            # A proxy makes up the ids that it reports, and a cluster has sessions on other nodes.
            if own_id != other.thread_id() or cursor.execute(_HAS_OTHER_PRIMARIES):
                return Activity.UNKNOWN
        return Activity.IDLE if seconds is None or seconds >= waited // 2 else Activity.UNKNOWN

    def allow_pings(self) -> None:
        driver = self.driver
        driver.delayqueue_streams = False
        if hasattr(driver, "delayqueue_lock"):
            return
        plain_cursor = driver.cursor

        def cursor(*args: Any, **kwargs: Any) -> Any:
            chosen = next(iter([*args, *kwargs.values()]), None) or driver.cursorclass
            if _UNBUFFERED & {each.__name__ for each in chosen.__mro__}:
                with driver.delayqueue_lock:
                    driver.delayqueue_streams = True
            return plain_cursor(_locking(chosen))

        driver.delayqueue_lock, driver.cursor = threading.RLock(), cursor

    def ping(self) -> bool:
        driver = self.driver
        if not driver.delayqueue_lock.acquire(blocking=False):
            return False
        try:
            # With result sets still unread, mysqlclient refuses a query. PyMySQL would drop them.
            has_unread = getattr(getattr(driver, "_result", None), "has_next", 0)
            if driver.delayqueue_streams or has_unread:
                return False
            driver.query("DO 0")
        except self._module.Error as error:
            return _OUT_OF_SYNC not in error.args
        finally:
            driver.delayqueue_lock.release()
        return True


# The server: what it can do, and how it fails

# The last three are how Galera and Group Replication refuse a commit that conflicts.
_LOCK_ERRORS = (1020, 1205, 1213, 1180, 3100, 3101)
# The last is a Galera node that has lost its cluster.
_READ_ONLY_ERRORS = (1290, 1792, 1836, 1047)
_CONNECTION_ERRORS = (1040, 1053, 1158, 1159, 1160, 1161, 1927, 2002, 2003, 2006, 2013, 2026, 4031)
# The table, column, index, foreign key or check exists; or what is to be dropped does not.
_DONE_ERRORS = (1050, 1060, 1061, 1826, 3822, 1051, 1091)
_ISOLATION_HARM = "claims lock the gaps between rows and deadlock with offers"
_ISOLATION_HINT = 'Put "isolation_level": "read committed", the default, in its OPTIONS.'


def _code(error: BaseException) -> object:
    return error.args[0] if error.args else None


class Server(base.Server):
    # With IS NULL alone, it reads and sorts every match. The added condition is never true.
    null_in_index = f"({{0}} IS NULL OR {{0}} < {1 - 2**63})"
    # UTC_TIMESTAMP, because UNIX_TIMESTAMP(NOW()) is ambiguous when the clocks go back.
    now_ms_sql = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"

    @property
    def json_of_bytes(self) -> str:  # type: ignore[override]
        if is_mariadb(self.connection):
            return "CONVERT({} USING utf8mb4) COLLATE utf8mb4_bin"
        return "CAST(CONVERT({} USING utf8mb4) AS JSON)"

    @property
    def session_class(self) -> type[Session] | None:  # type: ignore[override]
        driver = self.connection.Database.__name__  # type: ignore[attr-defined]
        return Session if driver in ("MySQLdb", "pymysql") else None  # others hide their sockets

    def exact_collation(self) -> str:
        # utf8mb4_bin would still ignore trailing spaces.
        return "utf8mb4_nopad_bin" if is_mariadb(self.connection) else "utf8mb4_0900_bin"

    def unicode_collation(self) -> str:
        return "utf8mb4_general_ci"

    def cluster_sql(self, table: str, name: str, pk: str, *, undo: bool = False) -> str:
        if undo:
            return f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY ({pk}), DROP KEY {name}"
        return (
            f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY (`pKind`, `pKey`), "
            f"ADD KEY {name} ({pk})"
        )

    @contextmanager
    def short_lock_wait(self, sql: str) -> Iterator[None]:
        setting = "SET SESSION lock_wait_timeout = {}, SESSION innodb_lock_wait_timeout = {}"
        before = [self._scalar(f"SELECT @@{of}lock_wait_timeout") for of in ("", "innodb_")]
        driver = self.connection.connection
        self._execute_unlogged(setting.format(1, 1))  # the least that MySQL takes
        try:
            yield
        finally:
            # Through the driver, since Django runs nothing in a transaction that has failed.
            # If this fails too, the session is gone, and its settings with it.
            with suppress(Error), self.connection.wrap_database_errors, driver.cursor() as cursor:
                cursor.execute(setting.format(*before))

    def is_lock_timeout(self, error: DatabaseError) -> bool:
        return _code(error) in (1205, 1213)

    def is_already_done(self, error: DatabaseError) -> bool:
        return _code(error) in _DONE_ERRORS

    def is_missing_schema(self, error: BaseException) -> bool:
        return _code(error) in (1054, 1146)

    @contextmanager
    def transaction(self, idle_ms: int) -> Iterator[None]:
        # These can be set only for a session, so they are put back afterwards. The second is for
        # a client that stops reading while the server sends it rows.
        seconds, is_set = math.ceil(idle_ms / 1000), True
        self.connection.ensure_connection()
        self._execute_unlogged(
            "SET @delayqueue_wait = @@wait_timeout, @delayqueue_write = @@net_write_timeout, "
            f"SESSION wait_timeout = {seconds}, SESSION net_write_timeout = {seconds}"
        )
        driver = self.connection.connection

        def put_back() -> None:
            nonlocal is_set
            if is_set and self.connection.connection is driver:
                is_set = False
                with suppress(Error):  # the session is gone, and its settings with it
                    self._execute_unlogged(
                        "SET SESSION wait_timeout = @delayqueue_wait, "
                        "SESSION net_write_timeout = @delayqueue_write"
                    )

        try:
            with transaction.atomic(self.connection.alias):
                self.connection.on_commit(put_back)  # ahead of other callbacks, which may be slow
                yield
        finally:
            put_back()

    def _is_transient(self, error: DatabaseError) -> bool:
        return _code(error) in _LOCK_ERRORS + _CONNECTION_ERRORS

    def is_read_only(self, error: BaseException) -> bool:
        return _code(error) in _READ_ONLY_ERRORS

    def check_settings(self) -> Iterator[CheckMessage]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if level and level.lower() != "read committed":
            yield self._isolation_warning(level.upper(), _ISOLATION_HARM, _ISOLATION_HINT)

    def check_server(self) -> Iterator[CheckMessage]:
        yield from super().check_server()
        version = self.connection.mysql_version  # type: ignore[attr-defined]
        if not is_mariadb(self.connection) and version < (8, 0, 19):
            yield self._too_old("row aliases in INSERT")
        if not self.connection.settings_dict["OPTIONS"].get("isolation_level", True):
            name = "tx_isolation" if is_mariadb(self.connection) else "transaction_isolation"
            level = self._scalar(f"SELECT @@{name}").replace("-", " ")
            if level != "READ COMMITTED":
                yield self._isolation_warning(level, _ISOLATION_HARM, _ISOLATION_HINT)
        needed = 2 * max(conf.options().MAX_PAYLOAD_BYTES, STATEMENT_BYTES) + 2**20
        if self._scalar("SELECT @@max_allowed_packet") < needed:
            yield Warning(
                f"Large offers would cut the connection to {self.connection.alias!r}.",
                hint=f"Raise the server's max_allowed_packet to {needed} or more.",
                id="delayqueue.W003",
            )
