"""Which rows an action is for: those that the user was shown, however long ago that was."""

from collections.abc import Iterator

from django.apps import apps
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core import signing
from django.core.exceptions import BadRequest
from django.db.models import AutoField, Max, Model, QuerySet
from django.forms import BooleanField
from django.http import HttpRequest
from django.utils.translation import gettext, ngettext

from ..models import Queued
from ..status.counting import Count
from . import filters
from .base import COUNT_LIMIT, Pages, seen_at
from .surprises import Surprise

_CARRIED = (ACTION_CHECKBOX_NAME, "select_across", "q")

Bounds = tuple[list[str] | None, int | None]
"""The ids of a selection, if it is small enough, or else perhaps the highest that it can have."""


def is_on_all(request: HttpRequest) -> bool:
    return bool(BooleanField().to_python(request.POST.get("select_across")))


def _last_logged() -> int:
    return LogEntry.objects.aggregate(last=Max("pk"))["last"] or 0


class Selection:
    """The rows that were ticked, or all that matched a list's filters.

    A confirmation that gives a number carries those rows' ids, and the action keeps to them. More
    rows than are counted have no ids. They are those that match, as of when the list was drawn. A
    colleague's action can bring others among them, so the confirmation is then shown again.
    """

    def __init__(
        self, pages: Pages, request: HttpRequest, matching: QuerySet[Model], action: str
    ) -> None:
        from ..campaigns import steering  # late, so that a process starts without it

        self.pages, self.request, self.action = pages, request, action
        self.is_all = is_on_all(request)
        self.matching = matching.order_by()
        rows = pages.to_act_on(request, self.matching)
        self.first = [str(pk) for pk in pages.first_ids(request, rows, COUNT_LIMIT + 1)]
        # Rows that an import publishes meanwhile must not slip between its steering and the action.
        self.is_publishing = self.is_all and steering.has_unpublished(self.matching, action)
        is_unhold_all = self.is_all and action == "unhold"
        self.ends_holds = steering.on_hold(self.matching) if is_unhold_all else []
        """The campaigns that it takes off hold, even if they have no message."""
        is_confirmed = "named" in request.POST
        self.ids, self.last_id, self.last_logged = (
            self._confirmed() if is_confirmed else (*self._bounds(), _last_logged())
        )
        if self.ids is not None:
            rows = rows.filter(pk__in=self.ids)
        elif filters.depend_on_attempts(request):
            rows = rows.exclude(lastAttemptAt__gt=seen_at(request))
        self.rows = rows if self.last_id is None else rows.filter(pk__lte=self.last_id)

    def _bounds(self) -> Bounds:
        if not (self.is_publishing or len(self.first) > COUNT_LIMIT):
            return self.first, None
        model = self.pages.model
        # A `Queued` row has no time of offer, so only its id can tell that it is new.
        if not (issubclass(model, Queued) and isinstance(model._meta.pk, AutoField)):
            return None, None
        return None, model._base_manager.using(self.matching.db).aggregate(last=Max("pk"))["last"]

    def _confirmed(self) -> tuple[list[str] | None, int | None, int]:
        try:
            ids, last_id, last_logged = signing.loads(self.request.POST["named"], salt=self._salt)
        except signing.BadSignature as error:
            raise BadRequest("The confirmation does not name its messages.") from error
        return ids, last_id, last_logged

    @property
    def _salt(self) -> str:
        return f"django_delayqueue.selection.{self.pages.opts.label}"

    def hidden_fields(self) -> list[tuple[str, object]]:
        """What a confirmation has to post, for the action to have the same rows."""
        posted = [(name, value) for name in _CARRIED for value in self.request.POST.getlist(name)]
        bounds = [self.ids, self.last_id, self.last_logged]
        named = signing.dumps(bounds, salt=self._salt, compress=True)
        return [*posted, ("seen", seen_at(self.request)), ("named", named)]

    @property
    def count(self) -> Count:
        if self.ids is None:
            return Count(min(len(self.first), COUNT_LIMIT), capped=True)
        return Count(self.rows.count() if self.first else 0)

    def names(self, most: int) -> list[str]:
        """The names of the first few."""
        ids = (self.first if self.ids is None else self.ids)[:most]
        return [str(row) for row in self.pages.for_list(self.rows.filter(pk__in=ids))]

    def surprises(self) -> Iterator[Surprise]:
        """Warn that the rows have no ids, and may have changed in the admin since the question."""
        if self.ids is not None:
            return
        table = self.pages.opts.concrete_model
        models = [model for model in apps.get_models() if model._meta.concrete_model is table]
        since = LogEntry.objects.filter(pk__gt=self.last_logged, action_flag=CHANGE)
        if entry := since.filter(content_type__in=map(get_content_type_for_model, models)).first():
            text = gettext(
                "%s has changed messages since this form was opened. Any that match the list's "
                "filters now are included too."
            )
            yield Surprise("colleague", text % entry.user)

    def steer(self) -> None:
        """If these are whole campaigns, make the action cover their rows that are not messages."""
        from ..campaigns import steering

        # A cancel that has named its messages must spare an import that has begun since.
        is_named_cancel = self.action == "cancel" and self.ids is not None
        if self.is_all and self.action in steering.ACTIONS and not is_named_cancel:
            steering.steer(self.matching, self.action)

    def left_out(self) -> Iterator[str]:
        """Why rows that were chosen, or that the list has now, are not among `rows`."""
        matching = self.matching.count()
        if (newer := matching - self.rows.count()) > 0:
            note = ngettext(
                "%d message was left alone, because it arrived or changed after the page was "
                "loaded.",
                "%d messages were left alone, because they arrived or changed after the page was "
                "loaded.",
                newer,
            )
            yield note % newer
        if self.is_all and self.ids:
            yield from self._moved_on(self.ids, self.matching.filter(pk__in=self.ids).count())
        elif ticked := not self.is_all and set(self.request.POST.getlist(ACTION_CHECKBOX_NAME)):
            yield from self._moved_on(list(ticked), matching)
        elif not (matching or self.ends_holds):
            yield gettext("Too late: nothing matches now. They ran first, or have left this list.")

    def _moved_on(self, chosen: list[str], still_matching: int) -> Iterator[str]:
        if still_matching >= len(chosen):
            return
        table = self.pages.get_queryset(self.request).using(self.matching.db)
        still_there = table.filter(pk__in=chosen).count()
        if gone := len(chosen) - still_there:
            yield self.pages.too_late(gone)
        if (changed := still_there - still_matching) > 0:
            note = ngettext(
                "%d message was left alone, because it no longer matches the list's filters.",
                "%d messages were left alone, because they no longer match the list's filters.",
                changed,
            )
            yield note % changed
