"""What a pause or a limit applies to: a queue's name, with all its kinds, or one of its groups."""

from ..core import clock, registry, validation
from ..core.kinds import CELERY, kind_of
from ..core.spec import QueueSpec
from ..db.store import Store
from ..db.transactions import wake_workers
from ..exceptions import ConfigurationError
from ..groups.options import Groups


def declared(store: Store) -> QueueSpec:
    """The options of the queue's name. Those of a task queue are declared for its kinds alone."""
    if store.kind in registry.kinds:
        return store.queue.spec
    return next((queue.spec for queue in registry.kinds_named(store.queue.name)), store.spec)


def groups_of(store: Store, group: object) -> Groups:
    """Check a group's name, and return the options of the queue's groups."""
    validation.group(group)
    named = [store.spec, *[queue.spec for queue in registry.kinds_named(store.queue.name)]]
    for spec in named:
        if spec.groups is not None:
            return spec.groups
    raise ConfigurationError(
        f"The queue {store.queue.name!r} is not declared with groups, so its consumers cannot "
        "pause or limit one. Declare it with groups=Groups()."
    )


def kinds(store: Store) -> set[str]:
    """The kinds that share the queue's limits."""
    name = store.queue.name
    declared_kinds = [queue.kind for queue in registry.kinds_named(name)]
    return {store.kind, kind_of(name, CELERY), *declared_kinds}


def wake(store: Store) -> None:
    for kind in kinds(store):
        wake_workers(store.connection, kind, clock.now_ms())
