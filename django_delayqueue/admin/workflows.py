"""A workflow's part of a message's page: its timeline, its parent and its children."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..core import clock
from ..core.utils import grouped
from ..db.store import states_at
from ..models import ArchivedMessage, ChildResult, Gather
from ..models.columns import state_of
from ..status import inventory
from ..steps import control, gathers, records, status, waits
from ..steps.records import CANCELLED, EVENT, EVENTS, FAILURES, RAISED, STEP, Owned, Record
from ..steps.status import FIRST, LAST, Cursor, count_children
from . import display, facts, search
from .base import COUNT_LIMIT, Context, Message, Pages, alias_of, db_parameter, may_see_payloads
from .display import Text
from .facts import Fact
from .workflow_actions import SendEvent as SendEvent
from .workflow_actions import act as act
from .workflow_actions import buttons, is_live

ARCHIVED = dict(ArchivedMessage.Outcome.choices)
ENDINGS = ARCHIVED | {
    "dropped": _("dropped"),
    "moved": _("moved"),
    "replaced": _("replaced"),
    "lost": _("lost"),
}

PAGE_SIZE = 50
RESULT_LENGTH = 300

_ERRORS = (*FAILURES, RAISED)
_place = re.compile(r"(before|from)-([0-9]{1,10})-([0-9]{1,10})").fullmatch


class Timeline:
    """The steps, waits and events of a message, a page of them at a time."""

    def __init__(self, pages: Pages, request: HttpRequest, row: Message) -> None:
        self.pages, self.request, self.row = pages, request, row
        self.store, self.workflow = store, workflow = control.store_of(row), str(row.workflow)
        self.is_live = is_live(row)
        self.may_change = pages.has_change_permission(request, row)
        self.page = self._page()
        self.links = list(self._links())
        self.awaited = self._awaited()
        shown = [*self.page.records, *filter(None, [self.awaited])]
        unfinished = [e for e in shown if e.sort in waits.KINDS and e.finishedAt is None]
        self.answered = waits.answered(store, [Owned(workflow, each) for each in unfinished])
        self.received = status.received(store, workflow, self.page)
        self.gathers = gathers.read(store, {each.gather for each in shown if each.gather})
        # The results of waits and errors are small, and say how they ended.
        small = [e for e in self.page.records if e.sort in (*waits.KINDS, *_ERRORS)]
        parts = grouped(small, lambda each: each.sort in _ERRORS).values()  # these may be encrypted
        whole = {e.id: e for part in parts for e in status.readable(store, [r.id for r in part])}
        self.results = self._results(whole.values())
        self.items = [self._item(whole.get(each.id, each)) for each in self.page.records]
        self.is_capped = any(item["children"] and item["children"].is_capped for item in self.items)

    def _page(self) -> status.Page:
        if asked := _place(self.request.GET.get("steps", "")):
            at = Cursor(min(int(asked[2]), LAST.calls), min(int(asked[3]), LAST.events))
            count = PAGE_SIZE if asked[1] == "from" else -PAGE_SIZE
            if (page := status.page(self.store, self.workflow, at, count)).records:
                return page
        # It opens at the last page, which shows where the workflow stands.
        return status.page(self.store, self.workflow, LAST, -PAGE_SIZE)

    def _links(self) -> Iterator[tuple[str, str]]:
        """The text and the `steps` parameter of each link to another page."""
        if self.page.start != FIRST:
            yield gettext("First"), "from-{}-{}".format(*FIRST)
            yield gettext("Earlier"), "before-{}-{}".format(*self.page.start)
        if self.page.end != LAST:
            yield gettext("Later"), "from-{}-{}".format(*self.page.end)
            yield gettext("Last"), "last"

    def _awaited(self) -> Record | None:
        if not is_live(self.row) or state_of(self.row) not in ("blocked", "scheduled", "held"):
            return None
        return waits.current(self.store, self.workflow, self.row.waitsFor)

    def _results(self, whole: Iterable[Record]) -> dict[str, str]:
        """The text to show for each record, as far as this user may see it."""
        errors = {each.id: each.value["summary"] for each in whole if each.sort in _ERRORS}
        if not may_see_payloads(self.request):
            return {id: display.error_class(summary) or "" for id, summary in errors.items()}
        ids = [each.id for each in self.page.records if each.sort in (STEP, *EVENTS)]
        return errors | status.result_starts(self.store, ids, RESULT_LENGTH + 1)

    def _is_waiting(self, wait: Record) -> bool:
        is_late = wait.until is not None and wait.until <= clock.now_ms()
        return wait.finishedAt is None and not (wait.id in self.answered or is_late)

    def notes(self) -> Iterator[str]:
        """What it waits for. `waitsFor` alone does not tell, since that wait may be over."""
        if (wait := self.awaited) is not None and self._is_waiting(wait):
            note = waits.KINDS[wait.sort].note(wait)
            ended = self._ended(wait, self._unended(wait))
            yield format_html(note, name=wait.name, until=_when(wait.until), ended=ended)

    def _unended(self, record: Record) -> int:
        if (gather := self.gathers.get(record.gather or "")) is None:
            return 0
        return gather.pending if self.is_live else status.unended(self.store, gather, COUNT_LIMIT)

    def _ended(self, record: Record, unended: int) -> str | None:
        if (gather := self.gathers.get(record.gather or "")) is None:
            return None
        return gettext("%(ended)s of %(total)s ended") % {
            "ended": display.whole(gather.total - unended),
            "total": display.whole(gather.total),
        }

    def _item(self, record: Record) -> Context:
        result, gather = self.results.get(record.id, ""), self.gathers.get(record.gather or "")
        (hue, text), unended = self._badge(record), self._unended(record)
        took = record.finishedAt and (record.finishedAt - record.startedAt) / 1000
        is_early = record.finishedAt and record.until and record.finishedAt < record.until
        is_step = records.call_of(record.sort) == STEP
        return {
            "id": record.id,
            "name": record.title,
            "sort": _label(record),
            "hue": hue,
            "badge": display.badge(hue, text),
            "started": _when(record.startedAt),
            "took": display.span(took) if took and took >= 1 and record.sort != RAISED else None,
            "until": None if is_early or (is_step and not self.is_live) else _when(record.until),
            "until_label": gettext("Next attempt:") if is_step else gettext("Deadline:"),
            "remark": _remark(record),
            "result": result[:RESULT_LENGTH] + (" …" if len(result) > RESULT_LENGTH else ""),
            "ended": self._ended(record, unended),
            "children": gather and Children(self, gather, gather.pending - unended),
            "buttons": buttons(self.row, record) if self.may_change else [],
        }

    def _badge(self, record: Record) -> waits.Badge:
        if record.sort in EVENTS:
            return _of_event(record, self.received.get(record.id))
        if record.sort in FAILURES:
            return "failed", gettext("failed")
        if record.sort == CANCELLED:
            return "cancelled", gettext("cancelled")
        if (kind := waits.KINDS.get(record.sort)) is None:
            return "succeeded", gettext("done")
        if record.finishedAt is not None:
            return kind.once_finished(record)
        if self._is_waiting(record):
            return kind.while_waiting if self.is_live else ("cancelled", gettext("not finished"))
        return kind.once_answered if record.id in self.answered else kind.once_late


def _when(ms: int | None) -> Text | None:
    return None if ms is None else display.when_exactly(clock.to_datetime(ms))


def _label(record: Record) -> Text:
    if record.sort in waits.KINDS:
        return waits.KINDS[record.sort].label
    return gettext("event") if record.sort in EVENTS else gettext("step")


def _of_event(event: Record, is_received: bool | None) -> waits.Badge:
    if event.sort != EVENT:
        return "cancelled", gettext("withdrawn")
    if is_received:
        return "succeeded", gettext("received")
    return "pending", gettext("sent") if is_received is None else gettext("not received")


def _remark(record: Record) -> str | None:
    if record.sort in waits.KINDS and (remark := waits.KINDS[record.sort].remark(record)):
        return remark
    if record.sort == RAISED or record.attempts > 1:
        return ngettext("%d attempt", "%d attempts", record.attempts) % record.attempts
    return None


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

    def __init__(self, timeline: Timeline, gather: gathers.Gather, abandoned: int) -> None:
        self.pages, self.request, self.gather = timeline.pages, timeline.request, gather
        self.using, self.abandoned = timeline.store.using, abandoned
        self.cap = None if "all" in self.request.GET else COUNT_LIMIT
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
        ended = self._counts(results, _by_outcome(ENDINGS), ENDINGS)
        if self.abandoned:
            text = gettext("%s cancelled with their parent") % display.whole(self.abandoned)
            ended.append({"badge": display.badge("cancelled", text)})
        yield gettext("Ended"), ended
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
