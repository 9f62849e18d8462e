"""Form fields that refuse what the queue would refuse."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import validation
from ...exceptions import InvalidArgument

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d+(?:\.\d+)?) *(s|m|h|d|w|secs?|mins?|seconds?|minutes?|hours?|days?|weeks?) *"


@contextmanager
def as_validation_error() -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise ValidationError(str(error)) from error


class MomentField(forms.DateTimeField):
    default_error_messages = {"invalid": _("Enter a date and time, such as 2031-03-01 14:30.")}

    def __init__(self, **options: Any) -> None:
        widget = forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")
        super().__init__(widget=widget, **options)

    def validate(self, value: datetime | None) -> None:
        super().validate(value)
        if value is not None:
            with as_validation_error():
                validation.moment_ms(value, gettext("The time"))


def zone_note() -> str:
    return gettext("Time zone: %s.") % timezone.get_current_timezone_name()


class OffsetField(forms.CharField):
    """Seconds, from text such as "1h 30m" or "-2 days"."""

    def clean(self, value: Any) -> float | None:
        text = super().clean(value).lower()
        if not text:
            return None
        if len(text) > 50 or not re.fullmatch(rf"[+-]? *(?:{_PART})+", text):
            raise ValidationError(gettext("Enter a length of time, such as 90s, 1h 30m or -2d."))
        seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_PART, text))
        with as_validation_error():
            validation.duration_ms(seconds, gettext("The offset"))
        return -seconds if text.startswith("-") else seconds


class JSONTextField(forms.CharField):
    """Django's JSONField fails on some JSON while it draws the form again."""

    default_error_messages = {"invalid": _("Enter valid JSON.")}

    def clean(self, value: Any) -> Any:
        try:
            return json.loads(super().clean(value) or "null")
        except (ValueError, RecursionError):
            raise ValidationError(self.error_messages["invalid"]) from None


class HeadersField(JSONTextField):
    default_error_messages = {"invalid": _("Enter a JSON object.")}


class PriorityField(forms.IntegerField):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            label=_("Priority"),
            min_value=validation.PRIORITIES[0],
            max_value=validation.PRIORITIES[-1],
            initial=0,
            help_text=_("From -100 to 100. Of the messages that are due, the highest goes first."),
            **options,
        )
