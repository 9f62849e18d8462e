"""Keeping worker processes running."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

from ..log import logger
from ..options import Exit, WorkerOptions
from . import child, subprocesses
from .stopping import HURRY

TICK = 0.05
FIRST_BACKOFF = 0.1
LONGEST_BACKOFF = 30.0
# A child that lived this long was healthy, whatever ended it.
HEALTHY_AFTER = 10.0
# Beyond the grace period, for a child to store its last acks.
KILL_AFTER = 10.0
BURST_CRASHES = 10


@dataclasses.dataclass(eq=False)
class _Place:
    process: "subprocess.Popen[bytes] | None" = None
    started_at: float = 0.0
    start_at: float = 0.0
    crashes: int = 0
    mark: str = ""

    def tell(self, line: bytes) -> None:
        if self.process is not None and self.process.stdin is not None:
            with suppress(OSError):  # it has just exited
                self.process.stdin.write(line + b"\n")


class Supervisor:
    """Children are fresh interpreters, which take orders on stdin and stop when it closes."""

    def __init__(self, options: WorkerOptions, processes: int, *, is_init: bool = False) -> None:
        self.options = options
        self._is_init = is_init
        self._places = [_Place() for _ in range(processes)]
        self._kill_at: float | None = None
        self._exit = Exit.DONE

    def stop(self) -> None:
        self._order(child.STOP, self.options.grace + KILL_AFTER)

    def stop_now(self) -> None:
        self._exit = Exit.UNFINISHED
        self._order(child.STOP_NOW, HURRY * 0.75)

    def run(self) -> Exit:
        while self._places:
            self._places = [place for place in self._places if self._tend(place)]
            if self._is_init:
                subprocesses.reap_orphans(but=[p.process.pid for p in self._places if p.process])
            time.sleep(TICK)
        return self._exit

    def _order(self, order: bytes, patience: float) -> None:
        self._kill_at = time.monotonic() + patience
        for place in self._places:
            place.tell(order)

    def _tend(self, place: _Place) -> bool:
        """False once the place is not to be filled again."""
        now = time.monotonic()
        if place.process is None:
            if self._kill_at is None and now >= place.start_at:
                self._start(place)
            return place.process is not None or self._kill_at is None
        code = place.process.poll()
        if code is None:
            if self._kill_at is not None and now >= self._kill_at:
                logger.error("Killing worker process %d, which did not stop.", place.process.pid)
                subprocesses.kill_marked(place.mark, place.process.pid)
                place.process.kill()
                self._exit = Exit.UNFINISHED
            return True
        process, place.process = place.process, None
        process.communicate()
        if code not in (Exit.DONE, Exit.REPLACE_ME):  # it had no chance to see to them itself
            subprocesses.kill_marked(place.mark)
        if self._kill_at is not None:
            self._exit = Exit.UNFINISHED if code == Exit.UNFINISHED else self._exit
            return False
        if code in (Exit.DONE, Exit.REPLACE_ME):
            place.crashes = 0
            return not (self.options.burst and code == Exit.DONE)
        return self._back_off(place, process.pid, code)

    def _back_off(self, place: _Place, pid: int, code: int) -> bool:
        now = time.monotonic()
        place.crashes = 1 if now - place.started_at > HEALTHY_AFTER else place.crashes + 1
        if self.options.burst and place.crashes >= BURST_CRASHES:
            logger.error("Giving up after %d crashes in a row.", place.crashes)
            self._exit = Exit.UNFINISHED
            return False
        # Under --reload, a crash is a half-written file that is about to be mended.
        longest = 1.0 if self.options.reload else LONGEST_BACKOFF
        pause = min(FIRST_BACKOFF * 2 ** min(place.crashes - 1, 20), longest)
        logger.error("Worker process %d exited with %d. Restarting in %.1f s.", pid, code, pause)
        place.start_at = now + pause
        return True

    def _start(self, place: _Place) -> None:
        place.mark = subprocesses.new_mark()
        env = os.environ | {child.STARTED_AT: str(time.time()), subprocesses.MARK: place.mark}
        place.process = subprocess.Popen(_command(), stdin=subprocess.PIPE, bufsize=0, env=env)
        place.started_at = time.monotonic()
        place.tell(json.dumps(dataclasses.asdict(self.options)).encode())
        if self._kill_at is not None:  # the signal came while it was being started
            place.tell(child.STOP)


def _command() -> list[str]:
    if sys.argv[1:2] == ["run_delayqueue_worker"]:
        # The same again, so that whatever manage.py sets up is there in the child too.
        return [sys.executable, *sys.orig_argv[1:]]
    path = json.dumps(list(map(str, sys.path)))
    code = f"import sys; sys.path[:] = {path}; import {child.__name__} as child; child.main()"
    return [sys.executable, "-c", code]
