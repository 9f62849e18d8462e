"""The options that declared, stored and task schedules share, apart from their times.

A new one needs a keyword, a default and a check here, and a field of `StoredSchedule` with the same
name. The configuration hash and the admin's form follow from that. `series.py` uses those that
shape a tick's message, and `rules.py` has the calendars.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, TypedDict, get_args

from ..core import validation
from ..core.clock import Duration
from ..exceptions import InvalidArgument

Missed = Literal["latest", "all", "skip"]
Overlap = Literal["allow", "skip"]


class RunOptions(TypedDict, total=False):
    """The keywords that every way of declaring a schedule takes."""

    missed: Missed
    overlap: Overlap
    expires: Duration | None


class ScheduleOptions(RunOptions, total=False):
    """With those that a task's schedule gets from the task."""

    priority: int
    group: str | None


def _one_of(what: str, choices: object, value: object) -> None:
    if value not in get_args(choices):
        raise InvalidArgument(f"{what} must be one of {get_args(choices)}: {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of one schedule."""

    missed: Missed = "latest"
    overlap: Overlap = "allow"
    expires: Duration | None = None
    priority: int = 0
    group: str | None = None

    def check(self) -> None:
        """Raise InvalidArgument for the first value that is wrong."""
        for name, check in CHECKS.items():
            check(getattr(self, name))


DEFAULTS = asdict(Options())
CHECKS: dict[str, Callable[[Any], object]] = {
    "missed": partial(_one_of, "missed", Missed),
    "overlap": partial(_one_of, "overlap", Overlap),
    "expires": partial(validation.optional_duration_ms, what="expires"),
    "priority": validation.priority,
    "group": lambda group: group is None or validation.group(group),
}


def set_on(holder: object) -> dict[str, Any]:
    """The options of a row, or of an `Options`, that are neither blank nor at their defaults."""
    values = {name: getattr(holder, name) for name in DEFAULTS}
    return {name: value for name, value in values.items() if value not in ("", DEFAULTS[name])}
