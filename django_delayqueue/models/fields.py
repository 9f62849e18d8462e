"""Columns that behave the same on every database. Migrations import these by name."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django import forms
from django.core.exceptions import FieldError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import lookups
from django.db.models.sql.compiler import SQLCompiler

from .. import db
from ..core import clock, encryption, registry, strict_json
from ..core.encryption import Ciphertext
from ..cron.checking import plain
from ..db.columns import RawRow
from ..exceptions import CannotDecrypt, InvalidArgument
from ..lifecycle import trail
from . import payload_lookups

if TYPE_CHECKING:
    _EpochBase = models.Field[Any, Any]
    _FieldBase = models.Field[Any, Any]
    _CharBase = models.CharField[Any, Any]
    _TextBase = models.TextField[Any, Any]
    _BinaryBase = models.BinaryField[bytes, bytes]
else:
    _EpochBase, _CharBase = models.Field, models.CharField
    _FieldBase = object
    _TextBase, _BinaryBase = models.TextField, models.BinaryField


# Times


def refuse_sql_times(value: Any) -> None:
    """Refuse SQL dates and durations, which MySQL and SQLite would mix with milliseconds."""
    for part in value if isinstance(value, list | tuple) else [value]:
        try:
            field = getattr(part, "output_field", None)
        except FieldError:  # its own parts are of mixed types
            refuse_sql_times(part.get_source_expressions())
            continue
        if isinstance(field, models.DateField | models.DurationField):
            raise InvalidArgument(
                f"A queue's times are stored as numbers, so SQL cannot combine them with {part!r}. "
                "Pass a datetime, such as timezone.now(), or use reschedule() or shift()."
            )


class _OfMilliseconds:
    rhs: object

    def process_rhs(self, compiler: SQLCompiler, connection: BaseDatabaseWrapper) -> Any:
        refuse_sql_times(self.rhs)
        return super().process_rhs(compiler, connection)  # type: ignore[misc]


class Exact(_OfMilliseconds, lookups.Exact): ...


class GreaterThan(_OfMilliseconds, lookups.GreaterThan): ...


class GreaterThanOrEqual(_OfMilliseconds, lookups.GreaterThanOrEqual): ...


class LessThan(_OfMilliseconds, lookups.LessThan): ...


class LessThanOrEqual(_OfMilliseconds, lookups.LessThanOrEqual): ...


class Range(_OfMilliseconds, lookups.Range): ...


class IsHeld(lookups.IsNull):
    """`isnull=True`, in a form for which the database reads an index in order, and stops early."""

    lookup_name = "held"

    def as_sql(self, compiler: SQLCompiler, connection: BaseDatabaseWrapper) -> tuple[str, RawRow]:
        column, _ = compiler.compile(self.lhs)
        return db.server(connection).null_in_index.format(column), ()


OF_TIMES = (Exact, GreaterThan, GreaterThanOrEqual, LessThan, LessThanOrEqual, Range, IsHeld)


class EpochField(_EpochBase):
    """A datetime in Python, and epoch milliseconds in the column."""

    empty_strings_allowed = False
    class_lookups = {str(each.lookup_name): each for each in OF_TIMES}

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def db_check(self, connection: BaseDatabaseWrapper) -> str | None:
        # Other programs write these columns too, and a date in one would break every poll.
        return db.server(connection).number_check(str(self.column))

    def from_db_value(self, value: int | None, *args: object) -> datetime | None:
        return None if value is None else clock.to_datetime(value)

    def to_python(self, value: object) -> Any:
        if isinstance(value, int):
            return clock.to_datetime(value)
        return models.DateTimeField().to_python(value)

    def get_prep_value(self, value: object) -> int | None:
        if value is None or isinstance(value, int):
            return value
        return clock.to_ms(value if isinstance(value, datetime) else self.to_python(value))

    def get_db_prep_save(self, value: object, connection: BaseDatabaseWrapper) -> Any:
        refuse_sql_times(value)
        return super().get_db_prep_save(value, connection)

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        return super().formfield(*args, **{"form_class": forms.DateTimeField, **kwargs})


# Text and payloads


class ExactCharField(_CharBase):
    """Text that is compared byte for byte, so that `a`, `A`, `á` and `a ` are four keys."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> dict[str, str | None]:
        collation = db.server(connection).exact_collation()
        return {**super().db_parameters(connection), "collation": collation}


class QueueNameField(ExactCharField):
    """A queue's name. It takes a `Queue` too, in a filter as well."""

    def to_python(self, value: object) -> Any:
        return value.name if isinstance(value, registry.Declaration) else super().to_python(value)


class UnicodeTextField(_TextBase):
    """Text of any characters, even in a MariaDB database whose default is Latin-1."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> dict[str, str | None]:
        collation = db.server(connection).unicode_collation()
        return {**super().db_parameters(connection), "collation": collation}


class ResultField(UnicodeTextField):
    """A JSON value kept as text, because native JSON columns change numbers and refuse NUL."""

    def from_db_value(self, value: str | None, *args: object) -> Any:
        return self.to_python(value)

    def to_python(self, value: object) -> Any:
        """Parse the text that a fixture holds, as `value_to_string` gave it."""
        if not isinstance(value, str):
            return value
        return Ciphertext(value) if encryption.is_encrypted(value) else json.loads(value)

    def get_prep_value(self, value: object) -> str | None:
        if isinstance(value, Ciphertext):
            return str(value)
        return None if value is None else self.dumps(value)

    def dumps(self, value: object) -> str:
        return json.dumps(value)

    def value_to_string(self, obj: models.Model) -> str:
        return self.get_prep_value(self.value_from_object(obj)) or "null"


class JSONValueField(ResultField):
    """A JSON value for people to edit. A dataclass or a Pydantic model is stored as its JSON."""

    def from_db_value(self, value: str | None, *args: object) -> Any:
        try:
            return super().from_db_value(value)
        except ValueError:  # one row that SQL has spoilt must not keep the others from being read
            return value

    def dumps(self, value: object) -> str:
        return strict_json.dumps(plain("payload", value)).decode()

    def clean(self, value: Any, model_instance: models.Model | None) -> Any:
        """Validate without `to_python`, which would take a string for JSON to be parsed."""
        self.validate(value, model_instance)
        return value

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        return models.Field.formfield(self, *args, **{"form_class": forms.JSONField, **kwargs})


class PayloadField(_BinaryBase):
    """A serialized payload. `payload__json` looks into those that are JSON."""

    class_lookups = {"json": payload_lookups.PayloadAsJSON}

    def from_db_value(self, value: bytes | memoryview | str | None, *args: object) -> bytes | None:
        if isinstance(value, str):  # SQLite keeps text that another program has inserted as text
            return value.encode()
        return None if value is None else bytes(value)

    def pre_save(self, model_instance: Any, add: bool) -> Any:
        """Encrypt a new row of an encrypted queue, such as the copy of one that came in clear."""
        if add and getattr(model_instance, "_is_secret", False):
            model_instance.payload = encryption.encrypt(model_instance.payload)
            model_instance.payloadIsJson = False
        return super().pre_save(model_instance, add)


# Fields that an encrypted queue encrypts. A payload is not decrypted as its row is loaded.


def _readable(text: str) -> str:
    try:
        return encryption.decrypt(text)
    except CannotDecrypt:  # one such row must not keep the others from being read
        return Ciphertext(text)


class _Secret(_FieldBase):
    """Decrypts as it is read. It is encrypted by `save()` and `dumpdata`, if `row._is_secret`.

    `update()` has no row to ask, so its callers pass it through `encrypted`.
    """

    def encrypted(self, value: Any) -> Any:
        return Ciphertext(encryption.encrypt(self.get_prep_value(value))) if value else value

    def pre_save(self, model_instance: Any, add: bool) -> Any:
        value = super().pre_save(model_instance, add)
        is_secret = value is not None and getattr(model_instance, "_is_secret", False)
        return self.encrypted(value) if is_secret else value

    def value_to_string(self, obj: models.Model) -> Any:
        return self.get_prep_value(self.pre_save(obj, False)) or super().value_to_string(obj)

    def deconstruct(self) -> Any:
        """Have migrations name the base class, whose column this is."""
        name, _, args, kwargs = super().deconstruct()
        return name, type(self).__bases__[-1]().deconstruct()[1], args, kwargs


class SecretTextField(_Secret, UnicodeTextField):
    def from_db_value(self, value: str | None, *args: object) -> str | None:
        return value and _readable(value)

    def get_prep_value(self, value: object) -> str | None:
        return None if value is None else str(value)  # some drivers take no subclass


class _SecretJSON(_Secret):
    def from_db_value(self, value: str | None, *args: object) -> Any:
        return super().from_db_value(value and _readable(value))  # type: ignore[misc]

    def encrypted(self, value: object) -> Ciphertext | None:
        return None if value is None else Ciphertext(encryption.encrypt(self.get_prep_value(value)))


class SecretResultField(_SecretJSON, ResultField):
    def value_from_object(self, obj: models.Model) -> Any:
        return self.pre_save(obj, False)  # `dumpdata` would take a number from here as it is


class SecretValueField(_SecretJSON, JSONValueField): ...


class TrailField(_Secret, models.JSONField):
    def from_db_value(self, *args: Any) -> Any:
        return trail.with_texts(super().from_db_value(*args), _readable)

    def encrypted(self, value: object) -> Any:
        return trail.with_texts(value, encryption.encrypt)
