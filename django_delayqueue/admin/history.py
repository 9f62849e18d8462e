"""What the admin's log says was done to a message.

Entries are found by queue and key, because a cancel or a retry gives the message a new row. An
action on all matches has one entry, however many there were, and `LoggedKeys` lists those that it
changed.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.db.models import Model, Q, QuerySet
from django.utils.translation import gettext

from ..core import clock
from ..lifecycle.bulk import KindAndKey
from ..models import LoggedKeys
from .base import Message, alias_of

# Neither table has an index for this, so only their newest rows are searched unless all are wanted.
ENTRIES_SEARCHED = 10_000
KEY_LISTS_SEARCHED = 2_000


class History(NamedTuple):
    entries: list[LogEntry]
    is_partial: bool
    """Whether the log has older entries, which were not searched."""


def log_keys(entry: LogEntry, using: str, changed: Iterable[KindAndKey]) -> None:
    digests = " ".join(_digest(using, kind, key) for kind, key in changed)
    LoggedKeys.objects.create(entry=entry.pk, digests=digests, createdAt=clock.now_ms())


def of(row: Message, models: Iterable[type[Model]], *, whole: bool, with_filters: bool) -> History:
    """The entries about a message that were made on the pages of these models, oldest first.

    `with_filters` adds which list an action on all matches was taken on.
    """
    log, key_lists = LogEntry.objects.all(), LoggedKeys.objects.all()
    log_start = 0 if whole else _id_before_newest(log, ENTRIES_SEARCHED)
    keys_start = 0 if whole else _id_before_newest(key_lists, KEY_LISTS_SEARCHED)
    digest, name = _digest(alias_of(row), row.pKind, row.pKey), str(row)[:200]
    covering = key_lists.filter(pk__gt=keys_start, digests__contains=digest)
    on_all = set(covering.values_list("entry", flat=True))
    types = {get_content_type_for_model(model).pk for model in models}
    entries = []
    found = log.filter(Q(pk__gt=log_start, object_repr=name) | Q(pk__in=on_all))
    for entry in found.select_related("user", "content_type").order_by("action_time", "pk"):
        if entry.pk in on_all:
            scope = entry.object_repr if with_filters else gettext("all that matched a list")
            entry.change_message += " " + gettext("This was done to: %s") % scope
            entries.append(entry)
        elif entry.object_repr == name and entry.content_type_id in types:  # MySQL ignores case
            entries.append(entry)
    return History(entries, is_partial=bool(log_start or keys_start))


def _id_before_newest(rows: QuerySet[Model], count: int) -> int:
    return next(iter(rows.order_by("-pk").values_list("pk", flat=True)[count : count + 1]), 0)


def _digest(using: str, kind: str, key: str) -> str:
    return hashlib.blake2b(f"{using}\0{kind}\0{key}".encode(), digest_size=7).hexdigest()
