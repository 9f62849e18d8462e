"""Making result ids, and finding the row that one stands for.

Each leads to its message's row, is under 64 characters, and gives away no other.

| Call      | Its message's key          | Its id                                         |
|-----------|----------------------------|------------------------------------------------|
| Plain     | made up, and partly random | the key                                        |
| Keyed     | a hash of its path and key | the key and a random part, kept in a header    |
| A child   | its gather and its index   | the key and its hash with a header's secret    |
| Scheduled | its schedule and its time  | both ends of the key, and a hash of the whole  |
"""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from django.db.models import Q, QuerySet
from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode

from ..core import validation
from ..db import app_models, key_ranges
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..steps.gathers import gather_id_of
from .calls import Call

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ArchivedMessage

    TaskRow = AbstractDelayedMessage | ArchivedMessage

HEADER, SEED_HEADER = "result_id", "result_seed"

_HEAD_BYTES = 21
_keyed_id = re.compile(r"[0-9a-f]{40}\.[0-9a-f]{16}").fullmatch
_tick_key = re.compile(r"(?s)(.+/)[^/]+/\d{8,}(-[0-9a-f]{8})?").fullmatch
_tick_id = re.compile(r"([\w-]{3,28})\.([0-9a-f]{8})[0-9a-f]{24}", re.ASCII).fullmatch


class Match(NamedTuple):
    """Where to look for a call's rows: the range of their keys, and a filter within it."""

    low: str
    high: str
    where: Q


def key_of(call: Call) -> str:
    """The message's key for a call that has a key of its own."""
    return _hash(f"{call.path}\0{call['key']}")[:40]


def keyed_headers(key: str) -> dict[str, str]:
    """Make up an id for one call, since the key can be guessed and will be used again."""
    return {HEADER: f"{key}.{secrets.token_hex(8)}"}


def child_headers() -> dict[str, str]:
    """Make up a secret for a child's id.

    It has no key yet, and one `child()` may be gathered many times.
    """
    return {SEED_HEADER: secrets.token_hex(16)}


def id_of(key: str, headers: object) -> str:
    """The result id of the message with this key and these headers."""
    own = _own_headers(headers)
    if HEADER in own:
        return str(own[HEADER])
    if SEED_HEADER in own:
        return f"{key}.{_hash(f'{own[SEED_HEADER]}{key}')[:16]}"
    if tick := _tick_key(key):
        head = tick[1].encode()[:_HEAD_BYTES]
        return f"{urlsafe_base64_encode(head)}.{key[-8:]}{_hash(key)[:24]}"
    return key


def of_run(key: str, headers: object) -> Match:
    """The rows of the call that has this key and these headers."""
    if own := _own_headers(headers):
        where = Q(**{f"headers__{name}": value for name, value in own.items()})
    else:
        where = Q(headers__isnull=True) | ~Q(headers__has_any_keys=[HEADER, SEED_HEADER])
    return Match(key, key, Q(pKey=key) & where)


def matching(stores: Sequence[Store], result_id: object) -> Match:
    """The rows of the call that has this id, which may be anything at all."""
    try:
        id = validation.key(result_id)
    except InvalidArgument:
        return Match("", "", Q(pk__in=[]))
    key = id.rpartition(".")[0]
    if _keyed_id(id):
        return Match(key, id, of_run(key, {HEADER: id}).where | of_run(id, None).where)
    if gather_id_of(key):
        return _search(stores, id, Match(key, key, Q()))
    if (tick := _tick_id(id)) and (ticks := _ticks_like(*tick.groups())):
        return _search(stores, id, ticks)
    return of_run(id, None)


def rows_in(table: type[TaskRow], stores: Sequence[Store], which: Match) -> QuerySet[TaskRow]:
    """The matches among the live or the archived messages of these queues."""
    kinds, sql = [each.kind for each in stores], stores[0].related_sql(table)
    in_range = key_ranges.between(sql, kinds, which.low, which.high)
    return table.objects.using(stores[0].using).filter(in_range, which.where)


def find(stores: Sequence[Store], which: Match) -> TaskRow | None:
    """The live row that matches, or else the newest finished one."""
    for rows in _candidates(stores, which):
        # Not ordered in SQL, or a planner may walk the primary key in search of the first match.
        found: list[TaskRow] = stores[0].run(partial(list, rows))
        if found:
            return max(found, key=attrgetter("pk"))
    return None


def _search(stores: Sequence[Store], id: str, which: Match) -> Match:
    """Find the match for an id that holds a hash, which SQL cannot check."""
    for rows in _candidates(stores, which):
        columns = rows.order_by().values_list("pKey", "headers")
        found: list[tuple[str, object]] = stores[0].run(partial(list, columns))
        for key, headers in found:
            if secrets.compare_digest(id_of(key, headers).encode(), id.encode()):
                return of_run(key, headers)
    return of_run(id, None)


def _candidates(stores: Sequence[Store], which: Match) -> Iterator[QuerySet[TaskRow]]:
    """Yield the matches, live and then archived, so a task that ends in between is not missed."""
    for table in (app_models.DelayedMessage, app_models.ArchivedMessage):
        yield rows_in(table, stores, which)


def _ticks_like(encoded_head: str, tail: str) -> Match | None:
    """A range of the index on keys: the ticks of the schedules whose names begin alike."""
    try:  # the head may end in the middle of a character
        start = urlsafe_base64_decode(encoded_head).decode(errors="ignore")
    except ValueError:
        return None
    # A shorter start, which no real id has, could cover the whole table.
    if "\0" in start or not (start.endswith("/") or len(start.encode()) > _HEAD_BYTES - 4):
        return None
    return Match(start, start + "\U0010ffff", Q(pKey__endswith=tail))


def _own_headers(headers: object) -> dict[str, object]:
    given = headers if isinstance(headers, dict) else {}
    return {name: given[name] for name in (HEADER, SEED_HEADER) if name in given}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
