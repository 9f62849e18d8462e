"""The overview: how each queue is doing."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ... import status
from ...maintenance.pause import set_paused
from ...models import ArchivedMessage, DelayedMessage, WorkerRecord
from ...storage.store import Store, database_of
from .. import display
from ..base import COUNT_LIMIT, ReportAdmin, db_parameter, require, without_request_transaction
from ..lists import filters
from . import charts, groups

QUEUES_PER_PAGE = 50
COLUMNS = {**display.STATES, "dead": _("dead")}


class OverviewAdmin(ReportAdmin):
    def get_urls(self) -> list[URLPattern]:
        own = [self.page_path("groups/", self.groups_view, "groups")]
        return [*without_request_transaction(own), *super().get_urls()]

    def groups_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        if request.method == "POST":
            return groups.act(self, request)
        return groups.GroupsPage(self, request).render()

    def report(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        overview = status.Overview()
        cap = None if "all" in request.GET else COUNT_LIMIT
        chosen = request.GET.get("queue") or None
        if chosen and chosen not in overview.names:
            problem = gettext("There is no queue of that name, so all are shown.")
            self.message_user(request, problem, messages.ERROR)
            chosen = None
        names = [chosen] if chosen else overview.names
        page = Paginator(names, QUEUES_PER_PAGE).get_page(request.GET.get("p"))
        stores = {name: _stores(overview, name) for name in page}
        queues = [overview.of(name, cap=cap) for name in page]
        link = partial(self._messages_url, request, stores[chosen][0]) if chosen else None
        falling_due, is_capped = charts.falling_due(
            [store for same in stores.values() for store in same],
            cap,
            link or partial(self.list_url, request, DelayedMessage),
        )
        is_capped |= any(queue.capped for queue in queues)
        return self.render_page(
            request,
            "overview",
            columns=COLUMNS.values(),
            rows=[self._row(request, queue, stores[queue.name][0]) for queue in queues],
            unserved=[kind for queue in queues for kind in queue.unserved_kinds],
            page=page,
            chosen=chosen,
            is_capped=is_capped,
            falling_due=falling_due,
            history=charts.history(chosen),
            errors_url=self.may_view(request, ArchivedMessage)
            and self.page_url("errors", model=ArchivedMessage, queue=chosen),
            groups_url=self.page_url("groups", queue=chosen),
            workers_url=self.list_url(request, WorkerRecord),
            **context,
        )

    def _row(self, request: HttpRequest, queue: status.QueueStatus, store: Store) -> dict[str, Any]:
        urls = {state: self._messages_url(request, store, state=state) for state in display.STATES}
        urls["dead"] = self.list_url(
            request,
            ArchivedMessage,
            outcome="failed",
            queue=queue.name,
            db=db_parameter(store.using),
        )
        age = queue.oldest_due_age
        return {
            "queue": queue,
            "cells": [
                {"state": state, "count": count, "text": display.number(count), "url": urls[state]}
                for state in COLUMNS
                for count in [queue.counts[state]]
            ],
            "stopped": display.number(queue.stopped_groups),
            "groups_url": self.page_url("groups", queue=queue.name),
            "oldest": None if age is None else display.span(age.total_seconds()),
        }

    def _messages_url(self, request: HttpRequest, store: Store, **query: Any) -> str | None:
        if not store.shape.has_keys:
            state = query.get("state")
            has_filter = state in filters.QueuedFilter.options
            return self.list_url(request, store.model, queue_state=state) if has_filter else None
        where = {"queue": store.queue.name, "db": db_parameter(store.using)}
        return self.list_url(request, store.model, **where, **query)

    def act(self, request: HttpRequest, action: str) -> None:
        name, overview = request.POST.get("queue", ""), status.Overview()
        if action not in ("pause", "resume") or name not in overview.names:
            self.message_user(request, gettext("There is no such queue or action."), messages.ERROR)
            return
        for store in {store.using: store for store in _stores(overview, name)}.values():
            set_paused(store, action == "pause")
        if action == "pause":
            done = gettext("“%s” is paused. Running messages finish, and no others start.") % name
        else:
            done = gettext("“%s” was resumed.") % name
        self.write_log(request, name, done)
        self.message_user(request, done, messages.SUCCESS)


def _stores(overview: status.Overview, name: str) -> list[Store]:
    """The stores of a queue name, declared ones first. There is always at least one."""
    where = overview.whereabouts(name)
    using = where.dead[0].db if where.dead else database_of(None, DelayedMessage)
    return list(where.stores.values()) or [Store.of_kind(name, DelayedMessage, using)]
