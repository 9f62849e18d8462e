"""On the executors: each row of the input becomes a checked message, or a problem."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import tzinfo
from itertools import islice
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

from ... import serializers
from ...core import clock, validation
from ...core.spec import QueueSpec
from ...db.columns import STATEMENT_BYTES
from ...db.store import Store
from ...lifecycle.exits import storable
from ...lifecycle.rows import build_rows
from ...offers import Offer
from ..files import times
from ..files.formats import BLOCK_ROWS
from ..files.layout import TIME_COLUMNS, BadFile, Layout, plain_name
from ..project import Project

# What databases, spreadsheets and programs write where there is no value.
_NULLS = {"null", "\\n", "#n/a", "n/a", "none", "nan", "<na>", "undefined", "#ref!", "#value!"}
# What a spreadsheet shows, and saves, in place of a formula's value.
_FORMULA_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_is_total = re.compile(
    r"(grand |sub-? ?)?(totale?s?|sum|summe|gesamt(summe|ergebnis)?|totaal|итого|合計|合计)"
    r"( ?[:(].*| general| général)?",
    re.IGNORECASE,
).fullmatch
# What a spreadsheet or pandas makes of the keys 7 and 0007.
_is_respelt = re.compile(r"-?\d+[.,]0+|'\d+").fullmatch


Read = Callable[[], dict[str, Any]]
"""Gives a row's values by column, or raises ValueError for a bad row."""


class Checked(NamedTuple):
    """A row of the frame that the rest of an import works on."""

    file: int
    number: int
    row: str
    """As the file of rejects shows it."""
    key: str | None = None
    payload: bytes | None = None
    due_ms: int | None = None
    priority: int | None = None
    group: str | None = None
    date_order: str | None = None
    doubts: str = ""
    """The names of the warnings that it gives cause for, with spaces between them."""
    problem: str | None = None
    is_fatal: bool = False


_TYPES = {
    "file": ("int", pa.int32()),
    "number": ("long", pa.int64()),
    "payload": ("binary", pa.binary()),
    "due_ms": ("long", pa.int64()),
    "priority": ("int", pa.int32()),
    "is_fatal": ("boolean", pa.bool_()),
}
_COLUMNS = {name: _TYPES.get(name, ("string", pa.string())) for name in Checked._fields}
_ARROW_SCHEMA = pa.schema([(name, kind) for name, (_, kind) in _COLUMNS.items()])
SCHEMA = ", ".join(f"`{name}` {kind}" for name, (kind, _) in _COLUMNS.items())


@dataclass(frozen=True)
class Checker:
    """Checks rows for a queue, as an offer would. It is made on the driver, and sent to tasks."""

    project: Project
    queue: str
    layout: Layout
    now_ms: int
    """Fixed by the driver, so that every task and every attempt gives a row the same time."""
    keys_only: bool = False

    def store(self) -> Store:
        # Repeated rows are found by comparing payloads. The writer encrypts them afterwards.
        store = self.project.store(self.queue)
        return store._replace(spec=replace(store.spec, encrypted=False))

    def check(
        self, store: Store, at: Checked, read: Read, settled: Callable[[], Layout | None]
    ) -> Checked:
        """Fill in `at`, which says where a row is, with the row's message or its problem.

        `settled` gives what `with_order_of` makes of the row's file, for a date that is ambiguous.
        """
        try:
            try:
                return self._message(store, at, Row(read(), self.layout))
            except times.AmbiguousDate:
                if (layout := settled()) is None:
                    raise
                return self._message(store, at, Row(read(), layout))
        except ValueError as error:
            return at._replace(problem=problem_of(error), is_fatal=isinstance(error, BadFile))

    def with_order_of(self, rows: Iterable[Read]) -> Layout | None:
        """Return the layout with the order of day and month that one of these rows proves."""
        for read in rows:
            with suppress(ValueError):
                if order := times.order_proved(Row(read(), self.layout).time_text()):
                    return replace(self.layout, date_order=order)
        return None

    def _message(self, store: Store, at: Checked, row: "Row") -> Checked:
        if self.keys_only:
            return at._replace(key=validation.key(row.key()), doubts=" ".join(row.doubts))
        offer = row.offer(store.spec, self.now_ms)
        [new] = build_rows(store, [offer])
        due_ms = None if offer.at is None else new.scheduledAt
        message = new.pKey, new.payload, due_ms, new.priority, new.group
        return Checked(*at[:3], *message, row.date_order, " ".join(row.doubts))


class Row:
    """Makes an offer from a row's values. Its methods raise ValueError for a bad row."""

    def __init__(self, values: dict[str, Any], layout: Layout) -> None:
        self.values, self.layout = values, layout
        self.names = {plain_name(name): name for name in values}
        self.doubts: set[str] = set()
        """The names of the warnings that it gives cause for."""
        self.date_order: str | None = None
        """The order of day and month, if only its date's numbers have said which it is."""

    def key(self) -> str:
        template = self.layout.key_template
        if template is None:
            return self._name(self._take(self.layout.key, "--key"), "key")
        return "".join(
            text + (self._name(self._take(name, "--key-template"), f"key's {name}") if name else "")
            for text, name in template.parts
        )

    def offer(self, spec: QueueSpec, now_ms: int) -> Offer[Any]:
        layout, key = self.layout, self.key()
        offer: Offer[Any] = Offer(None, key=key)
        if layout.group and (group := self._take(layout.group, "--group")) not in (None, ""):
            offer.group = self._name(group, "group")
        # Messages with different times would not stay in the order of their group.
        spread_by = offer.group if offer.group and spec.groups and spec.groups.ordered else key
        if (due_ms := self._due_ms(spread_by, now_ms)) is not None:
            offer.at = clock.Milliseconds(due_ms)  # type: ignore[assignment]
        if layout.priority:
            offer.priority = _priority(self._take(layout.priority, "--priority"))
        if layout.payload:
            offer.payload = _whole_payload(self._take(layout.payload, "--payload"), spec)
        else:
            offer.payload = fields = self._fields()
            if any(type(value) is str and value in _FORMULA_ERRORS for value in fields.values()):
                self.doubts.add("formula-error")
        return offer

    def _take(self, column: str, flag: str) -> Any:
        if (name := self.names.get(plain_name(column))) is None:
            raise ValueError(f"There is no column {column!r}. Name the right one with {flag}.")
        return self.values[name]

    def _name(self, value: object, what: str) -> str:
        """Check a key, a part of one or a group, and note if it looks like a mistake."""
        if value is None or value == "":
            raise ValueError(f"The {what} is empty.")
        if type(value) not in (str, int):
            raise ValueError(f"The {what} {value!r:.60} is neither text nor a whole number.")
        if re.fullmatch(r"\d[.,]\d+E\+\d\d", text := str(value)):
            raise ValueError(f"The {what} {text} was rounded by a spreadsheet. Save it as text.")
        if text.lower() in _NULLS:
            self.doubts.add("placeholder-key")
        elif _is_total(text):
            self.doubts.add("total-row")
        elif _is_respelt(text) or not text.isprintable() or text != text.strip():
            self.doubts.add("odd-key")
        return text

    def _due_ms(self, spread_by: str, now_ms: int) -> int | None:
        """Return the due time, or None for a message that is due at once."""
        layout, zone = self.layout, self._zone()
        text = self.time_text() if layout.at else layout.all_at
        if text is None:
            if late := [name for name in TIME_COLUMNS if name in self.names]:
                raise ValueError(
                    f"It has a time, and the first rows have none. Pass --at {late[0]}."
                )
            due_ms = layout.timing.apply(now_ms, spread_by, zone, now_ms) if layout.timing else None
            return None if due_ms == now_ms else due_ms
        due_ms = clock.to_ms(times.parse(text, zone, layout.date_order))
        self.date_order = None if layout.date_order else times.order_shown(text)
        if times.may_be_range(text):
            self.doubts.add("time-range")
        return layout.timing.apply(due_ms, spread_by, zone, now_ms) if layout.timing else due_ms

    def time_text(self) -> str:
        text = self._time_cell(self.layout.at or "")
        if self.layout.time_of_day is None:
            return text
        day = re.sub(r"[T ]00:00(:00)?$", "", text)
        return f"{day} {self._time_cell(self.layout.time_of_day)}"

    def _time_cell(self, column: str) -> str:
        value = self._take(column, "--at")
        if value is None or value == "":
            raise ValueError("The time is empty.")
        if len(text := str(value)) > 100:
            raise ValueError(f"The time {text!r:.60} is too long to be one.")
        return text

    def _zone(self) -> tzinfo:
        layout = self.layout
        if layout.tz_column and (text := self._take(layout.tz_column, "--tz-column")):
            return times.zone_in_cell(str(text))
        if layout.tz is None:
            raise ValueError("The zone is empty. Name one for such rows with --tz.")
        return ZoneInfo(layout.tz)

    def _fields(self) -> dict[str, Any]:
        """Return the payload that the columns make."""
        layout, values = self.layout, self.values
        if layout.columns:
            names = [self.names.get(plain_name(name), name) for name in layout.columns]
        else:
            names = [name for name in values if plain_name(name) not in layout.outside_payload]
        if not layout.rename:
            return {name: values.get(name) for name in names}
        new = {plain_name(old): name for old, name in layout.rename}
        fields = {new.get(plain_name(name), name): values.get(name) for name in names}
        if len(fields) < len(names):
            raise ValueError("--rename gives two fields of the payload the same name.")
        return fields


def _priority(value: Any) -> Any:
    # pandas writes 1 as 1.0 in a column that has an empty cell.
    if whole := re.fullmatch(r"([+-]?\d{1,9})(\.0+)?", str(value)):
        return int(whole[1])
    return 0 if value is None else value


def _whole_payload(value: object, spec: QueueSpec) -> object:
    if value is None:
        raise ValueError("The payload is empty.")
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return serializers.decode(spec.serializer, data)
    return value


def problem_of(error: Exception) -> str:
    return storable(str(error), 1000)


def batches(rows: Iterator[Checked]) -> Iterator[pa.RecordBatch]:
    """Gather checked rows into Arrow batches of a bounded size."""
    while part := list(_up_to_a_batch(rows)):
        yield pa.record_batch(list(zip(*part, strict=True)), schema=_ARROW_SCHEMA)


def _up_to_a_batch(rows: Iterator[Checked]) -> Iterator[Checked]:
    size = 0
    for row in islice(rows, BLOCK_ROWS):
        yield row
        if (size := size + len(row.row)) > STATEMENT_BYTES:
            return
