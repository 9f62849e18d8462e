"""Doing at once, and to the end, the housekeeping that a worker does a step at a time."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..campaigns.publishing import finish_stalled
from ..groups.repair import sweep
from ..models import ArchivedMessage
from ..status import inventory
from ..steps.repair import sweep_workflows
from .leftovers import prune_leftovers
from .prune import clear_expired, prune_history, prune_older


@dataclass(frozen=True)
class TidiedQueues:
    """How many finished messages `tidy_queues` deleted, and how many live ones it unblocked."""

    pruned: int
    unblocked: int


@dataclass(frozen=True)
class TidiedTables:
    """How many rows each part of `tidy_tables` dealt with."""

    repaired_workflows: int
    expired: int
    published: int
    leftovers: int


def tidy_queues(
    names: Collection[str], ages_ms: Mapping[str, int], *, only_exported: bool
) -> TidiedQueues:
    """Prune the history of these queues, or with no names of all, and sweep their groups.

    Besides what is past its `keep`, it deletes the messages of each outcome in `ages_ms` that
    finished so long ago.
    """
    stores = [s for s in inventory.declared_stores() if not names or s.queue.name in names]
    pruned = sum(prune_history(stores, only_exported=only_exported))
    for using in inventory.databases():
        history = ArchivedMessage.objects.using(using)
        for rows in [history.in_queue(name) for name in names] or [history]:
            pruned += sum(prune_older(rows, ages_ms, only_exported=only_exported))
    return TidiedQueues(pruned, unblocked=sum(sweep(stores)))


def tidy_tables() -> TidiedTables:
    """Do the housekeeping that belongs to no single queue, in every database."""
    databases = inventory.databases()
    return TidiedTables(
        repaired_workflows=sum(sweep_workflows(inventory.declared_stores(), whole=True)),
        expired=sum(sum(clear_expired(*table)) for table in inventory.tables()),
        published=sum(sum(finish_stalled(using)) for using in databases),
        leftovers=sum(sum(prune_leftovers(using)) for using in databases),
    )
