"""JSON that reads back as it was written, and that every database can parse."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from ..exceptions import InvalidPayload
from . import repeats

MAX_DEPTH = 100
MAX_SEARCHABLE_DEPTH = 31  # MariaDB's parser goes no deeper

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_encode_sorted = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode
# How json writes a key that was a number, a boolean or None. Only a match is worth a walk.
_maybe_coerced_key = re.compile(r'[{,]"(?:-?\d[\d.e+-]*|true|false|null)":').search
_maybe_beyond_a_double = re.compile(rb"[:,\[]-?\d{300}|^-?\d{300}").search
_string = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_all_but_brackets = bytes(set(range(256)) - set(b"[]{}"))


def dumps(value: Any, what: str = "payload") -> bytes:
    repeats.refuse_huge(value, what)
    data = _write(value, what)
    if len(data) > MAX_DEPTH and _deeper_than(data, MAX_DEPTH):
        raise _too_deep(what)
    return data


def dumps_each(values: Sequence[Any], what: str = "payload") -> list[bytes]:
    """What `dumps` gives for each. Setting json's encoder up costs more than a small value does."""
    for value in values:
        repeats.refuse_huge(value, what)
    seam = secrets.token_hex(8)
    joined: list[Any] = [seam] * (2 * len(values) + 1)
    joined[1::2] = values
    parts = (b"," + _write(joined, what)[1:-1] + b",").split(f',"{seam}",'.encode())[1:-1]
    if any(_deeper_than(data, MAX_DEPTH) for data in parts if len(data) > MAX_DEPTH):
        raise _too_deep(what)
    return parts


def _write(value: Any, what: str) -> bytes:
    try:
        written = _encode(value)
        data = written.encode()
    except RecursionError:
        raise _too_deep(what) from None
    except UnicodeEncodeError:
        raise InvalidPayload(f"The {what} contains a lone surrogate.") from None
    except (TypeError, ValueError) as error:
        raise InvalidPayload(f"The {what} is not serializable as JSON: {error}.") from None
    if _maybe_coerced_key(written):
        _require_string_keys(value, what)
    return data


def _too_deep(what: str) -> InvalidPayload:
    return InvalidPayload(f"The {what} is nested too deep: the limit is {MAX_DEPTH} levels.")


def column_text(value: Any, what: str, max_bytes: int) -> str:
    """Write a value for a native JSON column, which takes less than a payload may hold."""
    data = dumps(value, what)
    if len(data) > max_bytes:
        raise InvalidPayload(
            f"The {what} is too large: {len(data)} bytes, and the limit is {max_bytes}."
        )
    if b"\\u0000" in data.replace(b"\\\\", b""):
        raise InvalidPayload(f"The {what} contains a NUL character.")
    if not is_searchable(data):
        raise InvalidPayload(
            f"The {what} is nested over {MAX_SEARCHABLE_DEPTH} levels deep or holds a huge number."
        )
    return data.decode()


def sorted_text(value: Any) -> str:
    """One spelling for a value that is known to be JSON, in whatever order its keys came."""
    return _encode_sorted(value).encode(errors="backslashreplace").decode()


def is_searchable(data: bytes) -> bool:
    """Whether a database can parse this. One row that it cannot would break every search."""
    if len(data) <= 2 * MAX_SEARCHABLE_DEPTH:
        return True
    if len(data) >= 300 and _maybe_beyond_a_double(data):
        return False
    return not _deeper_than(data, MAX_SEARCHABLE_DEPTH)


def _deeper_than(data: bytes, limit: int) -> bool:
    if len(data) <= 2 * limit or data.count(b"[") + data.count(b"{") <= limit:
        return False
    depth = 0
    for bracket in _string.sub(b"", data).translate(None, _all_but_brackets):
        depth += 1 if bracket in b"[{" else -1
        if depth > limit:
            return True
    return False


def _require_string_keys(value: Any, what: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidPayload(
                    f"The {what} has a dict key of type {type(key).__name__}, "
                    "and JSON keys must be strings."
                )
            _require_string_keys(item, what)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_string_keys(item, what)
