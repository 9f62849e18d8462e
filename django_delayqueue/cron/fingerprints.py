"""A hash of a configuration that is the same in every process that runs the same code."""

import hashlib
import inspect
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from django.conf import settings

from ..core import strict_json
from ..exceptions import InvalidArgument, InvalidPayload

_CONSTANT = (str, bytes, int, float, type(None), date, time, timedelta, Decimal, Enum, UUID)
_CONTAINERS = (tuple, list, dict, set, frozenset)
_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ["stdlib", "purelib", "platlib"]))


def fingerprint(*parts: object) -> str:
    """Hash plain values and functions. What it returns is in stored keys, so it must not change."""
    strict_json.refuse_huge(parts, "schedule's payload or config")
    try:
        text = _text(parts)
    except RecursionError:
        raise InvalidArgument("config is nested too deep, or holds itself.") from None
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _text(value: object) -> str:
    if isinstance(value, (*_CONSTANT, PurePath, tzinfo)):
        return repr(value)
    if isinstance(value, Mapping):
        return _text(set(map(_text, value.items())))
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_text, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    if callable(value):
        return _text(list(_function_parts(value, set())))
    if is_dataclass(value):
        return _text({field.name: getattr(value, field.name) for field in fields(value)})
    raise InvalidArgument(f"config must be made of plain values, not {type(value).__name__}.")


def _function_parts(function: Any, seen: set[CodeType]) -> Iterator[object]:
    """Its code, and the constants, settings and functions of the project that it names."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        yield function.func
        yield _constants([*function.args, *function.keywords.items()])
    elif isinstance(function, MethodType):
        yield function.__func__
    elif isinstance(function, FunctionType):
        seen.add(function.__code__)
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                closure.append(cell.cell_contents)
        yield from _code_parts(function.__code__, function.__globals__, seen)
        yield _constants([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()])
        yield from (_constants([value]) for value in closure)
        yield from _reached(closure, function.__code__, seen)
    else:
        yield getattr(function, "__qualname__", type(function).__qualname__)
        if isinstance(call := inspect.getattr_static(function, "__call__", None), FunctionType):
            yield call


def _code_parts(
    code: CodeType, scope: Mapping[str, object], seen: set[CodeType]
) -> Iterator[object]:
    named = [scope.get(name) for name in code.co_names]
    yield code.co_code, code.co_names, _constants(named)
    for owner in filter(inspect.isclass, named):
        yield _constants([inspect.getattr_static(owner, name, None) for name in code.co_names])
    yield _constants(list(code.co_consts))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_parts(inner, scope, seen)
    yield from _reached(named, code, seen)


def _reached(values: list[Any], code: CodeType, seen: set[CodeType]) -> Iterator[object]:
    """The parts of the settings, and of the project's modules and functions, that `code` uses."""
    functions = list(values)
    for value in values:
        if value is settings:
            yield _constants([getattr(settings, n, None) for n in code.co_names if n.isupper()])
        elif isinstance(value, ModuleType) and _is_own(getattr(value, "__file__", None)):
            members = [vars(value).get(name) for name in code.co_names]
            yield _constants(members)
            functions += members
    for function in (inspect.unwrap(each) for each in functions if type(each) is FunctionType):
        called = getattr(function, "__code__", None)
        if called and called not in seen and _is_own(called.co_filename):
            yield from _function_parts(function, seen)


def _is_own(path: str | None) -> bool:
    """Whether a file is the project's, and not Python's or an installed package's."""
    return path is not None and not path.startswith(_LIBRARIES)


def _constants(values: list[object]) -> list[object]:
    """Those of the values that are plain data, and so are the same in every process."""
    found = []
    for value in values:
        with suppress(InvalidPayload):  # too large to look through
            if isinstance(value, _CONTAINERS):
                strict_json.refuse_huge(value, "value")
            if _is_constant(value):
                found.append(value)
    return found


def _is_constant(value: object, within: tuple[int, ...] = ()) -> bool:
    if isinstance(value, _CONTAINERS):
        items = value.items() if isinstance(value, dict) else value
        inside = (*within, id(value))
        return id(value) not in within and all(_is_constant(item, inside) for item in items)
    return isinstance(value, _CONSTANT)
