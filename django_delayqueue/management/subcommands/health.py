import socket
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from django.core.management import CommandError

from ... import registry
from ...models import WorkerRecord
from ...status import Overview, QueueStatus, inventory
from ..arguments import seconds
from ..output import counted, printable
from . import Subcommand, require_known


class Command(Subcommand):
    help = "Fails if no live worker serves a queue, or its oldest due message is too old."

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("queues", nargs="*", metavar="QUEUE", help="By default, all that have a handler.")
        add(
            "--max-age",
            type=seconds,
            default=300,
            metavar="SECONDS",
            help="How long a message may be due, or 0 for any time (default: %(default)s).",
        )
        add("--local", action="store_true", help="Count only the workers on this host.")

    def handle(self, **options: Any) -> None:
        overview = Overview()
        require_known(options["queues"], overview.names)
        handled = sorted({queue.name for queue in registry.served() if queue.handlers})
        names = dict.fromkeys(options["queues"] or handled)
        if not names:
            raise CommandError("No queue has a handler, so name the queues to check.")
        problems = [
            f"{printable(name)}: {problem}"
            for name in names
            for problem in _problems(overview.of(name, cap=1), options["max_age"], options["local"])
        ]
        if problems:
            raise CommandError("\n".join(["Not healthy.", *problems]))
        self.stdout.write(f"Healthy: {counted(len(names), 'queue')}.")


def _problems(queue: QueueStatus, max_age: float, local: bool) -> Iterator[str]:
    if not queue.workers:
        yield "no live worker serves it."
    elif local and not _is_served_here(queue.name):
        yield "no live worker on this host serves it."
    age = queue.oldest_due_age.total_seconds() if queue.oldest_due_age else 0
    # A paused queue waits on purpose, and restarting its workers would not help.
    if 0 < max_age < age and not queue.paused:
        yield f"a message has been due for {age:,.0f} s, and the limit is {max_age:g} s."


def _is_served_here(name: str) -> bool:
    here = WorkerRecord.objects.alive().filter(host=socket.gethostname())
    homes = inventory.homes(name)
    return any(name in worker.queues for home in homes for worker in here.using(home.using))
