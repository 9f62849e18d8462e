"""Making the values that JSON has, from Arrow's arrays and from text."""

import json
from base64 import b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from itertools import repeat
from typing import Any

import pyarrow as pa
from pyarrow import types

from ..exceptions import InvalidPayload

Convert = Callable[[Any], Any]


def plain(array: pa.Array, *, naive_is_utc: bool = False) -> list[Any]:
    """Convert an array to values that JSON has. Times become ISO text, and bytes base64."""
    if types.is_struct(array.type) and array.type.num_fields:
        _refuse_variant(array.type)
        # A column at a time is several times faster than a row at a time.
        names = array.type.names
        fields = [plain(field, naive_is_utc=naive_is_utc) for field in array.flatten()]
        rows = list(map(dict, map(zip, repeat(names), zip(*fields, strict=True))))
        if not array.null_count:
            return rows
        valid = array.is_valid().to_pylist()
        return [row if is_valid else None for row, is_valid in zip(rows, valid, strict=True)]
    if types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("us", array.type.tz), safe=False)
    values: list[Any] = (array := widened(array)).to_pylist()
    convert = _converter(array.type, naive_is_utc)
    return values if convert is None else [_apply(convert, value) for value in values]


def widened(array: pa.Array) -> pa.Array:
    """Make a `float` the double with the same digits, so that 19.99 is not 19.989999771118164."""
    return array.cast(pa.string()).cast(pa.float64()) if types.is_float32(array.type) else array


def parse_json(text: str, what: str) -> Any:
    """Parse JSON, or raise a ValueError whose message starts with `what`."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{what} is nested too deep.") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise ValueError(
            f"{what} is not JSON: {error.msg} at {line}character {error.colno}."
        ) from None


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def _apply(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _converter(kind: pa.DataType, naive_is_utc: bool) -> Convert | None:
    """Return the function that converts one value of this type, or None if it needs none."""
    if types.is_struct(kind):
        _refuse_variant(kind)
        fields = {field.name: _converter(field.type, naive_is_utc) for field in kind}
        return lambda row: {name: _apply(fields[name], value) for name, value in row.items()}
    if types.is_map(kind):
        key, item = (_converter(part, naive_is_utc) for part in (kind.key_type, kind.item_type))
        return lambda pairs: {_key(_apply(key, k)): _apply(item, v) for k, v in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _converter(kind.value_type, naive_is_utc)
        return item and (lambda items: [_apply(item, value) for value in items])
    if types.is_timestamp(kind):
        return lambda moment: _timestamp(moment, naive_is_utc)
    if types.is_date(kind) or types.is_time(kind):
        return lambda value: value.isoformat()
    if types.is_duration(kind):
        return lambda value: value.total_seconds()
    if types.is_float32(kind):
        return lambda value: widened(pa.array([value], kind))[0].as_py()
    if types.is_decimal(kind):
        return _decimal
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return lambda data: b64encode(data).decode()
    return None


def _refuse_variant(struct: pa.StructType) -> None:
    """Refuse a VARIANT, which arrives in Spark's own encoding that no consumer can read."""
    if {"metadata", "value"} <= {field.name for field in struct if types.is_binary(field.type)}:
        raise InvalidPayload("A VARIANT cannot be part of a payload. Convert it with to_json().")


def _key(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _timestamp(moment: datetime, naive_is_utc: bool) -> str:
    if moment.tzinfo:
        return moment.astimezone(UTC).isoformat()
    return moment.replace(tzinfo=UTC if naive_is_utc else None).isoformat()


def _decimal(number: Decimal) -> int | str:
    """Make a decimal text, as Django does, because a float would change some."""
    return int(number) if number.as_tuple().exponent == 0 else f"{number:f}"
