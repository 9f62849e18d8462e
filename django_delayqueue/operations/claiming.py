"""The one way that messages are taken."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import Q

from .. import clock
from ..dialects import Head, Wanted
from ..exceptions import TooManyLapses
from . import endings, permits, settling
from .claim import Claim
from .store import Store


@dataclass
class Claimed:
    claims: list[Claim]
    """To be delivered, in order."""
    discarded: list[Claim]
    """Expired or dead-lettered on the way, and not announced yet."""
    met_suspect: bool = False
    """Whether a suspect was first in line. It is the only claim, or else has been given back."""
    was_limited: bool = False
    """Whether `concurrency` or `rate` may have held some back."""
    was_locked_out: bool = False
    """Whether another consumer had the lock on the queue's limits."""


def heads(store: Store) -> list[Head]:
    """The front of each of the queue's priorities. A paused queue shows none."""
    survey = store.dialect.scout.survey([store.kind])
    return [] if store.queue.name in survey.paused else survey.heads[store.kind]


def claim(
    store: Store,
    heads: Sequence[Head],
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

    def take(most: int) -> list[Claim]:
        token, claimer = str(uuid.uuid4()), store.dialect.claimer
        stamp = {
            "scheduledAt": clock.after(lease_ms),
            "lockUuid": token,
            "lockOwner": owner,
            "lastAttemptAt": clock.now_ms(),
        }
        claims: list[Claim] = []
        for head in due:
            if len(claims) < most:
                # The time is read anew, or a key that is offered over and over is never due.
                until, left = clock.now_ms(), most - len(claims)
                wanted = Wanted(store.kind, *head, until, left, where, payloads, lapsed_before)
                claims += [Claim(store, token, owner, row) for row in claimer.claim(wanted, stamp)]
        return claims

    if not permits.is_limited(store):
        with store.table.together(len(due)):
            claims = take(limit)
        return _sort_out(store, claims, alone)
    with store.table.transaction(idle_ms=min(lease_ms, store.table.idle_ms)):
        allowed = permits.available(store, limit, wait=wait, lapsed_before=lapsed_before)
        if allowed is None:
            return Claimed([], [], was_limited=True, was_locked_out=True)
        claimed = _sort_out(store, claims := take(allowed), alone)
        permits.take(store, claimed.claims, clock.after(lease_ms))
    claimed.was_limited = len(claims) == allowed < limit and (
        where is None or store.rows.filter(where, scheduledAt__lte=now).exists()
    )
    return claimed


def _is_suspect(claim: Claim) -> bool:
    """Whether it may be what kills its consumers, and so has to run alone."""
    return claim.lapses >= claim.store.queue.suspect_lapses


def _sort_out(store: Store, claims: list[Claim], alone: bool) -> Claimed:
    """Finish what must not be delivered, and part a suspect from its neighbours."""
    max_lapses = store.queue.max_lapses
    if max_lapses > 1 and not any(claim.lapses or claim.expires_at is not None for claim in claims):
        return Claimed(claims, [])
    good: list[Claim] = []
    full = met_suspect = False
    for claim in claims:
        if claim.has_expired():
            claim.ending = endings.EXPIRED
        elif claim.lapses >= max_lapses:
            claim.attempt -= 1
            claim.ending = endings.fatal(TooManyLapses(claim.lapses))
        else:
            is_suspect = _is_suspect(claim)
            met_suspect |= is_suspect and not good
            if full or (is_suspect and (good or not alone)):
                claim.ending = endings.GIVEN_BACK
            else:
                good.append(claim)
            full |= is_suspect
    settled = settling.settle(store, [claim for claim in claims if claim.ending is not None])
    discarded = [claim for claim in settled if claim.ending is not endings.GIVEN_BACK]
    return Claimed(good, discarded, met_suspect)
