"""Recurring messages, as a queue declares them. `cron` is what installs their ticks."""

from .declaring import Schedulable
from .generated import CronMessage
from .schedule import Schedule

__all__ = ["CronMessage", "Schedulable", "Schedule"]
