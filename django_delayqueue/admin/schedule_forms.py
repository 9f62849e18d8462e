"""The form of a stored schedule. The model checks the values, and reports at their fields."""

import json
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Any
from zoneinfo import available_timezones

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import registry
from ..cron import editing, options
from ..cron.checking import CRON_OR_PERIOD, DEFINITION
from ..cron.rules import period_text
from ..cron.timetables import has_tasks, is_schedulable, tasks
from ..db.store import Store, database_of
from ..models import StoredSchedule
from .forms import OffsetField, PriorityField, zone_note

TIMES = ["cron", "every", "tz", "starts_at", "ends_at"]
OPTIONS = list(options.DEFAULTS)

_zones = cache(available_timezones)


def version_of(row: StoredSchedule) -> str:
    """A token that changes with every edit but a pause, which a stale form leaves as it is."""
    values = [getattr(row, name) for name in sorted(DEFINITION - {"enabled"})]
    return salted_hmac(__name__, ascii(values), algorithm="sha256").hexdigest()


class PeriodField(OffsetField):
    """A timedelta, from text such as "1h 30m"."""

    def clean(self, value: Any) -> Any:
        try:
            seconds = super().clean(value)
        except ValidationError:
            text = gettext("Enter a length of time, such as 90s, 1h 30m or 2 days.")
            raise ValidationError(text) from None
        return None if seconds is None else timedelta(seconds=seconds)

    def prepare_value(self, value: object) -> object:
        return period_text(value) if isinstance(value, timedelta) else value

    def has_changed(self, initial: object, data: object) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class PayloadField(forms.CharField):
    """A JSON value. Its initial value is the text that `shown` makes."""

    @staticmethod
    def shown(payload: object) -> str:
        return "" if payload is None else json.dumps(payload, indent=2, ensure_ascii=False)

    def to_python(self, value: object) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")

    def clean(self, value: object) -> object:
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
    """Fill a select. `current` is listed even if no longer valid, or saving would change it."""
    listed = sorted({*values, current} - {""})
    field.widget.choices = [("", empty), *zip(listed, listed, strict=True)]


class StoredScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    using: str | None = None
    """The database for a new schedule."""
    may_run_task: Callable[[str], bool] = staticmethod(is_schedulable)

    every = PeriodField(
        label=_("Or every"),
        required=False,
        help_text=_(
            "Such as 90s, 15m or 6h, counted from the start below. "
            "With no start, 1d is at midnight UTC."
        ),
    )
    payload = PayloadField(
        label=_("Payload"),
        required=False,
        widget=forms.Textarea(
            {"class": "vLargeTextField dq-code", "spellcheck": "false", "rows": 5}
        ),
        help_text=_("JSON that the serializer of the queue accepts."),
    )
    priority = PriorityField(required=False)

    class Meta:
        model = StoredSchedule
        fields = ["name", "queue", "task", "payload", *TIMES, *OPTIONS, "enabled"]
        field_classes = {"expires": PeriodField}
        widgets = {"queue": forms.Select, "task": forms.Select, "tz": forms.Select}
        help_texts = {
            "name": _("Unique within its queue."),
            "cron": _(
                "Minute, hour, day of the month, month and day of the week. "
                "“30 8 * * mon-fri” is 08:30 on working days."
            ),
            "tz": _("For the cron expression."),
            "starts_at": _("Optional. No run is before it, and a period is counted from it."),
            "ends_at": _("Optional. No run is after it."),
            "group": _("Left empty, its messages are in no group."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        row, fields = self.instance, self.fields
        using = row._state.db = row._state.db or self.using or database_of(None, StoredSchedule)
        if not row._state.adding:
            self.initial["payload"] = PayloadField.shown(row.payload)
        if "queue" in fields:
            stores = [Store.of(queue) for queue in list(registry.kinds.values())]
            names = [s.queue.name for s in stores if s.using == using and s.shape.has_keys]
            offer_choices(fields["queue"], "---------", names, row.queue)
            fields["queue"].required = "task" not in fields
        if "tz" in fields:
            default = gettext("Default: %s") % settings.TIME_ZONE
            offer_choices(fields["tz"], default, _zones(), row.tz)
        for name in fields.keys() & {"starts_at", "ends_at"}:
            fields[name].help_text = f"{fields[name].help_text} {zone_note()}"
        if "task" in fields:
            self._offer_tasks()
        if "enabled" in fields:
            fields["enabled"].show_hidden_initial = self._knows_enabled_as_shown()

    def _offer_tasks(self) -> None:
        paths = filter(self.may_run_task, tasks().registered()) if has_tasks() else []
        offer_choices(self.fields["task"], "---------", paths, self.instance.task)
        notes = {
            "queue": gettext("For a task, it may be left empty."),
            "task": gettext("Left empty, the payload goes to the handler of the queue."),
            "payload": gettext('JSON. For a task, its arguments: {"args": [7], "kwargs": {}}.'),
        }
        for name in notes.keys() & self.fields.keys():
            self.fields[name].help_text = notes[name]

    def _knows_enabled_as_shown(self) -> bool:
        is_sent = not self.is_bound or self.add_initial_prefix("enabled") in self.data
        return is_sent and not self.instance._state.adding

    def clean_enabled(self) -> bool:
        """Keep the stored value unless it was changed, so that a stale page resumes nothing."""
        return bool(self._stored_unless_changed("enabled"))

    def clean_starts_at(self) -> object:
        """Keep the stored time unless it was changed, since the widget drops microseconds."""
        return self._stored_unless_changed("starts_at")

    def clean_ends_at(self) -> object:
        return self._stored_unless_changed("ends_at")

    def _stored_unless_changed(self, name: str) -> object:
        is_changed = name in self.changed_data or self.instance._state.adding
        return self.cleaned_data[name] if is_changed else getattr(self.instance, name)

    def clean_task(self) -> str:
        path: str = self.cleaned_data["task"]
        self.instance.allow_any_task = self.may_run_task(path)
        return path

    def clean_priority(self) -> int:
        return self.cleaned_data["priority"] or 0

    def clean(self) -> None:
        """Refuse to undo an edit that was saved since the page was drawn.

        The row stays locked until the view has saved it.
        """
        super().clean()
        row, shown = self.instance, self.data.get("version")
        if shown is not None and not row._state.adding:
            saved = editing.locked(editing.rows_in(row._state.db).filter(pk=row.pk)).first()
            if saved is None or version_of(saved) != shown:
                raise ValidationError(
                    gettext(
                        "Nothing was saved: the schedule has changed since this form was opened. "
                        "Open it again to see it as it is now."
                    )
                )

    def full_clean(self) -> None:
        """Drop the model's demand for a cron or a period if one was given, but was refused."""
        super().full_clean()
        asking = [name for name in ("cron", "every") if self.errors.get(name) == [CRON_OR_PERIOD]]
        if len(asking) == 1 and self.has_error("cron") and self.has_error("every"):
            del self.errors[asking[0]]
