"""What a worker process is told, and how it ends."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class WorkerOptions:
    """The options of `run_delayqueue_worker` that each of its processes needs."""

    queues: list[str]
    threads: int = 4
    coroutines: int = 200
    isolated: int = 1
    burst: bool = False
    grace: float = 25
    max_messages: int | None = None
    max_memory: int | None = None
    """In bytes."""
    reload: bool = False
    cron: bool = True
    follow_database_clock: bool = True
    verbosity: int = 1
    liveness_file: str | None = None
    """An absolute path, since a handler may change the working directory."""


class ExitStatus(IntEnum):
    DONE = 0
    UNFINISHED = 1
    """Stopped in a hurry, or could not store its last acks."""
    REPLACE_ME = 75
    """It has handed over, so its supervisor does not take this for a crash."""
