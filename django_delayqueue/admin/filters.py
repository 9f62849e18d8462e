"""The filters beside the lists. A value that makes no sense raises ValidationError."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ORDER_VAR, PAGE_VAR, SEARCH_VAR, ChangeList
from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock
from ..core.clock import DAY_MS, HOUR_MS
from ..db.columns import QueuedShape
from ..db.store import states_at
from ..models import ArchivedMessage, Queued
from ..models.querysets import KindQuerySet
from ..models.queued import IS_STOPPED
from ..status.counting import AHEAD, FAILED_FOR_GOOD, falling_due
from . import display, search
from .base import TEMPLATES, ModelAdmin, may_see_payloads, seen_at
from .display import Text
from .forms import MomentField

Rows = QuerySet[Model]
Choices = list[tuple[str, Text]]

MAX_CHOICES = 50
BEFORE_BLOCKED = Q(scheduledAt__lt=clock.BLOCKED)
"""Blocked rows come last in the poll index, and their due time is not a real one."""


class Filter(admin.SimpleListFilter):
    """A filter that refuses any value that is not one of its choices."""

    options: Mapping[str, Text] = {}

    def __init__(self, request: HttpRequest, *args: Any) -> None:
        self.now = seen_at(request)
        """For an action, time stands still at the page that it was chosen on."""
        super().__init__(request, *args)

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        return [(value, capfirst(label)) for value, label in self.options.items()]

    def has_output(self) -> bool:
        # Django does not apply a filter that it does not show.
        return len(self.lookup_choices) > 1 or self.value() is not None

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        value = self.value()
        if not value:
            return queryset
        if value not in dict(self.lookup_choices):
            raise self.unknown_choice(value)
        return self.narrow(queryset, value)

    def unknown_choice(self, value: str) -> Exception:
        problem = gettext("The filter by %(title)s has no choice “%(value)s”.")
        return ValidationError(problem % {"title": self.title, "value": Truncator(value).chars(50)})

    def narrow(self, rows: Rows, value: str) -> Rows:
        raise NotImplementedError


class DatabaseFilter(Filter):
    title = _("database")
    parameter_name = "db"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return [(alias, alias) for alias in model_admin.databases()]

    def narrow(self, rows: Rows, value: str) -> Rows:
        return rows.using(value)

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        """The databases, without "All", since a list reads only one."""
        for alias, label in self.lookup_choices:
            yield {
                "selected": alias == changelist.root_queryset.db,
                "query_string": changelist.get_query_string({"db": alias}, remove=["queue"]),
                "display": label,
            }


class QueueFilter(Filter):
    title = _("queue")
    parameter_name = "queue"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        # Any name will do: a queue that has just been emptied is not a mistake.
        names = {*model_admin.queue_names(request)[:MAX_CHOICES], self.value() or ""} - {""}
        return [(name, name) for name in sorted(names)]

    def narrow(self, rows: Rows, value: str) -> Rows:
        return cast("KindQuerySet[Model]", rows).in_queue(value)


class StateFilter(Filter):
    title = _("state")
    parameter_name = "state"
    options = display.STATES

    def narrow(self, rows: Rows, value: str) -> Rows:
        found = rows.filter(states_at(self.now)[value])
        return found.filter(BEFORE_BLOCKED) if value in AHEAD else found


class QueuedFilter(Filter):
    """Filters a `Queued` model by state, or by how its last attempt ended."""

    title = _("queue state")
    parameter_name = "queue_state"
    options = {state: display.STATES[state] for state in QueuedShape.states}
    options |= {"stopped": _("stopped"), **dict(Queued.LastOutcome.choices)}
    options |= {"dead": _("failed for good")}

    def unknown_choice(self, value: str) -> Exception:
        return IncorrectLookupParameters()  # what Django's own changelist expects

    def narrow(self, rows: Rows, value: str) -> Rows:
        if value == "dead":
            return rows.filter(FAILED_FOR_GOOD)
        if value == "stopped":
            return rows.filter(IS_STOPPED)
        if value == Queued.LastOutcome.UNATTEMPTED:
            return rows.filter(lastOutcome=value).exclude(IS_STOPPED)
        return rows.filter(states_at(self.now).get(value, Q(lastOutcome=value)))


class OutcomeFilter(Filter):
    title = _("outcome")
    parameter_name = "outcome"
    options = {**dict(ArchivedMessage.Outcome.choices), "failed": _("failed (dead letters)")}

    def narrow(self, rows: Rows, value: str) -> Rows:
        return rows.filter(outcome=value)


class LinkedFilter(Filter):
    """Selects what a number on a report page has counted. It is shown only once it is in use."""

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        value = self.value()
        return [] if value is None else [(value, self.label(value))]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        value = self.value()
        return queryset if value is None else self.narrow(queryset, value)

    def label(self, value: str) -> str:
        if "\0" in value:
            raise IncorrectLookupParameters
        return Truncator(value).chars(60)


class ErrorFilter(LinkedFilter):
    title = _("error")
    parameter_name = "error"

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if self.value() and not may_see_payloads(request):
            raise ValidationError(search.NOT_PERMITTED)
        return super().queryset(request, queryset)

    def label(self, value: str) -> str:
        return super().label(value) or gettext("(none recorded)")

    def narrow(self, rows: Rows, value: str) -> Rows:
        matches = Q(errorSummary=value)
        return rows.filter(matches if value else matches | Q(errorSummary__isnull=True))


class ErrorClassFilter(LinkedFilter):
    """Selects the rows whose error `display.error_class` shows as this."""

    title = _("class of error")
    parameter_name = "error_class"

    def narrow(self, rows: Rows, value: str) -> Rows:
        # Anything more than a name would let a user guess at the error's text.
        if not re.fullmatch(display.CLASS_NAME, value):
            raise self.unknown_choice(value)
        matches = Q(errorSummary__regex=display.summary_pattern(value))
        if value == display.SOME_ERROR:
            has_class = Q(errorSummary__regex=display.summary_pattern(display.CLASS_NAME))
            matches |= Q(errorSummary__gt="") & ~has_class
        return rows.filter(matches)


class CampaignFilter(LinkedFilter):
    """Selects one campaign. To offer them all as choices would read the whole table."""

    title = _("campaign")
    parameter_name = "campaign"

    def narrow(self, rows: Rows, value: str) -> Rows:
        return cast("KindQuerySet[Model]", rows).in_campaign(value)


class HolderFilter(LinkedFilter):
    title = _("holder")
    parameter_name = "lease_holder"

    def narrow(self, rows: Rows, value: str) -> Rows:
        return rows.filter(states_at(self.now)["running"], lockOwner=value)


class FallingDueFilter(LinkedFilter):
    """Selects an hour of the chart. It is named in UTC, since a local hour may happen twice."""

    title = _("hour of falling due")
    parameter_name = "falling_due"
    FORMAT = "%Y-%m-%dT%H:%MZ"

    @classmethod
    def value_for(cls, start: int) -> str:
        return datetime.fromtimestamp(start / 1000, UTC).strftime(cls.FORMAT)

    def _start(self, value: str) -> int:
        try:
            start = clock.to_ms(datetime.strptime(value, self.FORMAT).replace(tzinfo=UTC))
        except ValueError as error:
            raise IncorrectLookupParameters from error
        if not 0 <= start < clock.LATEST - DAY_MS:
            raise IncorrectLookupParameters
        return start

    def label(self, value: str) -> str:
        return gettext("From %s") % display.exact(clock.to_datetime(self._start(value)))

    def narrow(self, rows: Rows, value: str) -> Rows:
        start = self._start(value)
        return rows.filter(falling_due(start, start + HOUR_MS, self.now))


FROM_REPORTS = [HolderFilter, FallingDueFilter]
"""For every list of live messages, so that the report pages can link to it."""


class TimeFilter(Filter):
    """Some spans around now, and a form for any other."""

    template = f"{TEMPLATES}/time_filter.html"
    column: str
    spans: dict[str, tuple[Text, int, int]]
    """For each choice: its label, and its first and last hour, counted from now."""
    bounds = {"after": (_("From"), "gte"), "before": (_("Before"), "lt")}

    def __init__(self, request: HttpRequest, params: dict[str, list[str]], *args: Any) -> None:
        self.given = {name: params.pop(name, [""])[-1] for name in self.bounds}
        self.inputs = [(name, self.bounds[name][0], text) for name, text in self.given.items()]
        replaced = (*self.bounds, self.parameter_name, "p")
        self.other_parameters = [
            (name, value) for name, value in request.GET.items() if name not in replaced
        ]
        if any(self.given.values()):  # a range wins over a preset, which would narrow it unseen
            params.pop(str(self.parameter_name), None)
        self.options = {value: label for value, (label, *_hours) in self.spans.items()}
        super().__init__(request, params, *args)

    def expected_parameters(self) -> list[str | None]:
        return [self.parameter_name, *self.bounds]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        for name, text in self.given.items():
            if moment := MomentField(required=False).clean(text):
                queryset = queryset.filter(**{f"{self.column}__{self.bounds[name][1]}": moment})
        return super().queryset(request, queryset)

    def narrow(self, rows: Rows, value: str) -> Rows:
        span = [min(self.now + hours * HOUR_MS, clock.LATEST) for hours in self.spans[value][1:]]
        return rows.filter(**{f"{self.column}__range": span})

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        for value, label in [(None, gettext("All")), *self.lookup_choices]:
            query = dict.fromkeys(self.bounds) | {str(self.parameter_name): value}
            yield {
                "selected": value == self.value() and not any(self.given.values()),
                "query_string": changelist.get_query_string(query),
                "display": label,
            }


_EVER = clock.LATEST // HOUR_MS


class DueFilter(TimeFilter):
    title = _("due time")
    parameter_name = "due"
    column = "scheduledAt"
    spans = {
        "late": (_("over an hour ago"), -_EVER, -1),
        "hour": (_("in the next hour"), 0, 1),
        "day": (_("in the next 24 hours"), 0, 24),
        "week": (_("in the next 7 days"), 0, 7 * 24),
        "later": (_("later"), 7 * 24, _EVER),
    }

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        # Only if there is no other end, since SQLite keeps to one of two and may take the wider.
        has_no_end = self.given["after"] and not self.given["before"]
        return super().queryset(
            request, queryset.filter(BEFORE_BLOCKED) if has_no_end else queryset
        )


class FinishedFilter(TimeFilter):
    title = _("finishing time")
    parameter_name = "finished"
    column = "finishedAt"
    spans = {
        "hour": (_("in the past hour"), -1, _EVER),
        "day": (_("in the past 24 hours"), -24, _EVER),
        "week": (_("in the past 7 days"), -7 * 24, _EVER),
        "earlier": (_("earlier"), -_EVER, -7 * 24),
    }


def depend_on_attempts(request: HttpRequest) -> bool:
    """Whether an attempt could bring a message into the list that the request is for."""
    lasting = {"db", "queue", "campaign", SEARCH_VAR, ORDER_VAR, PAGE_VAR}
    terms = search.parse_or_nothing(request.POST.get(SEARCH_VAR, ""))
    return bool(request.GET.keys() - lasting) or any(each.reads_errors for each in terms)


def for_the_log(request: HttpRequest) -> str:
    """The list's filters and search, without what may quote a payload. Others read the log too."""
    shown = request.GET.dict()
    if shown.get("error"):
        shown["error"] = f"{display.error_class(shown['error'])} …"
    if shown.get(SEARCH_VAR):
        terms = search.parse_or_nothing(request.POST.get(SEARCH_VAR) or shown[SEARCH_VAR])
        shown[SEARCH_VAR] = " ".join(each.for_the_log() for each in terms)
    return "&".join(f"{name}={value}" for name, value in shown.items())
