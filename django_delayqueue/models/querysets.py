"""Querysets of messages: by queue and by state, and what an operator can do to them."""

from datetime import datetime
from functools import partial
from typing import Self, TypeVar

from django.db import models, transaction
from django.db.models import Expression, Q
from django.db.models.functions import Greatest, Least

from .._compat import explicit_database
from ..core import clock, registry, validation
from ..core.clock import Duration
from ..core.kinds import bounds_of
from ..core.utils import async_twin, queryset_action
from ..db.store import bigint, database_of, states_at
from ..exceptions import InvalidArgument
from ..lifecycle import bulk, deleting, holds
from ..lifecycle.exits import Removal

M = TypeVar("M", bound=models.Model)


def in_state(state: str) -> Q:
    return states_at(clock.now_ms())[state]


def _due_or_now(has_no_due_time: Q) -> Expression:
    now = models.When(has_no_due_time, then=bigint(clock.now_ms()))
    return models.Case(now, default=bigint("scheduledAt"))


class PrimaryQuerySet(models.QuerySet[M]):
    """Reads where messages are written, since a replica would show a queue as it no longer is."""

    @property
    def db(self) -> str:
        return explicit_database(self) or database_of(None, self.model)


class KindQuerySet(PrimaryQuerySet[M]):
    """The filters that live and archived messages share."""

    def in_queue(self, queue: registry.QueueRef) -> Self:
        """The messages of this name, whichever serializer wrote them."""
        queue = registry.named(queue)
        # A range, because `startswith` ignores case on SQLite.
        low, high = bounds_of(queue.name)
        rows = self.filter(pKind__gt=low, pKind__lt=high)
        return rows.using(explicit_database(self) or database_of(queue, self.model))

    def in_group(self, name: str) -> Self:
        return self.filter(group=validation.group(name))

    def in_campaign(self, name: str) -> Self:
        return self.filter(campaign=validation.campaign(name))


class ClaimableQuerySet(PrimaryQuerySet[M]):
    """Live rows by state, of which each has one. Actions pass over running ones unless forced."""

    def due(self) -> Self:
        """Ready for a consumer, which includes those whose lease has lapsed."""
        return self.filter(in_state("due"))

    def running(self) -> Self:
        return self.filter(in_state("running"))

    def scheduled(self) -> Self:
        """Waiting for their time, and have never failed."""
        return self.filter(in_state("scheduled"))

    def retrying(self) -> Self:
        """Waiting for their time after a failure."""
        return self.filter(in_state("retrying"))

    def unassigned(self) -> Self:
        """The due messages, in the order that they would be delivered."""
        return self.due().order_by("-priority", "scheduledAt", "pk")

    def owned_by(self, owner: str) -> Self:
        return self.running().filter(lockOwner=validation.owner(owner))

    def _unless_running(self, force: bool) -> Self:
        if self.query.is_sliced:
            raise InvalidArgument("An action cannot be used on a slice: filter by pk instead.")
        return self if force else self.exclude(in_state("running"))

    @queryset_action
    def reschedule(
        self, *, at: datetime | None = None, delay: Duration | None = None, force: bool = False
    ) -> int:
        """Make them due at a time, after a delay, or with neither, now."""
        due_at = validation.due_ms(at, delay, clock.now_ms())
        return self._unless_running(force)._set_due_time(bigint(due_at))

    @queryset_action
    def shift(self, by: Duration, *, force: bool = False) -> int:
        """Move each due time later, or by a negative amount earlier. Held messages stay held."""
        moved = _due_or_now(in_state("blocked")) + bigint(validation.offset_ms(by, "by"))
        rows = self._with_due_time(force)
        return rows._set_due_time(Least(Greatest(moved, bigint(0)), bigint(clock.LATEST)))

    @queryset_action
    def prioritize(self, priority: int, *, force: bool = False) -> int:
        return bulk.change(
            self._unless_running(force),
            priority=validation.priority(priority),
            # A stopped row of a `Queued` model has its due time there.
            lockOwner=models.Case(models.When(scheduledAt__isnull=True, then="lockOwner")),
            # The scheduledAt of a running message is its lease, and that is void now.
            # A blocked one has to be put in its group's line again, which a claim does.
            scheduledAt=_due_or_now(in_state("running") | in_state("blocked")),
        )

    def _set_due_time(self, due_at: Expression) -> int:
        return bulk.change(self, scheduledAt=due_at)

    def _with_due_time(self, force: bool) -> Self:
        return self._unless_running(force).filter(scheduledAt__isnull=False)

    areschedule = async_twin(reschedule)
    ashift = async_twin(shift)
    aprioritize = async_twin(prioritize)


class MessageQuerySet(ClaimableQuerySet[M], KindQuerySet[M]):  # type: ignore[override]
    """Live messages with keys, as opposed to the rows of a `Queued` model."""

    def held(self) -> Self:
        return self.filter(in_state("held"))

    def blocked(self) -> Self:
        """Waiting for their group, for their children, or for an event with no timeout."""
        return self.filter(in_state("blocked"))

    @queryset_action
    def delete(self) -> tuple[int, dict[str, int]]:
        query = self.query
        is_refused = query.is_sliced or query.combinator or query.distinct_fields
        if is_refused or query.values_select or deleting.needs_django(self.model):
            return super().delete()  # It raises, or loads each row for the project's code.
        with transaction.atomic(self.db, savepoint=False):
            count = bulk.finish_all(self, Removal.DELETED)
        self._result_cache = None
        return count, {self.model._meta.label: count} if count else {}

    @queryset_action
    def hold(self, *, force: bool = False) -> int:
        """Keep them from running until `unhold` or `reschedule`.

        Unless the queryset is narrowed by more than a queue and a campaign, this also covers what
        its campaigns have yet to publish. So do `unhold` and `cancel`.
        """
        _steer(self, "hold")
        return bulk.act(self._with_due_time(force), holds.hold)

    @queryset_action
    def unassign(self) -> int:
        """End the leases of running messages, and make them due at their original time."""
        due_at = Least(bigint("scheduledAtInitially"), bigint(clock.now_ms()))
        return bulk.unassign(self._unless_running(force=True).running(), due_at)

    @queryset_action
    def unhold(self, *, force: bool = False) -> int:
        """Make them due at the time that they had when they were held, or now if that is past."""
        _steer(self, "unhold")
        return bulk.act(self._unless_running(force).held(), holds.unhold)

    @queryset_action
    def cancel(self, *, force: bool = False) -> int:
        """Move them to the archive, from where they can be requeued."""
        _steer(self, "cancel")
        return bulk.act(self._unless_running(force), holds.cancel)

    def _set_due_time(self, due_at: Expression) -> int:
        holds.refuse_past_expiry(self, due_at)  # before any chunk is changed
        return bulk.act(self, partial(holds.reschedule, due_at=due_at))

    aunassign = async_twin(unassign)
    ahold = async_twin(hold)
    aunhold = async_twin(unhold)
    acancel = async_twin(cancel)


def _steer(rows: MessageQuerySet[M], action: str) -> None:
    from ..campaigns.steering import steer  # so that a process that only offers loads no campaigns

    steer(rows, action)
