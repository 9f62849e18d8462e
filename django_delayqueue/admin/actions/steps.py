"""What an operator can do to one workflow, from its page. Each needs the change permission."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...exceptions import InvalidArgument, InvalidPayload
from ...lifecycle.steps import events
from ...lifecycle.steps.records import EVENT, RECEIVE, SLEEP
from ...maintenance import workflows
from ...models import ArchivedMessage
from ...status import steps
from ...status.steps import Entry
from ..base import Pages
from ..detail import problems
from ..editing.forms import EventForm
from .running import force_field


class StepAction:
    name: str
    short_description: Any
    do_not_call_in_templates = True

    def __init__(self, pages: Pages, request: HttpRequest, row: Any) -> None:
        self.pages, self.request, self.row = pages, request, row
        self.entries = steps.entries(row)
        self.entry = next((e for e in self.entries if e.id == request.POST.get("step")), None)
        self.data = request.POST if "confirmed" in request.POST else None

    def respond(self) -> HttpResponse | None:
        """A form, or None once it has been done or refused."""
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

    def done(self, text: str) -> None:
        self.pages.write_log(self.request, self.row, text, object_id=self.pages.object_id(self.row))
        self.pages.message_user(self.request, text, messages.SUCCESS)

    def refuse(self, reason: str) -> None:
        self.pages.message_user(self.request, reason, messages.WARNING)


class SendEvent(StepAction):
    name, short_description = "send_event", _("Send an event")

    def respond(self) -> HttpResponse | None:
        awaited = [e.name for e in self.entries if e.sort == RECEIVE and e.finishedAt is None]
        form = EventForm(self.data, initial={"event": awaited[-1] if awaited else ""})
        if not form.is_valid():
            return self.ask(form)
        event, payload = form.cleaned_data["event"], form.cleaned_data["payload"]
        store = workflows.store_of(self.row)
        try:
            is_sent = is_live(self.row) and events.send(store, self.row.pKey, event, payload)
        except (InvalidArgument, InvalidPayload) as error:
            form.add_error(None, problems.of_payload(error))
            return self.ask(form)
        if is_sent:
            self.done(gettext("The event “%s” was sent.") % event)
        else:
            self.refuse(gettext("Nothing was sent: the message is no longer live."))
        return None


class EndSleep(StepAction):
    name, short_description = "end_sleep", _("End sleep now")

    def respond(self) -> None:
        # The button names its sleep, so that a stale page cannot end a later one.
        if self.entry and _can_end(self.row, self.entry) and workflows.end_sleep(self.row):
            self.done(gettext("The sleep “%s” was ended.") % str(self.entry))
        else:
            self.refuse(gettext("Nothing was done: the message is no longer in that sleep."))


class RetryFrom(StepAction):
    name, short_description = "retry_from", _("Retry from here")

    def respond(self) -> HttpResponse | None:
        if self.entry is None or self.entry.sort == EVENT:
            self.refuse(gettext("Nothing was done: the message no longer has that step."))
            return None
        form, name = forms.Form(self.data), str(self.entry)
        if is_running := is_live(self.row) and self.row.is_running:
            form.fields["force"] = force_field()
        if not form.is_valid():
            warning = gettext(
                "The message will be due now. “%s” and all later steps run again, even those that "
                "have succeeded, and their unfinished children are cancelled. Earlier steps keep "
                "their results. Events that the later steps received are received again."
            )
            return self.ask(form, warning % name)
        if is_running and not form.cleaned_data["force"]:
            self.refuse(gettext("Nothing was done: the message is running."))
        elif workflows.retry_from(self.row, self.entry.id):
            self.done(gettext("The message runs again from “%s”.") % name)
        else:
            reason = gettext(
                "Nothing was done. That happens if the message has changed in the meantime, or "
                "if it has finished and its key is in its queue again."
            )
            self.refuse(reason)
        return None


def is_live(row: Any) -> bool:
    return not isinstance(row, ArchivedMessage)


def _can_end(row: Any, entry: Entry) -> bool:
    """A running handler has read its records already, and would not see the change."""
    return entry.sort == SLEEP and entry.finishedAt is None and is_live(row) and not row.is_running


def of_row(row: Any) -> list[type[StepAction]]:
    return [SendEvent] if is_live(row) else []


def of_entry(row: Any, entry: Entry) -> list[type[StepAction]]:
    if entry.sort == EVENT:
        return []
    return [EndSleep, RetryFrom] if _can_end(row, entry) else [RetryFrom]


BY_NAME = {each.name: each for each in (SendEvent, EndSleep, RetryFrom)}
