"""The one way that messages are taken."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Q

from ..core import clock
from ..dialects import ClaimQuery, NextDue
from ..exceptions import TooManyLapses
from ..storage.store import Store
from . import attempts, limits
from .finish import settle
from .lease import Lease


@dataclass
class Claimed:
    claims: list[Lease]
    """To be delivered, in order."""
    discarded: list[Lease]
    """Expired or dead-lettered on the way, and not announced yet."""
    met_suspect: bool = False
    """Whether a suspect was first in line. It is the only claim, or else has been given back."""
    was_limited: bool = False
    """Whether `concurrency` or `rate` may have held some back."""
    was_locked_out: bool = False
    """Whether another consumer had the lock on the queue's limits."""


def next_due(store: Store) -> list[NextDue]:
    """The front of each of the queue's priorities. A paused queue shows none."""
    peek = store.dialect.due_index.peek([store.kind])
    return [] if store.queue.name in peek.paused else peek.next_due[store.kind]


def claim_due(
    store: Store,
    heads: Sequence[NextDue],
    limit: int,
    *,
    lease_ms: int,
    owner: str | None = None,
    where: Q | None = None,
    wait: bool = True,
    payloads: bool = True,
    alone: bool = True,
    lapsed_before: int = clock.LATEST,
) -> Claimed:
    """Claim up to `limit` due messages.

    Without `wait`, never queue up for a limited queue. Without `alone`, the consumer has other
    work, which a suspect must not take down with it. A lease that ended after `lapsed_before` is
    left to its holder.
    """
    now = clock.now_ms()
    due = [head for head in heads if head.due_at <= now]
    if not due:
        return Claimed([], [])

    def take(most: int) -> list[Lease]:
        token, claimer = str(uuid.uuid4()), store.dialect.claimer
        stamp = {
            "scheduledAt": clock.after(lease_ms),
            "lockUuid": token,
            "lockOwner": owner,
            "lastAttemptAt": clock.now_ms(),
        }
        claims: list[Lease] = []
        for head in due:
            if len(claims) < most:
                # The time is read anew, or a key that is offered over and over is never due.
                until, left = clock.now_ms(), most - len(claims)
                wanted = ClaimQuery(store.kind, *head, until, left, where, payloads, lapsed_before)
                claims += [Lease(store, token, owner, row) for row in claimer.claim(wanted, stamp)]
        return claims

    if not limits.is_limited(store):
        with store.table.atomic_if(len(due) > 1):
            claims = take(limit)
        return _sort_out(store, claims, alone)
    with store.table.transaction(idle_ms=min(lease_ms, store.table.idle_ms)):
        allowed = limits.available(store, limit, wait=wait, lapsed_before=lapsed_before)
        if allowed is None:
            return Claimed([], [], was_limited=True, was_locked_out=True)
        claimed = _sort_out(store, claims := take(allowed), alone)
        limits.take(store, claimed.claims, clock.after(lease_ms))
    claimed.was_limited = len(claims) == allowed < limit and (
        where is None or store.rows.filter(where, scheduledAt__lte=now).exists()
    )
    return claimed


def _is_suspect(claim: Lease) -> bool:
    """Whether it may be what kills its consumers, and so has to run alone."""
    return claim.lapses >= claim.store.queue.suspect_lapses


def _sort_out(store: Store, claims: list[Lease], alone: bool) -> Claimed:
    """Finish what must not be delivered, and part a suspect from its neighbours."""
    max_lapses = store.queue.max_lapses
    if max_lapses > 1 and not any(claim.lapses or claim.expires_at is not None for claim in claims):
        return Claimed(claims, [])
    good: list[Lease] = []
    full = met_suspect = False
    for claim in claims:
        if claim.has_expired():
            claim.ending = attempts.EXPIRED
        elif claim.lapses >= max_lapses:
            claim.attempt -= 1
            claim.ending = attempts.fatal(TooManyLapses(claim.lapses))
        else:
            is_suspect = _is_suspect(claim)
            met_suspect |= is_suspect and not good
            if full or (is_suspect and (good or not alone)):
                claim.ending = attempts.RELEASED
            else:
                good.append(claim)
            full |= is_suspect
    settled = settle(store, [claim for claim in claims if claim.ending is not None])
    discarded = [claim for claim in settled if claim.ending is not attempts.RELEASED]
    return Claimed(good, discarded, met_suspect)
