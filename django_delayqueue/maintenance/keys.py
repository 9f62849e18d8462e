"""A queryset's `cancel` and `reschedule`, for a long list of keys in one queue.

Running messages and unknown keys are passed over, so to repeat a call does no harm.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from django.db.models import QuerySet

from ..core import clock
from ..dialects import RowRef
from ..dialects.by_key import ByKey
from ..lifecycle import holds
from ..lifecycle.exits import Exits
from ..storage.states import states_at
from ..storage.store import Store
from . import bulk


def cancel(store: Store, keys: Iterable[str], campaign: str | None = None) -> int:
    return bulk.act_on_keys(store, keys, _not_running(store, campaign), holds.cancel)


def reschedule(store: Store, due_times: Mapping[str, int], campaign: str | None = None) -> int:
    decide = partial(_to_own_times, due_times)
    return bulk.act_on_keys(store, due_times, _not_running(store, campaign), decide)


def _to_own_times(due_times: Mapping[str, int], store: Store, refs: Sequence[RowRef]) -> Exits:
    return holds.reschedule(store, refs, ByKey({ref.key: due_times[ref.key] for ref in refs}))


def _not_running(store: Store, campaign: str | None) -> QuerySet[Any]:
    # Not `store.rows`: naming the kind would let a planner look in the poll index.
    table: QuerySet[Any] = store.model._base_manager.using(store.using)
    rows = table.exclude(states_at(clock.now_ms())["running"])
    return rows if campaign is None else rows.filter(campaign=campaign)
