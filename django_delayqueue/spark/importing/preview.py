"""What an import would do, for a person to see before it is done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
from django.conf import settings
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ... import serializers
from ...core import clock
from ...dialects.columns import COMPARED
from ...storage.store import Store
from ..history import DAY_MS, kept
from .checker import Checker
from .checking import CheckedRows
from .hints import at_once_warning
from .mapping import look_up

MOST_BARS = 48
SAMPLES = 3
SAMPLE_CHARACTERS = 1000

_QUARTER_HOUR_MS = 900_000


@dataclass
class Preview:
    """The times are those of the messages that would be written: the new and the replaced."""

    new: int
    replaced: int
    unchanged: int
    refused: int
    finished_before: int
    """Of the new, those whose key is in the archive."""
    at_once: int
    overdue: int
    """Of those that are due at once, the ones whose time has passed. The rest have none."""
    tz: str
    earliest: datetime | None
    latest: datetime | None
    histogram: dict[str, int]
    """Of those that are not due at once, by hour or by day."""
    samples: list[dict[str, Any]]
    guessed_encoding: str | None
    warnings: list[str] = field(default_factory=list)


def preview(
    rows: CheckedRows, checker: Checker, *, campaign: str | None, can_update: bool, connections: int
) -> Preview:
    tz = checker.layout.tz or settings.TIME_ZONE
    messages = rows.good_rows.select("key", "payload", "due_ms", "priority", "group")
    compare = partial(_compare, campaign=campaign, can_update=can_update, tz=tz)
    schema = "state string, due_ms long, hour string"
    with kept(look_up(messages, checker.queue, connections, compare, schema)) as compared:
        is_written, is_later = compared.state != "unchanged", compared.due_ms > checker.now_ms
        due_ms = F.when(is_written, compared.due_ms)
        [(replaced, unchanged, finished, timeless, overdue, first, first_later, last)] = (
            compared.agg(
                *[
                    F.count_if(compared.state == name)
                    for name in ("replaced", "unchanged", "finished")
                ],
                F.count_if(is_written & compared.due_ms.isNull()),
                F.count_if(is_written & ~is_later),
                F.min(due_ms),
                F.min(F.when(is_later, due_ms)),
                F.max(due_ms),
            ).collect()
        )
        later = compared.where(is_written & is_later)
        histogram = {} if first_later is None else _histogram(later, last - first_later)
    samples = _samples(rows.good_rows)
    is_guess = checker.layout.encoding is None and any(map(_shows_a_guess, samples))
    spec = Store.of(checker.queue).spec
    found = Preview(
        new=rows.good - replaced - unchanged,
        replaced=replaced,
        unchanged=unchanged,
        refused=rows.bad,
        finished_before=finished,
        at_once=timeless + overdue,
        overdue=overdue,
        tz=tz,
        earliest=_local(first, tz),
        latest=_local(last, tz),
        histogram=histogram,
        samples=[_sample(row, partial(serializers.decode, spec.serializer), tz) for row in samples],
        guessed_encoding="Windows-1252" if is_guess else None,
        warnings=rows.warnings(),
    )
    if 2 * found.at_once > rows.good - unchanged and (warning := at_once_warning(rows.source)):
        found.warnings.insert(0, warning)
    return found


def _compare(
    store: Store, batch: pa.RecordBatch, *, campaign: str | None, can_update: bool, tz: str
) -> pa.RecordBatch:
    """What offering each message would come to, going by the columns that an offer compares."""
    keys, due_times = batch["key"].to_pylist(), batch["due_ms"].to_pylist()
    names = [n for n in COMPARED if n in store.shape.column_names and n != "payloadIsJson"]
    found = store.table.find(["pKey", *names], "pKey", keys, pKind=store.kind)
    live = {key: tuple(values) for key, *values in found}
    absent = [key for key in keys if key not in live]
    archive = store.related_sql("ArchivedMessage")
    finished = {key for (key,) in archive.find(["pKey"], "pKey", absent, pKind=store.kind)}
    offered = {name: batch[name].to_pylist() for name in ("payload", "priority", "group")}
    offered |= {"scheduledAtInitially": due_times, "campaign": [campaign] * len(keys)}
    rows = zip(*[offered.get(name, [None] * len(keys)) for name in names], strict=True)

    def state(key: str, row: tuple[Any, ...]) -> str:
        if key not in live:
            return "finished" if key in finished else "new"
        # psycopg2 gives bytes as a memoryview of characters, which equals no bytes.
        stored = tuple(bytes(v) if isinstance(v, memoryview) else v for v in live[key])
        return "replaced" if can_update and stored != row else "unchanged"

    @cache
    def hour(quarter: int) -> str:
        return f"{_local(quarter * _QUARTER_HOUR_MS, tz):%Y-%m-%d %H:00}"

    hours = [None if ms is None else hour(ms // _QUARTER_HOUR_MS) for ms in due_times]
    columns = {"state": list(map(state, keys, rows)), "due_ms": batch["due_ms"]}
    return pa.record_batch(columns | {"hour": pa.array(hours, pa.string())})


def _histogram(later: DataFrame, span_ms: int) -> dict[str, int]:
    label = later.hour if span_ms < 2 * DAY_MS else F.substring("hour", 1, len("2027-03-14"))
    counts = later.groupBy(label.alias("label")).count().orderBy("label")
    bars = dict[str, int](counts.limit(MOST_BARS + 2).collect())
    if len(bars) <= MOST_BARS + 1:
        return bars
    bars = dict(list(bars.items())[:MOST_BARS])
    return bars | {"later": later.count() - sum(bars.values())}


def _samples(rows: DataFrame) -> list[Any]:
    """The first rows, and among them one with accents, where a wrong encoding would show."""
    text = F.concat("key", F.coalesce("group", F.lit("")), rows.payload.cast("string"))
    columns = "file", "place", "key", "payload", "due_ms", "priority", "group", "encoding"
    rows = rows.select(*columns, text.rlike(r"[^\x00-\x7f]").alias("has_accents"))
    first = rows.orderBy("file", "place").limit(SAMPLES).collect()
    accents = rows.where("has_accents").orderBy(rows.encoding != "cp1252", "file", "place")
    others = [row for row in accents.limit(1).collect() if row not in first]
    return first[: SAMPLES - len(others)] + others


def _shows_a_guess(row: Any) -> bool:
    """Any bytes pass for Windows-1252, so a file in another encoding is read as that."""
    return bool(row.encoding == "cp1252" and row.has_accents)


def _sample(row: Any, decode: Callable[[bytes], Any], tz: str) -> dict[str, Any]:
    payload = repr(decode(bytes(row.payload)))
    return {
        "key": row.key,
        "due": _local(row.due_ms, tz),
        "priority": row.priority,
        "group": row.group,
        "payload": payload[:SAMPLE_CHARACTERS] + "..." * (len(payload) > SAMPLE_CHARACTERS),
    }


def _local(ms: int | None, tz: str) -> datetime | None:
    return None if ms is None else (clock.EPOCH + ms * clock.MILLISECOND).astimezone(ZoneInfo(tz))
