"""The buttons of a workflow's timeline."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import validation
from ..exceptions import InvalidArgument, InvalidPayload
from ..lifecycle.exits import as_json
from ..models import AbstractDelayedMessage, ArchivedMessage
from ..steps import control, events, records, waits
from ..steps.records import EVENT, EVENTS, Record
from . import display
from .base import Message, Pages, require
from .confirmation import force_field
from .display import Text
from .forms import JSONTextField, as_validation_error


def act(
    pages: Pages, request: HttpRequest, name: str, row: Message, rows: QuerySet[Model]
) -> HttpResponse | None:
    """Answer a button of the timeline. `rows` selects `row`. A response is a form to fill in."""
    actions = {each.name: each for each in (SendEvent, Withdraw, EndSleep, RetryFrom)}
    require(name in actions and pages.has_change_permission(request, row))
    if row.workflow is not None and pages.to_act_on(request, rows).exists():
        return actions[name](pages, request, row).respond()
    note = gettext("Nothing was done: the message has no steps, or has been offered again.")
    pages.message_user(request, note, messages.WARNING)
    return None


class StepAction:
    """A button that acts on one workflow. Each needs the change permission."""

    name: str
    short_description: Text
    do_not_call_in_templates = True

    def __init__(self, pages: Pages, request: HttpRequest, row: Message) -> None:
        self.pages, self.request, self.row = pages, request, row
        self.store, id = control.store_of(row), request.POST.get("step", "")
        self.record = records.get(self.store, str(row.workflow), id) if id.isalnum() else None
        self.data = request.POST if "confirmed" in request.POST else None

    def respond(self) -> HttpResponse | None:
        """Return a form to fill in, or else act and return None."""
        raise NotImplementedError

    def ask(self, form: forms.Form, warning: str | None = None) -> HttpResponse:
        carried = [(name, self.request.POST.get(name, "")) for name in ("step", "seen")]
        return self.pages.render_form(
            self.request,
            form,
            title=self.short_description,
            subtitle=str(self.row),
            original=self.row,
            submit=self.short_description,
            warning=warning,
            hidden=[*carried, ("action", self.name), ("confirmed", 1)],
            back=self.request.get_full_path(),
        )

    def confirm(self, warning: str, do: Callable[[], bool], report: str) -> HttpResponse | None:
        """Ask, and then do something that would interrupt the message if it is running."""
        form = forms.Form(self.data)
        if is_running := is_live(self.row) and self.row.is_running:
            form.fields["force"] = force_field()
        if not form.is_valid():
            return self.ask(form, warning)
        if is_running and not form.cleaned_data["force"]:
            self.refuse(gettext("Nothing was done: the message is running."))
        elif do():
            self.done(report)
        else:
            reason = gettext(
                "Nothing was done. That happens if the message has changed in the meantime, or "
                "if it has finished and its key is in its queue again."
            )
            self.refuse(reason)
        return None

    def done(self, text: str) -> None:
        self.pages.write_log(self.request, self.row, text, object_id=self.pages.object_id(self.row))
        self.pages.message_user(self.request, text, messages.SUCCESS)

    def refuse(self, reason: str) -> None:
        self.pages.message_user(self.request, reason, messages.WARNING)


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

    def __init__(self, data: Mapping[str, Any] | None, awaited: Sequence[str]) -> None:
        # Of several, none is filled in: a hasty operator would approve what was to be rejected.
        super().__init__(data, initial={"event": awaited[0] if len(awaited) == 1 else ""})
        self.awaited = awaited
        if len(awaited) > 1:
            names = ", ".join([f"“{name}”" for name in awaited])
            self.fields["event"].help_text = format_html(gettext("It waits for any of {}."), names)

    def clean_event(self) -> str:
        typed = self.cleaned_data["event"]
        name = typed if typed in self.awaited else typed.strip()
        with as_validation_error():
            return validation.text(name, "name of an event", validation.MAX_KEY_LENGTH)

    def clean_payload(self) -> object:
        try:
            as_json(self.cleaned_data["payload"], "payload")
        except InvalidPayload as error:
            raise ValidationError(display.payload_problem(error)) from error
        return self.cleaned_data["payload"]


class SendEvent(StepAction):
    name, short_description = "send_event", _("Send an event")

    def respond(self) -> HttpResponse | None:
        store, waits_for = self.store, self.row.waitsFor if is_live(self.row) else None
        form = EventForm(self.data, events.awaited_by(store, str(self.row.workflow), waits_for))
        if not form.is_valid():
            return self.ask(form)
        event, payload = form.cleaned_data["event"], form.cleaned_data["payload"]
        try:
            is_sent = is_live(self.row) and events.send(store, self.row.pKey, event, payload)
        except (InvalidArgument, InvalidPayload) as error:
            form.add_error(None, display.payload_problem(error))
            return self.ask(form)
        if is_sent:
            self.done(gettext("The event “%s” was sent.") % event)
        else:
            self.refuse(gettext("Nothing was sent: the message is no longer live."))
        return None


class Withdraw(StepAction):
    name, short_description = "withdraw_event", _("Withdraw")

    def respond(self) -> HttpResponse | None:
        if (event := self.record) is None or not _can_withdraw(self.row, event):
            self.refuse(gettext("Nothing was done: the message no longer has that event."))
            return None
        warning = gettext(
            "The handler will not get this “%s”. If it has received it already, the message goes "
            "back to that wait: all later steps run again, even those that have succeeded, and "
            "their unfinished children are cancelled."
        )
        report = gettext("The event “%s” was withdrawn.") % event.name
        do = partial(control.withdraw, self.row, event.id)
        return self.confirm(warning % event.name, do, report)


class EndSleep(StepAction):
    name = "end_sleep"

    def respond(self) -> None:
        # The button names its wait, so that a stale page cannot end a later one.
        wait = self.record
        if not (wait and _can_end(self.row, wait) and control.end_sleep(self.row, wait.id)):
            self.refuse(gettext("Nothing was done: the message is no longer in that wait."))
        else:
            self.done(gettext("The wait at “%s” was ended.") % wait.title)


class RetryFrom(StepAction):
    name, short_description = "retry_from", _("Retry from here")

    def respond(self) -> HttpResponse | None:
        if (step := self.record) is None or step.sort in EVENTS:
            self.refuse(gettext("Nothing was done: the message no longer has that step."))
            return None
        warning = gettext(
            "The message will be due now. “%s” and all later steps run again, even those that "
            "have succeeded, and their unfinished children are cancelled. Earlier steps keep "
            "their results. Events that the later steps received are received again."
        )
        report = gettext("The message runs again from “%s”.") % step.title
        do = partial(control.retry_from, self.row, step.id)
        return self.confirm(warning % step.title, do, report)


def is_live(row: Message) -> TypeGuard[AbstractDelayedMessage]:
    return not isinstance(row, ArchivedMessage)


def _can_end(row: Message, record: Record) -> bool:
    """A running handler has read its records already, and would not see the change."""
    return control.can_be_ended(record) and is_live(row) and not row.is_running


def _can_withdraw(row: Message, record: Record) -> bool:
    has_succeeded = isinstance(row, ArchivedMessage) and row.outcome == "succeeded"
    return record.sort == EVENT and not has_succeeded


def buttons(row: Message, record: Record) -> list[tuple[str, Text | None]]:
    """The name and the text of each action that suits a record."""
    if record.sort in EVENTS:
        return [(Withdraw.name, Withdraw.short_description)] if _can_withdraw(row, record) else []
    retry = RetryFrom.name, RetryFrom.short_description
    if _can_end(row, record):
        return [(EndSleep.name, waits.KINDS[record.sort].end_button), retry]
    return [retry]
