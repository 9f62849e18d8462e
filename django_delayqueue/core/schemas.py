"""Typed payloads: conversion between plain JSON values and dataclasses or Pydantic models.

Errors name the field and the type but never the value, because they end up in logs.
"""

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints
from uuid import UUID

from ..exceptions import InvalidPayload

_FROM_STRING: dict[type, Callable[[str], object]] = {
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    time: time.fromisoformat,
    Decimal: Decimal,
    UUID: UUID,
}
_SEQUENCES: dict[type, type] = {
    list: list,
    Sequence: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
}


def is_schema(hint: object) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or _is_pydantic(hint))


def _is_pydantic(hint: object) -> bool:
    return hasattr(hint, "model_validate_json")


def flatten(value: Any) -> Any:
    """Turn a typed value into plain JSON values."""
    if _is_pydantic(value):
        return value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {name: flatten(getattr(value, name)) for name in names}
    if isinstance(value, Enum):
        return flatten(value.value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Mapping):
        return {key: flatten(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [flatten(item) for item in value]
    return value


def build(hint: Any, value: Any, path: str = "payload") -> Any:
    """Turn plain JSON values into the type `hint`, or say where they do not fit."""
    origin, args = get_origin(hint) or hint, get_args(hint)
    if hint is Any or hint is object:
        return value
    if hasattr(hint, "__supertype__"):  # a NewType
        return build(hint.__supertype__, value, path)
    if origin is Union or origin is UnionType:
        return _build_first(args, value, path)
    if _is_pydantic(hint):
        return _build_model(hint, value, path)
    if dataclasses.is_dataclass(origin):
        return _build_dataclass(origin, _expect(dict, value, path), path)
    if origin in _SEQUENCES:
        return _build_sequence(origin, args, _expect(list, value, path), path)
    if origin is dict or origin is Mapping:
        item_hint = args[1] if args else Any
        items = _expect(dict, value, path).items()
        return {key: build(item_hint, item, f"{path}[...]") for key, item in items}
    if origin is Literal:
        if (type(value), value) not in [(type(choice), choice) for choice in args]:
            raise InvalidPayload(f"{path} must be one of {', '.join(map(repr, args))}.")
        return value
    if hint in _FROM_STRING:
        return _parse(hint, _FROM_STRING[hint], _expect(str, value, path), path)
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _parse(hint, hint, value, path)
    if hint is float and type(value) is int:
        return value
    if hint in (str, int, float, bool, NoneType):
        return _expect(hint, value, path)
    raise InvalidPayload(f"{path} is declared as {hint!r}, which has no JSON form.")


@cache
def _hints(schema: Any) -> dict[str, Any]:
    hints = get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema) if field.init}


def _expect(expected: type, value: Any, path: str) -> Any:
    if type(value) is not expected:
        raise InvalidPayload(f"{path} must be {expected.__name__}, not {type(value).__name__}.")
    return value


def _parse(hint: type, parse: Callable[[Any], object], value: object, path: str) -> Any:
    try:
        return parse(value)
    except (ValueError, ArithmeticError):
        raise InvalidPayload(f"{path} is not a valid {hint.__name__}.") from None


def _build_first(hints: Sequence[Any], value: Any, path: str) -> Any:
    """Build the first member of a union that fits."""
    if type(value) is dict and sum(map(dataclasses.is_dataclass, hints)) > 1:
        # A dataclass passes over unknown fields, so the first that fits might drop some.
        hints = sorted(hints, key=lambda hint: _count_unknown(hint, value))
    reasons = []
    for hint in hints:
        try:
            return build(hint, value, path)
        except InvalidPayload as error:
            reasons.append(str(error))
    raise InvalidPayload(" Or: ".join(reasons))


def _count_unknown(hint: Any, given: dict[str, Any]) -> int:
    known = _hints(cast("Any", hint)) if dataclasses.is_dataclass(hint) else given
    return len(given.keys() - known.keys())


def _build_sequence(origin: Any, args: Sequence[Any], items: list[Any], path: str) -> Any:
    fixed = origin is tuple and args and args[-1] is not ...
    hints = args if fixed else [args[0] if args else Any] * len(items)
    if len(hints) != len(items):
        raise InvalidPayload(f"{path} must have {len(hints)} items, not {len(items)}.")
    return _SEQUENCES[origin](
        build(hints[index], item, f"{path}[{index}]") for index, item in enumerate(items)
    )


def _build_dataclass(schema: Any, given: dict[str, Any], path: str) -> Any:
    # Unknown fields pass, so that a producer can gain a field before its consumers do.
    values = {
        name: build(hint, given[name], f"{path}.{name}")
        for name, hint in _hints(schema).items()
        if name in given
    }
    try:
        return schema(**values)
    except (TypeError, ValueError) as error:
        raise InvalidPayload(f"{path} is not a valid {schema.__name__}: {error}.") from None


def _build_model(model: Any, value: Any, path: str) -> Any:
    try:
        return model.model_validate_json(json.dumps(value))
    except ValueError as error:
        found = error.errors()  # type: ignore[attr-defined]  # Pydantic's ValidationError
        reasons = [f"{'.'.join([path, *map(str, each['loc'])])}: {each['msg']}" for each in found]
        raise InvalidPayload("; ".join(reasons) + ".") from None


# Checking that a payload reads back as it was offered
#
# `==` would not do: it tells a tuple from a list, never equates two zones in the hour that clocks
# repeat, and may ignore fields.

_PLAIN = frozenset({str, int, float, bool, type(None)})
_LISTS, _SETS = (list, tuple, deque), (set, frozenset)
_UNSET = object()


class _Differs(Exception):
    """A difference. Its path grows as it is passed up, so that equal payloads build none."""

    def __init__(self, how: str) -> None:
        self.path, self.how = "", how


def require_same(offered: object, read: object) -> None:
    """Raise InvalidPayload unless `read` has the classes and the fields of `offered`."""
    try:
        _compare(offered, read, is_json=isinstance(offered, Mapping))
    except _Differs as found:
        raise InvalidPayload(f"payload{found.path} {found.how}") from None


def _compare(offered: object, read: object, is_json: bool) -> None:
    """Raise `_Differs` if the two differ.

    With `is_json`, `offered` is part of a dict that stands for a schema. Its values are then meant
    to be converted, so only the typed objects among them are compared.
    """
    kind: type = type(offered)
    if kind in _PLAIN and (is_json or offered == read):
        return
    if (names := _field_names(kind)) is not None:
        _compare_fields(names, offered, read)
    elif isinstance(offered, Mapping) and _field_names(type(read)) is not None:  # type: ignore[arg-type]
        _compare_keys(offered, read, is_json)
    elif isinstance(offered, Mapping) and isinstance(read, Mapping):
        if not is_json and offered.keys() != read.keys():
            raise _Differs("would reach the handler with other keys.")
        for key, item in offered.items():
            if key in read:
                _compare_at("[...]", item, read[key], is_json)
    elif isinstance(offered, _LISTS + _SETS) and isinstance(read, _LISTS + _SETS):
        _compare_items(offered, read, is_json)
    elif not (is_json or _is_same_value(offered, read)):
        raise _other_value(offered, read)


def _compare_at(step: str, offered: object, read: object, is_json: bool) -> None:
    try:
        _compare(offered, read, is_json)
    except _Differs as found:
        found.path = step + found.path
        raise


def _compare_keys(offered: Mapping[str, object], read: object, is_json: bool) -> None:
    """Compare a dict with the object that it is read as."""
    kind: type = type(read)
    names = _names_by_key(kind)
    if not is_json and dataclasses.is_dataclass(kind) and offered.keys() - names.keys():
        raise _Differs(
            f"is a dict, but would reach the handler as {kind.__name__}, without some of its keys."
        )
    for key, name in names.items():
        if key in offered:
            _compare_at(f".{name}", offered[key], getattr(read, name, _UNSET), True)


def _compare_fields(names: Sequence[str], offered: Any, read: Any) -> None:
    generic = getattr(offered, "__pydantic_generic_metadata__", {}).get("origin")
    if type(read) not in (type(offered), generic):
        lost = [name for name in names if not hasattr(read, name)]
        without = f", without {', '.join(lost)}" if lost and is_schema(type(read)) else ""
        raise _Differs(
            f"is {type(offered).__name__}, but would reach the handler as "
            f"{type(read).__name__}{without}. Declare that very class. In a union, give classes "
            "with the same fields a Literal field that tells them apart."
        )
    for name in names:
        value, got = getattr(offered, name, _UNSET), getattr(read, name, _UNSET)
        if value is not _UNSET and not (type(value) in _PLAIN and value == got):
            try:
                _compare_at(f".{name}", value, got, False)
            except _Differs:
                if (default := _validated_default(offered, name)) is _UNSET:
                    raise
                _compare_at(f".{name}", default, got, False)
    if extra := getattr(offered, "__pydantic_extra__", None):
        _compare(extra, read.__pydantic_extra__, False)


def _validated_default(model: Any, name: str) -> Any:
    """What a field that was left at its default stands for, such as a Decimal for "0.00".

    Pydantic does not validate defaults, but the handler's copy is validated like any other value.
    """
    if not hasattr(model, "model_fields_set") or name in model.model_fields_set:
        return _UNSET
    copy = model.model_copy()
    try:
        model.__pydantic_validator__.validate_assignment(copy, name, getattr(model, name))
    except ValueError:
        return _UNSET
    return getattr(copy, name)


def _compare_items(offered: Any, read: Any, is_json: bool) -> None:
    if len(offered) != len(read):
        if is_json:
            return
        raise _Differs(f"has {len(offered)} items, but would reach the handler with {len(read)}.")
    if isinstance(read, _SETS):
        if is_json or offered == read:
            return
        offered, read = (sorted(each, key=_as_text) for each in (offered, read))
    for index, (item, got) in enumerate(zip(offered, read, strict=True)):
        if not (type(item) in _PLAIN and item == got):
            _compare_at(f"[{index}]", item, got, is_json)


def _as_text(value: object) -> str:
    return repr(flatten(value))


def _is_same_value(offered: object, read: object) -> bool:
    if isinstance(offered, datetime) and isinstance(read, datetime):
        ours, theirs = offered.utcoffset(), read.utcoffset()
        if ours is not None and theirs is not None:
            return offered.replace(tzinfo=None) - read.replace(tzinfo=None) == ours - theirs
    if isinstance(offered, time) and offered.tzinfo and offered.utcoffset() is None:
        return False  # a zone has no offset without a date, so it is not written
    if isinstance(offered, Decimal) and offered.is_nan():
        return isinstance(read, Decimal) and read.is_nan()
    is_same_class = type(offered) is type(read)
    equality: object = type(offered).__eq__
    if is_same_class and equality is object.__eq__ and not isinstance(offered, Enum):
        return True  # its instances never equal one another
    try:
        return bool(offered == read)
    except (TypeError, ValueError):  # or one with no truth value, as an array's
        return is_same_class


def _other_value(offered: object, read: object) -> _Differs:
    if hasattr(offered, "get_secret_value"):
        return _Differs("is a secret, which is stored as asterisks. Offer a reference to it.")
    if type(offered) is not type(read) and read is not None:
        return _Differs(
            f"is {type(offered).__name__}, but would reach the handler as {type(read).__name__}. "
            "Declare it as the type that it has."
        )
    return _Differs(
        "would reach the handler with another value. It may be left out (exclude=True, "
        "init=False), be written under an alias that is not read, or be changed as it is read."
    )


@cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    """A schema's fields that are stored or compared, or None if the class is no schema."""
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind) if each.init or each.compare)
    return tuple(kind.model_fields) if is_schema(kind) else None  # type: ignore[attr-defined]


@cache
def _names_by_key(schema: type) -> dict[str, str]:
    """The name of each field, by the key that it is read from."""
    fields = getattr(schema, "model_fields", {})
    keys = {name: name for name in _field_names(schema) or ()}
    return keys | {
        field.validation_alias: name
        for name, field in fields.items()
        if isinstance(field.validation_alias, str)
    }
