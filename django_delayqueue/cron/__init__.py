"""Schedules at run time. Workers install declared ones ahead, and offer stored ones when due."""

from .control import pause, remove, resume, run_now
from .declaring import CronMessage
from .installing import ainstall_tick, auninstall_tick, install_tick, uninstall_tick
from .refreshing import refresh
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
