"""Keeping worker processes running, and handing over from one to the next.

A worker that has to go says so, and its replacement starts at once. The old process stays for as
long as its healthy handlers take.

A worker may also run in the command's own process. Its supervisor is then a thread, which starts
only when the worker asks for a replacement.
"""

import dataclasses
import json
import os
import sys
import threading
import time
from enum import Enum, auto
from typing import NoReturn, Self

from django.utils.autoreload import StatReloader

from ..completer import LAST_LEASE
from ..log import logger, show_on_stderr
from ..options import ExitStatus, WorkerOptions
from ..process import Worker
from . import process_tree, stopping, subprocesses, surroundings
from .child import Child, Link, ending, wait_for_news
from .stopping import HURRY

TICK = 0.05
# The pause before a crashed child is restarted doubles between these bounds, in seconds.
FIRST_BACKOFF = 0.1
LONGEST_BACKOFF = 30.0
# A child that lived this long was healthy, whatever ended it.
HEALTHY_AFTER = 10.0
# Beyond the grace period, for a child to store its last acks.
KILL_AFTER = 10.0
# A burst gives up after this many crashes in a row.
BURST_CRASHES = 10
# How many old processes may be finishing their handlers behind each one that claims.
MOST_OLD = 4
RELOAD_TICK = 0.5

INHERITED = "DELAYQUEUE_SUPERVISOR"
"""The environment variable in which a supervisor's children survive `start_over`."""


class Word(Enum):
    """What a supervisor and its child say to each other."""

    REPLACE_ME = auto()
    NO_ROOM = auto()
    REPLACED = auto()
    STOP = auto()
    STOP_NOW = auto()


@dataclasses.dataclass(eq=False)
class _Post:
    """One of the `--processes`, which a series of children fill."""

    child: Child | None = None
    wants_to_go: bool = False
    old: list[Child] = dataclasses.field(default_factory=list)
    start_at: float = 0.0
    crashes: int = 0
    is_done: bool = False
    """Whether a burst's child has found nothing due."""
    freed_at: float = 0.0
    """When the messages of the last old process could be claimed again."""

    @property
    def children(self) -> list[Child]:
        return [*self.old, self.child] if self.child else self.old

    def lost_an_old_one(self) -> None:
        """Note that an old process has ended, so a burst has to look again for its messages."""
        self.is_done, self.freed_at = False, time.monotonic() + LAST_LEASE


class Supervisor:
    """Keeps a worker process in each post, until it is stopped or a burst is done."""

    def __init__(self, options: WorkerOptions, processes: int, *, reaps: bool = False) -> None:
        """With `reaps`, it also collects the exit status of processes that it did not start."""
        self.options = options
        self._reaps = reaps
        self._posts = [_Post() for _ in range(processes)]
        self._order: Word | None = None
        self._kill_at = 0.0
        self._exit = ExitStatus.DONE
        self._own_worker: Worker | None = None
        self._is_paused = False

    def stop(self) -> None:
        self._order, self._kill_at = Word.STOP, time.monotonic() + self.options.grace + KILL_AFTER
        if self._own_worker:
            self._own_worker.stop()

    def stop_now(self) -> None:
        self._order, self._kill_at = Word.STOP_NOW, time.monotonic() + HURRY * 0.75
        self._exit = ExitStatus.UNFINISHED
        if self._own_worker:
            self._own_worker.stop_now()

    def run(self) -> ExitStatus:
        """Supervise until every child has ended and none is wanted."""
        told = None
        while not self._is_paused and sum(map(self._tend, self._posts)):
            if (order := self._order) is not told:
                told = order
                for child in self._children():
                    child.tell(order)
            if self._reaps:
                subprocesses.reap_orphans(but=[child.pid for child in self._children()])
            asked = [post.child for post in self._posts if post.child and not post.wants_to_go]
            wait_for_news([child.links[0] for child in asked], TICK)
        return self._exit

    def run_here(self, *, owns_process: bool) -> ExitStatus:
        """Run the first worker in this process, which saves memory and time if it never has to go.

        If it does, the process goes on as the supervisor. One that is ours becomes a new program
        for that, to be rid of the old worker's threads.
        """
        thread = threading.Thread(target=self.run, name="delayqueue-supervisor", daemon=True)
        can_be_replaced = surroundings.database_in_memory(self.options.queues) is None
        worker = Worker(self.options, thread.start if can_be_replaced else lambda: None)
        self._own_worker = worker
        if self._order is not None:
            worker.stop()
        exit = worker.run()
        if thread.ident is not None:
            self._is_paused = owns_process and self._order is None
            self._own_worker = None
            thread.join()
            if self._is_paused and self._order is None:
                self._start_over(worker)
            self._is_paused = False
            if self._exit is ExitStatus.DONE:
                self._posts[0].lost_an_old_one()
            self.run()
        exit = (
            ExitStatus.UNFINISHED
            if ExitStatus.UNFINISHED in (exit, self._exit)
            else ExitStatus.DONE
        )
        return stopping.leave(worker, exit) if owns_process else exit

    def _start_over(self, worker: Worker) -> NoReturn:
        """Become a new run of the command, which takes over the children with `resume`."""
        [post] = self._posts
        for child in post.children:
            child.links[0].pass_on()
        state = {
            "options": dataclasses.asdict(self.options),
            "children": [(each.pid, each.links[0].handle, each.mark) for each in post.children],
            "has_current": post.child is not None,
            "wants_to_go": post.wants_to_go,
        }
        spare = [child.pid for child in post.children]
        stopping.start_over(worker, spare, {INHERITED: json.dumps(state)})

    @classmethod
    def resume(cls) -> Self:
        """Carry on from before `_start_over`."""
        state = json.loads(os.environ.pop(INHERITED))
        supervisor = cls(WorkerOptions(**state["options"]), 1, reaps=True)
        [post] = supervisor._posts
        post.old = [Child.inherit(*each) for each in state["children"]]
        post.child = post.old.pop() if state["has_current"] else None
        post.wants_to_go = state["wants_to_go"]
        post.lost_an_old_one()
        return supervisor

    def _children(self) -> list[Child]:
        return [child for post in self._posts for child in post.children]

    def _tend(self, post: _Post) -> bool:
        """See to a post's children. Return False once it is empty, and is to stay so."""
        for child in post.old.copy():
            if (status := self._status(child)) is not None:
                post.old.remove(child)
                post.lost_an_old_one()
                if status not in (ExitStatus.DONE, ExitStatus.REPLACE_ME):
                    logger.error("The old worker process %d %s.", child.pid, ending(status))
        if post.child is not None:
            self._tend_current(post, post.child)
        is_wanted = self._order is None and not post.is_done
        if is_wanted and post.child is None and time.monotonic() >= post.start_at:
            started_at = time.time()
            post.child = Child.start(serve, subprocesses.new_mark())
            post.child.tell((self.options, started_at))
        return is_wanted or bool(post.children)

    def _tend_current(self, post: _Post, child: Child) -> None:
        """Notice if the child that claims has ended, or has asked to be replaced."""
        if (status := self._status(child)) is not None:
            post.child, post.wants_to_go = None, False
            if status in (ExitStatus.DONE, ExitStatus.REPLACE_ME):
                # Only a look that began after the old processes had gone has seen their messages.
                is_last = status == ExitStatus.DONE and child.started_at >= post.freed_at
                post.crashes, post.is_done = 0, self.options.burst and is_last
                post.start_at = (
                    post.freed_at if self.options.burst and status == ExitStatus.DONE else 0
                )
            elif self._order is None:
                self._back_off(post, child, status)
            return
        link = child.links[0]
        if not post.wants_to_go and link.has_news() and link.receive() is Word.REPLACE_ME:
            post.wants_to_go = True
            if len(post.old) >= MOST_OLD:
                child.tell(Word.NO_ROOM)
        if post.wants_to_go and len(post.old) < MOST_OLD:
            child.tell(Word.REPLACED)
            post.old.append(child)
            post.child, post.wants_to_go, post.crashes = None, False, 0

    def _status(self, child: Child) -> int | None:
        """Return its exit status if it has ended, and kill it if it should have."""
        if (status := child.poll()) is None:
            if self._order is not None and time.monotonic() >= self._kill_at:
                logger.error("Killing worker process %d, which did not stop.", child.pid)
                child.kill()
                self._exit = ExitStatus.UNFINISHED
            return None
        child.close()
        if status not in (ExitStatus.DONE, ExitStatus.REPLACE_ME):
            # It had no chance to end the processes that it started.
            process_tree.kill_marked(child.mark)
        if status == ExitStatus.UNFINISHED and self._order is not None:
            self._exit = ExitStatus.UNFINISHED
        return status

    def _back_off(self, post: _Post, child: Child, status: int) -> None:
        """Put off the restart of a child that has crashed."""
        now = time.monotonic()
        post.crashes = 1 if now - child.started_at > HEALTHY_AFTER else post.crashes + 1
        if self.options.burst and post.crashes >= BURST_CRASHES:
            logger.error("Giving up after %d crashes in a row.", post.crashes)
            post.is_done, self._exit = True, ExitStatus.UNFINISHED
            return
        # Under --reload, a crash is a half-written file that is about to be mended.
        longest = 1.0 if self.options.reload else LONGEST_BACKOFF
        pause = min(FIRST_BACKOFF * 2 ** min(post.crashes - 1, 20), longest)
        logger.error(
            "Worker process %d %s. Restarting in %.1f s.", child.pid, ending(status), pause
        )
        post.start_at = now + pause


# The child's side


def serve(link: Link) -> None:
    """Run a worker in a supervisor's child."""
    if (brief := link.receive()) is None:
        sys.exit(ExitStatus.DONE)
    options, started_at = brief
    show_on_stderr(options.verbosity)
    surroundings.fit_to_gevent(options.queues)
    surroundings.own_process(os.environ[process_tree.MARK])
    worker = Worker(options, lambda: link.send(Word.REPLACE_ME), is_supervised=True)
    threading.Thread(target=_obey, args=[link, worker], daemon=True).start()
    if options.reload:
        threading.Thread(target=_watch_code, args=[worker, started_at], daemon=True).start()
    # Ctrl-C and systemd signal the whole group, so only the supervisor counts signals.
    with stopping.on_signals(worker.stop):
        stopping.leave(worker, worker.run())


def _obey(link: Link, worker: Worker) -> None:
    """Pass the supervisor's words on to the worker."""
    while link.has_news(None) and (word := link.receive()):
        if word is Word.STOP:
            worker.stop()
        elif word is Word.STOP_NOW:
            stopping.hurry(worker)
        else:
            worker.wait_for_room(MOST_OLD if word is Word.NO_ROOM else 0)
    worker.stop()  # the supervisor has died


def _watch_code(worker: Worker, started_at: float) -> None:
    """Hand over as soon as a file that has been imported changes, for --reload."""
    seen: dict[object, float] = {}
    while True:
        reloader = StatReloader()
        reloader.extra_files.update(worker.isolated_code_files)
        for path, changed_at in reloader.snapshot_files():
            first_seen = seen.setdefault(path, changed_at)
            if changed_at != first_seen or started_at < changed_at <= time.time():
                return worker.hand_over(f"{path} changed")
        time.sleep(RELOAD_TICK)
