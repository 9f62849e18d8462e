"""The statements of a claim: seeing what is due, reading groups' lines, and taking rows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import Model, Q, QuerySet

from ...core import clock
from ...core.kinds import queue_name_of
from ..columns import CLAIMED, ClaimQuery, Controls, Id, NextDue, Peek, RawRow, RowRef, Sql, chunks
from .sql import Blank, marks
from .table import Changes, Table

# A claim carries payloads up to this size, so that a full batch fits in memory whatever it holds.
INLINE_BYTES = 8 * 1024
ABOVE_EVERY_PRIORITY = 2**15


class Claimer:
    """Locks due rows, and stamps them with a lease."""

    limit_sql = "LIMIT %s"
    byte_length = "LENGTH"

    def __init__(self, table: Table) -> None:
        self.table = table
        self._compiled: dict[tuple[bool, str], Sql] = {}

    def claim(self, query: ClaimQuery, stamp: Changes) -> Sequence[RawRow]:
        """Stamp the wanted rows, and return their `claimed_columns`."""
        with self.table.transaction():
            rows = self._lock_due(query)
            self.stamp(query.kind, [RowRef(row[0], row[1], None) for row in rows], stamp)
        return rows

    def lock_due(self, query: ClaimQuery) -> Sequence[RawRow]:
        """Lock the wanted rows: the first half of `claim`, for a caller that chooses among them."""
        return self._lock_due(query)

    def _lock_due(self, query: ClaimQuery) -> Sequence[RawRow]:
        if query.where is None:
            return self.table.fetch(*self._due(query))
        return self._lock_matching(query)

    def stamp(self, kind: str, locked: Sequence[RowRef], stamp: Changes) -> None:
        """Count an attempt of each locked row, and write its lease: the second half."""
        for part in chunks(locked, self.table.rows_per_lookup(len(locked))):
            changes, params = self._stamp(stamp, part)
            address, address_params = self.table.address(kind, part)
            sql = f"UPDATE {self.table.addressed()} SET {changes} WHERE {address}"
            self.table.execute(sql, params + address_params)

    def _stamp(self, stamp: Changes, refs: Sequence[RowRef] = ()) -> Sql:
        # lapseCount comes first because MySQL assigns from left to right.
        changes = [f"{self.table.column['lapseCount']} = {self._lapses}"]
        changes += [self.table.sql("{attemptCount} = {attemptCount} + 1")]
        params = []
        for name, value in stamp.items():
            sql, more = self.table.value(self.table.fields[name], value, refs)
            changes.append(f"{self.table.column[name]} = {sql}")
            params += more
        return ", ".join(changes), params

    @cached_property
    def _lapses(self) -> str:
        # A due row that still carries a token was left by a consumer whose lease ran out.
        return self.table.sql(
            "{table}.{lapseCount} + CASE WHEN {table}.{lockUuid} IS NULL THEN 0 ELSE 1 END"
        )

    def claimed_columns(self, *, stamped: bool, payloads: bool = True) -> str:
        """The columns of a `ClaimedRow`, with its counts as they are once the row is stamped."""
        table, present = self.table, self.table.shape.column_names
        read = {
            c.name: table.qualified(c.name if c.name in present else c.stand_in) for c in CLAIMED
        }
        for name in read.keys() & present:
            if table.fields[name].get_internal_type() == "JSONField":
                read[name] = table.json_as_text.format(read[name])
        small = f"{self.byte_length}({read['payload']}) <= {INLINE_BYTES}"
        is_inline = payloads and "payload" in present
        read["payload"] = f"CASE WHEN {small} THEN {read['payload']} END" if is_inline else "NULL"
        if not stamped:
            read["attemptCount"] += " + 1"
            read["lapseCount"] = self._lapses
        return ", ".join([f"{table.name}.{table.pk}", *read.values(), "NULL"])

    def _due_rows(self, query: ClaimQuery) -> QuerySet[Model]:
        rows = QuerySet[Model](self.table.model, using=self.table.connection.alias).filter(
            query.where or Q(),
            Q(**self.table.shape.of_kind(query.kind)),
            Q(lockUuid__isnull=True) | Q(scheduledAt__lte=query.lapsed_before),
            priority=query.priority,
            scheduledAt__range=(query.since, query.now),
        )
        return rows.order_by(*self.table.shape.due_order)

    def _due(self, query: ClaimQuery, more_columns: str = "") -> Sql:
        """Select and lock the next due rows."""
        variant = query.payloads, more_columns
        if query.where is None and variant not in self._compiled:
            self._compiled[variant] = self._compile(query, more_columns)
        sql, params = (
            self._compiled[variant] if query.where is None else self._compile(query, more_columns)
        )
        filled = [getattr(query, p.name) if isinstance(p, Blank) else p for p in params]
        return sql, [*filled, query.limit]

    def _compile(self, query: ClaimQuery, more_columns: str) -> Sql:
        blanks: dict[str, Any] = {
            name: Blank(name) for name in ("kind", "priority", "since", "now", "lapsed_before")
        }
        only = ("self",) if self.table.connection.features.has_select_for_update_of else ()
        rows = self._due_rows(query._replace(**blanks)).select_for_update(skip_locked=True, of=only)
        columns = self.claimed_columns(stamped=False, payloads=query.payloads)
        # Django compiles FOR UPDATE only inside a transaction.
        with transaction.atomic(self.table.connection.alias, savepoint=False):
            sql, params = self.table.compile(rows[:1], columns + more_columns)
        before, _, after = sql.rpartition("LIMIT 1")
        return before + self.limit_sql + after, params

    def _lock_matching(self, query: ClaimQuery) -> list[RawRow]:
        # InnoDB would lock every row that a filter passes over. So look first, then lock.
        table, matching = self.table, self._due_rows(query)
        columns = self.claimed_columns(stamped=False, payloads=query.payloads)
        rows: list[RawRow] = []
        tried: list[Id] = []
        while len(rows) < query.limit:
            most = min(query.limit - len(rows), table.rows_per_write)
            seen = table.refs(matching.exclude(pk__in=tried)[:most])
            if not seen:
                break
            tried += [ref.id for ref in seen]
            locked = {row[0]: row for row in table.select(query.kind, seen, columns, lock="skip")}
            rows += [locked[ref.id] for ref in table.refs(matching.filter(pk__in=locked))]
        return rows


class DueIndex:
    """Reads from the poll index what is due and what comes next, without locking anything."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def peek(self, kinds: Sequence[str]) -> Peek:
        """Find each priority's earliest due time, with one index lookup for each and no scan."""
        peek, controlled = Peek({kind: [] for kind in kinds}, {}), set()
        for name, priority, due_at in self._fronts(kinds):
            if priority is None:
                controlled.add(name)
            elif due_at is not None:  # or all of this priority are held
                peek.next_due[name].append(NextDue(priority, due_at))
        for fronts in peek.next_due.values():
            fronts.sort(reverse=True)
        if controlled and not controlled.isdisjoint(map(queue_name_of, kinds)):
            peek.controls.update(self.controls())
        return peek

    def controls(self) -> dict[str, Controls]:
        """By name, what has been set for each queue that is paused or has overrides."""
        columns = f"name, paused, {self.table.quote('pausedUntil')}, concurrency, rate"
        rows = self.table.fetch(f"SELECT {columns} FROM {self._controlled()}")
        return {
            name: Controls(clock.LATEST if for_good else until or 0, concurrency, rate)
            for name, for_good, until, concurrency, rate in rows
        }

    def _controlled(self) -> str:
        """The states of those queues, as what follows FROM."""
        return (
            f"delayed_queue_state WHERE paused OR {self.table.quote('pausedUntil')} > "
            f"{clock.now_ms()} OR concurrency IS NOT NULL OR rate IS NOT NULL"
        )

    def levels(self, kind: str) -> dict[int, int | None]:
        """Each priority that a kind has, with its first due time, or None if all of it is held."""
        fronts = self._fronts([kind])
        return {level: at for _, level, at in fronts if level is not None}

    def _fronts(self, kinds: Sequence[str]) -> Sequence[RawRow]:
        """Rows of kind, priority and first due time, and the name alone of each `_controlled`."""
        raise NotImplementedError

    def kinds(self) -> list[str]:
        """Every kind in the table, at one step through the index for each."""
        step = "(SELECT {pKind} FROM {table} WHERE {pKind} > %s ORDER BY {pKind} LIMIT 1)"
        first, later = step % "''", step % "kinds.kind"
        sql = f"""WITH RECURSIVE kinds (kind) AS (
            SELECT {first} UNION ALL SELECT {later} FROM kinds WHERE kind IS NOT NULL
        ) SELECT kind FROM kinds WHERE kind IS NOT NULL"""
        return [kind for (kind,) in self.table.fetch(self.table.sql(sql))]


class Positions(NamedTuple):
    """A range of `groupPosition`, with both its ends."""

    low: int
    high: int

    def covers(self, position: int) -> bool:
        return self.low <= position <= self.high


class InLine(NamedTuple):
    """The columns of a row in a group that decide whose turn it is."""

    id: int
    pKey: str
    pKind: str
    group: str
    groupPosition: int
    priority: int
    scheduledAt: int
    scheduledAtInitially: int
    createdAt: int
    attemptCount: int
    lockUuid: str | None
    workflow: str | None
    waitsFor: str | None


class Probe(NamedTuple):
    """What to read of each group: up to `depth` rows from one end of each range."""

    ranges: Sequence[Positions]
    depth: int
    from_back: bool = False
    with_held: bool = False


class GroupIndex:
    """Reads the ends of groups' lines, without locking anything."""

    _is_wanted = (
        "{pKind} = wanted_ranges.column1 AND {group} = wanted_groups.name "
        "AND {groupPosition} BETWEEN wanted_ranges.column2 AND wanted_ranges.column3"
    )

    def __init__(self, table: Table) -> None:
        self.table = table

    def read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> list[InLine]:
        """Read the rows in no order, with one index lookup for each kind, group and range."""
        return [tuple.__new__(InLine, row) for row in self._read(kinds, groups, probe)]

    @cached_property
    def columns(self) -> str:
        """The columns of an `InLine`, as SQL."""
        return ", ".join([self.table.column[name] for name in InLine._fields])

    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[RawRow]:
        """All of one group has to come from one statement, so that it is seen at one moment."""
        raise NotImplementedError

    def _lookup(self, columns: str, where: str, probe: Probe) -> str:
        """Select from one end of the rows `where`. The caller adds the LIMIT."""
        # A delayed row from a plain INSERT has no position until it is due, and is left out.
        # Adding 0 keeps a planner from looking for an index for these conditions.
        return self.table.sql(
            f"SELECT {columns} FROM {self._indexed} WHERE {where} "
            "AND ({groupPosition} + 0 <> 0 OR {scheduledAtInitially} = {createdAt}) "
            + ("" if probe.with_held else "AND {scheduledAt} + 0 IS NOT NULL ")
            + self._order(probe.from_back)
        )

    def _sorted_by(self) -> tuple[str, ...]:
        return "{groupPosition}", "{pk}"

    def _order(self, from_back: bool) -> str:
        return "ORDER BY " + ", ".join([key + " DESC" * from_back for key in self._sorted_by()])

    def _ranges(self, kinds: Sequence[str], probe: Probe) -> Sql:
        """Each kind with each range, as the rows of `wanted_ranges`."""
        each = [(kind, *ends) for kind in kinds for ends in probe.ranges]
        row = "(CAST(%s AS text), CAST(%s AS bigint), CAST(%s AS bigint))"
        return f"(VALUES {marks(each, row)}) wanted_ranges", [*chain.from_iterable(each)]

    @property
    def _indexed(self) -> str:
        """The table, as a statement names it when it must follow the group index."""
        return self.table.name
