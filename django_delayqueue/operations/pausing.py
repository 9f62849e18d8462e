from .. import clock
from .store import Store
from .waking import wake_workers


def set_paused(store: Store, paused: bool) -> None:
    states = store.beside("QueueState")

    def write() -> None:
        ensure_state(store)
        states.filter(name=store.queue.name).update(paused=paused)

    store.run(write)
    wake_workers(store.connection, store.kind, clock.now_ms())


def is_paused(store: Store) -> bool:
    return store.run(store.beside("QueueState").filter(name=store.queue.name, paused=True).exists)


def ensure_state(store: Store) -> None:
    states = store.beside("QueueState")
    states.bulk_create([states.model(name=store.queue.name)], ignore_conflicts=True)
