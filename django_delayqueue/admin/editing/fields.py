"""Form fields that refuse what the queue would refuse."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock, durations, validation
from ...exceptions import InvalidArgument
from ..detail import problems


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


class DueField(MomentField):
    """A date alone is half-typed. Django would take it for midnight."""

    def to_python(self, value: Any) -> Any:
        if isinstance(value, str) and value.strip() and ":" not in value:
            raise ValidationError(self.error_messages["invalid"])
        return super().to_python(value)


def zone_note() -> str:
    return gettext("Time zone: %s.") % timezone.get_current_timezone_name()


class OffsetField(forms.CharField):
    """Seconds, from text such as "1h 30m" or "-2 days"."""

    def clean(self, value: Any) -> float | None:
        text = super().clean(value)
        if not text:
            return None
        if (seconds := durations.seconds_in(text)) is None:
            raise ValidationError(gettext("Enter a length of time, such as 90s, 1h 30m or -2d."))
        if abs(seconds) * 1000 >= clock.LATEST:
            raise ValidationError(gettext("That is too long: times run from 1970 to 9999."))
        return seconds


class JSONTextField(forms.CharField):
    """Django's JSONField fails on some JSON while it draws the form again."""

    default_error_messages = {"invalid": _("Enter valid JSON.")}

    def clean(self, value: Any) -> Any:
        text = super().clean(value) or "null"
        if problem := problems.of_json(text):
            raise ValidationError(f"{self.error_messages['invalid']} {problem}")
        return json.loads(text)


class HeadersField(JSONTextField):
    default_error_messages = {"invalid": _("Enter a JSON object.")}

    def clean(self, value: Any) -> Any:
        if not isinstance(headers := super().clean(value), dict | None):
            raise ValidationError(self.error_messages["invalid"])
        return headers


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
