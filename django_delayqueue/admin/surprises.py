"""Warnings to be seen before an action, because it would send what an operator may not expect."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, islice
from typing import NamedTuple

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext, ngettext_lazy

from ..core import clock
from ..db.columns import shape_of
from ..lifecycle import bulk, trail
from ..models.querysets import in_state
from ..models.queued import IS_STOPPED, time_in
from ..status.counting import Count, count_up_to
from . import display
from .base import COUNT_LIMIT
from .display import Text

Rows = QuerySet[Model]


class Surprise(NamedTuple):
    """A warning that has to be seen before the action goes ahead."""

    name: str
    """The form posts it back to show that the text was seen. Another time has another name."""
    text: str


def are_accepted(request: HttpRequest, surprises: Iterable[Surprise]) -> bool:
    """Whether the posted form has shown all of these."""
    return all(each.name in request.POST.getlist("warned") for each in surprises)


def opened_with(request: HttpRequest, values: Mapping[str, object]) -> dict[str, object]:
    """The hidden fields in which a form remembers the values that it first showed."""
    shown = {f"was_{name}": "" if value is None else value for name, value in values.items()}
    return {name: request.POST.get(name, str(value)) for name, value in shown.items()}


def of_changes(request: HttpRequest, values: Mapping[str, object]) -> Iterator[Surprise]:
    """Warn that a value which the form is about to replace is no longer the one that it showed."""
    for name, value in values.items():
        if request.POST.get(f"was_{name}") not in (None, "", str(value)):
            now = display.exact(value) if isinstance(value, datetime) else value
            text = gettext("The messages have been changed since this form was opened.")
            if value is not None:
                text = gettext("That has been changed to %s since this form was opened.") % now
            yield Surprise(f"changed {name}", text)


def of_time(at: datetime | None) -> Iterator[Surprise]:
    if at is not None and clock.to_ms(at) <= clock.now_ms():
        text = gettext("%s is in the past. What is due then will go out at once.")
        yield Surprise(f"past {clock.to_ms(at)}", text % display.exact(at))


def of_rescheduling(
    rows: Rows, at: datetime | None = None, offset: float | None = None, force: bool = False
) -> Iterator[Surprise]:
    """Warn of what a new time or an offset would send. An unfilled form has neither."""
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
    """Warn that a new time takes held messages off hold."""
    text = ngettext_lazy(
        "%(count)s message is on hold. A new time takes it off hold.",
        "%(count)s messages are on hold. A new time takes them off hold.",
        "number",
    )
    yield from _about(_count(rows.filter(in_state("held"))), "held", text)


def of_unholding(rows: Rows) -> Iterator[Surprise]:
    """Warn of held messages whose time has passed."""
    now = clock.now_ms()

    def fell_due(events: object, first_due: datetime) -> bool:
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


def of_ending_stops(rows: Rows) -> Iterator[Surprise]:
    """Warn of a `Queued` model's stopped rows that would go out before their time."""
    now = clock.now_ms()
    text = ngettext_lazy(
        "%(count)s stopped message was not due until later. Resume would keep its time.",
        "%(count)s stopped messages were not due until later. Resume would keep their times.",
        "number",
    )
    count = _count_if(lambda note: time_in(note) > now, rows.filter(IS_STOPPED), "lockOwner")
    yield from _about(count, "early", text)


def of_resuming(rows: Rows) -> Iterator[Surprise]:
    """Warn of a `Queued` model's stopped rows whose time has passed."""
    now = clock.now_ms()
    text = ngettext_lazy(
        "The time of %(count)s message has passed, so it will go out at once.",
        "The times of %(count)s messages have passed, so they will go out at once.",
        "number",
    )
    count = _count_if(lambda note: time_in(note) <= now, rows.filter(IS_STOPPED), "lockOwner")
    yield from _about(count, "overdue", text)


def of_retrying(rows: Rows) -> Iterator[Surprise]:
    """Warn of cancelled messages that would go out before their time."""
    now = clock.now_ms()

    def was_due_later(events: object, first_due: datetime) -> bool:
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


def _about(count: Count, name: str, text: Text) -> Iterator[Surprise]:
    if count.value:
        yield Surprise(name, text % {"number": count.value, "count": display.number(count)})


def _count(rows: Rows) -> Count:
    return count_up_to(rows, "pk", COUNT_LIMIT)


def _count_if(test: Callable[..., bool], rows: Rows, *columns: str) -> Count:
    """Count the rows whose values of these columns pass a test that no database can make."""
    chunks = ([pk for (pk,) in chunk] for chunk in bulk.walk(rows))
    table = rows.model._base_manager.using(rows.db)
    values = chain.from_iterable(table.filter(pk__in=ids).values_list(*columns) for ids in chunks)
    found = sum(1 for _ in islice((each for each in values if test(*each)), COUNT_LIMIT + 1))
    return Count(min(found, COUNT_LIMIT), found > COUNT_LIMIT)
