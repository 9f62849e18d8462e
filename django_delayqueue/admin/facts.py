"""What the page of a message says about it."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from django.contrib.admin.utils import display_for_field
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext

from ..core import clock
from ..db.store import Store
from ..groups import blocked, status
from ..lifecycle.keys import EARLIER_RUN
from ..lifecycle.requeue import is_outdated
from ..lifecycle.trail import due_time_entry, last_declined
from ..models import ArchivedMessage, DelayedMessage, QueueState, WorkerRecord
from ..models.columns import state_of
from ..models.fields import EpochField
from ..status import inventory
from . import display, payloads
from .base import Pages

Fact = tuple[str, Any]


def of_fields(row: Any, *names: str) -> Iterator[Fact]:
    """The label and the value of each of these fields that has one."""
    for name in names:
        field, value = row._meta.get_field(name), getattr(row, name)
        if value is not None:
            is_time = isinstance(field, EpochField)
            shown = display.when_exactly(value) if is_time else display_for_field(value, field, "")
            yield capfirst(field.verbose_name), shown


def format_of(row: Any) -> Fact:
    return gettext("Format"), payloads.format_name(row.pKind)


def shared(row: Any) -> Iterator[Fact]:
    """Those that live and finished messages both have."""
    counts = [name for name in ("failureCount", "lapseCount") if getattr(row, name)]
    yield from of_fields(row, "priority", "attemptCount", *counts, "lastAttemptAt", "lockOwner")
    progress = row.progress if isinstance(row.progress, dict) else {}
    done, total = progress.get("done"), progress.get("total")
    if total:
        bar = '<progress value="{0}" max="{1}"></progress> {0} / {1}'
        yield gettext("Progress"), format_html(bar, done, total)
    elif done is not None:
        yield gettext("Progress"), done
    yield from of_fields(row, "scheduledAtInitially", "createdAt", "expiresAt", "replyTo")


def blocks(row: Any) -> Iterator[tuple[str, payloads.Shown]]:
    """The longer texts, other than the payload."""
    if row.lastError:
        yield gettext("Last error"), payloads.Shown(row.lastError)
    if getattr(row, "result", None) is not None:
        yield gettext("Result"), payloads.of_value(row.result)
    if row.headers:
        yield gettext("Headers"), payloads.of_value(row.headers)
    if row.context:
        yield gettext("Context"), payloads.of_value(row.context)
    if getattr(row, "source", None):
        yield gettext("Its own table"), payloads.of_value(row.source)


def trail(row: Any) -> Iterator[dict[str, Any]]:
    """Newest first. Another program may have written anything here."""
    entries = row.trail if isinstance(row.trail, list) else []
    for entry in reversed([dict(entry) for entry in entries if isinstance(entry, dict)]):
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


def _is_time(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value <= clock.LATEST


def _on_hold(row: Any) -> str:
    entry = due_time_entry(row.trail)
    due_at = entry["due"] if entry else clock.to_ms(row.scheduledAtInitially)
    held = gettext("It is held: it will not run until somebody unholds or reschedules it.")
    if not clock.now_ms() < due_at <= clock.LATEST:
        return f"{held} {gettext('Unhold makes it due at once.')}"
    later = gettext("Unhold gives it back its time, %s.") % display.exact(clock.to_datetime(due_at))
    return f"{held} {later}"


def obstacles(row: Any) -> Iterator[str]:
    """Why a live message has not been handled, or will not be."""
    state, using = state_of(row), row._state.db
    if state == "held":
        yield _on_hold(row)
    entry = last_declined(row.trail)
    if entry and row.scheduledAt and entry.get("due") == clock.to_ms(row.scheduledAt):
        yield gettext(
            "It waits for a worker that has the code for it, and fails after a day. The last "
            "worker said: %s"
        ) % entry.get("reason")
    if state == "due" and row.lockUuid:
        yield gettext("Its last holder went silent, so it is due to be delivered again.")
    earliest = row.scheduledAt if state in ("scheduled", "retrying") else clock.now()
    if state not in ("held", "running") and row.expiresAt and row.expiresAt <= earliest:
        yield gettext("It expires before it can run.")
    if QueueState.objects.using(using).filter(name=row.queue_name, paused=True).exists():
        yield gettext("Its queue is paused.")
    served = WorkerRecord.objects.using(using).alive().values_list("kinds", flat=True)
    is_taken_care_of = state == "running" or any(row.pKind in kinds for kinds in served)
    if not (is_taken_care_of or inventory.is_polled(row.pKind, using)):
        yield gettext("No live worker serves its queue.")


# JOINED What the page of a message says about its group and its key.

NAMED = 10


def of_message(pages: Pages, request: HttpRequest, row: Any) -> Iterator[str]:
    """What a live message waits for."""
    if row.lockOwner == EARLIER_RUN:
        yield gettext("It waits until the handler of an earlier message with its key has returned.")
    if row.group is None:
        return
    using, state = row._state.db, state_of(row)
    letters = [] if state == "running" else status.stopping(row.queue_name, using, [row.group])
    if letters:
        names = _links(pages, request, ArchivedMessage, using, [each.pk for each in letters])
        note = gettext("Its group is stopped until this is retried, skipped or discarded: {}.")
        yield format_html(note, names)
    elif state == "blocked" and row.waitsFor is None:  # or else its own handler waits
        causes = blocked.causes(Store.of_kind(row.pKind, row._meta.concrete_model, using), row)
        yield from list(_of_causes(pages, request, row, causes)) or [
            gettext("Nothing holds its group back now. It waits for a worker to come to it.")
        ]


def _of_causes(
    pages: Pages, request: HttpRequest, row: Any, causes: blocked.Causes
) -> Iterator[str]:
    def naming(note: str, ids: Sequence[int]) -> str:
        return format_html(note, _links(pages, request, pages.model, row._state.db, ids))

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
    if causes.orphan_until:
        note = gettext(
            "It waits for a handler whose message has been removed or changed. "
            "That handler's lease ends on {}."
        )
        yield timing(note, causes.orphan_until)
    if causes.rate_until:
        yield timing(gettext("Its group's rate allows the next start on {}."), causes.rate_until)
    if causes.debounce_until:
        note = gettext("Its group's debounce ends on {}, unless another offer puts that off.")
        yield timing(note, causes.debounce_until)


def visible_links(
    pages: Pages, request: HttpRequest, model: Any, using: str, ids: Sequence[int]
) -> list[str]:
    """The key and state of each of these messages that the user may view."""
    urls = pages.visible_urls(request, model, using, ids)
    is_live = model is not ArchivedMessage
    columns = ("scheduledAt", "lockUuid", "failureCount") if is_live else ("outcome",)
    names: list[str] = []
    for row in (
        model._base_manager.using(using).filter(pk__in=urls).only("pKey", *columns).order_by("pk")
    ):
        badge = display.state_badge(row) if is_live else display.outcome_badge(row)
        names.append(format_html('<a href="{}">{}</a> {}', urls[row.pk], row.pKey, badge))
    return names


def _links(pages: Pages, request: HttpRequest, model: Any, using: str, ids: Sequence[int]) -> str:
    """A message that the user may not view is not named."""
    names = visible_links(pages, request, model, using, ids[:NAMED])
    if others := len(ids) - len(names):
        unnamed = ngettext("%d other message", "%d other messages", others)
        names.append(unnamed % others)
    return format_html_join(", ", "{}", [(name,) for name in names])


def of_dead_letter(letter: ArchivedMessage) -> Iterator[str]:
    if status.is_stopping(letter):
        yield (
            gettext("It stops its group, “%s”, until it is retried, skipped or discarded.")
            % letter.group
        )
    if letter.outcome != "succeeded" and (reason := why_not_retried(letter)):
        yield reason


def _table_of(letter: ArchivedMessage) -> Any:
    """The model of the table that it would go back to, or None if that has been removed."""
    label = letter.source["model"] if letter.source else DelayedMessage._meta.label
    return inventory.table_named(label)


def why_not_retried(letter: ArchivedMessage) -> str | None:
    same = {"pKind": letter.pKind, "pKey": letter.pKey}
    using, model = letter._state.db, _table_of(letter)
    archive = ArchivedMessage.objects.using(using)
    if model and model._base_manager.using(using).filter(**same).exists():
        reason = gettext("“%s” cannot be retried, because its queue has that key again.")
    elif archive.filter(is_outdated(archive), pk=letter.pk).exists():
        reason = gettext("“%s” cannot be retried, because that key has been offered again since.")
    else:
        return None
    return str(reason % letter.pKey)
