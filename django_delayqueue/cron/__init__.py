"""Schedules at run time: future messages, installed ahead of their time by every worker."""

from ..schedules import CronMessage
from .control import pause, remove, resume, run_now
from .listing import ScheduleInfo, schedules
from .primitives import ainstall_tick, auninstall_tick, install_tick, uninstall_tick
from .refreshing import refresh

__all__ = [
    "CronMessage",
    "ScheduleInfo",
    "ainstall_tick",
    "auninstall_tick",
    "install_tick",
    "pause",
    "refresh",
    "remove",
    "resume",
    "run_now",
    "schedules",
    "uninstall_tick",
]
