"""JSON that reads back as it was written, and that every database can parse."""

import dataclasses
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from ..exceptions import InvalidPayload
from . import conf

MAX_DEPTH = 100
MAX_SEARCHABLE_DEPTH = 31  # MariaDB's parser goes no deeper

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_encode_sorted = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode
# How json writes a key that was a number, a boolean or None. Only a match is worth a walk.
_maybe_coerced_key = re.compile(r'[{,]"(?:-?\d[\d.e+-]*|true|false|null)":').search
_maybe_beyond_a_double = re.compile(rb"[:,\[]-?\d{300}|^-?\d{300}").search
_string = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_all_but_brackets = bytes(set(range(256)) - set(b"[]{}"))


def dumps(value: object, what: str = "payload") -> bytes:
    """Write a value, or raise InvalidPayload. `what` names it in the error."""
    refuse_huge(value, what)
    data = _write(value, what)
    if len(data) > MAX_DEPTH and _deeper_than(data, MAX_DEPTH):
        raise _too_deep(what)
    return data


def dumps_each(values: Sequence[object], what: str = "payload") -> list[bytes]:
    """Write many values at once, since setting json's encoder up costs more than a small one.

    The values must have been read from data, so that none holds one part many times over.
    """
    seam = secrets.token_hex(8)
    joined: list[object] = [seam] * (2 * len(values) + 1)
    joined[1::2] = values
    parts = (b"," + _write(joined, what)[1:-1] + b",").split(f',"{seam}",'.encode())[1:-1]
    if any(_deeper_than(data, MAX_DEPTH) for data in parts if len(data) > MAX_DEPTH):
        raise _too_deep(what)
    return parts


def column_text(value: object, what: str, max_bytes: int) -> str:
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


def sorted_text(value: object) -> str:
    """Write a value that is known to be JSON, the same way in whatever order its keys came."""
    return _encode_sorted(value).encode(errors="backslashreplace").decode()


def is_searchable(data: bytes) -> bool:
    """Whether a database can parse this. One row that it cannot would break every search."""
    if len(data) <= 2 * MAX_SEARCHABLE_DEPTH:
        return True
    if len(data) >= 300 and _maybe_beyond_a_double(data):
        return False
    return not _deeper_than(data, MAX_SEARCHABLE_DEPTH)


def _write(value: object, what: str) -> bytes:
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


def _deeper_than(data: bytes, limit: int) -> bool:
    if len(data) <= 2 * limit or data.count(b"[") + data.count(b"{") <= limit:
        return False
    depth = 0
    for bracket in _string.sub(b"", data).translate(None, _all_but_brackets):
        depth += 1 if bracket in b"[{" else -1
        if depth > limit:
            return True
    return False


def _require_string_keys(value: object, what: str) -> None:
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


# Values that are small in memory and huge as JSON, because they hold one part many times over

_SCALARS = frozenset({int, float, bool, type(None)})
_FEW_PARTS, _SHORT_TEXT = 20_000, 1000


def refuse_huge(value: object, what: str) -> None:
    """Raise if the repeats alone are too large. The rest costs no more than its size in memory."""
    # Most values are plain and small, and it costs far less to see that than to measure them.
    parts: list[Any] = [value]
    for part in parts:
        kind = type(part)
        if kind in _SCALARS or (kind is str and len(part) < _SHORT_TEXT):
            continue
        if kind is dict:
            parts += part.values()
        elif kind is list or kind is tuple:
            parts += part
        else:
            break
        if len(parts) > _FEW_PARTS:
            break
    else:
        return
    try:
        _Measure(what).size(value)
    except RecursionError:
        raise InvalidPayload(f"The {what} is nested too deep.") from None


class _Measure:
    """Adds up the size of a value, and raises once its repeated parts are too large."""

    def __init__(self, what: str) -> None:
        self.what = what
        # Headers and a table's own columns are not bound by a limit that was lowered for payloads.
        self.limit = max(conf.options().MAX_PAYLOAD_BYTES, conf.Options.MAX_PAYLOAD_BYTES)
        self.repeated = 0
        # By id. Each value is kept too, or its id could pass to another.
        self.seen: dict[int, tuple[int, object]] = {}

    def size(self, value: object) -> int:
        """The fewest bytes that its JSON can have."""
        if id(value) in self.seen:
            size, _ = self.seen[id(value)]
            self.repeated += size
            if self.repeated > self.limit:
                raise InvalidPayload(
                    f"The {self.what} is too large: the parts that it repeats "
                    f"come to over {self.limit} bytes."
                )
            return size
        self.seen[id(value)] = 0, value  # a value that holds itself is for the encoder to refuse
        size = len(value) if isinstance(value, str | bytes) else 0
        for part in _parts(value):
            size += 2
            if type(part) is str and len(part) < _SHORT_TEXT:
                size += len(part)
            elif type(part) not in _SCALARS:
                size += self.size(part)
        self.seen[id(value)] = size, value
        return size


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, str | bytes):
        return ()
    if isinstance(value, dict | Mapping):
        return (*value, *value.values())
    if isinstance(value, list | Sequence | Set):
        return value
    if isinstance(value, type):
        return ()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    if hasattr(value, "model_validate_json"):  # a Pydantic model
        left_out = {name for name, field in type(value).model_fields.items() if field.exclude}
        given = {**vars(value), **(value.model_extra or {})}
        return [part for name, part in given.items() if name not in left_out]
    return ()
