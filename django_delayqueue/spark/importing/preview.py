"""What an import would do, for a person to see before it is done."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import TypedDict
from zoneinfo import ZoneInfo

import pyarrow as pa
from django.conf import settings
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from ... import serializers
from ...campaigns.memory import Terms, survey
from ...core import clock, encryption
from ...core.clock import DAY_MS
from ...db import app_models
from ...db.columns import COMPARED
from ...db.store import Store
from ..files import times
from ..files.layout import plain_name
from ..sessions import kept, look_up
from .checker import Checker
from .checking import CheckedRows
from .inputs import Input

_YEAR_MS = 365 * DAY_MS

_is_time_of_day = re.compile(
    r"[0-2]?\d([:h][0-5]\d(:\d\d)?( ?[ap]\.?m\.?)?| ?[ap]\.?m\.?)( Uhr)?", re.IGNORECASE
).fullmatch

MOST_BARS = 48
SAMPLES = 3
SAMPLE_CHARACTERS = 1000

_QUARTER_HOUR_MS = 900_000
_STATES = ("new", "replaced", "unchanged", "running", "finished", "failed", "cancelled", "left_out")


class Sample(TypedDict):
    """A message as its handler would get it."""

    key: str
    due: datetime | None
    priority: int
    group: str | None
    payload: str


@dataclass
class Preview:
    """What an import would do. Its times are those of the new and the replaced messages."""

    new: int
    replaced: int
    unchanged: int
    running: int
    finished: int
    failed: int
    cancelled: int
    """These four were imported before, and are skipped."""
    left_out: int
    """On a cancel list."""
    held: int
    """Of the new, the replaced and the unchanged, those that would be held."""
    refused: int
    at_once: int
    overdue: int
    """Of those that are due at once, the ones whose time has passed. The rest have none."""
    tz: str
    earliest: datetime | None
    latest: datetime | None
    histogram: dict[str, int]
    """Of those that are not due at once, by hour or by day."""
    samples: list[Sample]
    warnings: dict[str, str]
    """The text of each, by its name."""


def preview(rows: CheckedRows, checker: Checker, terms: Terms, connections: int) -> Preview:
    """Compare the good rows with the queue, and gather the warnings that they give cause for."""
    tz, store = checker.layout.tz or settings.TIME_ZONE, Store.of(checker.queue)
    messages = rows.good_rows.select(
        "file", "number", "key", "payload", "due_ms", "priority", "group"
    )
    compare = partial(_compare, terms=terms, tz=tz)
    schema = "file int, number long, key string, due_ms long, "
    schema += "state string, is_held boolean, taken string, hour string"
    with kept(look_up(messages, checker.queue, connections, compare, schema)) as compared:
        is_written = compared.state.isin("new", "replaced")
        is_later = compared.due_ms > checker.now_ms
        due_ms = F.when(is_written, compared.due_ms)
        [found] = compared.agg(
            *[F.count_if(compared.state == name).alias(name) for name in _STATES],
            F.count_if("is_held").alias("held"),
            F.count("taken").alias("taken"),
            F.min("taken").alias("example"),
            F.count_if(is_written & compared.due_ms.isNull()).alias("timeless"),
            F.count_if(is_written & ~is_later).alias("overdue"),
            F.min(due_ms).alias("first"),
            F.min(F.when(is_later, due_ms)).alias("first_later"),
            F.max(due_ms).alias("last"),
        ).collect()
        later = compared.where(is_written & is_later)
        has_later = found.first_later is not None
        histogram = _histogram(later, found.last - found.first_later) if has_later else {}
        offered = compared.where(is_written | (compared.state == "unchanged"))
        first_keys = [row.key for row in offered.orderBy("file", "number").limit(SAMPLES).collect()]
    at_once, warnings = found.timeless + found.overdue, {}
    if 2 * at_once > found.new + found.replaced and (text := at_once_warning(rows.source)):
        warnings["due-at-once"] = text
    if found.taken:
        warnings["other-campaign"] = (
            f"{found.taken:,} of the rows would replace a message that is waiting in another "
            f"campaign, such as {found.example}. Give each campaign its own keys with "
            "--key-template, or leave those messages alone with --no-update."
        )
    decode = partial(serializers.decode, store.spec.serializer)
    samples = sorted(messages.where(F.col("key").isin(first_keys)).collect()) if first_keys else []
    return Preview(
        **{name: found[name] for name in (*_STATES, "held", "overdue")},
        refused=rows.bad,
        at_once=at_once,
        tz=tz,
        earliest=_local(found.first, tz),
        latest=_local(found.last, tz),
        histogram=histogram,
        samples=[_sample(row, decode, tz) for row in samples],
        warnings=warnings | dict(unused_column_warnings(rows.source)) | rows.warnings(),
    )


def _compare(store: Store, batch: pa.RecordBatch, *, terms: Terms, tz: str) -> pa.RecordBatch:
    """Find what offering each message would come to, by the columns that an offer compares."""
    keys, due_times = batch["key"].to_pylist(), batch["due_ms"].to_pylist()
    found = survey(store, keys, terms)
    standings, taken = found.standings, found.taken_from_others(terms)
    names = [n for n in COMPARED if n in store.shape.column_names and n != "payloadIsJson"]
    live = {
        key: tuple(map(_comparable, values))
        for key, *values in store.table.find(
            ["pKey", *names], "pKey", list(found.campaigns), pKind=store.kind
        )
    }
    finished = [key for key, standing in standings.items() if standing == "finished"]
    archived = store.related_sql(app_models.ArchivedMessage).find(
        ["id", "pKey", "campaign", "outcome"], "pKey", finished, pKind=store.kind
    )
    outcomes = {key: how for _, key, its, how in sorted(archived) if its == terms.campaign}
    offered = {name: batch[name].to_pylist() for name in ("payload", "priority", "group")}
    offered |= {"scheduledAtInitially": due_times, "campaign": [terms.campaign] * len(keys)}
    rows = zip(*[offered.get(name, [None] * len(keys)) for name in names], strict=True)

    def state(key: str, row: tuple[object, ...]) -> str:
        if (standing := standings.get(key, "new")) in ("held", "waiting"):
            return "replaced" if terms.can_update and live.get(key) != row else "unchanged"
        return outcomes[key] if outcomes.get(key) in ("failed", "cancelled") else standing

    @cache
    def hour(quarter: int) -> str:
        return f"{_local(quarter * _QUARTER_HOUR_MS, tz):%Y-%m-%d %H:00}"

    states = list(map(state, keys, rows))
    held = [
        standings.get(key) == "held" or (found.is_on_hold and each in ("new", "replaced"))
        for key, each in zip(keys, states, strict=True)
    ]
    examples = [f"{key!r} in {taken[key]!r}" if key in taken else None for key in keys]
    hours = [None if ms is None else hour(ms // _QUARTER_HOUR_MS) for ms in due_times]
    return pa.record_batch(
        {
            **{name: batch[name] for name in ("file", "number", "key", "due_ms")},
            "state": states,
            "is_held": held,
            "taken": pa.array(examples, pa.string()),
            "hour": pa.array(hours, pa.string()),
        }
    )


def _comparable(value: object) -> object:
    # psycopg2 gives bytes as a memoryview of characters, which equals no bytes.
    return encryption.readable(bytes(value)) if isinstance(value, bytes | memoryview) else value


def _histogram(later: DataFrame, span_ms: int) -> dict[str, int]:
    label = later.hour if span_ms < 2 * DAY_MS else F.substring("hour", 1, len("2027-03-14"))
    counts = later.groupBy(label.alias("label")).count().orderBy("label")
    bars = dict[str, int](counts.limit(MOST_BARS + 2).collect())
    if len(bars) <= MOST_BARS + 1:
        return bars
    bars = dict(list(bars.items())[:MOST_BARS])
    return bars | {"later": later.count() - sum(bars.values())}


def _sample(row: Row, decode: Callable[[bytes], object], tz: str) -> Sample:
    payload = repr(decode(bytes(row.payload)))
    return {
        "key": row.key,
        "due": _local(row.due_ms, tz),
        "priority": row.priority,
        "group": row.group,
        "payload": payload[:SAMPLE_CHARACTERS] + "..." * (len(payload) > SAMPLE_CHARACTERS),
    }


def _local(ms: int | None, tz: str) -> datetime | None:
    return None if ms is None else clock.to_utc(ms).astimezone(ZoneInfo(tz))


def at_once_warning(source: Input) -> str | None:
    """Warn that most messages would be due at once, unless the input has no times at all."""
    layout, start = source.layout, "Most of the messages would be due at once."
    if layout.all_at:
        return f"{start} The time {layout.all_at!r} has passed."
    columns = _unused(source, _is_time)
    if layout.at:
        advice = f" If {columns[0]!r} holds them, pass --at {columns[0]!r}." if columns else ""
        return f"{start} Their times in {source.as_typed(layout.at)!r} have passed.{advice}"
    if not columns:
        return None
    others = f" There are times in {', '.join(map(repr, columns[1:]))} too." if columns[1:] else ""
    return f"{start} If {columns[0]!r} holds the due times, pass --at {columns[0]!r}.{others}"


def unused_column_warnings(source: Input) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each warning that a column of times or zones would go unused."""
    layout = source.layout
    due = [layout.all_at] if layout.all_at else _texts(source).get(plain_name(layout.at or ""), [])
    hours = _unused(source, _is_time_of_day)
    if layout.at and not layout.time_of_day and hours and all(map(_is_midnight, due)):
        both = f"{source.as_typed(layout.at)},{hours[0]}"
        yield (
            "unused-time",
            f"The messages would be due at 00:00. If {hours[0]!r} holds their times of day, "
            f"pass --at {both!r}.",
        )
    needs_zone = layout.timing.quiet_hours or any(map(_is_local, due))
    zones = _unused(source, _is_zone) or [
        source.as_typed(name)
        for name in _texts(source).keys() - layout.outside_payload
        if re.search(r"(^|_)(tz|time_?zone)$", name)
    ]
    if needs_zone and zones and not layout.tz_column:
        yield (
            "unused-zone",
            f"Every time would be read in {layout.tz}. If {zones[0]!r} holds each row's zone, "
            f"pass --tz-column {zones[0]!r}.",
        )


def _texts(source: Input) -> dict[str, list[str]]:
    """The short values of each column in the first rows, by its plain name."""
    by_column: dict[str, list[str]] = {}
    for row in source.sample:
        for name, value in row.items():
            if value not in (None, ""):
                is_short = isinstance(value, str | int | float) and len(str(value)) <= 100
                by_column.setdefault(plain_name(name), []).append(str(value) if is_short else "")
    return by_column


def _unused(source: Input, fits: Callable[[str], object]) -> list[str]:
    """The columns that no flag names, and in which half of the values or more fit."""
    return [
        source.as_typed(name)
        for name, texts in _texts(source).items()
        if name not in source.layout.outside_payload
        and 2 * sum(bool(fits(text)) for text in texts) >= len(texts)
    ]


def _is_time(text: str) -> bool:
    for order in ("dmy", "mdy"):
        with suppress(ValueError):
            distance = abs(clock.to_ms(times.parse(text, "UTC", order)) - clock.now_ms())
            # Phone numbers and ids pass for seconds since 1970, but seldom for the coming years.
            return distance < 2 * _YEAR_MS or not text.isdigit()
    # In a spelling that cannot be read, such as "14 mars 2027 09:30", or with no date.
    return len(text) < 40 and bool(re.search(r"\b[0-2]?\d:[0-5]\d\b", text))


def _is_midnight(text: str) -> bool:
    for order in ("dmy", "mdy"):
        with suppress(ValueError):
            return f"{times.parse(text, 'UTC', order):%H:%M}" == "00:00"
    return True  # a bad row says nothing about the others


def _is_local(text: str) -> bool:
    """Whether the moment that it names depends on the zone in which it is read."""
    for order in ("dmy", "mdy"):
        with suppress(ValueError):
            return times.parse(text, "UTC", order) != times.parse(text, "Asia/Tokyo", order)
    return False


def _is_zone(text: str) -> bool:
    with suppress(ValueError):
        times.zone_in_cell(text)
        return not re.fullmatch(r"[+-]\d+|[zZ]", text)  # more often a number or a letter
    return False
