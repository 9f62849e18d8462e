"""Whether anybody would notice the framework's signals.

Its own receivers make log records that Django's default logging then throws away, unless DEBUG is
on. Those records, and the TaskResult behind them, cost more than all the rest of a quick task.
"""

import logging

from django.conf import settings
from django.utils.log import RequireDebugTrue

from .framework import signals

_OWN_RECEIVERS = {id(signals.log_task_started), id(signals.log_task_finished)}


def is_listening() -> bool:
    """To the start or the success of a task."""
    for signal in (signals.task_started, signals.task_finished):
        for entry in signal.receivers:
            receiver_id, _ = entry[0]
            if receiver_id not in _OWN_RECEIVERS:
                return True
    return _shows_info(signals.logger)


def _shows_info(logger: logging.Logger) -> bool:
    if not logger.isEnabledFor(logging.INFO):
        return False
    current: logging.Logger | None = logger
    while current is not None:
        for handler in current.handlers:
            if handler.level <= logging.INFO and not _is_muted(handler):
                return True
        current = current.parent if current.propagate else None
    return False


def _is_muted(handler: logging.Handler) -> bool:
    return RequireDebugTrue in map(type, handler.filters) and not settings.DEBUG
