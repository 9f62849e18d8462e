"""Running an action on one row, on a selection, or on all the rows that match the filters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.db import IntegrityError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext, ngettext

from ..core.utils import grouped
from ..exceptions import DelayQueueError
from ..lifecycle import bulk
from ..models.querysets import in_state
from ..status.counting import Count
from . import display, filters, surprises
from .base import Pages
from .display import Text
from .selection import Selection
from .surprises import Surprise

Values = dict[str, Any]
"""A form's values, by the names of its fields."""

NAMED = 10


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
        self.selection = Selection(model_admin, request, rows, action.name)
        self.rows = self.selection.rows
        # Of a selection with no end, a first question reads only enough to say that it is large.
        self.may_read_all = self.selection.ids is not None or "confirmed" in request.POST

    def respond(self) -> HttpResponse | None:
        if not ((count := self.selection.count) or self.selection.ends_holds):
            self._warn(self.selection.left_out())
            return None
        shown = self.action.initial(self.rows) if self.selection.ids is not None else {}
        form = self._form(shown)
        values = form.cleaned_data if form.is_valid() else {}
        found = list(self.action.surprises(self.rows, values)) if self.may_read_all else []
        found += [*surprises.of_changes(self.request, shown), *self.selection.surprises()]
        must_ask = form.fields or self.action.warning or self.selection.is_all
        if (must_ask and not form.is_valid()) or not surprises.are_accepted(self.request, found):
            return self._ask(form, count, found, surprises.opened_with(self.request, shown))
        try:
            self._carry_out(form, values)
        except (DelayQueueError, IntegrityError) as error:
            problem = gettext("The action stopped, perhaps part of the way through. %s")
            self._tell(messages.ERROR, problem % display.write_problem(error))
        return None

    def _form(self, initial: Values) -> forms.Form:
        if "confirmed" in self.request.POST:
            form = self.action.form(self.request.POST)
        else:
            form = self.action.form(initial=initial)
        if self.action.can_force and (
            self.selection.is_all or self.rows.filter(in_state("running")).exists()
        ):
            form.fields["force"] = force_field()
        return form

    def _ask(
        self, form: forms.Form, count: Count, found: list[Surprise], carried: Values
    ) -> HttpResponse:
        lead = ngettext("This applies to %s message:", "This applies to %s messages:", count.value)
        if self.selection.is_publishing:
            lead = gettext("This applies to %s messages, with all that an import is still adding:")
        elif count.capped:
            lead = gettext("This applies to %s messages, all that matched when the list was shown:")
        elif not count:
            lead = gettext("This applies to %s messages, and to those that later imports add.")
        own = {"action": self.action.name, "index": 0, "confirmed": 1, **carried}
        return self.admin.render_form(
            self.request,
            form,
            title=self.action.short_description,
            original=self.action.short_description,
            submit=self.action.short_description,
            is_dangerous=self.action.permission == "delete",
            warning=self.action.warning,
            surprises=found,
            lead=lead % display.number(count),
            named=self.selection.names(NAMED),
            has_more=count.value > NAMED or count.capped,
            hidden=[*self.selection.hidden_fields(), *own.items()],
            back=self.request.get_full_path(),
        )

    def _carry_out(self, form: forms.Form, values: Values) -> None:
        given = [_as_typed(form[name]) for name in values if form[name].data]
        text = ". ".join([str(self.action.short_description), *given]) + "."
        self.selection.steer()
        caveat, left_out = self.action.caveat(self.rows), list(self.selection.left_out())
        chosen = self.rows.count()
        changed = (self._on_all if self.selection.is_all else self._on_each)(values, text)
        if changed:
            self._tell(messages.SUCCESS, self.action.done % changed)
        if ended := ", ".join(self.selection.ends_holds):
            self._tell(messages.SUCCESS, gettext("Later imports will not be held in: %s.") % ended)
        if changed and caveat:
            self._warn([caveat])
        if (passed_over := chosen - changed) > 0:
            note = ngettext(
                "%d message was left alone.", "%d messages were left alone.", passed_over
            )
            self._warn([f"{note % passed_over} {self.action.passes_over}"])
        self._warn(left_out)

    def _tell(self, level: int, text: str) -> None:
        self.admin.message_user(self.request, text, level)

    def _warn(self, notes: Iterable[str]) -> None:
        for note in notes:
            self._tell(messages.WARNING, note)

    def _on_all(self, values: Values, text: str) -> int:
        """Act on all matches. Its one log entry is written first, in case it fails part way."""
        query = filters.for_the_log(self.request)
        subject = gettext("All that match ?%s") % query if query else gettext("All")
        entry = self.admin.write_log(self.request, subject, text, flag=self._flag)
        with bulk.witnessed_by(partial(self.admin.log_keys, entry)):
            changed = self.action.apply(self.rows, **values)
        entry.change_message = f"{text} {self.action.done % changed}"
        entry.save(update_fields=["change_message"])
        return changed

    def _on_each(self, values: Values, text: str) -> int:
        """Act on one key at a time, so that the log names only those that did change."""
        changed = 0
        for same in grouped(self.admin.for_list(self.rows), self.admin.identity).values():
            rows = self.rows.filter(pk__in=[row.pk for row in same])
            if count := self.action.apply(rows, **values):
                newest = max(same, key=lambda row: row.pk)
                object_id = self.admin.object_id(newest)
                self.admin.write_log(
                    self.request, newest, text, object_id=object_id, flag=self._flag
                )
                changed += count
        return changed

    @property
    def _flag(self) -> int:
        return DELETION if self.action.permission == "delete" else CHANGE


def _as_typed(field: forms.BoundField) -> str:
    is_ticked = isinstance(field.field, forms.BooleanField)
    return str(field.label) if is_ticked else f"{field.label}: {field.value()}"
