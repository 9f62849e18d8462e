"""Columns that behave the same on every database. Migrations import these by name."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django import forms
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.lookups import IsNull

from .. import clock, dialects

if TYPE_CHECKING:
    _EpochBase = models.Field[Any, Any]
    _CharBase = models.CharField[Any, Any]
    _TextBase = models.TextField[Any, Any]
    _BinaryBase = models.BinaryField[bytes, bytes]
else:
    _EpochBase, _CharBase = models.Field, models.CharField
    _TextBase, _BinaryBase = models.TextField, models.BinaryField


class EpochField(_EpochBase):
    """A datetime in Python, and epoch milliseconds in the column."""

    empty_strings_allowed = False

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def from_db_value(self, value: int | None, *args: Any) -> datetime | None:
        return None if value is None else clock.to_datetime(value)

    def to_python(self, value: Any) -> Any:
        if isinstance(value, int):
            return clock.to_datetime(value)
        return models.DateTimeField().to_python(value)

    def get_prep_value(self, value: Any) -> int | None:
        if value is None or isinstance(value, int):
            return value
        return clock.to_ms(self.to_python(value))

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        return super().formfield(*args, **{"form_class": forms.DateTimeField, **kwargs})


@EpochField.register_lookup
class IsHeld(IsNull):
    """`isnull=True`, in a form for which the database reads an index in order, and stops early."""

    lookup_name = "held"

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, _ = compiler.compile(self.lhs)
        return dialects.server(connection).null_in_index.format(column), ()


class ExactCharField(_CharBase):
    """Compared byte for byte, so that `a`, `A`, `á` and `a ` are four different keys."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        collation = dialects.server(connection).exact_collation()
        return {**super().db_parameters(connection), "collation": collation}


class UnicodeTextField(_TextBase):
    """Holds any character, even in a MariaDB database whose default is Latin-1."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        collation = dialects.server(connection).unicode_collation()
        return {**super().db_parameters(connection), "collation": collation}


class ResultField(UnicodeTextField):
    """A JSON value kept as text, because native JSON columns change numbers and refuse NUL."""

    def from_db_value(self, value: str | None, *args: Any) -> Any:
        return None if value is None else json.loads(value)

    def to_python(self, value: Any) -> Any:
        return value

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value)

    def value_to_string(self, obj: models.Model) -> Any:
        return self.value_from_object(obj)


class PayloadField(_BinaryBase):
    def from_db_value(self, value: Any, *args: Any) -> bytes | None:
        if isinstance(value, str):  # SQLite keeps text that another program has inserted as text
            return value.encode()
        return None if value is None else bytes(value)


@PayloadField.register_lookup
class PayloadAsJSON(models.Transform):
    """`payload__json`: null for rows that do not say that they hold JSON."""

    lookup_name = "json"
    output_field = models.JSONField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        column: Any = self.lhs
        flag_field = column.target.model._meta.get_field("payloadIsJson")
        flag, flag_params = compiler.compile(flag_field.get_col(column.alias))
        payload, params = compiler.compile(column)
        parsed = dialects.server(connection).json_of_bytes.format(payload)
        return f"(CASE WHEN {flag} THEN {parsed} END)", [*flag_params, *params]
