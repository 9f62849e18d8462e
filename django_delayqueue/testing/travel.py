"""Moving time forward, for the queue and for `timezone.now()` in its handlers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, tzinfo
from typing import Any
from unittest import mock

from django.utils import timezone

from ..core import clock


class _MovedDatetime:
    """Stands in for the class in `django.utils.timezone`, and so reaches every name of `now`."""

    def __init__(self, original: type[datetime]) -> None:
        self._original = original

    def now(self, tz: tzinfo | None = None) -> datetime:
        return self._original.now(tz) + clock.correction * clock.MILLISECOND

    def __call__(self, *args: Any, **kwargs: Any) -> datetime:
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)


@contextmanager
def time_travel() -> Iterator[Callable[[int], None]]:
    """Yield a way to move on to a time. It adds to whatever time-machine or freezegun has done."""

    def move_to(at_ms: int) -> None:
        clock.correction += max(at_ms - clock.now_ms(), 0)

    with (
        mock.patch.object(clock, "correction", clock.correction),
        mock.patch.object(timezone, "datetime", _MovedDatetime(vars(timezone)["datetime"])),
    ):
        yield move_to
