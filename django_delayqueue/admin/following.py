"""Finding a message again after its row has gone. Finishing and retrying each make a new row."""

from collections.abc import Iterator
from typing import NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest

from ..core import clock
from ..models import AbstractDelayedMessage, ArchivedMessage
from ..status import inventory
from . import index_ranges
from .base import Message, Pages

RECENT_ACTIONS = 10
"""How many entries of the log Django's index page links to."""
LOG_DELAY_MS = 60_000
"""An entry is written after its action, so the row that the action made is a little older."""


class Trace(NamedTuple):
    """What the address of a message's page says about it, besides its id."""

    queue: str
    key: str
    since: int
    """When its row was made. An older row with that key is another message's."""

    @classmethod
    def of(cls, row: Message) -> "Trace":
        return cls(row.queue_name, row.pKey, clock.to_ms(getattr(row, _made_at(type(row)))))

    def __str__(self) -> str:
        return f"{self.queue}: {self.key}"


def trace_in(pages: Pages, request: HttpRequest, object_id: str) -> Trace | None:
    """The trace in the address. A link under "Recent actions" has none, but the log has."""
    queue, key, since = (request.GET.get(name, "") for name in ("of", "key", "since"))
    if queue and key and "\0" not in queue + key and since.isdecimal() and len(since) < 15:
        return Trace(queue, key, int(since))
    this_row = get_content_type_for_model(pages.model).pk, object_id
    for entry in LogEntry.objects.filter(user=request.user.pk).order_by("-pk")[:RECENT_ACTIONS]:
        if (entry.content_type_id, entry.object_id) == this_row:
            queue, _, key = entry.object_repr.partition(": ")
            return Trace(queue, key, clock.to_ms(entry.action_time) - LOG_DELAY_MS)
    return None


def as_query(trace: Trace) -> dict[str, str]:
    # Not "queue", which would choose a database, as it does for a list.
    return {"of": trace.queue, "key": trace.key, "since": str(trace.since)}


def latest_url(pages: Pages, request: HttpRequest, using: str, trace: Trace) -> str | None:
    """The page of the key's live message, or else its newest finished one, if the user may look."""
    for model in dict.fromkeys(_tables(pages, using)):
        rows = model._base_manager.using(using)
        rows = rows.filter(pKind__in=index_ranges.kinds(rows, trace.queue), pKey=trace.key)
        # Not `first()`: to order by id, a planner may read the whole table backwards.
        ids = rows.filter(**{f"{_made_at(model)}__gte": trace.since}).values_list("pk", flat=True)
        newest = sorted(ids)[-1:]
        if urls := pages.visible_urls(request, model, using, newest):
            return urls[newest[0]]
    return None


def _tables(pages: Pages, using: str) -> Iterator[type[Message]]:
    """The tables of live messages, and then the archive. The admin's own may be a proxy."""
    in_database = [model for model, alias in inventory.tables() if alias == using]
    yield from (m for m in [pages.model, *in_database] if issubclass(m, AbstractDelayedMessage))
    yield ArchivedMessage


def _made_at(model: type[Message]) -> str:
    return "finishedAt" if issubclass(model, ArchivedMessage) else "createdAt"
