"""The thread for periodic work, which must never hold up a claim or a renewal."""

import threading
import time
from collections.abc import Callable, Mapping

from .connections import ThreadConnections
from .outage import Outage

Chore = Callable[[], float]
"""Does a little work, and returns the seconds until it wants to run again: 0 if there is more."""


class Chores:
    def __init__(self, chores: Mapping[str, Chore]) -> None:
        """Each is named by what it does, for the log."""
        self._chores = chores
        self._due = dict.fromkeys(chores, 0.0)
        self._outages = {name: Outage(name) for name in chores}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="delayqueue-chores", daemon=True)

    def start(self) -> None:
        """Each has had one run when this returns."""
        for name in self._chores:
            self._do(name)
        self._thread.start()

    def close(self, *, finish: bool) -> None:
        self._closing.set()
        self._thread.join(5)
        for name in self._chores if finish and not self._thread.is_alive() else ():
            while self._due[name] <= time.monotonic() and self._do(name) == 0:
                pass

    def _run(self) -> None:
        connections = ThreadConnections()
        while True:
            name = min(self._due, key=self._due.__getitem__)
            if self._closing.wait(self._due[name] - time.monotonic()):
                break
            self._do(name)
            connections.after_queries()
        connections.close()

    def _do(self, name: str) -> float:
        try:
            pause = self._chores[name]()
            self._outages[name].ended()
        except Exception as error:
            pause = self._outages[name].failed(error)
        self._due[name] = time.monotonic() + pause
        return pause
