"""Comparing JSON by its value, however it was spelled.

SQLite and MariaDB keep JSON as text, and Django's lookups compare that text.
"""

import json
import re
import sys
from collections.abc import Sequence
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from .columns import Sql

Path = Sequence[str | int]

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_parse = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal).decode


class JsonValues:
    """SQL for JSON on PostgreSQL. A method returns None where Django's own SQL is right."""

    is_text = False
    has_key: str | None = None
    """A template to replace Django's in the `has_key` lookups."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection

    def searchable(self, document: str) -> str:
        """The document, in a form in which Django's paths find their keys."""
        return document

    def extract(self, document: Sql, path: Path) -> Sql | None:
        """The value at `path`."""
        return None

    def equals(self, document: Sql, path: Path, text: str) -> Sql | None:
        return self.among(document, path, [text])

    def among(self, document: Sql, path: Path, texts: Sequence[str]) -> Sql | None:
        """Whether the value at `path` is one of these. NULL if there is no value there."""
        return None

    def spellings(self, text: str) -> list[str]:
        """What to look for with JSON_CONTAINS."""
        return [text]

    def same(self, one: str, other: str) -> str | None:
        """Whether two JSON columns whose texts differ hold the same value."""
        return None


class _MySQL(JsonValues):
    def equals(self, document: Sql, path: Path, text: str) -> None:
        return None

    def among(self, document: Sql, path: Path, texts: Sequence[str]) -> Sql:
        # IN would compare them as strings.
        value, listed = _call("JSON_EXTRACT", document, path), f"[{','.join(texts)}]"
        return _fill("({} MEMBER OF (CAST({} AS JSON)))", value, _given([listed]))


class _MariaDB(JsonValues):
    is_text = True
    has_key = "JSON_EXISTS(%s, %s)"

    def extract(self, document: Sql, path: Path) -> Sql:
        # JSON_EXTRACT misses a key that is escaped otherwise than in the path. JSON_QUERY finds it,
        # but returns no scalars, so JSON_ARRAY_APPEND first wraps one in an array.
        wrapped = _fill("JSON_ARRAY_APPEND({}, {}, 0)", document, _path(path))
        return _fill(
            "COALESCE({}, {}, JSON_EXTRACT({}, '$[0]'))",
            _call("JSON_EXTRACT", document, path),
            _call("JSON_QUERY", document, path),
            _call("JSON_QUERY", wrapped, path),
        )

    def among(self, document: Sql, path: Path, texts: Sequence[str]) -> Sql:
        matches = self._matches(document, path, [json.loads(text) for text in texts])
        exists = _call("JSON_EXISTS", document, path)
        return _fill("(CASE WHEN {} THEN {} IS TRUE END)", exists, matches)

    def _matches(self, document: Sql, path: Path, values: Sequence[Any]) -> Sql:
        # Part by part, because even JSON_EQUALS tells "é" from its escaped form.
        found = self.extract(document, path)
        tests = [self._has_parts(document, path, v) for v in values if isinstance(v, dict | list)]
        if words := [json.dumps(v) for v in values if v is None or isinstance(v, bool)]:
            tests.append(_fill("{} IN ({})", found, _given(words)))
        if strings := [v for v in values if isinstance(v, str)]:
            test = (
                "JSON_TYPE({0}) = 'STRING' AND JSON_UNQUOTE({0}) COLLATE utf8mb4_nopad_bin IN ({1})"
            )
            tests.append(_fill(test, found, _given(strings)))
        numbers = [v for v in values if type(v) in (int, float) and abs(v) <= sys.float_info.max]
        if numbers:
            test = "CASE WHEN JSON_TYPE({}) IN ('INTEGER', 'DOUBLE') THEN {} END"
            tests.append(_fill(test, found, self._is_number(found, numbers)))
        return _joined("OR", tests or [("FALSE", [])])

    def _has_parts(self, document: Sql, path: Path, value: dict[str, object] | list[object]) -> Sql:
        kind, parts = (
            ("OBJECT", value.items()) if isinstance(value, dict) else ("ARRAY", enumerate(value))
        )
        test = f"JSON_TYPE({{0}}) = '{kind}' AND JSON_LENGTH({{0}}) = {len(value)}"
        tests = [self._matches(document, [*path, key], [part]) for key, part in parts]
        return _joined("AND", [_fill(test, _call("JSON_QUERY", document, path)), *tests])

    def _is_number(self, found: Sql, numbers: Sequence[float]) -> Sql:
        # A double cannot tell long ids apart, and a cast to DECIMAL fails on what it cannot hold.
        test = (
            f"CASE WHEN ABS(CAST({{0}} AS DOUBLE)) BETWEEN {2**53} AND 1e64 "
            "THEN CAST({0} AS DECIMAL(65)) IN ({1}) ELSE CAST({0} AS DOUBLE) IN ({2}) END"
        )
        long = [int(Decimal(repr(number))) for number in numbers if 2**53 <= abs(number) <= 1e64]
        return _fill(test, found, _given(long or [0]), _given(list(map(float, numbers))))

    def spellings(self, text: str) -> list[str]:
        return sorted({text, json.dumps(json.loads(text), ensure_ascii=False)})

    def same(self, one: str, other: str) -> str | None:
        if self.connection.mysql_version < (10, 7):  # type: ignore[attr-defined]
            return None
        # Without the comparison, its NULL counts as true in a condition.
        return f"JSON_EQUALS({one}, {other}) = 1"


class _SQLite(JsonValues):
    is_text = True

    def searchable(self, document: str) -> str:
        return f"delayqueue_json_escaped({document})"

    def among(self, document: Sql, path: Path, texts: Sequence[str]) -> Sql:
        query = _given([_canonical(_parse(text)) for text in texts])
        test = "delayqueue_json_value({}, {}) IN ({})"
        return _fill(test, document, _given([json.dumps(path)]), query)

    def same(self, one: str, other: str) -> str:
        return f"delayqueue_json_value({one}, '[]') IS delayqueue_json_value({other}, '[]')"


def of(connection: BaseDatabaseWrapper) -> JsonValues:
    if connection.vendor == "mysql":
        is_mariadb = connection.mysql_is_mariadb  # type: ignore[attr-defined]
        return _MariaDB(connection) if is_mariadb else _MySQL(connection)
    return _SQLite(connection) if connection.vendor == "sqlite" else JsonValues(connection)


# Pieces of SQL


def _fill(template: str, *pieces: Sql) -> Sql:
    """Like `format`, with each piece's parameters wherever the piece comes."""
    slots = re.findall(r"\{(\d?)\}", template)
    used = [pieces[int(slot or index)] for index, slot in enumerate(slots)]
    return template.format(*[sql for sql, _ in pieces]), [p for _, params in used for p in params]


def _joined(operator: str, tests: Sequence[Sql]) -> Sql:
    return _fill(f"({f' {operator} '.join(['({})'] * len(tests))})", *tests)


def _given(values: Sequence[object]) -> Sql:
    return ", ".join(["%s"] * len(values)), list(values)


def _path(path: Path) -> Sql:
    steps = [f"[{step}]" if isinstance(step, int) else f".{json.dumps(step)}" for step in path]
    return _given([f"${''.join(steps)}"])


def _call(function: str, document: Sql, path: Path) -> Sql:
    return _fill(function + "({}, {})", document, _path(path))


# SQLite's functions


@receiver(connection_created)
def _add_functions(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
    if connection.vendor == "sqlite":
        add = connection.connection.create_function
        add("delayqueue_json_escaped", 1, _escaped, deterministic=True)
        add("delayqueue_json_value", 2, _value_at, deterministic=True)


def _escaped(text: str) -> str:
    """Escape a document's strings as in Django's paths, which older SQLites compare as text."""
    if text.isascii() and "\\" not in text:
        return text
    return _STRING.sub(lambda string: json.dumps(json.loads(string[0])), text)


def _value_at(text: str | None, path: str) -> str | None:
    if text is None:
        return None
    value = _parse(text)
    for step in json.loads(path):
        if not isinstance(value, list if isinstance(step, int) else dict):
            return None
        try:
            value = value[step]
        except LookupError:
            return None
    return _canonical(value)


def _canonical(value: object) -> str:
    """The same text for all values that are equal."""
    if isinstance(value, dict):
        return "{" + ",".join([f"{key!a}:{_canonical(value[key])}" for key in sorted(value)]) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, Decimal):
        return str(value.normalize(_UNROUNDED)) if value else "0"
    return ascii(value)
