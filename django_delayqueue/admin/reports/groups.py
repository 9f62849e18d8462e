"""The Groups page: those that are stuck, and the largest."""

from collections.abc import Iterator, Sequence
from typing import cast

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext

from ...core.utils import grouped
from ...db.store import Location, Store, by_table
from ...groups import status
from ...models import ArchivedMessage
from ...status.counting import Count
from ...status.overview import Overview
from .. import actions, display, facts, search
from ..base import COUNT_LIMIT, Context, Pages, alias_of, require
from ..detail import DetailPages
from .links import Lists

SHOWN = 50
LARGEST_SHOWN = 20
SAMPLE = 10_000
ACTIONS = {action.name: action for action in (actions.retry, actions.skip)}

Sizes = dict[Location, Count]


class GroupsPage:
    """Lists a group only if the user may view one of its messages in that table's admin."""

    def __init__(self, pages: Pages, request: HttpRequest) -> None:
        self.pages, self.request = pages, request
        self.overview, self.lists = Overview(), Lists(pages, request)
        self.queue = request.GET.get("queue") or None
        self.names = [name for name in self.overview.names if self.queue in (None, name)]
        self.is_exact = "all" in request.GET
        self.cap = None if self.is_exact else COUNT_LIMIT

    def render(self) -> HttpResponse:
        stores = [
            store
            for name in self.names
            for store in self._stores(name)
            if self.pages.may_view(self.request, store.model) and status.has_any(store)
        ]
        shows_stopped = self.pages.may_view(self.request, ArchivedMessage)
        return self.pages.render_page(
            self.request,
            "groups",
            title=gettext("Groups"),
            original=gettext("Groups"),
            subtitle=self.queue,
            stopped=self._stopped() if shows_stopped else None,
            retrying=self._retrying(stores),
            largest=self._largest(stores),
            is_exact=self.is_exact,
            limit=display.whole(COUNT_LIMIT),
            sample=display.whole(SAMPLE),
        )

    def _stores(self, name: str, using: str | None = None) -> list[Store]:
        stores = self.overview.whereabouts(name).stores.values()
        return [s for s in stores if s.shape.has_keys and using in (None, s.using)]

    def _group(self, queue: str, using: str, group: str, sizes: Sizes | None = None) -> Context:
        """The cells that every table of the page has."""
        if sizes is None:
            tables = by_table(self._stores(queue, using))
            sizes = {same[0].location: status.size(same, group, self.cap) for same in tables}
        return {
            "queue": queue,
            "queue_url": self.pages.page_url("changelist", queue=queue),
            "name": group,
            "size": self.lists.number(sizes, queue=queue, q=search.term("group", group)),
        }

    def _stopped(self) -> Context:
        found, total = [], Count()
        for name in self.names:
            for using in self.overview.whereabouts(name).databases_with_dead:
                if count := status.count_stopped(name, using, self.cap):
                    found += status.longest_stopped(name, using, SHOWN)
                    total += count
        found = sorted(found, key=lambda stopped: stopped.letters[0].finishedAt)[:SHOWN]
        return {
            "rows": list(self._stopped_rows(found)),
            "total": display.number(total) if total.capped or total.value > len(found) else None,
        }

    def _stopped_rows(self, found: Sequence[status.Stopped]) -> Iterator[Context]:
        urls = self._urls([stopped.letters[0] for stopped in found])
        archive = _archive_admin(self.pages)
        for (using, queue, group, (letter, *others)), url in zip(found, urls, strict=True):
            if url:
                yield self._group(queue, using, group) | {
                    "letter": letter,
                    "letter_url": url,
                    "others": len(others),
                    "since": display.when(letter.finishedAt),
                    "error": display.headline(letter.errorSummary),
                    "object_id": archive.object_id(letter),
                    "buttons": [
                        a for a in archive.row_actions(self.request, letter) if a.name in ACTIONS
                    ],
                }

    def _retrying(self, stores: Sequence[Store]) -> Context:
        found, is_partial = [], False
        for store in stores:
            fronts, has_more = status.retrying(store, self.cap)
            found += fronts
            is_partial |= has_more
        fronts = sorted(found, key=lambda row: -row.failureCount)[:SHOWN]
        rows = []
        for front, url in zip(fronts, self._urls(fronts), strict=True):
            if url:
                queue, using = front.queue_name, alias_of(front)
                cells = {"front": front, "front_url": url, "next": display.when(front.scheduledAt)}
                rows.append(self._group(queue, using, str(front.group)) | cells)
        return {"rows": rows, "left_out": len(found) - len(fronts), "is_partial": is_partial}

    def _largest(self, stores: Sequence[Store]) -> Context:
        found, is_sampled, cap = [], False, None if self.is_exact else SAMPLE
        for sharing in by_table(stores):
            large, sampled = status.largest(sharing, LARGEST_SHOWN, cap)
            location = sharing[0].location
            visible = self.pages.visible_urls(self.request, *location, [g.first for g in large])
            found += [(each, location) for each in large if each.first in visible]
            is_sampled |= sampled
        found.sort(key=lambda pair: -pair[0].size.value)
        rows = [
            self._group(g.queue, location.using, g.group, {location: g.size})
            for g, location in found[:LARGEST_SHOWN]
        ]
        return {"rows": rows, "is_sampled": is_sampled}

    def _urls(self, rows: Sequence[Model]) -> list[str | None]:
        """The URL of each row, or None if the user may not view it."""
        urls: dict[tuple[type[Model], str], dict[int, str]] = {}
        for location, same in grouped(rows, lambda row: (type(row), alias_of(row))).items():
            urls[location] = self.pages.visible_urls(
                self.request, *location, [row.pk for row in same]
            )
        return [urls[type(row), alias_of(row)].get(row.pk) for row in rows]


def act(pages: Pages, request: HttpRequest) -> HttpResponse:
    """Retry or skip all the dead letters of a group, which the form names by one of them."""
    require(pages.may_view(request, ArchivedMessage))
    archive, back = _archive_admin(pages), HttpResponseRedirect(request.get_full_path())
    require(archive.has_change_permission(request))
    action = ACTIONS.get(request.POST.get("action", ""))
    letter = archive.get_object(request, request.POST.get(ACTION_CHECKBOX_NAME, ""))
    if action is None:
        pages.message_user(request, gettext("There is no such action."), messages.ERROR)
        return back
    if not isinstance(letter, ArchivedMessage) or not status.is_stopping(letter):
        note = gettext("Nothing was done: that dead letter no longer stops its group.")
        pages.message_user(request, note, messages.WARNING)
        return back
    where = letter.queue_name, alias_of(letter), [letter.group]
    letters = status.stopping(*where)
    require(all(action in archive.row_actions(request, each) for each in letters))
    rows = archive.get_queryset(request).using(alias_of(letter))
    question = action(archive, request, rows.filter(pk__in=[each.pk for each in letters]))
    if question is not None:
        return question
    if action is actions.retry and (left := status.stopping(*where)):
        reason = facts.why_not_retried(left[0]) or (
            gettext("“%s” could not be retried: its table refuses it now.") % left[0].pKey
        )
        advice = gettext("The group “%s” is still stopped. Skip lets it go on.") % letter.group
        pages.message_user(request, f"{reason} {advice}", messages.ERROR)
    return back


def _archive_admin(pages: Pages) -> DetailPages:
    return cast(DetailPages, pages.admin_site.get_model_admin(ArchivedMessage))
