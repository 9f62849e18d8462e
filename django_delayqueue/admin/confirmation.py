"""Running an action on one row, on a selection, or on all the rows that match the filters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION
from django.db import IntegrityError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext, ngettext

from ..core.utils import grouped
from ..exceptions import DelayQueueError
from ..models.querysets import in_state
from ..status.counting import count_up_to
from . import display
from .base import COUNT_LIMIT, Pages
from .display import Text
from .surprises import Surprise, are_accepted

Values = dict[str, Any]
"""A form's values, by the names of its fields."""

NAMED = 10
_CARRIED = (ACTION_CHECKBOX_NAME, "select_across", "q", "seen")


@dataclass(frozen=True)
class Action:
    """An admin action with an optional confirmation form, which writes to the admin's log."""

    apply: Callable[..., int]
    """Takes the rows and the form's values, and returns how many it has changed."""
    short_description: Text
    done: Text
    """A plural message that takes the count."""
    form: type[forms.Form] = forms.Form
    warning: Text | None = None
    """If set, the action always asks for confirmation."""
    permission: str = "change"
    suits: Callable[[Any], bool] = lambda row: True
    """Whether a row's own page has a button for it."""
    passes_over: Text | None = None
    """Shown when some rows were not changed, to say why."""
    can_force: bool = True
    caveat: Callable[[QuerySet[Model]], str | None] = lambda rows: None
    """Asked before the rows are changed, for a note on what that will not achieve."""
    surprises: Callable[[QuerySet[Model], Values], Iterable[Surprise]] = lambda *_: ()
    """Takes the rows and the form's values, if any yet. Each has to be seen before it acts."""
    initial: Callable[[QuerySet[Model]], Values] = lambda rows: {}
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
        self, model_admin: Pages, request: HttpRequest, rows: QuerySet[Model]
    ) -> HttpResponse | None:
        return _Run(self, model_admin, request, rows).respond()


def action(label: Text, done: Text, **options: Any) -> Callable[[Callable[..., int]], Action]:
    """Make an `Action` of a function that changes rows and returns how many."""
    return lambda apply: Action(apply, label, done, **options)


def force_field() -> forms.Field:
    """The checkbox that lets an action reach running messages."""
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
    """One request for an action: it asks for confirmation if need be, or acts and reports."""

    def __init__(
        self, action: Action, model_admin: Pages, request: HttpRequest, rows: QuerySet[Model]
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
        return self.admin.render_form(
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

    def _carry_out(self, form: forms.Form, values: Values) -> None:
        from ..campaigns import steering  # late, so that a process starts without it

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
        table = self.admin.get_queryset(self.request).using(self.rows.db)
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

    def _on_all(self, rows: QuerySet[Model], values: Values, text: str) -> tuple[int, int]:
        """Act on all matches. Its one log entry is written first, in case it fails part way."""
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

    def _on_each(self, rows: QuerySet[Model], values: Values, text: str) -> tuple[int, int]:
        """Act on one key at a time, so that the log names only those that did change."""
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
