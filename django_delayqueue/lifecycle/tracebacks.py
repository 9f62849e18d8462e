"""Formatting exceptions, with each stack remembered.

When every message fails, formatting the same stack anew would be most of a worker's work.
"""

from traceback import StackSummary, TracebackException, format_tb
from types import TracebackType
from typing import Any

MOST_REMEMBERED = 1000
# An exception object that is raised again and again has a new and longer stack each time.
DEEPEST_REMEMBERED = 100
_CALLERS = ("django_delayqueue.worker.", "django_delayqueue.steps.handlers")

Site = tuple[tuple[str, str, int, int], ...]
"""The calls through which an exception was raised."""


class _FormattedStack(StackSummary):
    """Holds its lines of text in place of frames."""

    def format(self, **options: object) -> list[Any]:
        return self


_stacks: dict[Site, _FormattedStack] = {}


def text_of(error: BaseException) -> str:
    """What `traceback.format_exception` gives, without the calls that lead to the handler."""
    report = TracebackException.from_exception(error, limit=0, compact=True)
    parts: list[tuple[TracebackException | None, Any]] = [(report, error)]
    for part, raised in parts:
        if part is not None:
            part.stack = _stack_of(raised)
            parts += [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
            if part.exceptions:
                parts += zip(part.exceptions, raised.exceptions, strict=True)
    return "".join(report.format())


def site_of(error: BaseException) -> Site:
    """Identify where an exception was raised, without formatting it."""
    calls, call = [], error.__traceback__
    while call is not None:
        code = call.tb_frame.f_code
        calls.append((code.co_filename, code.co_name, call.tb_lineno, call.tb_lasti))
        call = call.tb_next
    return tuple(calls)


def _stack_of(error: BaseException) -> _FormattedStack:
    site = site_of(error)
    if (stack := _stacks.get(site)) is None:
        lines: list[Any] = format_tb(_from_the_handler(error.__traceback__))
        stack = _FormattedStack(lines)
        if len(_stacks) >= MOST_REMEMBERED:
            _stacks.clear()
        if len(site) <= DEEPEST_REMEMBERED:
            _stacks[site] = stack
    return stack


def _from_the_handler(call: TracebackType | None) -> TracebackType | None:
    """Skip the worker's own calls at the top of a traceback."""
    while (
        call and call.tb_next and str(call.tb_frame.f_globals.get("__name__")).startswith(_CALLERS)
    ):
        call = call.tb_next
    return call
