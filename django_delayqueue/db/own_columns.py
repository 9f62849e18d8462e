"""The columns that a project adds by subclassing AbstractDelayedMessage."""

from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import JSONField, Model
from django.db.models.expressions import DatabaseDefault

from ..core import strict_json
from ..exceptions import InvalidArgument
from . import NewRow, app_models
from .columns import AnyField, shape_of
from .store import Store


def add(store: Store, row: NewRow, given: Mapping[str, object]) -> NewRow:
    """Check an offer's `fields`, and return its row with their values and the defaults."""
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"fields must be a dict, not {type(given).__name__}.")
    fields = store.shape.own_fields
    unknown = set(given) - {name for field in fields for name in (field.name, field.attname)}
    if unknown:
        raise InvalidArgument(f"{store.model.__name__} has no field {unknown.pop()!r} of its own.")
    columns: dict[str, object] = {}
    defaults: dict[str, object] = {}
    try:
        instance = store.model(**given)
        for field in fields:
            was_given = field.name in given or field.attname in given
            # A value that is made up anew for each offer must not make two offers differ.
            generated = callable(field.default) or not field.editable
            value = _prepared(store, field, field.pre_save(instance, add=not was_given))
            (defaults if generated and not was_given else columns)[field.name] = value
    except (TypeError, ValueError, ValidationError) as error:
        raise InvalidArgument(f"The fields do not fit {store.model.__name__}: {error}") from error
    return row._replace(own_columns=columns, own_defaults=defaults)


def _prepared(store: Store, field: AnyField, value: object) -> object:
    if isinstance(value, DatabaseDefault):
        value = field.db_default
        if hasattr(value, "resolve_expression"):
            return value
    if value is None and not field.null:
        raise ValueError(f"{field.name} needs a value.")
    if isinstance(value, str) and "\0" in value:
        raise ValueError(f"{field.name} contains a NUL character.")
    if isinstance(field, JSONField):
        strict_json.refuse_huge(value, f"field {field.name}")
    try:
        field.run_validators(field.to_python(value))
    except ValidationError as error:
        raise ValueError(f"{field.name}: {' '.join(error.messages)}") from None
    return field.get_db_prep_save(value, store.connection)


def dump(message: Model) -> dict[str, Any] | None:
    """A row's model and own fields as JSON, for the archive, so that a requeue can restore it."""
    if type(message) is app_models.DelayedMessage:
        return None
    values = {}
    for field in shape_of(type(message)).own_fields:
        value = field.value_from_object(message)
        plain = value is None or isinstance(value, bool | int | float)
        values[field.attname] = value if plain else field.value_to_string(message)
    return {"model": message._meta.label_lower, "fields": values}


def load(model: type[Model], dumped: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the fields that `dump` has stored."""
    return {
        field.attname: field.to_python(dumped[field.attname])
        for field in shape_of(model).own_fields
        if field.attname in dumped
    }
