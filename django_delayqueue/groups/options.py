"""`Groups`: the options of a queue's groups, and their checks."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from ..core import validation
from ..core.clock import Duration
from ..core.validation import Rate
from ..exceptions import InvalidArgument

OnFailure = Literal["block", "continue"]


@dataclass(frozen=True, kw_only=True)
class Groups:
    """The order, limits or debounce of each group, across all consumers. Groups take turns."""

    ordered: bool = False
    concurrency: int | None = None
    rate: str | None = None
    debounce: Duration | None = None
    max_wait: Duration | None = None
    on_failure: OnFailure = "block"

    # Some of the same, in the form that the code uses.
    rate_limit: Rate | None = field(init=False, repr=False, compare=False)
    debounce_ms: int | None = field(init=False, repr=False, compare=False)
    max_wait_ms: int | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.ordered, bool):
            raise InvalidArgument(f"ordered must be True or False, not {self.ordered!r}.")
        if self.concurrency is not None:
            validation.count(self.concurrency, "concurrency")
        if self.on_failure not in (choices := get_args(OnFailure)):
            raise InvalidArgument(f"on_failure must be one of {choices}: {self.on_failure!r}.")
        vars(self).update(
            rate_limit=None if self.rate is None else Rate.parse(self.rate),
            debounce_ms=validation.optional_duration_ms(self.debounce, "debounce"),
            max_wait_ms=validation.optional_duration_ms(self.max_wait, "max_wait"),
        )
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        if self.ordered and self.debounce is not None:
            raise InvalidArgument(
                "ordered runs every message, and debounce merges them into one run: choose one."
            )
        if self.is_serial and self.concurrency not in (None, 1):
            option = "ordered" if self.ordered else "debounce"
            raise InvalidArgument(
                f"With {option}, a group has one run at a time, so it cannot have "
                f"concurrency={self.concurrency}."
            )
        if self.on_failure == "continue" and not self.ordered:
            raise InvalidArgument("on_failure needs ordered=True: no other group ever stops.")
        if self.max_wait_ms is None:
            return
        if self.debounce_ms is None:
            raise InvalidArgument("max_wait limits the wait of a debounce, so it needs debounce.")
        if self.max_wait_ms < self.debounce_ms:
            raise InvalidArgument("max_wait must be at least as long as debounce.")

    @property
    def is_serial(self) -> bool:
        """Whether a group has one run at a time, which starts from the front of its line."""
        return self.ordered or self.debounce is not None

    @property
    def has_places(self) -> bool:
        """Whether the running messages of a group have to be counted."""
        return self.is_serial or self.concurrency is not None

    @property
    def is_paced(self) -> bool:
        """Whether a message may have to wait though nothing in its group is running."""
        return self.rate is not None or self.debounce is not None

    @property
    def stops_on_failure(self) -> bool:
        """Whether a dead letter holds up the rest of its group."""
        return self.ordered and self.on_failure == "block"
