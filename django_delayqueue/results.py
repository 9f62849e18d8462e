from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Result:
    """How a key last finished."""

    key: str
    outcome: str
    """One of "succeeded", "failed", "cancelled" and "expired"."""
    value: Any
    error: str | None
    """The traceback, if it failed."""
    attempts: int
    finished_at: datetime

    @property
    def succeeded(self) -> bool:
        return self.outcome == "succeeded"


class Progress(NamedTuple):
    done: float
    total: float | None
