"""Why most of an import may be due at once by mistake."""

import re
from contextlib import suppress
from typing import Any

from ...core import clock
from ..files import times
from ..files.layout import plain_name
from ..history import DAY_MS
from .inputs import Input

_YEAR_MS = 365 * DAY_MS


def at_once_warning(source: Input) -> str | None:
    layout, start = source.layout, "Most of the messages would be due at once."
    if layout.all_at:
        return f"{start} The time {layout.all_at!r} has passed."
    columns = [source.as_typed(name) for name in _columns_of_times(source)]
    advice = f"If {columns[0]!r} holds the due times, pass --at {columns[0]!r}." if columns else ""
    if layout.at:
        return (
            f"{start} Their times in {source.as_typed(layout.at)!r} have passed. {advice}".strip()
        )
    if not columns:
        return None
    others = f" There are times in {', '.join(map(repr, columns[1:]))} too." if columns[1:] else ""
    return f"{start} {advice}{others}"


def _columns_of_times(source: Input) -> list[str]:
    by_column: dict[str, list[Any]] = {}
    for row in source.sample:
        for name, value in row.items():
            if value not in (None, "") and plain_name(name) not in source.layout.outside_payload:
                by_column.setdefault(name, []).append(value)
    return [name for name, each in by_column.items() if 2 * sum(map(_is_time, each)) >= len(each)]


def _is_time(value: Any) -> bool:
    if not isinstance(value, str | int | float) or len(text := str(value)) > 100:
        return False
    for order in ("dmy", "mdy"):
        with suppress(ValueError):
            distance = abs(clock.to_ms(times.parse(text, "UTC", order)) - clock.now_ms())
            # Phone numbers and ids pass for seconds since 1970, but seldom for the coming years.
            return distance < 2 * _YEAR_MS or not text.isdigit()
    # In a spelling that cannot be read, such as "14 mars 2027 09:30", or with no date.
    return len(text) < 40 and bool(re.search(r"\b[0-2]?\d:[0-5]\d\b", text))
