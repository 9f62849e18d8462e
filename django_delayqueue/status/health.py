"""What is wrong with the queues, for `delayqueue health`. Each problem is a sentence."""

import socket
from collections.abc import Collection, Iterator

from django.conf import settings

from ..core import clock, conf, registry
from ..core.kinds import is_celery, queue_name_of
from ..core.utils import grouped
from ..groups import status
from ..lifecycle.prune import UNEXPORTED_DAYS, Retention
from ..models import WorkerRecord
from . import encryption, inventory
from .overview import Overview, QueueStatus

NAMED_GROUPS = 10
STOPS_TO_READ = 1000


def handled_queues(*, local: bool) -> list[str]:
    """The names of the queues to check by default: those that have a handler, and Celery's."""
    names = {queue.name for queue in registry.served() if queue.handlers}
    return sorted(names | _celerys_queues(local))


def _celerys_queues(local: bool) -> set[str]:
    """Those that its live workers consume. If there are none, its default queue needs one."""
    if (using := conf.celery_database()) is None:
        return set()
    workers = WorkerRecord.objects.db_manager(using or None).serving()
    workers = workers.filter(host=socket.gethostname()) if local else workers
    names = {queue_name_of(kind) for worker in workers for kind in worker.kinds if is_celery(kind)}
    return names or {getattr(settings, "CELERY_TASK_DEFAULT_QUEUE", "celery")}


def problems(asked: Collection[str], *, max_age: float, local: bool) -> dict[str, list[str]]:
    """By queue, the problems of those asked for, or else of all. With `local`, of this host."""
    names = asked or handled_queues(local=local)
    # Check the workers first: if a table lock stalls them, reading messages would hang too.
    found = {name: list(_worker_problems(name, local)) for name in names}
    if any(found.values()):
        return found
    overview = Overview()
    for name in found:
        found[name] += _backlog_problems(overview.of(name, cap=1), max_age)
        found[name] += _group_problems(overview, name, max_age)
    # With `local` this may be a probe, and no restart would bring a handler back or run an export.
    if local:
        return found
    for name in () if asked else overview.names:
        where = overview.whereabouts(name)
        waiting = {(kind, location.using) for kind, location in where.occupied if is_celery(kind)}
        if waiting - where.workers.keys():
            found[name] = ["no live worker serves it."]
        elif not where.declared:
            found[name] = list(_left_behind(overview, name, max_age))
    for name in asked or overview.names:
        for problem in encryption.problems(overview.whereabouts(name).stores.values()):
            found.setdefault(name, []).append(problem)
    for name, problem in _unexported(asked):
        found.setdefault(name, []).append(problem)
    return found


def _worker_problems(name: str, local: bool) -> Iterator[str]:
    databases = [home.using for home in inventory.homes(name)]
    records = [WorkerRecord.objects.using(using).serving() for using in databases]
    serving = [worker for each in records for worker in each if name in worker.queues]
    counting = [worker for worker in serving if not local or worker.host == socket.gethostname()]
    # With `local` the question is about this host's worker, whoever else takes the messages.
    if not counting and (local or not _is_polled(name)):
        yield f"no live worker {'on this host ' if serving else ''}serves it."
    for worker in counting:
        stalls = (worker.stalls or {}).items()
        for why in dict.fromkeys(why for kind, why in stalls if queue_name_of(kind) == name):
            yield f"the worker {worker.name} {why}."


def _is_polled(name: str) -> bool:
    if name in _celerys_queues(local=False):
        return False
    stores = [store for store in inventory.declared_stores() if store.queue.name == name]
    return bool(stores) and all(inventory.is_polled(store.kind, store.using) for store in stores)


def _backlog_problems(queue: QueueStatus, max_age: float) -> Iterator[str]:
    age = queue.oldest_due_age.total_seconds() if queue.oldest_due_age else 0
    # A paused queue waits on purpose, and restarting its workers would not help.
    if 0 < max_age < age and not queue.paused:
        yield f"a message has been due for {age:,.0f} s, and the limit is {max_age:g} s."


def _left_behind(overview: Overview, name: str, max_age: float) -> Iterator[str]:
    """Report the messages of an undeclared queue that nothing takes, as after a rename."""
    where = overview.whereabouts(name)
    if where.workers or where.paused or not where.occupied or overview.is_temporary(name):
        return
    queue = overview.of(name, cap=1)
    waits = any(queue.counts[state] for state in ("due", "scheduled", "retrying", "blocked"))
    # One that never had a worker may be polled, so it gets as long as any other queue.
    if (waits and name in overview.served) or any(_backlog_problems(queue, max_age)):
        yield (
            "it has messages, but it is not declared and no live worker serves it. If it was "
            "renamed, keep a handler under this name until they are gone. If it is polled, "
            "declare it."
        )


def _unexported(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each queue whose history will soon be lost, with the problem."""
    stores = [each for each in inventory.declared_stores() if not names or each.queue.name in names]
    for using, same in grouped(stores, lambda store: store.using).items():
        for store in filter(Retention(using).is_about_to_lose, same):
            yield (
                store.queue.name,
                (
                    f"its history has not been exported, and is pruned {UNEXPORTED_DAYS} days "
                    "after `keep` all the same. Run `delayqueue_pipeline export`. If you no longer "
                    'export, set DELAYQUEUE["PRUNE_ONLY_EXPORTED"] = False.'
                ),
            )


def _group_problems(overview: Overview, name: str, max_age: float) -> Iterator[str]:
    """Report stopped groups, in a paused queue too, since resuming it would not end them."""
    for using in overview.whereabouts(name).databases_with_dead if max_age else ():
        for stopped in status.longest_stopped(name, using, NAMED_GROUPS, STOPS_TO_READ):
            letter = stopped.letters[0]
            age = (clock.now_ms() - clock.to_ms(letter.finishedAt)) / 1000
            if age > max_age:
                yield (
                    f"the dead letter {letter.pKey!r} has stopped the group {stopped.group!r} "
                    f"for {age:,.0f} s, and the limit is {max_age:g} s."
                )
