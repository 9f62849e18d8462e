"""The forms of the actions, and those that write a payload."""

from collections.abc import Mapping
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import validation
from ...exceptions import InvalidPayload
from ...lifecycle.attempts import as_json
from ...queues import Queue
from ..detail import payloads
from .fields import (
    HeadersField,
    JSONTextField,
    MomentField,
    OffsetField,
    PriorityField,
    as_validation_error,
    zone_note,
)


class RescheduleForm(forms.Form):
    at = MomentField(label=_("To this time"), required=False)
    offset = OffsetField(
        label=_("Or by"),
        required=False,
        help_text=_("Moves each due time: 2h is two hours later, and -30m half an hour earlier."),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["at"].help_text = zone_note()

    def clean(self) -> None:
        if not self.errors and [self.cleaned_data[n] for n in ("at", "offset")].count(None) != 1:
            raise ValidationError(gettext("Give either a time or an offset."))


class PriorityForm(forms.Form):
    priority = PriorityField()


class EventForm(forms.Form):
    event = forms.CharField(
        label=_("Event"),
        strip=False,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text=_("If the handler does not wait for it yet, it is kept until it does."),
    )
    payload = JSONTextField(
        label=_("Payload"),
        required=False,
        widget=forms.Textarea({"class": "vLargeTextField dq-code", "spellcheck": "false"}),
        help_text=_("JSON. Left empty, the handler receives None."),
    )

    def clean_event(self) -> str:
        with as_validation_error():
            return validation.text(
                self.cleaned_data["event"], "name of an event", validation.MAX_KEY_LENGTH
            )

    def clean_payload(self) -> Any:
        try:
            as_json(self.cleaned_data["payload"], "payload")
        except InvalidPayload as error:
            raise ValidationError(str(error)) from error
        return self.cleaned_data["payload"]


class PayloadForm(forms.Form):
    """Its cleaned `payload` is what the queue's serializer makes of the text."""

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
                self.add_error("payload", str(error))


class EditForm(PayloadForm):
    version = forms.CharField(widget=forms.HiddenInput)

    def __init__(self, queue: Queue[Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.queue = queue

    def get_queue(self) -> Queue[Any]:
        return self.queue


class AddForm(PayloadForm):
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
    at = MomentField(label=_("Due"), required=False)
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
        has_groups: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if not has_groups:
            del self.fields["group"]
        self.queues, self.own_names = queues, list(own_fields)
        choice: Any = self.fields["queue"]
        choice.choices = [("", "---------"), *((label, label) for label in queues)]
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
