"""What the page of a message says about it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

from django.contrib.admin.utils import display_for_field
from django.db.models import Field, Model
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext

from ..control import pauses
from ..core import clock
from ..db.columns import shape_of
from ..db.store import Store
from ..groups import blocked, status
from ..lifecycle.keys import EARLIER_RUN
from ..lifecycle.requeue import is_outdated
from ..lifecycle.trail import due_time_entry, last_declined
from ..models import (
    AbstractDelayedMessage,
    ArchivedMessage,
    DelayedMessage,
    WorkerRecord,
)
from ..models.columns import state_of
from ..models.fields import EpochField
from ..queues import Queue
from ..status import inventory
from . import display, payloads, waits
from .base import Context, Message, Pages, alias_of, db_parameter, may_see_payloads
from .display import Text

if TYPE_CHECKING:
    from .detail import DetailPages

NAMED = 10
PUBLIC_IN_TRAIL = ("event", "at", "due", "started", "attempt", "owner", "error")
"""What a user who may not see payloads is shown of the trail's entries."""

Fact = tuple[Text, object]
"""A label and a value."""


def describe(pages: "DetailPages", request: HttpRequest, row: Message) -> Context:
    """The page's notes, facts, links, longer texts and trail."""
    if isinstance(row, ArchivedMessage):
        context = _of_finished(pages, request, row)
    else:
        context = _of_live(pages, request, row)
    if not may_see_payloads(request):
        call = payloads.without_arguments(payloads.as_call(row.pKind, row.payload))
        return context | {"call": call, "trail": list(_trail(row, PUBLIC_IN_TRAIL))}
    return context | {
        "payload": payloads.of_message(Queue.of_kind(row.pKind), row.payload),
        "call": payloads.as_call(row.pKind, row.payload),
        "blocks": list(_longer_texts(row)),
        "trail": list(_trail(row)),
    }


def _of_live(pages: "DetailPages", request: HttpRequest, row: AbstractDelayedMessage) -> Context:
    due = gettext("Lease ends") if row.is_running else gettext("Due")
    has_time = state_of(row) not in ("held", "blocked")
    finished = partial(pages.list_url, request, ArchivedMessage)
    in_group = None if row.group is None else finished(**pages.same_group(row))
    return {
        "notes": [*_waits(pages, request, row), *_obstacles(request, row)],
        "facts": [
            (gettext("State"), display.state_badge(row)),
            *_memberships(pages, row),
            *([(due, display.when_exactly(row.scheduledAt))] if has_time else []),
            *_shared(request, row),
            (gettext("Format"), payloads.format_name(row.pKind)),
            *_of_fields(row, *_own_columns(pages, request)),
        ],
        "links": [
            (gettext("Finished with this key"), finished(**pages.same_key(row))),
            (gettext("Finished in this group"), in_group),
        ],
    }


def _of_finished(pages: "DetailPages", request: HttpRequest, row: ArchivedMessage) -> Context:
    same_key = pages.same_key(row)
    live = partial(pages.list_url, request, Queue.of_kind(row.pKind).model or DelayedMessage)
    in_group = None if row.group is None else live(**pages.same_group(row))
    return {
        "notes": list(_of_dead_letter(row)),
        "facts": [
            (gettext("Outcome"), display.outcome_badge(row)),
            *_memberships(pages, row),
            *_of_fields(row, *(["errorSummary"] if may_see_payloads(request) else [])),
            *_of_fields(row, "finishedAt", "startedAt"),
            *_shared(request, row),
            *_of_fields(row, "exportedAt"),
            (gettext("Format"), payloads.format_name(row.pKind)),
        ],
        "links": [
            (gettext("Live with this key"), live(**same_key)),
            (
                gettext("Finished with this key"),
                pages.page_url("changelist", **same_key),
            ),
            (gettext("Live in this group"), in_group),
        ],
    }


def _own_columns(pages: "DetailPages", request: HttpRequest) -> list[str]:
    """The table's own columns. They come with the payload, so only listed ones are public."""
    names = [field.name for field in shape_of(pages.model).own_fields]
    listed = pages.get_list_display(request)
    return names if may_see_payloads(request) else [name for name in names if name in listed]


def _memberships(pages: "DetailPages", row: Message) -> Iterator[Fact]:
    """Its queue, and its group and campaign as links to their rows in this table."""
    yield gettext("Queue"), row.queue_name
    if group := pages.group_link(row):
        yield gettext("Group"), group
    if row.campaign is not None:
        url = pages.page_url("changelist", campaign=row.campaign, db=db_parameter(row._state.db))
        yield gettext("Campaign"), format_html('<a href="{}">{}</a>', url, row.campaign)


def _of_fields(row: Model, *names: str) -> Iterator[Fact]:
    """The label and the value of each of these fields that has one."""
    for name in names:
        field, value = row._meta.get_field(name), getattr(row, name)
        if isinstance(field, Field) and value is not None:
            is_time = isinstance(field, EpochField)
            shown = display.when_exactly(value) if is_time else display_for_field(value, field, "")
            yield str(capfirst(field.verbose_name)), shown


def _shared(request: HttpRequest, row: Message) -> Iterator[Fact]:
    """The facts that live and finished messages both have."""
    counts = [name for name in ("failureCount", "lapseCount") if getattr(row, name)]
    yield from _of_fields(row, "priority", "attemptCount", *counts, "lastAttemptAt", "lockOwner")
    if may_see_payloads(request):
        yield from _progress(row)
    elif row.lastError:
        yield gettext("Last error"), display.error_class(row.lastError)
    yield from _of_fields(row, "scheduledAtInitially", "createdAt", "expiresAt", "replyTo")


def _progress(row: Message) -> Iterator[Fact]:
    progress = row.progress if isinstance(row.progress, dict) else {}
    done, total = progress.get("done"), progress.get("total")
    if total:
        bar = '<progress value="{0}" max="{1}"></progress> {0} / {1}'
        yield gettext("Progress"), format_html(bar, done, total)
    elif done is not None:
        yield gettext("Progress"), done


def _longer_texts(row: Message) -> Iterator[tuple[str, payloads.Shown]]:
    if row.lastError:
        yield gettext("Last error"), payloads.Shown(row.lastError)
    if isinstance(row, ArchivedMessage) and row.result is not None:
        yield gettext("Result"), payloads.of_value(row.result)
    if row.headers:
        yield gettext("Headers"), payloads.of_value(row.headers)
    if row.context:
        yield gettext("Context"), payloads.of_value(row.context)
    if isinstance(row, ArchivedMessage) and row.source:
        yield gettext("Its own table"), payloads.of_value(row.source)


def _trail(row: Message, only: Sequence[str] | None = None) -> Iterator[Context]:
    """The trail's entries, newest first. Another program may have written anything there."""
    entries = row.trail if isinstance(row.trail, list) else []
    for whole in reversed([entry for entry in entries if isinstance(entry, dict)]):
        entry = {name: value for name, value in whole.items() if only is None or name in only}
        at, due = entry.pop("at", None), entry.pop("due", None)
        if _is_time(due):
            entry[gettext("was due")] = display.exact(clock.to_datetime(due))
        if _is_time(started := entry.pop("started", None)):
            entry[gettext("started")] = display.exact(clock.to_datetime(started))
        entry.pop("lease", None)  # a token, which means nothing to people
        if isinstance(entry.get("error"), str):
            entry["error"] = entry["error"].removeprefix("builtins.")
        yield {
            "event": entry.pop("event", ""),
            "at": display.when_exactly(clock.to_datetime(at)) if _is_time(at) else "",
            "traceback": entry.pop("traceback", None),
            "details": ", ".join(f"{name}: {value}" for name, value in entry.items() if value),
        }


def _is_time(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value <= clock.LATEST


def _on_hold(row: AbstractDelayedMessage) -> str:
    entry = due_time_entry(row.trail)
    due_at = entry["due"] if entry else clock.to_ms(row.scheduledAtInitially)
    held = gettext("It is held: it will not run until somebody unholds or reschedules it.")
    if not clock.now_ms() < due_at <= clock.LATEST:
        return f"{held} {gettext('Unhold makes it due at once.')}"
    later = gettext("Unhold gives it back its time, %s.") % display.exact(clock.to_datetime(due_at))
    return f"{held} {later}"


def _obstacles(request: HttpRequest, row: AbstractDelayedMessage) -> Iterator[str]:
    """Why a live message has not been handled, or will not be."""
    state, using = state_of(row), alias_of(row)
    if state == "held":
        yield _on_hold(row)
    entry = last_declined(row.trail)
    if entry and row.scheduledAt and entry.get("due") == clock.to_ms(row.scheduledAt):
        note = gettext("It waits for a worker that has the code for it, and fails after a day.")
        said = gettext("The last worker said: %s") % entry.get("reason")
        yield f"{note} {said}" if may_see_payloads(request) else note
    if state == "due" and row.lockUuid:
        yield gettext("Its last holder went silent, so it is due to be delivered again.")
    earliest = row.scheduledAt if state in ("scheduled", "retrying") else clock.now()
    if state not in ("held", "running") and row.expiresAt and row.expiresAt <= earliest:
        yield gettext("It expires before it can run.")
    if pauses.is_paused(Store.of_kind(row.pKind, type(row), using)):
        yield gettext("Its queue is paused.")
    served = WorkerRecord.objects.using(using).serving().values_list("kinds", flat=True)
    is_taken_care_of = state == "running" or any(row.pKind in kinds for kinds in served)
    if not (is_taken_care_of or inventory.is_polled(row.pKind, using)):
        yield gettext("No live worker serves its queue.")


def _waits(pages: Pages, request: HttpRequest, row: AbstractDelayedMessage) -> Iterator[str]:
    """What a live message waits for in its group, or under its key."""
    if row.lockOwner == EARLIER_RUN:
        yield gettext("It waits until the handler of an earlier message with its key has returned.")
    if row.group is None:
        return
    using, state = alias_of(row), state_of(row)
    letters = [] if state == "running" else status.stopping(row.queue_name, using, [row.group])
    if letters:
        names = _links(pages, request, ArchivedMessage, using, [each.pk for each in letters])
        note = gettext("Its group is stopped until this is retried, skipped or discarded: {}.")
        yield format_html(note, names)
    elif state == "blocked" and row.waitsFor is None:  # or else its own handler waits
        causes = blocked.causes(
            Store.of_kind(row.pKind, row._meta.concrete_model or type(row), using), row
        )
        yield from list(_of_causes(pages, request, row, causes)) or [
            gettext("Nothing holds its group back now. It waits for a worker to come to it.")
        ]


def _of_causes(
    pages: Pages, request: HttpRequest, row: AbstractDelayedMessage, causes: blocked.Causes
) -> Iterator[str]:
    def naming(note: str, ids: Sequence[int]) -> str:
        return format_html(note, _links(pages, request, pages.model, alias_of(row), ids))

    def timing(note: str, at: int) -> str:
        return format_html(note, display.when_exactly(clock.to_datetime(at)))

    if causes.merged_into:
        note = gettext("A debounce has merged it into {}, and it finishes with that.")
        yield naming(note, [causes.merged_into])
    if causes.running:
        yield naming(
            gettext("Its group can run no more at once. It waits behind {}."), causes.running
        )
    if causes.front:
        yield naming(gettext("It waits behind {}, which is first in its group."), [causes.front])
        first = pages.get_queryset(request).using(alias_of(row)).filter(pk=causes.front)
        yield from filter(None, map(waits.reason, first))
    if causes.orphan_until:
        note = gettext(
            "It waits for a handler whose message has been removed or changed. "
            "That handler's lease ends on {}."
        )
        yield timing(note, causes.orphan_until)
    if causes.paused_until == pauses.FOR_GOOD:
        yield gettext("Its group is paused.")
    elif causes.paused_until:
        yield timing(gettext("Its group is paused until {}."), causes.paused_until)
    if causes.rate_until:
        yield timing(gettext("Its group's rate allows the next start on {}."), causes.rate_until)
    if causes.debounce_until:
        note = gettext("Its group's debounce ends on {}, unless another offer puts that off.")
        yield timing(note, causes.debounce_until)


def visible_links(
    pages: Pages, request: HttpRequest, model: type[Message], using: str, ids: Sequence[int]
) -> list[str]:
    """The key and state of each of these messages that the user may view."""
    urls = pages.visible_urls(request, model, using, ids)
    is_live = model is not ArchivedMessage
    columns = ("scheduledAt", "lockUuid", "failureCount") if is_live else ("outcome",)
    names: list[str] = []
    for row in (
        model._base_manager.using(using).filter(pk__in=urls).only("pKey", *columns).order_by("pk")
    ):
        badge = (
            display.outcome_badge(row)
            if isinstance(row, ArchivedMessage)
            else display.state_badge(row)
        )
        names.append(format_html('<a href="{}">{}</a> {}', urls[row.pk], row.pKey, badge))
    return names


def _links(
    pages: Pages, request: HttpRequest, model: type[Message], using: str, ids: Sequence[int]
) -> str:
    """Links to these messages. Those that the user may not view are counted, and not named."""
    names = visible_links(pages, request, model, using, ids[:NAMED])
    if others := len(ids) - len(names):
        unnamed = ngettext("%d other message", "%d other messages", others)
        names.append(unnamed % others)
    return format_html_join(", ", "{}", [(name,) for name in names])


def _of_dead_letter(letter: ArchivedMessage) -> Iterator[str]:
    if status.is_stopping(letter):
        yield (
            gettext("It stops its group, “%s”, until it is retried, skipped or discarded.")
            % letter.group
        )
    if letter.outcome != "succeeded" and (reason := why_not_retried(letter)):
        yield reason


def why_not_retried(letter: ArchivedMessage) -> str | None:
    """Why a retry would leave this finished message alone, or None if it would not."""
    same = {"pKind": letter.pKind, "pKey": letter.pKey}
    label = letter.source["model"] if letter.source else DelayedMessage._meta.label
    using, model = alias_of(letter), inventory.table_named(label)
    archive = ArchivedMessage.objects.using(using)
    if model and model._base_manager.using(using).filter(**same).exists():
        reason = gettext("“%s” cannot be retried, because its queue has that key again.")
    elif archive.filter(is_outdated(archive), pk=letter.pk).exists():
        reason = gettext("“%s” cannot be retried, because that key has been offered again since.")
    else:
        return None
    return str(reason % letter.pKey)
