"""The Groups page: those that are stuck, paused or limited, and the largest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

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
from .. import actions, display, facts, search, waits
from ..base import COUNT_LIMIT, Context, Pages, alias_of, may_see_payloads, require
from ..detail import DetailPages
from . import controls
from .links import Lists

SHOWN = 50
LARGEST_SHOWN = 20
SAMPLE = 10_000
ACTIONS = {action.name: action for action in (actions.retry, actions.skip)}

Sizes = dict[Location, Count]


class Name(NamedTuple):
    queue: str
    using: str
    group: str


class GroupsPage:
    """Lists a group only if the user may view one of its messages in that table's admin."""

    def __init__(self, pages: Pages, request: HttpRequest) -> None:
        self.pages, self.request = pages, request
        self.overview, self.lists = Overview(), Lists(pages, request)
        self.queue = request.GET.get("queue") or None
        self.names = [name for name in self.overview.names if self.queue in (None, name)]
        self.is_exact = "all" in request.GET
        self.cap = None if self.is_exact else COUNT_LIMIT
        self.has_capped_size = False

    def render(self) -> HttpResponse:
        stores = status.with_groups(
            [
                store
                for name in self.names
                for store in self._stores(name)
                if self.pages.may_view(self.request, store.model)
            ]
        )
        largest = self._largest(stores)
        stopped = self._stopped() if self.pages.may_view(self.request, ArchivedMessage) else None
        waiting = self._waiting(stores, largest["rows"])
        return self.pages.render_page(
            self.request,
            "groups",
            title=gettext("Groups"),
            original=gettext("Groups"),
            subtitle=self.queue,
            stopped=stopped,
            waiting=waiting,
            largest=largest,
            is_capped=any(each and each["is_partial"] for each in (stopped, waiting, largest))
            or self.has_capped_size,
            limit=display.whole(COUNT_LIMIT),
            sample=display.whole(SAMPLE),
            **self._controls(),
        )

    def _controls(self) -> Context:
        """These name groups that may have no message, so they are for those who may steer them."""
        if not self.pages.has_change_permission(self.request):
            return {}
        firsts = [controls.stores_of(self.overview, name)[0] for name in self.names]
        stores, group = list(filter(controls.has_groups, firsts)), self.request.GET.get("group")
        return {
            "may_change": True,
            "queues_with_groups": [store.queue.name for store in stores],
            "controlled": controls.of_groups(stores),
            "controls": controls.panel(stores[0], group)
            if self.queue and stores and group
            else None,
        }

    def _stores(self, name: str, using: str | None = None) -> list[Store]:
        stores = self.overview.whereabouts(name).stores.values()
        return [s for s in stores if s.shape.has_keys and using in (None, s.using)]

    def _groups(self, names: Sequence[Name]) -> list[Context]:
        """The cells of these groups, which are counted with one query for each database."""
        sizes = defaultdict[Name, Sizes](lambda: defaultdict(Count))
        for using, same in grouped(names, lambda name: name.using).items():
            lines = [
                (each, name.group) for name in same for each in self._stores(name.queue, using)
            ]
            for (store, group), size in zip(lines, status.sizes(lines, self.cap), strict=True):
                sizes[Name(store.queue.name, using, group)][store.location] += size
        return [self._group(name.queue, name.group, sizes[name]) for name in names]

    def _group(self, queue: str, group: str, sizes: Sizes) -> Context:
        """The cells that every table of the page has."""
        self.has_capped_size |= any(size.capped for size in sizes.values())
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
                    found += status.longest_stopped(name, using, SHOWN, self.cap)
                    total += count
        found = sorted(found, key=lambda stopped: stopped.letters[0].finishedAt)[:SHOWN]
        return {
            "rows": list(self._stopped_rows(found)),
            "total": display.number(total) if total.capped or total.value > len(found) else None,
            "is_partial": total.capped,
        }

    def _stopped_rows(self, found: Sequence[status.Stopped]) -> Iterator[Context]:
        urls = self._urls([stopped.letters[0] for stopped in found])
        archive = _archive_admin(self.pages)
        show_error = display.headline if may_see_payloads(self.request) else display.error_class
        groups = self._groups([Name(each.queue, each.using, each.group) for each in found])
        for stopped, group, url in zip(found, groups, urls, strict=True):
            letter, *others = stopped.letters
            if url:
                yield group | {
                    "letter": letter,
                    "letter_url": url,
                    "others": len(others),
                    "since": display.when(letter.finishedAt),
                    "error": show_error(letter.errorSummary),
                    "object_id": archive.object_id(letter),
                    "buttons": [
                        a for a in archive.row_actions(self.request, letter) if a.name in ACTIONS
                    ],
                }

    def _waiting(self, stores: Sequence[Store], largest: Sequence[Context]) -> Context:
        found, is_partial = [], False
        large = {(row["queue"], row["name"]) for row in largest}
        for store in stores:
            own = [group for queue, group in large if queue == store.queue.name]
            fronts, has_more = status.waiting_fronts(store, self.cap, own)
            found += fronts
            is_partial |= has_more
        found.sort(key=lambda row: (-row.failureCount, (row.queue_name, row.group) not in large))
        fronts = found[:SHOWN]
        groups = self._groups([Name(f.queue_name, alias_of(f), str(f.group)) for f in fronts])
        rows = [
            group | {"front": front, "front_url": url, "reason": waits.reason(front)}
            for front, group, url in zip(fronts, groups, self._urls(fronts), strict=True)
            if url
        ]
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
            self._group(g.queue, g.group, {location: g.size})
            for g, location in found[:LARGEST_SHOWN]
        ]
        return {"rows": rows, "is_partial": is_sampled}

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
