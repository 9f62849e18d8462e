"""Running an action on one row, on a selection, or on all the rows that match the filters."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from django import forms
from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION
from django.db import IntegrityError
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext, ngettext, ngettext_lazy

from ..campaigns import steering
from ..core import clock
from ..core.utils import grouped
from ..db.columns import shape_of
from ..exceptions import DelayQueueError
from ..lifecycle import bulk, trail
from ..models.querysets import in_state
from ..status.counting import Count, count_up_to
from . import display
from .base import COUNT_LIMIT

# JOINED What an operator is told before an action, because it would send what they may not
# JOINED expect.

Rows = QuerySet[Any]


class Surprise(NamedTuple):
    name: str
    """The form posts it back to show that the text was seen. Another time has another name."""
    text: str


def are_accepted(request: HttpRequest, surprises: Iterable[Surprise]) -> bool:
    return all(each.name in request.POST.getlist("warned") for each in surprises)


def of_time(at: datetime | None) -> Iterator[Surprise]:
    if at is not None and clock.to_ms(at) <= clock.now_ms():
        text = gettext("%s is in the past. What is due then will go out at once.")
        yield Surprise(f"past {clock.to_ms(at)}", text % display.exact(at))


def of_rescheduling(
    rows: Rows, at: datetime | None = None, offset: float | None = None, force: bool = False
) -> Iterator[Surprise]:
    """Before the form is filled in, there is neither a time nor an offset."""
    rows = rows if force else rows.exclude(in_state("running"))
    yield from of_time(at)
    if offset is not None:
        due = Q(scheduledAt__lte=clock.now_ms() - round(offset * 1000))
        text = ngettext_lazy(
            "That puts %(count)s message in the past, so it will go out at once.",
            "That puts %(count)s messages in the past, so they will go out at once.",
            "number",
        )
        yield from _about(_count(rows.filter(due)), f"offset {offset}", text)
    elif shape_of(rows.model).has_keys:
        yield from of_ending_holds(rows)
    else:
        text = ngettext_lazy(
            "%(count)s message has succeeded already. With a new time it is sent a second time.",
            "%(count)s messages have succeeded already. With a new time they are sent again.",
            "number",
        )
        done = rows.filter(lastOutcome="succeeded", scheduledAt__isnull=True)
        yield from _about(_count(done), "succeeded", text)


def of_ending_holds(rows: Rows) -> Iterator[Surprise]:
    text = ngettext_lazy(
        "%(count)s message is on hold. A new time takes it off hold.",
        "%(count)s messages are on hold. A new time takes them off hold.",
        "number",
    )
    yield from _about(_count(rows.filter(in_state("held"))), "held", text)


def of_unholding(rows: Rows) -> Iterator[Surprise]:
    now = clock.now_ms()

    def fell_due(events: Any, first_due: datetime) -> bool:
        if (entry := trail.due_time_entry(events)) is None:  # held by an earlier version
            return clock.to_ms(first_due) <= now
        return bool(entry["at"] < entry["due"] <= now)

    text = ngettext_lazy(
        "%(count)s message fell due while it was held, so it will go out at once.",
        "%(count)s messages fell due while they were held, so they will go out at once.",
        "number",
    )
    count = _count_if(fell_due, rows.filter(in_state("held")), "trail", "scheduledAtInitially")
    yield from _about(count, "overdue", text)


def of_retrying(rows: Rows) -> Iterator[Surprise]:
    now = clock.now_ms()

    def was_due_later(events: Any, first_due: datetime) -> bool:
        entry = trail.due_time_entry(events)
        return bool((entry["due"] if entry else clock.to_ms(first_due)) > now)

    text = ngettext_lazy(
        "%(count)s cancelled message was not due until later, but will go out at once.",
        "%(count)s cancelled messages were not due until later, but will go out at once.",
        "number",
    )
    cancelled = rows.filter(outcome="cancelled")
    count = _count_if(was_due_later, cancelled, "trail", "scheduledAtInitially")
    yield from _about(count, "early", text)


def _about(count: Count, name: str, text: Any) -> Iterator[Surprise]:
    if count.value:
        yield Surprise(name, text % {"number": count.value, "count": display.number(count)})


def _count(rows: Rows) -> Count:
    return count_up_to(rows, "pk", COUNT_LIMIT)


def _count_if(test: Callable[..., bool], rows: Rows, *columns: str) -> Count:
    """For what no database can be asked. `test` takes the values of the columns."""
    chunks = ([pk for (pk,) in chunk] for chunk in bulk.walk(rows))
    table = rows.model._base_manager.using(rows.db)
    values = chain.from_iterable(table.filter(pk__in=ids).values_list(*columns) for ids in chunks)
    found = sum(1 for _ in islice((each for each in values if test(*each)), COUNT_LIMIT + 1))
    return Count(min(found, COUNT_LIMIT), found > COUNT_LIMIT)


NAMED = 10
_CARRIED = (ACTION_CHECKBOX_NAME, "select_across", "q", "seen")


@dataclass(frozen=True)
class Action:
    """An admin action with an optional confirmation form, which writes to the admin's log."""

    apply: Callable[..., int]
    """Takes the rows and the form's values, and returns how many it has changed."""
    short_description: Any
    done: Any
    """A plural message that takes the count."""
    form: type[forms.Form] = forms.Form
    warning: Any = None
    """If set, the action always asks for confirmation."""
    permission: str = "change"
    suits: Callable[[Any], bool] = lambda row: True
    """Whether a row's own page has a button for it."""
    passes_over: Any = None
    """Shown when some rows were not changed, to say why."""
    can_force: bool = True
    caveat: Callable[[QuerySet[Any]], str | None] = lambda rows: None
    """Asked before the rows are changed, for a note on what that will not achieve."""
    surprises: Callable[[QuerySet[Any], dict[str, Any]], Iterable[Surprise]] = lambda *_: ()
    """Takes the rows and the form's values, if any yet. Each has to be seen before it acts."""
    initial: Callable[[QuerySet[Any]], dict[str, Any]] = lambda rows: {}
    """The values that its form opens with."""

    @property
    def name(self) -> str:
        return self.apply.__name__

    __name__ = name
    do_not_call_in_templates = True

    @property
    def allowed_permissions(self) -> list[str]:
        return [self.permission]

    def __call__(
        self, model_admin: Any, request: HttpRequest, rows: QuerySet[Any]
    ) -> HttpResponse | None:
        return _Run(self, model_admin, request, rows).respond()


def action(label: Any, done: Any, **options: Any) -> Callable[[Callable[..., int]], Action]:
    return lambda apply: Action(apply, label, done, **options)


def force_field() -> forms.Field:
    return forms.BooleanField(
        label=gettext("Include running messages"),
        required=False,
        help_text=gettext(
            "Their handlers are interrupted at their next step or raise_if_interrupted(), and run "
            "on until then. Only Cancel also stops a coroutine at once. Their outcome is ignored, "
            "so the work may be done twice. Otherwise, running messages are left alone."
        ),
    )


class _Run:
    def __init__(
        self, action: Action, model_admin: Any, request: HttpRequest, rows: QuerySet[Any]
    ) -> None:
        self.action, self.admin, self.request = action, model_admin, request
        self.rows = rows.order_by()
        self.on_all = forms.BooleanField().to_python(request.POST.get("select_across"))

    def respond(self) -> HttpResponse | None:
        if not self.rows.exists():
            self._report_missing(0, self._count_unmatched())
            return None
        form = self._form()
        values = form.cleaned_data if form.is_valid() else {}
        surprises = list(self.action.surprises(self.rows, values))
        must_ask = form.fields or self.action.warning or self.on_all
        if (must_ask and not form.is_valid()) or not are_accepted(self.request, surprises):
            return self._ask(form, surprises)
        try:
            self._carry_out(form, values)
        except (DelayQueueError, IntegrityError) as error:
            problem = gettext("The action stopped, perhaps part of the way through. %s")
            self._tell(messages.ERROR, problem % display.write_problem(error))
        return None

    def _form(self) -> forms.Form:
        if "confirmed" in self.request.POST:
            form = self.action.form(self.request.POST)
        else:
            form = self.action.form(initial=self.action.initial(self.rows))
        if self.action.can_force and (
            self.on_all or self.rows.filter(in_state("running")).exists()
        ):
            form.fields["force"] = force_field()
        return form

    def _ask(self, form: forms.Form, surprises: list[Surprise]) -> HttpResponse:
        count = count_up_to(self.rows, "pk", COUNT_LIMIT)
        lead = ngettext("This applies to %s message:", "This applies to %s messages:", count.value)
        carried = [(name, value) for name in _CARRIED for value in self.request.POST.getlist(name)]
        own = {"action": self.action.name, "index": 0, "confirmed": 1, "announced": count.value}
        response: HttpResponse = self.admin.render_form(
            self.request,
            form,
            title=self.action.short_description,
            original=self.action.short_description,
            submit=self.action.short_description,
            is_dangerous=self.action.permission == "delete",
            warning=self.action.warning,
            surprises=surprises,
            lead=lead % display.number(count),
            named=[str(row) for row in self.admin.for_list(self.rows)[:NAMED]],
            has_more=count.value > NAMED,
            hidden=[*carried, *own.items()],
            back=self.request.get_full_path(),
        )
        return response

    def _carry_out(self, form: forms.Form, values: dict[str, Any]) -> None:
        given = [_as_typed(form[name]) for name in values if form[name].data]
        text = ". ".join([str(self.action.short_description), *given]) + "."
        rows = self.admin.to_act_on(self.request, self.rows)
        caveat, unmatched = self.action.caveat(rows), self._count_unmatched()
        if self.on_all and (name := self.action.name) in steering.ACTIONS:
            steering.steer(self.rows, name)  # the action cannot tell, once the rows are narrowed
        changed, passed_over = (self._on_all if self.on_all else self._on_each)(rows, values, text)
        if changed:
            self._tell(messages.SUCCESS, self.action.done % changed)
        if changed and caveat:
            self._tell(messages.WARNING, caveat)
        if passed_over:
            note = ngettext(
                "%d message was left alone.", "%d messages were left alone.", passed_over
            )
            self._tell(messages.WARNING, f"{note % passed_over} {self.action.passes_over}")
        self._report_missing(changed + passed_over, unmatched)

    def _count_unmatched(self) -> int:
        """The selected rows that are still there, but that the list's filters now leave out."""
        ids = set(self.request.POST.getlist(ACTION_CHECKBOX_NAME))
        if self.on_all or (matching := self.rows.count()) >= len(ids):
            return 0
        table: QuerySet[Any] = self.admin.get_queryset(self.request).using(self.rows.db)
        return table.filter(pk__in=ids).count() - matching

    def _report_missing(self, found: int, unmatched: int) -> None:
        """Warn of the rows that were chosen, but had moved on by the time of the action."""
        if self.on_all:
            announced = self.request.POST.get("announced", "")
            chosen = int(announced) if announced.isdecimal() and len(announced) < 10 else 1
        else:
            chosen = len(set(self.request.POST.getlist(ACTION_CHECKBOX_NAME))) or 1
        if (gone := chosen - found - unmatched) > 0:
            self._tell(messages.WARNING, self.admin.too_late(gone))
        if unmatched > 0:
            note = ngettext(
                "%d message was left alone, because it no longer matches the list's filters. It "
                "may have fallen due or started.",
                "%d messages were left alone, because they no longer match the list's filters. "
                "They may have fallen due or started.",
                unmatched,
            )
            self._tell(messages.WARNING, note % unmatched)

    def _tell(self, level: int, text: str) -> None:
        self.admin.message_user(self.request, text, level)

    def _on_all(self, rows: QuerySet[Any], values: dict[str, Any], text: str) -> tuple[int, int]:
        """Writes a single log entry, and does so first, in case the action fails part way."""
        query = "&".join(f"{name}={value}" for name, value in self.request.GET.items())
        subject = gettext("All that match ?%s") % query if query else gettext("All")
        entry = self.admin.write_log(self.request, subject, text, flag=self._flag)
        spares_running = self.action.can_force and not values.get("force")
        self.admin.log_keys(entry, rows.exclude(in_state("running")) if spares_running else rows)
        matching = self.rows.count()
        changed = self.action.apply(rows, **values)
        entry.change_message = f"{text} {self.action.done % changed}"
        entry.save(update_fields=["change_message"])
        return changed, max(matching - changed, 0)

    def _on_each(self, rows: QuerySet[Any], values: dict[str, Any], text: str) -> tuple[int, int]:
        """One key at a time, so that the log names only those that did change."""
        selected = list(self.admin.for_list(self.rows))
        changed = 0
        for same in grouped(selected, self.admin.identity).values():
            if count := self.action.apply(rows.filter(pk__in=[row.pk for row in same]), **values):
                newest = max(same, key=lambda row: row.pk)
                object_id = self.admin.object_id(newest)
                self.admin.write_log(
                    self.request, newest, text, object_id=object_id, flag=self._flag
                )
                changed += count
        return changed, len(selected) - changed

    @property
    def _flag(self) -> int:
        return DELETION if self.action.permission == "delete" else CHANGE


def _as_typed(field: forms.BoundField) -> str:
    is_ticked = isinstance(field.field, forms.BooleanField)
    return str(field.label) if is_ticked else f"{field.label}: {field.value()}"
