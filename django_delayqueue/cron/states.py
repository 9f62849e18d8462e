"""Reading, locking and writing the schedules' own rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from django.db.models import QuerySet

from ..storage.store import Store

if TYPE_CHECKING:
    from ..models import ScheduleState

    State = ScheduleState
else:
    State = Any  # so that `cron` can be imported before the apps are loaded

R = TypeVar("R")
Named = tuple[Store, str]
"""A schedule, by its queue and its name."""


def table(store: Store) -> QuerySet[State]:
    return store.related_table("ScheduleState")


def read(named: Sequence[Named], *, declared: bool = True) -> list[State]:
    """The states of schedules in one database, in the same order. Those missing are created."""
    store, keys = named[0][0], [(store.queue.name, name) for store, name in named]
    rows = table(store).filter(
        queue__in={queue for queue, _ in keys}, name__in={name for _, name in keys}
    )
    found = {(state.queue, state.name): state for state in rows}
    missing = {
        key: store.kind for key, (store, _) in zip(keys, named, strict=True) if key not in found
    }
    if missing:
        blanks = [
            rows.model(queue=queue, name=name, kind=kind, declared=declared)
            for (queue, name), kind in sorted(missing.items())
        ]
        rows.bulk_create(blanks, ignore_conflicts=True)
        found |= {(state.queue, state.name): state for state in rows.all()}
    return [found[key] for key in keys]


def lock(store: Store, states: Iterable[State]) -> dict[int, State]:
    """The same states as they are now, by id. Call it in a transaction."""
    rows = table(store).filter(pk__in=[state.pk for state in states])
    return {state.pk: state for state in rows.order_by("pk").select_for_update()}


def save(store: Store, states: Sequence[State]) -> None:
    """Write locked states. An upsert, because `bulk_update` takes a second for a thousand."""
    rows = table(store)
    for state in states:
        state.revision += 1
    names = [field.name for field in rows.model._meta.concrete_fields if not field.primary_key]
    target: Any = store.connection.features.supports_update_conflicts_with_target and ["id"]
    rows.bulk_create(states, update_conflicts=True, update_fields=names, unique_fields=target)


def change(store: Store, name: str, action: Callable[[State], R], *, declared: bool = True) -> R:
    """Pass one schedule's state to `action`, and save it, in a transaction."""

    def attempt() -> R:
        while True:
            # Created outside the transaction, where concurrent inserts would deadlock InnoDB.
            found = read([(store, name)], declared=declared)
            with store.table.transaction():
                for state in lock(store, found).values():  # none, if it has just been deleted
                    result = action(state)
                    save(store, [state])
                    return result

    return store.run(attempt)
