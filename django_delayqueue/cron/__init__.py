"""Schedules: messages that recur. Each of a schedule's messages is a tick.

Workers install the ticks of a declared schedule ahead of time, under a hash of its configuration
(`declaring`, `refreshing`, `installing`, `ticks`). A stored schedule is a row, and workers offer
its ticks as they fall due (`timetables`, `checking`, `editing`, `stored`). Both go by `rules` and
`downtime`, have the same `options`, and make their messages with a `series`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .control import pause, remove, resume, run_now
    from .installing import ainstall_tick, auninstall_tick, install_tick, uninstall_tick
    from .refreshing import refresh
    from .rules import CronMessage
    from .status import ScheduleInfo, schedules
    from .stored import offer_stored

__all__ = [
    "CronMessage",
    "ScheduleInfo",
    "ainstall_tick",
    "auninstall_tick",
    "install_tick",
    "offer_stored",
    "pause",
    "refresh",
    "remove",
    "resume",
    "run_now",
    "schedules",
    "uninstall_tick",
]

_MODULES = {
    "pause": "control",
    "remove": "control",
    "resume": "control",
    "run_now": "control",
    "CronMessage": "rules",
    "ainstall_tick": "installing",
    "auninstall_tick": "installing",
    "install_tick": "installing",
    "uninstall_tick": "installing",
    "refresh": "refreshing",
    "ScheduleInfo": "status",
    "schedules": "status",
    "offer_stored": "stored",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        # Every process imports this package for `Queue`, and few of them make these calls.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
