"""A hash of a configuration that is the same in every process that runs the same code."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any
from uuid import UUID

from ..core import repeats
from ..exceptions import InvalidArgument
from .generated import CronMessage

_CONSTANT = (str, bytes, int, float, type(None), date, time, timedelta, Decimal, Enum, UUID)


def fingerprint(*parts: Any) -> str:
    repeats.refuse_huge(parts, "schedule's payload or config")
    return hashlib.sha256(_text(parts).encode(errors="backslashreplace")).hexdigest()[:12]


def _text(value: Any) -> str:
    if isinstance(value, (*_CONSTANT, PurePath, tzinfo)):
        return repr(value)
    if isinstance(value, Mapping):
        return _text(set(map(_text, value.items())))
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_text, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    if callable(value):
        return _text(list(_function_parts(value)))
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, CronMessage) and value.group is None:
            del parts["group"]  # stored hashes were made before it had that field
        return _text(parts)
    raise InvalidArgument(f"config must be made of plain values, not {type(value).__name__}.")


def _function_parts(function: Any) -> Iterator[Any]:
    """Its code, and the constants that it takes from around it. Not the functions it calls."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        yield function.func
        yield _constants([*function.args, *function.keywords.items()])
    elif isinstance(function, MethodType):
        yield function.__func__
    elif isinstance(function, FunctionType):
        yield from _code_parts(function.__code__, function.__globals__)
        yield _constants([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()])
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield _constants([cell.cell_contents])
    else:
        yield getattr(function, "__qualname__", type(function).__qualname__)
        if isinstance(call := inspect.getattr_static(function, "__call__", None), FunctionType):
            yield call


def _code_parts(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    named = [scope.get(name) for name in code.co_names]
    yield code.co_code, code.co_names, _constants(named)
    for owner in filter(inspect.isclass, named):
        yield _constants([inspect.getattr_static(owner, name, None) for name in code.co_names])
    yield _constants(list(code.co_consts))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_parts(inner, scope)


def _constants(values: list[Any]) -> list[Any]:
    return list(filter(_is_constant, values))


def _is_constant(value: Any, within: tuple[int, ...] = ()) -> bool:
    if isinstance(value, tuple | list | dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        inside = (*within, id(value))
        return id(value) not in within and all(_is_constant(item, inside) for item in items)
    return isinstance(value, _CONSTANT)
