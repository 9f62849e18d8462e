import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NoReturn

from django.core.management import BaseCommand, CommandError
from django.db import OperationalError, connections

from ..._compat import is_from_command_line
from ...core import registry
from ...exceptions import DelayQueueError
from ...worker.connections import report_missing_settings
from ...worker.log import megabytes, show_on_stderr
from ...worker.options import ExitStatus, WorkerOptions
from ...worker.supervision import child, process_tree, stopping, subprocesses, surroundings
from ...worker.supervision.supervisor import INHERITED, Supervisor
from ..base import names, positive_int, require_migrated, seconds, size

# What a worker's threads and connections add to a process that has loaded the project.
WORKERS_OWN_MEMORY = 8 * 2**20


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

    def execute(self, *args: Any, **given: Any) -> Any:
        if child.BRIEF in os.environ:  # its parent has made every check
            return child.main()
        if INHERITED in os.environ:
            _resume()
        return super().execute(*args, **given)

    def handle(self, *args: Any, **given: Any) -> None:
        from_shell = is_from_command_line(self)
        passed_on = ("threads", "coroutines", "burst", "grace", "max_messages", "reload", "cron")
        options = WorkerOptions(
            queues=_queue_names(names(given["queues"])),
            # A test that calls a burst from its own process may have moved the time on purpose.
            follow_database_clock=from_shell or not given["burst"],
            max_memory=_bytes(given["max_memory"]),
            isolated=given["isolated"] or max(surroundings.cores() // (given["processes"] or 1), 1),
            verbosity=given["verbosity"],
            liveness_file=_liveness_file(given["liveness_file"]),
            **{name: given[name] for name in passed_on},
        )
        try:
            exit = self._run(options, given["processes"], from_shell, given["skip_checks"])
        except DelayQueueError as error:
            raise CommandError(error) from error
        if exit is not ExitStatus.DONE:
            sys.exit(exit)

    def _run(
        self, options: WorkerOptions, processes: int | None, from_shell: bool, skip_checks: bool
    ) -> ExitStatus:
        stores = surroundings.stores_named(options.queues)
        require_migrated(stores)
        aliases = {store.using for store in stores}
        if not skip_checks:
            self.check(tags=["database"], databases=list(aliases))
        show_on_stderr(options.verbosity)
        surroundings.report_platform()
        if from_shell or not options.burst:  # a test that calls a burst has no site beside it
            report_missing_settings(aliases)
        surroundings.fit_to_gevent(options.queues)
        _require_enough_memory(options.max_memory)
        isolated = [store.queue.name for store in stores if store.spec.isolated]
        if alias := surroundings.database_in_memory(isolated):
            raise CommandError(
                f"Isolated queues need other processes, which cannot reach {alias!r} in memory. "
                "In a test, use django_delayqueue.testing.drain()."
            )
        # A container's first process inherits every orphan. Only one that runs no handlers can
        # reap them all without taking an exit status that a handler is waiting for.
        is_init = from_shell and os.getpid() == 1
        # C code that hangs with the GIL ends its whole process, which another has to restart.
        has_timeout = any(store.spec.timeout_ms and not store.spec.isolated for store in stores)
        needs_parent = from_shell and (has_timeout or is_init or surroundings.IS_WINDOWS)
        will_be_replaced = options.max_messages or options.max_memory or options.reload
        supervisor = Supervisor(options, processes or 1, reaps=is_init)
        with stopping.on_signals(stopping.gently_then_at_once(supervisor)):
            if processes or needs_parent or will_be_replaced:
                connections.close_all()
                return supervisor.run()
            if from_shell:
                surroundings.own_process(subprocesses.new_mark())
            return supervisor.run_here(owns_process=from_shell)


def _resume() -> NoReturn:
    """Go on as the supervisor, in a process whose own worker has handed over."""
    supervisor = Supervisor.resume()
    show_on_stderr(supervisor.options.verbosity)
    with stopping.on_signals(stopping.gently_then_at_once(supervisor)):
        sys.exit(supervisor.run())


def _require_enough_memory(limit: int | None) -> None:
    if limit is None:
        return
    if not process_tree.is_readable():
        raise CommandError("--max-memory cannot work here, where processes cannot be inspected.")
    if limit < (needed := process_tree.resident_memory() + WORKERS_OWN_MEMORY):
        raise CommandError(
            f"--max-memory is {megabytes(limit)}, but a process needs about {megabytes(needed)} "
            "before it has run any handler."
        )


def _bytes(given: str | int | None) -> int | None:
    """call_command() passes its keywords on unparsed."""
    try:
        return size(given) if isinstance(given, str) else given
    except ArgumentTypeError as error:
        raise CommandError(f"--max-memory: {error}") from None


def _liveness_file(given: str | None) -> str | None:
    """Check that it is writable without touching it, or a failed start would look alive."""
    if given is None:
        return None
    path = Path(given).absolute()
    try:
        with path.open("r+b") if path.exists() else TemporaryFile(dir=path.parent):
            return str(path)
    except OSError as error:
        raise CommandError(f"Cannot write the liveness file {path}: {error.strerror}.") from error


def _queue_names(asked: list[str]) -> list[str]:
    served = sorted({queue.name for queue in registry.served()})
    for name in asked:
        if name not in served:
            problem = "has no handler" if name in registry.declared else "is not declared"
            raise CommandError(
                f"The queue {name!r} {problem}. Choose from: {', '.join(served) or 'none'}."
            )
    if not served:
        raise CommandError(
            "No queue has a handler. Declare one with @queue.handler in an app's queues.py."
        )
    return asked or served
