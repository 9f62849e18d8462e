from ..core import clock
from ..lifecycle.limits import ensure_state
from ..storage.notify import wake_workers
from ..storage.store import Store


def set_paused(store: Store, paused: bool) -> None:
    states = store.related_table("QueueState")

    def write() -> None:
        ensure_state(store)
        states.filter(name=store.queue.name).update(paused=paused)

    store.run(write)
    wake_workers(store.connection, store.kind, clock.now_ms())


def paused_names(store: Store) -> set[str]:
    """Of all the queues in its database."""
    paused = store.related_table("QueueState").filter(paused=True)
    return set(paused.values_list("name", flat=True))


def is_paused(store: Store) -> bool:
    return store.run(
        store.related_table("QueueState").filter(name=store.queue.name, paused=True).exists
    )
