"""Storing the endings of a worker's runs, and making sense of those that found no row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..lifecycle import handler_context
from ..lifecycle.archive import archive_copy
from ..lifecycle.attempts import Failed, Released, Succeeded
from ..lifecycle.finish import settle, still_held
from ..lifecycle.lease import Lease
from ..storage.store import Store
from ..worker.log import logger


@dataclass
class Acks:
    stored: list[Lease]
    """To be announced."""
    locked: list[Lease] = field(default_factory=list)
    """Still ours, but locked by an open transaction. To be tried again."""
    lost: list[Lease] = field(default_factory=list)


def store_endings(store: Store, claims: Sequence[Lease], *, wait: bool) -> Acks:
    claims = [claim for claim in claims if claim.ending is not None]
    acks = Acks(settle(store, claims, wait=wait))
    if len(acks.stored) == len(claims):
        return acks
    stored = set(acks.stored)
    missed = [claim for claim in claims if claim not in stored]
    if not wait:
        acks.locked = still_held(store, missed)
    for claim in missed:
        if claim not in acks.locked:
            _explain(claim, acks)
    return acks


def _explain(claim: Lease, acks: Acks) -> None:
    change, queue = handler_context.own_change(claim), claim.store.queue
    if change is None:
        acks.lost.append(claim)
        if not isinstance(claim.ending, Released):
            text = "Message %r was replaced, removed or taken over while it ran: run not recorded."
            logger.warning(text, claim, exc_info=getattr(claim.ending, "error", None))
        return
    failed = isinstance(claim.ending, Failed)
    if change.settled or not (failed or isinstance(claim.ending, Succeeded)):
        return
    if failed and queue.delivery != "at-most-once":
        text = "Message %r failed after its handler had replaced or removed it."
        logger.warning(text, claim, exc_info=getattr(claim.ending, "error", None))
        return
    if change.row is not None and (failed or queue.keep_ms != 0):
        archive_copy(claim, change.row)
    acks.stored.append(claim)
