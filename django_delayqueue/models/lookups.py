"""How queries may use the time columns."""

from typing import Any

from django.core.exceptions import FieldError
from django.db import models
from django.db.models import lookups

from .. import dialects
from ..exceptions import InvalidArgument


def refuse_sql_times(value: Any) -> None:
    """MySQL and SQLite would mix them with a column's milliseconds, and say nothing."""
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
    rhs: Any

    def process_rhs(self, compiler: Any, connection: Any) -> Any:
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

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, _ = compiler.compile(self.lhs)
        return dialects.server(connection).null_in_index.format(column), ()


OF_TIMES = (Exact, GreaterThan, GreaterThanOrEqual, LessThan, LessThanOrEqual, Range, IsHeld)
