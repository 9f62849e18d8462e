import socket
from argparse import ArgumentParser
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from django.core.management import CommandError

from ...core import clock, registry
from ...core.kinds import queue_name_of
from ...core.utils import grouped
from ...groups import status
from ...lifecycle.prune import UNEXPORTED_DAYS, Retention
from ...models import WorkerRecord
from ...status import inventory
from ...status.overview import Overview, QueueStatus
from ..base import counted, printable, seconds
from . import Subcommand, require_known

NAMED_GROUPS = 10


class Command(Subcommand):
    help = "Fails if a queue lacks a working worker, or has an overdue message or a stopped group."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "queues",
            nargs="*",
            metavar="QUEUE",
            help="By default, all that have a handler, and any whose messages were left behind.",
        )
        add(
            "--max-age",
            type=seconds,
            default=300,
            metavar="SECONDS",
            help="How long a message may wait or a group stopped, or 0 for any time "
            "(default: %(default)s).",
        )
        add("--local", action="store_true", help="Count only the workers on this host.")

    def handle(self, **options: Any) -> None:
        handled = sorted({queue.name for queue in registry.served() if queue.handlers})
        names = dict.fromkeys(options["queues"] or handled)
        if not names:
            raise CommandError("No queue has a handler, so name the queues to check.")
        # Check the workers first: if a table lock stalls them, reading messages would hang too.
        declared = {store.queue.name for store in inventory.declared_stores()}
        if not names.keys() <= declared:
            require_known(names)
        _require_none({name: _worker_problems(name, options["local"]) for name in names})
        overview, max_age = Overview(), options["max_age"]
        problems = {
            name: [
                *_backlog_problems(overview.of(name, cap=1), max_age),
                *_group_problems(overview, name, max_age),
            ]
            for name in names
        }
        # With --local this may be a probe, and no restart would bring a queue's handler back.
        if not (options["queues"] or options["local"]):
            for name in [name for name in overview.names if name not in declared]:
                problems[name] = list(_left_behind(overview, name, max_age))
        if not options["local"]:  # nor would it run an export
            for name, problem in _unexported(options["queues"]):
                problems.setdefault(name, []).append(problem)
        _require_none(problems)
        self.stdout.write(f"Healthy: {counted(len(names), 'queue')}.")


def _require_none(problems: Mapping[str, Iterable[str]]) -> None:
    lines = [printable(f"{name}: {text}") for name, texts in problems.items() for text in texts]
    if lines:
        raise CommandError("\n".join(["Not healthy.", *lines]))


def _worker_problems(name: str, local: bool) -> Iterator[str]:
    databases = [home.using for home in inventory.homes(name)]
    alive = [worker for using in databases for worker in WorkerRecord.objects.using(using).alive()]
    serving = [worker for worker in alive if name in worker.queues]
    counting = [worker for worker in serving if not local or worker.host == socket.gethostname()]
    # With --local the question is about this host's worker, whoever else takes the messages.
    if not counting and (local or not _is_polled(name)):
        yield f"no live worker {'on this host ' if serving else ''}serves it."
    for worker in counting:
        stalls = (worker.stalls or {}).items()
        for why in dict.fromkeys(why for kind, why in stalls if queue_name_of(kind) == name):
            yield f"the worker {worker.name} {why}."


def _is_polled(name: str) -> bool:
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
    """These count in a paused queue too, since resuming it would not end them."""
    for using in overview.whereabouts(name).databases_with_dead if max_age else ():
        for stopped in status.longest_stopped(name, using, NAMED_GROUPS):
            letter = stopped.letters[0]
            age = (clock.now_ms() - clock.to_ms(letter.finishedAt)) / 1000
            if age > max_age:
                yield (
                    f"the dead letter {letter.pKey!r} has stopped the group {stopped.group!r} "
                    f"for {age:,.0f} s, and the limit is {max_age:g} s."
                )
