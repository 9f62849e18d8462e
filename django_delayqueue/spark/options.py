"""The options of a read or a write, which Spark hands over as text, and the error of a step."""

import difflib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from ..core import clock, validation
from ..exceptions import DelayQueueError, InvalidArgument

T = TypeVar("T")
_SPARKS_OWN = {"checkpointlocation", "queryname"}


class PipelineError(DelayQueueError):
    """A step of the pipeline stopped. It is safe to run it again."""


class Options:
    """Parses options. One that is not `known` is refused, and one that is not given is None."""

    def __init__(self, given: Mapping[str, str], *known: str) -> None:
        self.given = {name.lower(): value for name, value in given.items()}
        for name in sorted(self.given.keys() - {*known, *_SPARKS_OWN}):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}."
            if "connections" in name or "partitions" in name:
                hint += " A write opens a connection for each task: cap them with repartition()."
            raise InvalidArgument(f"There is no option {name!r} here. {hint}")

    def text(self, name: str) -> str | None:
        return self.given.get(name)

    def queue(self) -> str:
        if "queue" not in self.given:
            raise InvalidArgument('Name the queue, as in .option("queue", "reminders").')
        return validation.name(self.given["queue"])

    def campaign(self) -> str | None:
        return validation.campaign(self.given["campaign"]) if "campaign" in self.given else None

    def choice(self, name: str, *choices: str) -> str:
        """Return one of the choices. The first is the default."""
        value = self.given.get(name, choices[0]).lower()
        if value not in choices:
            raise self._refusal(name, " or ".join(choices))
        return value

    def choices(self, name: str, *choices: str) -> set[str]:
        """Return any number of the choices, which are given with commas between."""
        values = {each.strip() for each in self.given.get(name, "").lower().split(",")} - {""}
        if not values <= set(choices):
            raise self._refusal(name, " or ".join(choices))
        return values

    def flag(self, name: str) -> bool | None:
        return self.choice(name, "true", "false") == "true" if name in self.given else None

    def count(self, name: str) -> int | None:
        expected = "a whole number, 1 or more"
        return self._parsed(name, lambda text: validation.count(int(text), name), expected)

    def duration_ms(self, name: str) -> int | None:
        def parse(text: str) -> int:
            return validation.duration_ms(float(text), name, positive=True)

        return self._parsed(name, parse, "a number of seconds, above zero")

    def moment_ms(self, name: str) -> int | None:
        """Parse an ISO date or time, which is in UTC unless it has an offset."""
        at = self._parsed(name, datetime.fromisoformat, "like 2027-03-14 or 2027-03-14T09:30+01:00")
        return None if at is None else clock.to_ms(at if at.tzinfo else at.replace(tzinfo=UTC))

    def _parsed(self, name: str, parse: Callable[[str], T], expected: str) -> T | None:
        try:
            return parse(self.given[name]) if name in self.given else None
        except ValueError:
            raise self._refusal(name, expected) from None

    def _refusal(self, name: str, expected: str) -> InvalidArgument:
        return InvalidArgument(f"The option {name!r} must be {expected}, not {self.given[name]!r}.")
