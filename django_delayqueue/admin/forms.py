"""The forms of the actions and of a payload, whose fields refuse what the queue would refuse."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, validation
from ..exceptions import InvalidArgument, InvalidPayload
from ..lifecycle.rows import headers_text
from ..queues import Queue
from . import display, payloads


@contextmanager
def as_validation_error() -> Iterator[None]:
    """Turn the queue's refusal of a value into a form's error."""
    try:
        yield
    except InvalidArgument as error:
        raise ValidationError(str(error)) from error


class MomentField(forms.DateTimeField):
    """A date and time within the range that a queue can store."""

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
    """A due time. It refuses a date alone as half-typed, which Django would take for midnight."""

    def to_python(self, value: str | date | None) -> datetime | None:
        if isinstance(value, str) and value.strip() and ":" not in value:
            raise ValidationError(self.error_messages["invalid"])
        return super().to_python(value)


def zone_note() -> str:
    return gettext("Time zone: %s.") % timezone.get_current_timezone_name()


class OffsetField(forms.CharField):
    """Seconds, from text such as "1h 30m" or "-2 days"."""

    def clean(self, value: str | None) -> float | None:
        text = super().clean(value)
        if not text:
            return None
        if (seconds := clock.seconds_in(text)) is None:
            raise ValidationError(gettext("Enter a length of time, such as 90s, 1h 30m or -2d."))
        if abs(seconds) * 1000 >= clock.LATEST:
            raise ValidationError(gettext("That is too long: times run from 1970 to 9999."))
        return seconds


class JSONTextField(forms.CharField):
    """A JSON value. Django's JSONField fails on some JSON while it draws the form again."""

    default_error_messages = {"invalid": _("Enter valid JSON.")}

    def clean(self, value: str | None) -> object:
        text = super().clean(value) or "null"
        if problem := display.json_problem(text):
            raise ValidationError(f"{self.error_messages['invalid']} {problem}")
        return json.loads(text)


class HeadersField(JSONTextField):
    default_error_messages = {"invalid": _("Enter a JSON object.")}

    def clean(self, value: str | None) -> object:
        if not isinstance(headers := super().clean(value), dict | None):
            raise ValidationError(self.error_messages["invalid"])
        try:
            headers_text(headers or {})
        except (InvalidArgument, InvalidPayload) as error:
            problem = str(error)
            if "Out of range float" in problem:
                problem = gettext("The headers have NaN, Infinity or a number that is too large.")
            raise ValidationError(problem) from error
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


class RescheduleForm(forms.Form):
    """A new due time, or an offset.

    It opens with the present due time, so a time counts as given only if it was changed.
    """

    at = DueField(label=_("To this time"), required=False)
    opened_with = forms.CharField(required=False, widget=forms.HiddenInput)
    offset = OffsetField(
        label=_("Or by"),
        required=False,
        help_text=_("Moves each due time: 2h is two hours later, and -30m half an hour earlier."),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        at = self.fields["at"]
        at.help_text = zone_note()
        if not self.is_bound:
            shown = at.prepare_value(self.initial.get("at"))
            self.initial = {**self.initial, "opened_with": at.widget.format_value(shown)}
        elif self.data.get("offset") and self._is_time_unchanged():
            self.data = {name: self.data[name] for name in self.data if name != "at"}

    def _is_time_unchanged(self) -> bool:
        return bool(self.data.get("at", "") == self.data.get("opened_with", ""))

    def clean(self) -> None:
        data = self.cleaned_data
        data.pop("opened_with", None)
        has_time = data.get("at") is not None and not self._is_time_unchanged()
        if not self.errors and has_time == (data["offset"] is not None):
            raise ValidationError(gettext("Give either a new time or an offset."))


class PriorityForm(forms.Form):
    priority = PriorityField()


class PayloadForm(forms.Form):
    """A form with a payload, cleaned to the bytes to store and whether a search can read them."""

    payload = forms.CharField(
        label=_("Payload"),
        required=False,
        strip=False,
        widget=forms.Textarea({"class": "vLargeTextField dq-code", "spellcheck": "false"}),
        help_text=_("As it is stored: JSON, unless the queue has another serializer."),
    )
    is_base64 = forms.BooleanField(label=_("The payload is written in Base64"), required=False)

    def get_queue(self) -> Queue[Any] | None:
        raise NotImplementedError

    def clean(self) -> None:
        queue, data = self.get_queue(), self.cleaned_data
        if queue is not None and "payload" in data:
            try:
                data["payload"] = payloads.from_text(queue, data["payload"], data["is_base64"])
            except InvalidPayload as error:
                self.add_error("payload", display.payload_problem(error))


class EditForm(PayloadForm):
    """The payload of a stored message. `version` shows whether that has changed meanwhile."""

    version = forms.CharField(widget=forms.HiddenInput)

    def __init__(self, queue: Queue[Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.queue = queue

    def get_queue(self) -> Queue[Any]:
        return self.queue

    def leaves_unchanged(self, stored: bytes) -> bool:
        text, is_base64 = self["payload"].data or "", self["is_base64"].data
        return self.is_bound and payloads.is_unchanged(self.queue, stored, text, is_base64)


class AddForm(PayloadForm):
    """A new message, with the fields that the project's own table adds."""

    queue = forms.ChoiceField(label=_("Queue"))
    key = forms.CharField(
        label=_("Key"),
        required=False,
        max_length=validation.MAX_KEY_LENGTH,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text=_("Left empty, a unique one is made."),
    )
    group = forms.CharField(
        label=_("Group"),
        required=False,
        max_length=validation.MAX_KEY_LENGTH,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text=_("Left empty, it is in no group."),
    )
    at = DueField(label=_("Due"), required=False)
    priority = PriorityField(required=False)
    headers = HeadersField(
        label=_("Headers"),
        required=False,
        widget=forms.Textarea({"class": "vLargeTextField dq-code", "rows": 2}),
        help_text=_("A JSON object."),
    )
    field_order = ["queue", "key", "group"]

    def __init__(
        self,
        queues: Mapping[str, Queue[Any]],
        own_fields: Mapping[str, forms.Field],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.queues, self.own_names = queues, list(own_fields)
        choice: Any = self.fields["queue"]
        choice.choices = [("", "---------"), *(_choice(name, queues[name]) for name in queues)]
        self.fields["at"].help_text = f"{gettext('Left empty, it is due now.')} {zone_note()}"
        # Prefixed, because a project's own column may be called "key" or "queue" too.
        self.fields |= {f"own_{name}": field for name, field in own_fields.items()}

    def get_queue(self) -> Queue[Any] | None:
        return self.queues.get(self.cleaned_data.get("queue", ""))

    def offer_options(self) -> dict[str, Any]:
        data = self.cleaned_data
        return {
            "key": data["key"] or None,
            "group": data.get("group") or None,
            "at": data["at"],
            "priority": data["priority"] or 0,
            "headers": data["headers"],
            "fields": {name: data[f"own_{name}"] for name in self.own_names},
        }


def _choice(value: str, queue: Queue[Any]) -> tuple[str, str]:
    """A queue's value and label. A name with several serializers has its format added."""
    with_format = f"{queue.name} ({payloads.format_name(queue.kind)})"
    return value, queue.name if value == queue.name else with_format
