"""From a row's values to an offer."""

import re
from collections.abc import Iterable
from typing import Any

from ... import serializers
from ...core.registry import Declaration
from ...offers import Offer
from . import times
from .layout import TIME_COLUMNS, Layout, plain_name


def default_columns(layout: Layout, names: Iterable[str]) -> tuple[str | None, str | None]:
    """The columns of the time and of the whole payload, going by the names in the first rows."""
    plain = [plain_name(name) for name in names]
    at = layout.at or next((name for name in TIME_COLUMNS if name in plain), None)
    taken = {plain_name(name) for name in (layout.key, at, layout.priority, layout.group) if name}
    is_alone = [name for name in plain if name not in taken] == ["payload"]
    return at, layout.payload or ("payload" if is_alone else None)


def to_offer(values: dict[str, Any], layout: Layout, queue: Declaration) -> Offer[Any]:
    """Raises ValueError for a bad row."""
    names = {plain_name(name): name for name in values}

    def take(column: str, flag: str) -> Any:
        if (name := names.get(plain_name(column))) is None:
            raise ValueError(f"There is no column {column!r}. Name the right one with {flag}.")
        return values[name]

    offer: Offer[Any] = Offer(None, key=_name(take(layout.key, "--key"), "key"))
    if layout.at:
        offer.at = _time(take(layout.at, "--at"), layout)
    elif late := [name for name in TIME_COLUMNS if name in names]:
        raise ValueError(f"It has a time, and the first rows have none. Pass --at {late[0]}.")
    if layout.priority:
        offer.priority = _priority(take(layout.priority, "--priority"))
    if layout.group and (group := take(layout.group, "--group")) not in (None, ""):
        offer.group = _name(group, "group")
    if layout.payload:
        offer.payload = _whole_payload(take(layout.payload, "--payload"), queue)
    else:
        named = layout.key, layout.at, layout.priority, layout.group
        taken = {plain_name(name) for name in named if name}
        offer.payload = {name: values[name] for name in values if plain_name(name) not in taken}
    return offer


def _name(value: Any, what: str) -> str:
    if value is None:
        raise ValueError(f"The {what} is empty.")
    if type(value) not in (str, int):
        raise ValueError(f"The {what} {value!r:.60} is neither text nor a whole number.")
    if isinstance(value, str) and re.fullmatch(r"\d[.,]\d+E\+\d\d", value):
        raise ValueError(
            f"The {what} {value} was rounded by a spreadsheet. Save the {what}s as text."
        )
    return str(value)


def _time(value: Any, layout: Layout) -> Any:
    if value is None or value == "":
        raise ValueError("The time is empty.")
    if len(text := str(value)) > 100:
        raise ValueError(f"The time {text!r:.60} is too long to be one.")
    return times.parse(text, layout.tz, layout.date_order)


def _priority(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[+-]?\d{1,9}", value):
        return int(value)
    return 0 if value is None else value


def _whole_payload(value: Any, queue: Declaration) -> Any:
    if value is None:
        raise ValueError("The payload is empty.")
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return serializers.decode(queue.spec.serializer, data)
    return value
