"""Saying in a log record's fields which message it is about."""

import logging
from collections.abc import Sequence
from typing import Any

from . import handler_context
from .lease import Lease

FIELDS = ("queue", "key", "attempt", "task")


class LogFilter(logging.Filter):
    """Gives every record `queue`, `key`, `attempt` and `task`, which are None where none applies.

    They describe the message that the record names, or else the one whose handler is running.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        leases = _named_in(record.args) or handler_context.current.get()
        fields = dict.fromkeys(FIELDS)
        if leases:
            fields["queue"] = leases[0].store.queue.name
        if len(leases) == 1:
            fields.update(key=leases[0].key, attempt=leases[0].attempt, task=leases[0].task_name)
        for name, value in fields.items():
            vars(record).setdefault(name, value)
        return True


def _named_in(arguments: Any) -> Sequence[Lease]:
    for argument in arguments if isinstance(arguments, tuple) else ():
        listed = argument if isinstance(argument, list) else [argument]
        if listed and isinstance(listed[0], Lease):
            return listed
    return ()


# A logger's filters do not apply to its children, so each of ours needs its own.
for _name in ("django_delayqueue", "django_delayqueue.worker"):
    logging.getLogger(_name).addFilter(LogFilter())
