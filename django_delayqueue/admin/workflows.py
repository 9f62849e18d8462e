"""A workflow's part of a message's page: its timeline, parent and children, and their buttons."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock
from ..core.utils import grouped
from ..db.store import states_at
from ..exceptions import InvalidArgument, InvalidPayload
from ..models import AbstractDelayedMessage, ArchivedMessage, ChildResult, Gather
from ..models.columns import state_of
from ..status import inventory
from ..steps import control, events, gathers, status
from ..steps.records import CANCELLED, EVENT, FAILURES, GATHER, RECEIVE, SLEEP, STEP, call_of
from ..steps.status import Entry, count_children
from . import display, facts, search
from .base import COUNT_LIMIT, Context, Message, Pages, alias_of, db_parameter, require
from .confirmation import force_field
from .display import Text
from .facts import Fact
from .forms import EventForm

ARCHIVED = dict(ArchivedMessage.Outcome.choices)
ENDINGS = ARCHIVED | {
    "dropped": _("dropped"),
    "moved": _("moved"),
    "replaced": _("replaced"),
    "lost": _("lost"),
}


PAGE_SIZE = 50
RESULT_LENGTH = 300

SORTS = {
    STEP: _("step"),
    SLEEP: _("sleep"),
    RECEIVE: _("wait for an event"),
    GATHER: _("gather"),
    EVENT: _("event"),
}


class Timeline:
    """The steps, waits and events of a message, a page of them at a time."""

    def __init__(self, pages: Pages, request: HttpRequest, row: Message) -> None:
        self.pages, self.request, self.row = pages, request, row
        self.is_live = _is_live(row)
        self.may_change = pages.has_change_permission(request, row)
        self.entries = status.entries(row)
        paginator = Paginator(self.entries, PAGE_SIZE)
        # It opens at the last page, which shows where the workflow stands.
        self.page = paginator.get_page(request.GET.get("steps", paginator.num_pages))
        self.awaited = self._last_wait()
        ids = [each.gather for each in (*self.page, self.awaited) if each and each.gather]
        self.gathers = Gather.objects.using(row._state.db).in_bulk(ids)
        ids = [each.id for each in self.page if each.has_result and each.sort in (STEP, EVENT)]
        self.results = status.result_starts(row, ids, RESULT_LENGTH + 1)
        self.results |= status.error_summaries(row, [e.id for e in self.page if e.sort in FAILURES])
        self.items = [self._item(each) for each in self.page]
        self.is_capped = any(item["children"] and item["children"].is_capped for item in self.items)

    def _last_wait(self) -> Entry | None:
        if not _is_live(self.row) or state_of(self.row) not in ("blocked", "scheduled", "held"):
            return None
        return next((e for e in reversed(self.entries) if e.waits_for == self.row.waitsFor), None)

    def _is_waiting(self, entry: Entry) -> bool:
        if entry.sort == GATHER:
            return entry.gather in self.gathers and self.gathers[entry.gather].pending > 0
        is_late = entry.until is not None and entry.until <= clock.now()
        return entry.finishedAt is None and not (entry.is_matched or is_late)

    def notes(self) -> Iterator[str]:
        """What it waits for. `waitsFor` alone does not tell, since that wait may be over."""
        wait = self.awaited
        if wait is None or not self._is_waiting(wait):
            return
        if wait.sort == GATHER:
            note = gettext("It waits for the children of “{name}”: {ended}.")
        elif wait.sort == SLEEP:
            note = gettext(
                "It sleeps in “{name}” until {until}. If it is run before then, it goes back to "
                "sleep. To end the sleep, use “End sleep now” under Steps."
            )
        elif wait.until is None:
            note = gettext("It waits for the event “{name}”, with no timeout.")
        else:
            note = gettext(
                "It waits for the event “{name}” until {until}. If it is run before then, it "
                "goes back to waiting."
            )
        until = display.when_exactly(wait.until)
        yield format_html(note, name=wait.name, until=until, ended=self._ended(wait))

    def _ended(self, entry: Entry) -> str | None:
        if (gather := self.gathers.get(entry.gather)) is None:
            return None
        return gettext("%(ended)s of %(total)s ended") % {
            "ended": display.whole(gather.total - gather.pending),
            "total": display.whole(gather.total),
        }

    def _item(self, entry: Entry) -> Context:
        result, gather = self.results.get(entry.id, ""), self.gathers.get(entry.gather)
        hue, status = self._status(entry)
        took = entry.finishedAt and (entry.finishedAt - entry.startedAt).total_seconds()
        is_early = entry.finishedAt and entry.until and entry.finishedAt < entry.until
        return {
            "id": entry.id,
            "name": str(entry),
            "sort": SORTS.get(call_of(entry.sort), entry.sort),
            "hue": hue,
            "badge": display.badge(hue, status),
            "started": display.when_exactly(entry.startedAt),
            "took": display.span(took) if took and took >= 1 else None,
            "until": None if is_early else display.when_exactly(entry.until),
            "result": result[:RESULT_LENGTH] + (" …" if len(result) > RESULT_LENGTH else ""),
            "ended": self._ended(entry),
            "children": gather and Children(self.pages, self.request, gather),
            "buttons": _buttons(self.row, entry) if self.may_change else [],
        }

    def _status(self, entry: Entry) -> tuple[str, str]:
        """The entry's colour, named by a state, and its text."""
        if entry.sort == EVENT:
            if entry.is_matched:
                return "succeeded", gettext("received")
            return "pending", gettext("not received")
        if entry.sort in FAILURES:
            return "failed", gettext("failed")
        if entry.sort == CANCELLED:
            return "cancelled", gettext("cancelled")
        if self._is_waiting(entry):
            if self.is_live:
                return "scheduled", gettext("waiting")
            return "cancelled", gettext("not finished")
        if entry.sort == GATHER:
            return "succeeded", gettext("ended")  # whether well or not, its children's counts say
        if entry.finishedAt is None:  # its handler has not come back to it
            return "due", gettext("event sent") if entry.is_matched else gettext("time is up")
        if entry.sort == RECEIVE and not entry.is_matched:
            return "expired", gettext("timed out")
        return "succeeded", gettext("done")


def parent_fact(pages: Pages, request: HttpRequest, row: Message) -> Iterator[Fact]:
    """The message that gathered this one, if it is a child."""
    using, id = alias_of(row), gathers.gather_id_of(row.pKey)
    if id is None:
        return
    shown = gettext("No longer stored")
    for gather in Gather.objects.using(using).filter(pk=id):
        same = {"pKind": gather.pKind, "pKey": gather.pKey, "workflow": gather.workflow}
        tables: list[type[Message] | None] = [inventory.table_named(gather.table), ArchivedMessage]
        for model in filter(None, tables):
            if ids := list(model._base_manager.using(using).filter(**same).values_list("pk")):
                links = facts.visible_links(pages, request, model, using, ids[0])
                shown = links[0] if links else gettext("A message that you may not view")
                break
    yield gettext("Parent"), shown


class Children:
    """Counts one gather's children by state. A count with a link matches that list's rows."""

    def __init__(self, pages: Pages, request: HttpRequest, gather: Gather) -> None:
        self.pages, self.request, self.gather = pages, request, gather
        self.using = alias_of(gather)
        self.cap = None if "all" in request.GET else COUNT_LIMIT
        self.is_capped = False
        self.lines = [(heading, counts) for heading, counts in self._lines() if counts]

    def _lines(self) -> Iterator[tuple[str, list[Context]]]:
        queues, live = json.loads(self.gather.queues), []
        for label, same in grouped(queues, lambda queue: queue[0]).items():
            if model := inventory.table_named(label):
                rows = self._rows(model, [kind for _label, kind in same])
                live += self._counts(rows, states_at(clock.now_ms()), display.STATES, "state")
        yield gettext("Live"), live
        # The parent has these even if their queue keeps no history, so no list shows them.
        results = ChildResult.objects.using(self.using).order_by("key")
        results = results.filter(gathers.keys_of(self.gather.id, "key"))
        yield gettext("Ended"), self._counts(results, _by_outcome(ENDINGS), ENDINGS)
        kept = self._rows(ArchivedMessage, [kind for _label, kind in queues])
        counts = self._counts(kept, _by_outcome(ARCHIVED), ARCHIVED, "outcome")
        yield gettext("Kept as finished messages"), counts

    def _rows(self, model: type[Model], kinds: list[str]) -> QuerySet[Model]:
        rows = model._base_manager.all()
        if self.pages.may_view(self.request, model):
            rows = self.pages.admin_site.get_model_admin(model).get_queryset(self.request)
        rows = rows.using(self.using).filter(gathers.keys_of(self.gather.id), pKind__in=kinds)
        return rows.order_by("pKind", "pKey")

    def _counts(
        self,
        rows: QuerySet[Model],
        states: Mapping[str, Q],
        labels: Mapping[str, Text],
        parameter: str = "",
    ) -> list[Context]:
        """A badge for each state. `parameter` names the list's filter by them, if there is one."""
        prefix = search.term("prefix", f"{gathers.KEY_START}{self.gather.id}/")
        query, found = {"q": prefix, "db": db_parameter(self.using)}, []
        for state, count in count_children(rows, states, self.cap).items():
            self.is_capped |= count.capped
            # Failures may lie beyond the rows that were read, and are what people look for.
            if count.value or (count.capped and state in ("failed", "retrying")):
                url = parameter and self.pages.list_url(
                    self.request, rows.model, **query, **{parameter: state}
                )
                badge = display.badge(state, f"{display.number(count)} {labels[state]}")
                found.append({"badge": badge, "url": url})
        return found


def _by_outcome(outcomes: Iterable[str]) -> dict[str, Q]:
    return {outcome: Q(outcome=outcome) for outcome in outcomes}


def act(
    pages: Pages, request: HttpRequest, name: str, row: Message, rows: QuerySet[Model]
) -> HttpResponse | None:
    """Answer a button of the timeline. `rows` selects `row`. A response is a form to fill in."""
    actions = {each.name: each for each in (SendEvent, EndSleep, RetryFrom)}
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
        self.entries = status.entries(row)
        self.entry = next((e for e in self.entries if e.id == request.POST.get("step")), None)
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
        store = control.store_of(self.row)
        try:
            is_sent = _is_live(self.row) and events.send(store, self.row.pKey, event, payload)
        except (InvalidArgument, InvalidPayload) as error:
            form.add_error(None, display.payload_problem(error))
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
        if self.entry and _can_end(self.row, self.entry) and control.end_sleep(self.row):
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
        if is_running := _is_live(self.row) and self.row.is_running:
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
        elif control.retry_from(self.row, self.entry.id):
            self.done(gettext("The message runs again from “%s”.") % name)
        else:
            reason = gettext(
                "Nothing was done. That happens if the message has changed in the meantime, or "
                "if it has finished and its key is in its queue again."
            )
            self.refuse(reason)
        return None


def _is_live(row: Message) -> TypeGuard[AbstractDelayedMessage]:
    return not isinstance(row, ArchivedMessage)


def _can_end(row: Message, entry: Entry) -> bool:
    """Whether it is a sleep that can be ended now.

    A running handler has read its records already, and would not see the change.
    """
    return entry.sort == SLEEP and entry.finishedAt is None and _is_live(row) and not row.is_running


def _buttons(row: Message, entry: Entry) -> list[type[StepAction]]:
    if entry.sort == EVENT:
        return []
    return [EndSleep, RetryFrom] if _can_end(row, entry) else [RetryFrom]
