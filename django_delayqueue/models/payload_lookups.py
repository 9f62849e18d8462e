"""`payload__json`: the lookups of a JSONField, comparing JSON by value on every database."""

import copy
import json
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import NotSupportedError, models
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import lookups
from django.db.models.fields import json as standard
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.where import OR, XOR, WhereNode

from .. import _compat, db
from ..core import registry
from ..db import app_models, json_values
from ..db.base.sql import Blank
from ..db.columns import Sql
from ..db.json_values import Path
from ..db.store import Store, unsearchable

Compiled = tuple[str, tuple[Any, ...]]


def _located(value: Any, compiler: SQLCompiler, connection: Connection) -> tuple[Sql, Path]:
    """The SQL of the JSON document that an expression refers to, and the path within it."""
    if isinstance(value, standard.KeyTransform):
        sql, params, keys = value.preprocess_lhs(compiler, connection)
    else:
        (sql, params), keys = compiler.compile(value), []
    return (sql, list(params)), [_step(key) for key in keys]


def _step(key: str) -> str | int:
    try:
        return int(key)
    except ValueError:
        return key


def _text(value: object) -> str | None:
    """The JSON of a constant, or None for an expression that only the database can work out."""
    if isinstance(value, models.Value):
        return json.dumps(value.value) if _compat.is_json_value(value) else None
    return None if hasattr(value, "resolve_expression") else json.dumps(value)


class _ByValue:
    """Replaces Django's comparison of texts with the vendor's comparison of values."""

    lhs: Any
    rhs: Any

    def as_sql(self, compiler: SQLCompiler, connection: Connection) -> Any:
        vendor = json_values.of(connection)
        if compared := self._compare(vendor, *_located(self.lhs, compiler, connection)):
            return compared[0], tuple(compared[1])
        if vendor.is_text and isinstance(self.lhs, PayloadAsJSON) and self._has_expressions():
            raise NotSupportedError(
                f"{connection.display_name} cannot compare a whole payload with an expression. "
                "Compare it with a value, or compare one of its fields."
            )
        return super().as_sql(compiler, connection)  # type: ignore[misc]

    def _compare(self, vendor: json_values.JsonValues, document: Sql, path: Path) -> Sql | None:
        text = _text(self.rhs)
        return None if text is None else vendor.equals(document, path, text)

    def _has_expressions(self) -> bool:
        return True


class _AmongValues(_ByValue):
    def _compare(self, vendor: json_values.JsonValues, document: Sql, path: Path) -> Sql | None:
        texts = [text for text in self._texts() if text is not None]
        return None if self._has_expressions() or not texts else vendor.among(document, path, texts)

    def _has_expressions(self) -> bool:
        return None in self._texts()

    def _texts(self) -> list[str | None]:
        values = self.rhs
        if isinstance(values, models.expressions.ExpressionList):
            values = values.get_source_expressions()
        if hasattr(values, "resolve_expression"):
            return [None]
        return [_text(value) for value in values if value is not None]  # as Django drops None


class Exact(_ByValue, standard.JSONExact): ...


class In(_AmongValues, lookups.In): ...


class KeyExact(_ByValue, standard.KeyTransformExact): ...


class KeyIn(_AmongValues, standard.KeyTransformIn): ...


class _HasKeys:
    def as_mysql(self: Any, compiler: SQLCompiler, connection: Connection) -> Any:
        if template := json_values.of(connection).has_key:
            return self.as_sql(compiler, connection, template=template)
        return super().as_mysql(compiler, connection)  # type: ignore[misc]


class HasKey(_HasKeys, standard.HasKey): ...


class HasKeys(_HasKeys, standard.HasKeys): ...


class HasAnyKeys(_HasKeys, standard.HasAnyKeys): ...


class _Containment:
    """Tries each spelling of the value, where JSON_CONTAINS tells them apart."""

    def as_mysql(self: Any, compiler: SQLCompiler, connection: Connection) -> Any:
        if (text := _text(self.rhs)) is None:
            return self.as_sql(compiler, connection)
        tests = []
        for spelling in json_values.of(connection).spellings(text):
            lookup = copy.copy(self)
            lookup.rhs = models.Value(spelling)
            tests.append(lookup.as_sql(compiler, connection))
        either = " OR ".join([sql for sql, _ in tests])
        return f"({either})", tuple(param for _, params in tests for param in params)


class Contains(_Containment, standard.DataContains): ...


class ContainedBy(_Containment, standard.ContainedBy): ...


class KeyText(standard.KeyTextTransform):
    def as_mysql(self, compiler: SQLCompiler, connection: Connection) -> Compiled:
        # Not Django's own SQL, which on 5.2.0 uses `->>`. MySQL takes that only after a column.
        sql, params = Key(self.key_name, self.lhs).as_mysql(compiler, connection)
        return f"JSON_UNQUOTE({sql})", params


class _OfText:
    """Reads the field through our `KeyText`, in a lookup that compares text."""

    def __init__(self, key: Any, *args: Any) -> None:
        super().__init__(key, *args)  # type: ignore[call-arg]
        self.lhs: Any = KeyText(key.key_name, key.lhs)


class IExact(_OfText, standard.KeyTransformIExact): ...  # type: ignore[misc]


class IContains(_OfText, standard.KeyTransformIContains): ...  # type: ignore[misc]


class StartsWith(_OfText, standard.KeyTransformStartsWith): ...


class IStartsWith(_OfText, standard.KeyTransformIStartsWith): ...  # type: ignore[misc]


class EndsWith(_OfText, standard.KeyTransformEndsWith): ...


class IEndsWith(_OfText, standard.KeyTransformIEndsWith): ...  # type: ignore[misc]


class Regex(_OfText, standard.KeyTransformRegex): ...


class IRegex(_OfText, standard.KeyTransformIRegex): ...  # type: ignore[misc]


def _by_name(*classes: Any) -> dict[str, Any]:
    return {each.lookup_name: each for each in classes}


class Key(standard.KeyTransform):
    """A field of a payload, or an item of one of its lists."""

    class_lookups = _by_name(KeyExact, KeyIn, IExact, IContains, Regex, IRegex)
    class_lookups |= _by_name(StartsWith, IStartsWith, EndsWith, IEndsWith)

    def as_mysql(self, compiler: SQLCompiler, connection: Connection) -> Compiled:
        if found := json_values.of(connection).extract(*_located(self, compiler, connection)):
            return found[0], tuple(found[1])
        return super().as_mysql(compiler, connection)


class _ParsedPayload(models.JSONField):
    class_lookups = _by_name(Exact, In, HasKey, HasKeys, HasAnyKeys, Contains, ContainedBy)

    def get_transform(self, name: str) -> Any:
        found = super().get_transform(name)
        return partial(Key, name) if isinstance(found, standard.KeyTransformFactory) else found


_TESTS_OF_A_KIND: dict[str, Callable[[str, Any], bool]] = {
    "exact": operator.eq,
    "gt": operator.gt,
    "lt": operator.lt,
    "in": lambda kind, kinds: kind in kinds,
    "startswith": str.startswith,
}


def _selects(where: Any, kind: str) -> bool | None:
    """Whether a condition selects the rows of a kind. None if that depends on more than `pKind`."""
    if isinstance(where, WhereNode):
        found, decisive = {_selects(child, kind) for child in where.children}, where.connector == OR
        if where.connector == XOR or (None in found and decisive not in found):
            return None
        return (decisive if decisive in found else not decisive) != where.negated
    column = getattr(getattr(where, "lhs", None), "target", None)
    if column is None or column.name != "pKind" or where.lookup_name not in _TESTS_OF_A_KIND:
        return None
    if isinstance(where.rhs, Blank):  # a claim's own kind, which its store has checked
        return False
    is_constant = where.rhs_is_direct_value()
    return _TESTS_OF_A_KIND[where.lookup_name](kind, where.rhs) if is_constant else None


def _refuse_encrypted(model: type[models.Model], where: WhereNode) -> None:
    """Raise if a search could select rows of an encrypted queue, since it would match none."""
    for kind, name in sorted(registry.encrypted_kinds().items()):
        if _selects(where, kind) is not False:
            table = Store.of(registry.kinds.get(kind) or name).model._meta.db_table
            if model is app_models.ArchivedMessage or model._meta.db_table == table:
                raise unsearchable(name)


class PayloadAsJSON(models.Transform):
    """`payload__json`: null for rows that do not say that they hold JSON."""

    lookup_name = "json"
    output_field = _ParsedPayload()

    def as_sql(
        self, compiler: SQLCompiler, connection: Connection, *args: Any, **kwargs: Any
    ) -> Any:
        column: Any = self.lhs
        _refuse_encrypted(column.target.model, compiler.query.where)
        flag_field = column.target.model._meta.get_field("payloadIsJson")
        flag, flag_params = compiler.compile(flag_field.get_col(column.alias))
        payload, params = compiler.compile(column)
        parsed = db.server(connection).json_of_bytes.format(payload)
        parsed = json_values.of(connection).searchable(parsed)
        return f"(CASE WHEN {flag} THEN {parsed} END)", [*flag_params, *params]
