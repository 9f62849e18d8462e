"""What the import's flags do to keys and times, as columns for a DataFrame."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from django.conf import settings
from pyspark.sql import Column
from pyspark.sql import functions as F

from ..core import clock
from ..exceptions import InvalidArgument
from .files import times
from .files.layout import KeyTemplate, Timing

__all__ = ["due_time", "key_from"]


def key_from(template: str) -> Column:
    """Build a key such as "spring/{shop}/{customer}". It is null if any column is empty."""
    parts = []
    for text, name in KeyTemplate(template).parts:
        parts.append(F.lit(text))
        if name is not None:
            column = F.col(f"`{name.replace('`', '``')}`")
            parts.append(F.nullif(column.cast("string"), F.lit("")))
    return F.concat(*parts)


def due_time(
    at: Column | str | datetime,
    *,
    key: Column | str = "key",
    tz: Column | str | None = None,
    spread: str | clock.Duration | None = None,
    quiet_hours: str | None = None,
    date_order: str | None = None,
) -> Column:
    """A timestamp for `scheduled_at`. A row whose time or zone cannot be read fails the job.

    `at` is a column or its name, or one time for all. `tz` is a column of zones, or a zone's name.
    """
    timing, now_ms = Timing.parse(spread, quiet_hours), clock.now_ms()
    if date_order not in (None, "dmy", "mdy"):
        raise InvalidArgument(f"date_order must be 'dmy' or 'mdy', not {date_order!r}.")
    fixed_zone = None if isinstance(tz, Column) else _zone(tz or settings.TIME_ZONE)

    def compute(key: str | None, text: str | None, moment_ms: int | None, tz: str | None) -> int:
        try:
            if key is None or not text or not (fixed_zone or tz):
                raise ValueError("Its key, its time or its zone is empty.")
            zone = fixed_zone or times.zone_in_cell(tz or "")
            if moment_ms is None:
                moment_ms = clock.to_ms(times.parse(text, zone, date_order))
            return timing.apply(moment_ms, key, zone, now_ms)
        except ValueError as error:
            raise InvalidArgument(f"The row with the key {key!r:.220}: {error}") from None

    given = F.lit(at.isoformat()) if isinstance(at, datetime) else _column(at)
    # A timestamp's text would be in the session's zone, and would not say so.
    moment_ms = F.when(F.typeof(given) == "timestamp", F.unix_millis(given.cast("timestamp")))
    zones = tz if isinstance(tz, Column) else F.lit(None)
    arguments = _column(key).cast("string"), given.cast("string"), moment_ms, zones.cast("string")
    return F.timestamp_millis(F.udf(compute, "long", useArrow=False)(*arguments))


def _column(given: Column | str) -> Column:
    return F.col(given) if isinstance(given, str) else given


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, OSError, ValueError):
        raise InvalidArgument(
            f"There is no zone {name!r}. For a column of zones, pass col({name!r})."
        ) from None
