"""The methods of an `Envelope` that make its handler a workflow.

Every process loads this module, and few run steps. So each method imports the code behind it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.utils.asyncio import async_unsafe

from ..core.clock import Duration
from ..core.utils import alters_data
from ..exceptions import StepError
from ..lifecycle.lease import Lease
from ..offers import Child
from ..retry import RetryPolicy
from .events import any_of, receive
from .records import GATHER, RECEIVE, SLEEP

if TYPE_CHECKING:
    from .journal import Journal


class Steps:
    """What `Envelope` shares with the result of its `using`."""

    __slots__ = ("_lease",)
    _lease: Lease
    _retry: RetryPolicy | None = None

    @alters_data
    @async_unsafe("In an async handler, use `await message.astep(...)`.")
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function and record its JSON result. A later run gets that, with no call."""
        from .calls import step

        return step(self._lease, name, function, args, kwargs, self._retry)

    @alters_data
    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Like `step`, for a function that may be async or plain."""
        from .calls import astep

        return await astep(self._lease, name, function, args, kwargs, self._retry)


class RetriedSteps(Steps):
    """Makes steps that are called again until their policy gives up."""

    def __init__(self, lease: Lease, retry: RetryPolicy) -> None:
        self._lease, self._retry = lease, retry


class WithSteps(Steps):
    """The part of `Envelope` that records steps and waits."""

    __slots__ = ()

    def using(self, *, retry: RetryPolicy) -> RetriedSteps:
        """Give the step that is made on the result attempts of its own."""
        if not callable(retry) or isinstance(retry, type):
            raise StepError(f"retry must be a policy, such as Backoff(), not {retry!r}.")
        return RetriedSteps(self._lease, retry)

    @alters_data
    def sleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        """Leave the handler, to run it again from the top when the time has come."""
        from .calls import wait
        from .sleeps import linger, sleep

        wait(self._journal(), SLEEP, name, sleep, duration, until, linger=linger)

    @alters_data
    async def asleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        from .calls import async_wait
        from .sleeps import linger, sleep

        await async_wait(self._journal(), SLEEP, name, sleep, duration, until, linger=linger)

    @alters_data
    def receive_event(self, event: str, *, timeout: Duration | None = None) -> Any:
        """Wait for the next event of this name and return its payload, or raise `EventTimeout`."""
        from .calls import wait

        return wait(self._journal(), RECEIVE, event, receive, [event], timeout)[1]

    @alters_data
    async def areceive_event(self, event: str, *, timeout: Duration | None = None) -> Any:
        from .calls import async_wait

        return (await async_wait(self._journal(), RECEIVE, event, receive, [event], timeout))[1]

    @alters_data
    def receive_any(
        self, events: Iterable[str], *, timeout: Duration | None = None
    ) -> tuple[str, Any]:
        """Like `receive_event`, for the earliest of these events. Return its name and payload."""
        from .calls import wait

        name, names = any_of(events)
        return wait(self._journal(), RECEIVE, name, receive, names, timeout)

    @alters_data
    async def areceive_any(
        self, events: Iterable[str], *, timeout: Duration | None = None
    ) -> tuple[str, Any]:
        from .calls import async_wait

        name, names = any_of(events)
        return await async_wait(self._journal(), RECEIVE, name, receive, names, timeout)

    @alters_data
    def gather(
        self, name: str, children: Iterable[Child], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Offer these once, wait until all have ended, and return their results in order."""
        from . import calls
        from .children import gather, listing

        journal, given = self._journal(), listing(children)
        return calls.wait(journal, GATHER, name, gather, given, return_exceptions)

    @alters_data
    async def agather(
        self, name: str, children: Iterable[Child], *, return_exceptions: bool = False
    ) -> list[Any]:
        from . import calls
        from .children import gather, listing

        journal, given = self._journal(), listing(children)
        return await calls.async_wait(journal, GATHER, name, gather, given, return_exceptions)

    def _journal(self) -> Journal:
        from .journal import journal_of

        return journal_of(self._lease)
