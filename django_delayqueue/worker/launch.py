"""Starting a worker: checking that its options can work, and choosing whether to supervise it."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryFile

from django.db import connections

from ..core import registry
from ..exceptions import ConfigurationError
from .log import megabytes, show_on_stderr
from .options import ExitStatus, WorkerOptions
from .supervision import child, process_tree, stopping, subprocesses, surroundings
from .supervision.supervisor import INHERITED, Supervisor

# What a worker's threads and connections add to a process that has loaded the project.
WORKERS_OWN_MEMORY = 8 * 2**20


def run(options: WorkerOptions, processes: int | None, *, from_shell: bool) -> ExitStatus:
    """Run a worker until it stops: in this process if that will do, and otherwise in children.

    Unless it is `from_shell`, it is a guest in another program, whose process it leaves as it is.
    """
    stores = surroundings.stores_named(options.queues)
    show_on_stderr(options.verbosity)
    surroundings.report_platform()
    if from_shell or not options.burst:  # a test that calls a burst has no site beside it
        surroundings.report_missing_settings({store.using for store in stores})
    surroundings.fit_to_gevent(options.queues)
    if options.max_memory is not None:
        _require_enough_memory(options.max_memory)
    isolated = [store.queue.name for store in stores if store.spec.isolated]
    if alias := surroundings.database_in_memory(isolated):
        raise ConfigurationError(
            f"Isolated queues need other processes, which cannot reach {alias!r} in memory. "
            "In a test, use django_delayqueue.testing.drain()."
        )
    # A container's first process inherits every orphan. Only one that runs no handlers can reap
    # them all without taking an exit status that a handler is waiting for.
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


def is_started_by_a_worker() -> bool:
    """Whether a worker has run its own command again, to get a child or a fresh supervisor."""
    return child.BRIEF in os.environ or INHERITED in os.environ


def carry_on() -> None:
    """Be the child or the supervisor that this process was started as."""
    if child.BRIEF in os.environ:
        return child.main()
    supervisor = Supervisor.resume()
    show_on_stderr(supervisor.options.verbosity)
    with stopping.on_signals(stopping.gently_then_at_once(supervisor)):
        sys.exit(supervisor.run())


def queues_to_serve(asked: list[str]) -> list[str]:
    """Return the names that were asked for, or else all. Refuse any that has nothing to run."""
    served = sorted({queue.name for queue in registry.served()})
    for name in asked:
        if name not in served:
            problem = "has no handler" if name in registry.declared else "is not declared"
            raise ConfigurationError(
                f"The queue {name!r} {problem}. Choose from: {', '.join(served) or 'none'}."
            )
    if not served:
        raise ConfigurationError(
            "No queue has a handler. Declare one with @queue.handler in an app's queues.py."
        )
    return asked or served


def checked_liveness_file(given: str | None) -> str | None:
    """Return its whole path if it is writable. To touch it would make a failed start look alive."""
    if given is None:
        return None
    path = Path(given).absolute()
    try:
        with path.open("r+b") if path.exists() else TemporaryFile(dir=path.parent):
            return str(path)
    except OSError as error:
        text = f"Cannot write the liveness file {path}: {error.strerror}."
        raise ConfigurationError(text) from error


def _require_enough_memory(limit: int) -> None:
    if not process_tree.is_readable():
        raise ConfigurationError(
            "--max-memory cannot work here, where processes cannot be inspected."
        )
    if limit < (needed := process_tree.resident_memory() + WORKERS_OWN_MEMORY):
        raise ConfigurationError(
            f"--max-memory is {megabytes(limit)}, but a process needs about {megabytes(needed)} "
            "before it has run any handler."
        )
