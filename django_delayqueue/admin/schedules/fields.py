"""Form fields for the columns of a stored schedule."""

import json
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils.translation import gettext

from ..editing.fields import OffsetField

_UNITS = {"d": timedelta(days=1), "h": timedelta(hours=1), "m": timedelta(minutes=1)}


def period_text(period: timedelta) -> str:
    """As `PeriodField` reads it: "1h 30m"."""
    parts = []
    for unit, size in _UNITS.items():
        count, period = divmod(period, size)
        parts += [f"{count}{unit}"] if count else []
    parts += [f"{period.total_seconds():.6f}".rstrip("0").rstrip(".") + "s"] if period else []
    return " ".join(parts)


class PeriodField(OffsetField):
    def clean(self, value: Any) -> Any:
        try:
            seconds = super().clean(value)
        except ValidationError:
            text = gettext("Enter a length of time, such as 90s, 1h 30m or 2 days.")
            raise ValidationError(text) from None
        return None if seconds is None else timedelta(seconds=seconds)

    def prepare_value(self, value: Any) -> Any:
        return period_text(value) if isinstance(value, timedelta) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class PayloadField(forms.CharField):
    """Its initial value is the text that `shown` makes, and its cleaned one is a JSON value."""

    @staticmethod
    def shown(payload: Any) -> str:
        return "" if payload is None else json.dumps(payload, indent=2, ensure_ascii=False)

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")

    def clean(self, value: Any) -> Any:
        try:
            return json.loads(super().clean(value) or "null", parse_float=_exactly)
        except (ValueError, RecursionError, ArithmeticError):
            text = gettext('Enter valid JSON, such as {"user": 7}. Text goes in double quotes.')
            raise ValidationError(text) from None


def _exactly(number: str) -> float:
    if Decimal(repr(float(number))) != Decimal(number):
        text = gettext("The number %s would be rounded. Put it in double quotes.")
        raise ValidationError(text % number[:50])
    return float(number)


def offer_choices(field: forms.Field, empty: str, values: Iterable[str], current: str) -> None:
    """`current` is listed even if it is no longer valid, or saving would silently change it."""
    listed = sorted({*values, current} - {""})
    field.widget.choices = [("", empty), *zip(listed, listed, strict=True)]
