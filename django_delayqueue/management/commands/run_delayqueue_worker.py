import sys
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import OperationalError

from ..._compat import is_from_command_line
from ...exceptions import DelayQueueError
from ...worker import launch
from ...worker.options import ExitStatus, WorkerOptions
from ...worker.supervision import surroundings
from ..base import names, positive_int, require_migrated, seconds, size


class Command(BaseCommand):
    help = "Runs the handlers and schedules of the queues declared in each app's queues.py."

    def check(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().check(*args, **kwargs)
        except OperationalError as error:  # some of Django's own checks connect
            raise CommandError(f"Cannot reach the database: {error}") from error

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--queues", nargs="+", action="extend", metavar="NAME", help="Serve only these queues.")
        add(
            "--threads",
            type=positive_int,
            default=WorkerOptions.threads,
            help="The most plain handlers at once in a process (default: %(default)s).",
        )
        add(
            "--coroutines",
            type=positive_int,
            default=WorkerOptions.coroutines,
            help="The most async handlers at once in a process (default: %(default)s).",
        )
        add(
            "--isolated",
            type=positive_int,
            help="The most handlers of isolated queues at once, each in a process of its own "
            "(default: one for each core, shared out among --processes).",
        )
        add("--processes", type=positive_int, help="Supervise this many worker processes.")
        add("--burst", action="store_true", help="Exit when nothing is due.")
        add(
            "--grace",
            type=seconds,
            default=WorkerOptions.grace,
            help="Seconds for running handlers to finish at shutdown (default: %(default)s).",
        )
        add("--max-messages", type=positive_int, help="Replace a process after this many messages.")
        add(
            "--max-memory",
            type=size,
            metavar="SIZE",
            help="Replace a process whose resident memory passes this, such as 500M or 2G.",
        )
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        add("--no-cron", dest="cron", action="store_false", help="Do not install schedules.")
        add(
            "--liveness-file",
            metavar="PATH",
            help="Touch this file every second while the worker's loops are running.",
        )

    def execute(self, *args: Any, **given: Any) -> str | None:
        if launch.is_started_by_a_worker():  # which has made every check
            launch.carry_on()
            return None
        return super().execute(*args, **given)

    def handle(self, *args: object, **given: Any) -> None:
        from_shell = is_from_command_line(self)
        try:
            options = _options(given, from_shell)
            stores = surroundings.stores_named(options.queues)
            require_migrated(stores)
            if not given["skip_checks"]:
                self.check(tags=["database"], databases=list({store.using for store in stores}))
            status = launch.run(options, given["processes"], from_shell=from_shell)
        except DelayQueueError as error:
            raise CommandError(error) from error
        if status is not ExitStatus.DONE:
            sys.exit(status)


def _options(given: dict[str, Any], from_shell: bool) -> WorkerOptions:
    as_given = ("threads", "coroutines", "burst", "grace", "max_messages", "reload", "cron")
    return WorkerOptions(
        queues=launch.queues_to_serve(names(given["queues"])),
        # A test that calls a burst from its own process may have moved the time on purpose.
        follow_database_clock=from_shell or not given["burst"],
        max_memory=_bytes(given["max_memory"]),
        isolated=given["isolated"] or max(surroundings.cores() // (given["processes"] or 1), 1),
        verbosity=given["verbosity"],
        liveness_file=launch.checked_liveness_file(given["liveness_file"]),
        **{name: given[name] for name in as_given},
    )


def _bytes(given: str | int | None) -> int | None:
    """Parse --max-memory, which call_command() passes on as it was given."""
    try:
        return size(given) if isinstance(given, str) else given
    except ArgumentTypeError as error:
        raise CommandError(f"--max-memory: {error}") from None
